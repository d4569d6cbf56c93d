"""What sweeps return: their best settings, their tables and their files."""

from sgdjax.results.comparisons import as_tree
from sgdjax.results.rankings import mean_ranks, performance_profile, ranking
from sgdjax.results.storage import FORMAT_VERSION, load, save
from sgdjax.results.summaries import summary
from sgdjax.results.tables import readable, to_csv, to_latex, to_markdown
from sgdjax.results.winners import best

__all__ = [
    "FORMAT_VERSION",
    "as_tree",
    "best",
    "load",
    "mean_ranks",
    "performance_profile",
    "ranking",
    "readable",
    "save",
    "summary",
    "to_csv",
    "to_latex",
    "to_markdown",
]

"""The shapes of a sweep's programs. They decide its speed and never its results."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of the program that advances a tile of runs.

    Attributes:
        platform: "cpu" for small tiles that stay in cache, else the accelerator's name.
        seeds: Seeds in a tile, on each device.
        points: Grid points in a tile.
        block: Steps whose batches are drawn in one go.
        stops: Snapshots that one call returns.
        unroll: If not 0, every block runs its full length, this many steps to an iteration, and
            steps past a stop are masked.
    """

    platform: str
    seeds: int
    points: int
    block: int
    stops: int
    unroll: int = 0


@dataclasses.dataclass(frozen=True)
class MetricLayout:
    """The shape of the program that measures snapshots.

    Attributes:
        platform: As in `Layout`.
        rows: Examples in one matrix product.
        runs: Snapshots that the host packs in one call; None to measure them where they lie.
    """

    platform: str
    rows: int
    runs: int | None

"""The samplings that plans are chosen from."""

from typing import NamedTuple

from sgdjax import samplers, theory
from sgdjax.samplers import Sampler


class Sampling(NamedTuple):
    """The name of a factory in `sj.samplers`, and any arguments of `sj.theory.importance`."""

    factory: str = "nice"
    by: str | None = None
    mix: float = 0.5

    def build(self, constants: theory.Constants, batch_size: int) -> Sampler:
        factory = getattr(samplers, self.factory)
        if self.by is None:
            return factory(constants.n, batch_size)
        scores = theory.importance(constants, by=self.by, mix=self.mix)
        return factory(constants.n, batch_size, importance=scores)

    def variance(self, n: int, batch_size: int) -> float:
        """Of a batch's gradient, over that of one row's. Not for independent sampling."""
        return 1 - getattr(samplers, self.factory)(n, batch_size).second_moments().mean_weight

    def __str__(self) -> str:
        by = "smoothness and noise" if self.by == "both" else self.by
        return f"{self.factory} by {by}" if by else self.factory


#: Each keeps a share that bounds the rows' weights, since the noise is only that at the optimum.
BY_IMPORTANCE = (
    Sampling("replacement", "both", 0.4),
    Sampling("replacement", "noise", 0.8),
    Sampling("replacement", "smoothness", 0.8),
)

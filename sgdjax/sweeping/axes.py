"""Arguments that take a value or a sequence of values."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optax

from sgdjax._arguments import whole_number

_MOST_SEEDS = 10**8
#: What a result calls its own coordinates and variables, metrics aside.
TAKEN_NAMES = {
    *("batch_size", "learning_rate", "seed", "record", "step", "epoch", "parameter"),
    *("gradient_evaluations", "diverged", "params", "bound"),
}


@dataclasses.dataclass(frozen=True)
class Axis:
    """A setting's values. A sequence makes a dimension of the result, and a lone value none."""

    name: str
    values: tuple[Any, ...]
    is_dimension: bool

    @classmethod
    def of(cls, name: str, given: Any) -> "Axis":
        if hasattr(given, "__array__"):
            given = _as_typed(given)
        if isinstance(given, str) or not isinstance(given, Sequence):
            return cls(name, (given,), False)
        values = tuple(_as_typed(x) if hasattr(x, "__array__") else x for x in given)
        if not values:
            raise ValueError(f"{name} is empty. Give at least one value.")
        counts = collections.Counter(x if _is_number(x) else repr(x) for x in values)
        value, count = counts.most_common(1)[0]
        if count > 1:
            raise ValueError(f"{name} holds {value} more than once. Give each value once.")
        return cls(name, values, True)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_float(self) -> bool:
        """Whether the values can be vmapped over. Whole numbers alone may be sizes."""
        return all(map(_is_number, self.values)) and any(isinstance(x, float) for x in self.values)

    @property
    def is_plain(self) -> bool:
        """Whether the values are their own labels."""
        return all(map(_is_number, self.values)) or {*map(type, self.values)} in ({bool}, {str})

    @property
    def labels(self) -> np.ndarray:
        """The values in a form that netCDF holds. Those that share a name are numbered."""
        if self.is_plain:
            return np.array(self.values)
        names = [name_of(x) if callable(x) else str(x) for x in self.values]
        return np.array(
            [f"{name} {i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        )


def name_of(part: Any) -> str:
    """A short name for a factory or a built part."""
    if isinstance(part, functools.partial):
        return name_of(part.func)
    if isinstance(part, optax.GradientTransformation):
        return "custom"
    name = getattr(part, "__name__", type(part).__name__.lower())
    return "custom" if name == "<lambda>" else name


def hyperparameter_axes(hyperparameters: Mapping[str, Any] | None) -> list[Axis]:
    """One axis for each of the optimizer's other arguments."""
    if not isinstance(hyperparameters, Mapping | None):
        raise ValueError(
            f"hyperparameters must be a dict such as {{'b1': [0.5, 0.9]}}, not {hyperparameters!r}."
        )
    for name in TAKEN_NAMES.intersection(hyperparameters or ()):
        raise ValueError(f"{name!r} cannot be a hyperparameter: the sweep itself uses that name.")
    return [Axis.of(name, given) for name, given in (hyperparameters or {}).items()]


def seed_list(seeds: Any) -> np.ndarray:
    """The seeds that a count or a list stands for."""
    if np.ndim(seeds) == 0:
        count = whole_number("seeds", seeds)
        if count > _MOST_SEEDS:
            raise ValueError(f"seeds can be at most {_MOST_SEEDS:,}, but got {count:,}.")
        return np.arange(count, dtype=np.uint32)
    values = [whole_number("A seed", seed, minimum=0) for seed in Axis.of("seeds", seeds).values]
    if max(values) >= 2**32:
        raise ValueError(f"A seed must be below 2**32, but got {max(values)}.")
    return np.array(values, np.uint32)


def _as_typed(array: Any) -> Any:
    """Python values. A float32 of 0.1 becomes 0.1, so that `sel(learning_rate=0.1)` finds it."""
    array = np.asarray(array)
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)

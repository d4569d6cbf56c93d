"""A result's axes, from the arguments that set them: settings, batch sizes, seeds and records."""

import collections
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import optax

from sgdjax._arguments import number, whole_number
from sgdjax.engine.step import check_sampler
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler
from sgdjax.samplers.growing import Growing

_MOST_SEEDS = 10**8
_MOST_VALUES = 10**6
# The step counter is an int32, and a block of draws reads a little past the end.
MOST_STEPS = 2**31 - 2**16
#: What a result calls its own coordinates and variables, metrics aside.
TAKEN_NAMES = {
    *("batch_size", "learning_rate", "seed", "record", "step", "epoch", "parameter"),
    *("gradient_evaluations", "diverged", "params", "bound", "model_state", "state_entry"),
    "best_record",
}


@dataclasses.dataclass(frozen=True)
class Axis:
    """A setting's values. A sequence makes a dimension of the result, and a lone value none."""

    name: str
    values: tuple[Any, ...]
    is_dimension: bool

    @classmethod
    def of(cls, name: str, given: Any, most: int = _MOST_VALUES) -> "Axis":
        if hasattr(given, "__array__"):
            given = _as_typed(given)
        if isinstance(given, str) or not isinstance(given, Sequence):
            return cls(name, (given,), False)
        _check_count(name, given, most)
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
    """One axis for each other argument of the optimizer, the estimator or the schedule."""
    if not isinstance(hyperparameters, Mapping | None):
        raise ValueError(
            f"hyperparameters must be a dict such as {{'b1': [0.5, 0.9]}}, not {hyperparameters!r}."
        )
    if name := min(TAKEN_NAMES.intersection(hyperparameters or ()), default=""):
        raise ValueError(f"{name!r} cannot be a hyperparameter: the sweep itself uses that name.")
    return [Axis.of(name, given) for name, given in (hyperparameters or {}).items()]


def owned_axes(axes: list[Axis], optimizer: Any, **parts: Any) -> dict[str, list[Axis]]:
    """The axes by the part whose signature names them. The optimizer gets all the rest."""
    parts = {"optimizer": optimizer, **parts}
    owned: dict[str, list[Axis]] = {part: [] for part in parts}
    for axis in axes:
        owners = [part for part, function in parts.items() if has_argument(function, axis.name)]
        if len(owners) > 1:
            raise ValueError(
                f"The {' and the '.join(owners)} both take {axis.name!r}, so it is not clear whose "
                "it is. Wrap one of them in a function that calls it something else."
            )
        owned[owners[0] if owners else "optimizer"].append(axis)
    return owned


def has_argument(function: Any, argument: str) -> bool:
    """Whether a part is a factory whose signature names the argument."""
    is_factory = callable(function) and not isinstance(function, Problem)
    return is_factory and argument in inspect.signature(function).parameters


def seed_list(seeds: Any) -> np.ndarray:
    """The seeds that a count or a list stands for."""
    if not _is_list(seeds):
        seeds = range(whole_number("seeds", seeds))
    if isinstance(seeds, range) and seeds and all(0 <= seeds[end] < 2**32 for end in (0, -1)):
        _check_count("seeds", seeds, _MOST_SEEDS)
        return np.arange(seeds.start, seeds.stop, seeds.step).astype(np.uint32)
    given = Axis.of("seeds", seeds, _MOST_SEEDS).values
    values = [whole_number("A seed", seed, minimum=0) for seed in given]
    if max(values) >= 2**32:
        raise ValueError(f"A seed must be below 2**32, but got {max(values)}.")
    return np.array(values, np.uint32)


@dataclasses.dataclass(frozen=True)
class Horizon:
    """How long runs last, and when they are recorded.

    Attributes:
        unit: "epochs", "steps", or "passes" of n gradient evaluations.
        length: How many of them.
        records: A count, or the points to record, in `unit`.
        spacing: How a count is spread: "linear" or "log".
    """

    unit: str
    length: float
    records: int | tuple[float, ...]
    spacing: str

    @classmethod
    def of(cls, records: Any, spacing: str, **lengths: Any) -> "Horizon":
        """`lengths` has a value for one unit, and None for the others."""
        units = [unit for unit, length in lengths.items() if length is not None]
        if len(units) != 1:
            raise ValueError("Give the length of the runs as one of epochs, steps and passes.")
        if spacing not in ("linear", "log"):
            raise ValueError(f"spacing must be 'linear' or 'log', but got {spacing!r}.")
        (unit,) = units
        length = (whole_number if unit == "steps" else number)(unit, lengths[unit])
        if not _is_list(records):
            count = whole_number("records", records)
            _check_count("records", range(count), _MOST_VALUES)
            return cls(unit, length, count, spacing)
        given = Axis.of("records", records).values
        points = {number("A point of records", point, allow_zero=True) for point in given}
        if max(points) > length:
            raise ValueError(f"records holds {max(points):g}, past the end at {length:g} {unit}.")
        return cls(unit, length, tuple(sorted((points | {length}) - {0})), spacing)

    @property
    def record_count(self) -> int:
        """The start included."""
        return 1 + (len(self.records) if isinstance(self.records, tuple) else self.records)

    def steps(self, n: int, batch_size: float, costs: tuple[float, float] | None = None) -> int:
        """The length in steps.

        Args:
            n: The number of examples.
            batch_size: The examples in a step.
            costs: The gradient evaluations in the first step and in each later one, for a length
                in passes. By default a step costs its batch.
        """
        steps = self._steps_to(self.length, n, batch_size, costs)
        if steps > MOST_STEPS:
            raise ValueError(
                f"{self.length:g} {self.unit} at batch size {batch_size:g} take {steps:,} steps, "
                f"and the limit is {MOST_STEPS:,}. Use fewer, or a larger batch."
            )
        return steps

    def stops(
        self, n: int, batch_size: float, costs: tuple[float, float] | None = None
    ) -> np.ndarray:
        """The step of each record, the start included. The arguments are those of `steps`."""
        steps = self.steps(n, batch_size, costs)
        return self._spread(1, steps, lambda point: self._steps_to(point, n, batch_size, costs))

    def stops_for(self, sampler: Sampler, size: float, costs: tuple[float, float]) -> np.ndarray:
        """`stops` for a sampler built with this batch size. If it grows, they go by rows drawn."""
        n = sampler.n
        if self.unit == "steps" or not isinstance(sampler, Growing):
            return self.stops(n, size, costs)

        def rows_to(point: float) -> int:
            return self._steps_to(point, n, batch_size=1, costs=None)

        if (rows := rows_to(self.length)) > int(sampler.rows_in(MOST_STEPS)):
            raise ValueError(
                f"{self.length:g} {self.unit} take more than the limit of {MOST_STEPS:,} steps. "
                "Use fewer, or larger batches."
            )
        return sampler.steps_for(self._spread(min(int(size), rows), rows, rows_to))

    def _spread(self, first: int, last: int, count_to: Callable[[float], int]) -> np.ndarray:
        """Each record's count of steps or rows, up to `last`. Log spacing starts at `first`."""
        if isinstance(self.records, tuple):
            return np.array([0, *map(count_to, self.records)])
        if self.spacing == "log":
            later = np.geomspace(last, first, self.records)[::-1]
            return np.append(0, np.round(later).astype(np.int64))
        return -(-np.arange(self.records + 1) * last // self.records)

    def _steps_to(
        self, point: float, n: int, batch_size: float, costs: tuple[float, float] | None
    ) -> int:
        if self.unit == "steps":
            return math.ceil(point)
        if self.unit == "epochs" or costs is None:
            costs = batch_size, batch_size
        # As typed, not as rounded to binary: 0.1 epochs of 30 rows are 3 steps, not 4.
        exact, first, later = (Fraction(str(x)) for x in (point, *costs))
        return 1 + max(math.ceil((exact * n - first) / later), 0)


def samplers_for(
    problem: Problem, sampler: Any, batch_size: Any, optimal: Callable[[Any], int]
) -> tuple[Axis, list[Sampler]]:
    """The batch sizes, and a sampler for each. `optimal` gives a factory's best batch size."""
    if callable(sampler) and not takes_batch_size(sampler):
        sampler = sampler(problem.n)
    if callable(sampler):
        axis = _batch_sizes(problem, sampler, batch_size, optimal)
        built = [sampler(problem.n, size) for size in axis.values]
    else:
        check_sampler(problem, sampler)
        axis, built = _own_batch_size(sampler, batch_size), [sampler]
    for one in built:
        check_sampler(problem, one)
    return axis, built


def takes_batch_size(factory: Any) -> bool:
    """False for a built sampler, and for a factory such as `full` that needs only `n`."""
    try:
        inspect.signature(factory).bind_partial("n", "batch_size")
    except TypeError:
        return False
    return True


def _batch_sizes(problem: Problem, factory: Any, given: Any, optimal: Callable[[Any], int]) -> Axis:
    if given is None and problem.n > 1:
        raise ValueError("Give batch_size, as a number or a list such as [1, 8, 64].")
    axis = Axis.of("batch_size", 1 if given is None else given)
    values = dict.fromkeys(optimal(factory) if size == "optimal" else size for size in axis.values)
    return Axis(axis.name, tuple(values), axis.is_dimension)


def _own_batch_size(sampler: Sampler, given: Any) -> Axis:
    own = np.asarray(sampler.batch_size).item()
    axis = Axis.of("batch_size", own if given is None else given)
    if axis.values != (own,):
        raise ValueError(
            f"This sampler draws batches of {own:g}, but batch_size is {given}. Leave batch_size "
            "out, or pass a factory such as sampler=sj.samplers.nice."
        )
    return axis


def _is_list(given: Any) -> bool:
    # NumPy would build the whole of a range to find its shape.
    return isinstance(given, range) or np.ndim(given) > 0


def _check_count(name: str, values: Sequence[Any], most: int) -> None:
    # `len` overflows on a huge range.
    count = (
        -((values.start - values.stop) // values.step) if isinstance(values, range) else len(values)
    )
    if count > most:
        raise ValueError(f"{name} can be at most {most:,} in number, but got {count:,}.")


def _as_typed(array: Any) -> Any:
    """Python values. A float32 of 0.1 becomes 0.1, so that `sel(learning_rate=0.1)` finds it."""
    array = np.asarray(array)
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)

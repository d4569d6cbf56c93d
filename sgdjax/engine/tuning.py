"""Every rule that trades one shape of program for another, each with its reason.

Sizes count numbers, not bytes. No rule changes a result beyond rounding.
"""

import dataclasses
import math
from typing import Any

import jax

from sgdjax._machine import core_count, readable_bytes
from sgdjax.engine.footprint import Footprint
from sgdjax.engine.layout import Layout, MetricLayout

#: A leg is short enough for Ctrl-C and progress, and long enough to hide the calls' cost.
SECONDS_PER_LEG = 0.7
#: Copying the runs to the host is only worth it as often as a checkpoint could use it.
SECONDS_BETWEEN_SAVES = 2.0

# From 0.12, XLA compiles a small CPU loop into one kernel. Before, each operation of each step
# is dispatched on its own, and only a wide tile pays for that.
_FUSES_LOOPS = jax.__version_info__ >= (0, 12)
_CPU_STEP_SIZE, _CPU_SEEDS = (2**14, 8) if _FUSES_LOOPS else (2**17, 64)
# Padding that costs less than this costs less than compiling a better-fitting program.
_CHEAP_PADDING = 2e8
# Below this size an accelerator's step waits on launches, so more lanes come free.
_LAUNCH_BOUND_STEP = 2**22


@dataclasses.dataclass(frozen=True)
class Machine:
    """What the rules are tuned for.

    Attributes:
        platform: "cpu" or the accelerator's name.
        devices: How many this host has.
        memory: Bytes of working memory that the sweep may use on each.
        itemsize: Bytes in a float.
    """

    platform: str
    devices: int
    memory: float
    itemsize: int

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def threads(self) -> int:
        """One to a core; for an accelerator, enough to compile side by side and keep it fed."""
        return max(1, core_count() // self.devices) if self.is_cpu else min(core_count(), 8)

    @property
    def room(self) -> float:
        """The numbers that one thread's task may hold on one device."""
        return self.memory / self.itemsize / self.threads


def compiler_options(platform: str) -> dict[str, Any]:
    """XLA leaves half of each AVX-512 register unused unless asked."""
    return {"xla_cpu_prefer_vector_width": 512} if platform == "cpu" else {}


def step_cost(capacity: int) -> int:
    """A step's time, in examples: its overhead is about that of two."""
    return capacity + 2


def shares_a_program(
    machine: Machine, size: Footprint, capacity: int, runs: tuple[int, ...]
) -> bool:
    """Whether `runs` = (lanes, seeds, points), all padded to `capacity`, are faster as one loop."""
    lanes, seeds, points = runs
    step = lanes * seeds * size.step(capacity, points) / machine.devices
    # An estimator that keeps a table branches on the step, which lanes would turn into a select.
    return not machine.is_cpu and not size.table and step <= min(_LAUNCH_BOUND_STEP, machine.room)


def layout(
    machine: Machine, size: Footprint, capacity: int, runs: tuple[int, ...], steps: int
) -> tuple[Layout, int]:
    """The tile for `runs` = (lanes, seeds, points), and the most seeds that a task should hold."""
    lanes, seeds, all_points = runs
    # Snapshots wait on the host to be packed on a CPU; elsewhere they are measured at once.
    stops = _clip(2**20 / (all_points * size.snapshot), 1, 32) if _packs(machine) else 1
    kept = lanes * all_points * (2 * (size.updated + size.table) + 2 * stops * size.snapshot)
    # The backward pass and the update each hold about another copy of what a step touches.
    if kept + 3 * lanes * size.step(capacity, 1) > machine.room:
        needed = (kept + 3 * lanes * size.step(capacity, 1)) * machine.itemsize * machine.threads
        raise ValueError(
            f"The {all_points} runs of one seed need about {readable_bytes(needed)} at a batch "
            f"of {capacity}, but the sweep may use {readable_bytes(machine.memory)}. Use a "
            "smaller grid, batch or model, or pass a larger memory= if the device has it."
        )
    spare = (machine.room - kept) / (3 * lanes) - size.step(capacity, 0)
    widest = spare / (size.step(capacity, 1) - size.step(capacity, 0))
    points = _even(all_points, _clip(widest, 1, 64 if machine.is_cpu else all_points))
    step = size.step(capacity, points)
    fitting = _clip(machine.room / (kept + 3 * lanes * step), 1, math.inf)
    per_device = math.ceil(seeds / machine.devices)

    if not machine.is_cpu:
        tile = _even(per_device, fitting)
        # A loop of known length needs no word from the device on when to end.
        block = _clip(256 / capacity, 1, 32)
        unroll = 0 if size.table else min(block, 4)
        return Layout(machine.platform, tile, points, block, stops, unroll), tile * machine.devices

    # A tile's step should stay in the core's cache; several seeds hide each other's latency.
    tile = min(_power_of_two(_clip(_CPU_STEP_SIZE / step, 1, _CPU_SEEDS)), fitting)
    share = math.ceil(per_device / machine.threads)
    if (-share % tile) * step * steps > _CHEAP_PADDING:
        tile = _even(share, tile)
    # Draws vectorise over a block, which should still fit in the first-level cache.
    block = _clip(2048 / (tile * capacity), 1, 256)
    # A task's snapshots are packed together, so more seeds fill the packs better, up to a point.
    tiles = _clip(
        min(math.ceil(share / tile), min(fitting, 2**24 / kept, 1024) / tile), 1, math.inf
    )
    return Layout("cpu", tile, points, block, stops), tiles * tile * machine.devices


def metric_layout(
    machine: Machine, size: Footprint, n: int, runs: int, records: int
) -> MetricLayout:
    """The shape in which to measure `records` snapshots each of `runs` runs at a time."""
    if not _packs(machine):
        numbers = min(2**28, machine.room / 2)
        rows = _clip(numbers / (size.example + runs * size.activations), 1, n)
        return MetricLayout(machine.platform, rows, None)
    # Wide packs make the pass over the data one efficient matrix product.
    width = _power_of_two(_clip(2**21 / size.snapshot, 1, 128))
    share = math.ceil(runs / machine.threads) * records
    if (width - share) * n * size.snapshot > 10 * _CHEAP_PADDING:
        width = share
    # A chunk's predictions should stay in the second-level cache.
    rows = _clip(2**19 / (size.example + width * size.activations), 64, 1024)
    return MetricLayout("cpu", rows, width)


def first_stride(size: Footprint, capacity: int, runs: int) -> int:
    """Steps in a task's first leg: few enough to be short even for a Newton step."""
    return _clip(1e8 / (runs * step_cost(capacity) * size.updated), 1, _longest_stride(capacity))


def next_stride(stride: int, seconds: float, capacity: int) -> int:
    """Steps in the next leg, given how long the last one took."""
    growth = min(SECONDS_PER_LEG / max(seconds, 1e-6), 32)
    return _clip(stride * growth, 1, _longest_stride(capacity))


def _longest_stride(capacity: int) -> int:
    """A leg's work is summed in float32, which counts exactly up to 2**24."""
    return max(1, 2**24 // capacity)


def _packs(machine: Machine) -> bool:
    return machine.is_cpu and machine.devices == 1


def _even(total: int, most: int) -> int:
    """The size of the fewest equal parts, none above `most`, that cover `total`."""
    return math.ceil(total / math.ceil(total / most))


def _power_of_two(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def _clip(value: float, low: float, high: float) -> int:
    return int(max(low, min(value, high)))

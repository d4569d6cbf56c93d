"""Turns a lesson and its races into the compact data that the page's script draws."""

import base64
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import contourpy
import numpy as np

from sgdjax._text import shown
from sgdjax.explorer.lessons import Lesson, Run
from sgdjax.explorer.races import Optimizer, Race, Racer, log_heights, neighbours
from sgdjax.explorer.terrain import Terrain

#: The map is this many units wide and high, and paths are rounded to whole units.
MAP_UNITS = 1024
#: A loss is stored as a *height*: see `log_heights`. A power of ten has this many units.
HEIGHTS_PER_DECADE = 100
#: The height of a run that has diverged.
DIVERGED = -(2**15)
_CONTOURS = 16


def choices(lesson: Lesson, learning_rates: Sequence[float] | None) -> list[tuple[str, str]]:
    """The menu of step sizes, as labels and what they mean. The page opens on the first."""
    if learning_rates is not None:
        return [(shown(rate), "") for rate in learning_rates]
    menu = [("tuned", "Each optimizer's best, over all starts.")]
    if lesson.learning_rates:
        menu.insert(0, ("lesson", "Picked to show an effect, not to rank."))
    opening = menu[0][0]
    menu[1:1] = [
        ("small", f'A few times smaller than "{opening}".'),
        ("large", f'A few times larger than "{opening}".'),
    ]
    return menu


def scene(
    name: str,
    lesson: Lesson,
    optimizers: Mapping[str, Optimizer],
    learning_rates: Sequence[float] | None,
    *,
    grid: int,
    steps: int,
    seed: int,
) -> dict[str, Any]:
    """All that the page knows of one landscape.

    "races" holds each race once. "offered" indexes it, over (optimizer, choice, batch size).
    """
    terrain = Terrain(name, lesson.landscape, grid)
    races: list[Race] = []

    def offered(label: str, optimizer: Optimizer) -> list[list[int]]:
        racer = Racer(optimizer, lesson, terrain, steps, seed)

        @functools.cache
        def index(learning_rate: float | None, batch_size: int) -> int:
            races.append(racer.race(learning_rate, batch_size))
            return len(races) - 1

        rates: Sequence[float | None]
        if not callable(optimizer):
            rates = [None]
        elif learning_rates:
            rates = learning_rates
        else:
            own = [lesson.learning_rates[label]] if lesson.learning_rates else []
            opening, *others = *own, racer.tuned_rate()
            rates = [opening, *neighbours(opening), *others]
        return [[index(rate, size) for size in lesson.batch_sizes or [1]] for rate in rates]

    indices = {label: offered(label, x) for label, x in {**optimizers, **lesson.variants}.items()}
    for race in races:
        # A run may have found a well that is off the map, or too narrow for its mesh.
        if not lesson.landscape.minima and (race.losses < terrain.lowest).any():
            terrain.seek_minimum(race.places.reshape(-1, 2)[np.nanargmin(race.losses)])
    resolution = terrain.resolution(lesson.decades)

    opening_races = [
        {label: _opening_run(races[at], terrain) for label, at in zip(indices, race, strict=True)}
        for race in zip(*(by_choice[0] for by_choice in indices.values()), strict=True)
    ]

    def stored(race: Race) -> dict[str, Any]:
        x, y = np.moveaxis(np.nan_to_num(race.places) * MAP_UNITS, -1, 0)
        heights = np.asarray(log_heights(race.losses - terrain.baseline, resolution))
        heights = np.nan_to_num(HEIGHTS_PER_DECADE * heights, nan=DIVERGED)
        return {
            "learningRate": race.learning_rate,
            "noiseFloor": race.noise_floor,
            "channels": [packed(channel, grid) for channel in (x, y, heights)],
        }

    has_choice = any(map(callable, optimizers.values()))
    return {
        "name": name,
        "formula": lesson.formula,
        "watch": lesson.watch if lesson.holds(*opening_races) else "",
        "footnote": lesson.footnote,
        "choices": choices(lesson, learning_rates) if has_choice else [],
        "batchSizes": lesson.batch_sizes,
        "switchedOff": lesson.switched_off,
        "window": lesson.landscape.window,
        "firstStart": terrain.place(terrain.starts[0]).tolist(),
        "start": terrain.start.tolist(),
        "landmarks": _landmarks(lesson, terrain),
        "baseline": terrain.baseline,
        "resolution": resolution,
        "contours": _contours(terrain.values),
        "races": [stored(race) for race in races],
        "offered": list(indices.values()),
    }


def packed(channel: np.ndarray, grid: int) -> dict[str, Any]:
    """Numbers over (start, step) as text: rounded to 16 bits, differenced, deflated, in base64.

    Differencing at a lag subtracts from each number the one that many places before it. Lag 1 is
    the last step, lag 2 suits zig-zags, and the longer lags are the neighbouring starts. As with
    PNG's filters, the lags that leave the smallest numbers are kept. Signs are then folded into
    the lowest bit and all low bytes come first, which leaves the second half nearly all zeros.
    """
    values, length = np.rint(channel).astype(np.int16).ravel(), channel.shape[1]
    options = [[1], [2], [1, 1], [1, 2], [length], [1, length], [2, length], [1, grid * length]]
    lags, folded = min(
        ((lags, _differenced(values, lags)) for lags in options),
        key=lambda option: np.log1p(option[1][::7], dtype=np.float32).sum(),
    )
    planes = folded.view(np.uint8).reshape(-1, 2).T
    return {"lags": lags, "text": base64.b64encode(zlib.compress(planes.tobytes())).decode()}


def _differenced(values: np.ndarray, lags: Sequence[int]) -> np.ndarray:
    for lag in lags:
        values = np.concatenate([values[:lag], values[lag:] - values[:-lag]])
    return ((values << 1) ^ (values >> 15)).astype("<u2")


def _opening_run(race: Race, terrain: Terrain) -> Run:
    start = np.linalg.norm(terrain.place(terrain.starts) - terrain.start, axis=1).argmin()
    return Run(terrain.point(race.places[start]), race.losses[start], race.noise_floor)


def _landmarks(lesson: Lesson, terrain: Terrain) -> list[dict[str, Any]]:
    landscape = lesson.landscape
    marks = [("saddle", terrain.place(point)) for point in landscape.saddles]
    is_lowest = [np.isclose(terrain.loss(np.array(p)), terrain.baseline) for p in landscape.minima]
    for point, lowest in zip(landscape.minima, is_lowest, strict=True):
        kind = "" if all(is_lowest) else "global " if lowest else "local "
        marks.append((f"{kind}minimum", terrain.place(point)))
    if not landscape.minima and terrain.minimum is not None:
        marks.append(("minimum", terrain.minimum))
    return [{"label": label, "place": place.tolist()} for label, place in marks]


def _contours(values: np.ma.MaskedArray) -> list[str]:
    """SVG paths around all the ground below each level, from the highest level down."""
    axis = np.linspace(0, MAP_UNITS, len(values))
    generator = contourpy.contour_generator(axis, axis, values, fill_type="ChunkCombinedOffset")
    # Round a minimum, area grows as the radius squared, so these rings are evenly spaced.
    levels = np.unique(np.quantile(values.compressed(), np.linspace(0, 1, _CONTOURS + 1)[1:] ** 2))
    outlines = []
    for level in levels[::-1]:
        filled: Any = generator.filled(-np.inf, level)
        (points,), (offsets,) = filled
        rings = [] if points is None else np.split(points, offsets[1:-1])
        outlines.append("".join(f"M{' '.join(map('{:.0f}'.format, ring.flat))}Z" for ring in rings))
    return outlines

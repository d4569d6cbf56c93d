"""Turns a course and its races into the compact data that the page's script draws."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import contourpy
import numpy as np

from sgdjax.explorer.races import Course, Entrant, Race

#: The map is this many units wide and high, and paths are rounded to whole units.
MAP_UNITS = 1024
#: Losses are rounded to this many levels of their log scale. One more marks a lost run.
HEIGHT_UNITS = 200
_CONTOURS = 16


def scene(
    course: Course, entrants: Sequence[Entrant], learning_rates: Sequence[float] | None
) -> dict[str, Any]:
    """All that the page knows of one landscape."""
    landscape = course.landscape

    def place(point: Any) -> list[float]:
        return ((np.asarray(point) - course.corner) / course.extent).tolist()

    return {
        "name": course.name,
        "window": landscape.window,
        "start": place(landscape.init),
        "minima": [
            {
                "place": place(point),
                "isGlobal": float(landscape.fn(np.array(point)))
                <= course.floor + 10.0 ** course.decades[0],
            }
            for point in landscape.minima
        ],
        "floor": course.floor,
        "decades": course.decades,
        "contours": _contours(course.values),
        "races": [
            [
                {"learningRate": race.learning_rate, "packed": packed(race)}
                for race in course.races(entrant, learning_rates)
            ]
            for entrant in entrants
        ],
    }


def packed(race: Race) -> str:
    """A race as text: quantised, delta-coded along the steps, deflated and in base64.

    The 16-bit differences run over (channel, start, step), with x, y and height as channels. Signs
    are folded into the lowest bit and all low bytes come first, which leaves the rest nearly zero.
    """
    x, y = np.moveaxis(np.nan_to_num(race.points) * MAP_UNITS, -1, 0)
    heights = np.nan_to_num(race.heights * HEIGHT_UNITS, nan=HEIGHT_UNITS + 1)
    deltas: np.ndarray = np.diff(np.rint([x, y, heights]).astype(np.int16), prepend=np.int16(0))
    folded = ((deltas << 1) ^ (deltas >> 15)).astype("<i2")
    planes = folded.view(np.uint8).reshape(-1, 2).T
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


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
        outlines.append("".join(f"M{' '.join(map('{:.1f}'.format, ring.flat))}Z" for ring in rings))
    return outlines

"""Reads a page's data in NumPy, as its script does in the browser."""

import base64
import json
import re
import zlib
from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    """One race, over (start, step). Losses are measured from the baseline."""

    learning_rate: float
    noise_floor: float
    points: np.ndarray
    losses: np.ndarray


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.html)[1])


def scene_of(data, name):
    return next(scene for scene in data["scenes"] if scene["name"] == name)


def unpacked(channel):
    raw = np.frombuffer(zlib.decompress(base64.b64decode(channel["text"])), np.uint8).astype(int)
    low, high = raw.reshape(2, -1)
    folded = low + 256 * high
    values = np.where(folded % 2, -(folded + 1) // 2, folded // 2)
    for lag in channel["lags"]:
        rows = np.pad(values, (0, -len(values) % lag)).reshape(-1, lag)
        values = rows.cumsum(axis=0).ravel()[: len(values)]
    return values.astype(np.int16)


def point_at(scene, place):
    low, high = np.transpose(scene["window"])
    return low + (high - low) * place


def starts_of(data, scene):
    rows, columns = np.divmod(np.arange(data["grid"] ** 2), data["grid"])
    return point_at(scene, scene["firstStart"] + np.c_[columns, rows] / data["grid"])


def runs_of(data, scene, optimizer, choice=0, batch=0):
    by_choice = scene["offered"][[one["name"] for one in data["optimizers"]].index(optimizer)]
    race = scene["races"][by_choice[min(choice, len(by_choice) - 1)][batch]]
    x, y, heights = (unpacked(one).reshape(-1, data["steps"] + 1) for one in race["channels"])
    decades = np.where(heights == data["diverged"], np.nan, heights / data["heightsPerDecade"])
    losses = np.copysign(10.0 ** (scene["resolution"] + np.abs(decades)), decades)
    points = point_at(scene, np.stack([x, y], axis=-1) / data["mapUnits"])
    return Runs(race["learningRate"], race["noiseFloor"], points, losses)


def opening_run(data, scene, optimizer, choice=0, batch=0):
    """The run from the start on which the page opens."""
    misses = np.abs(starts_of(data, scene) - point_at(scene, scene["start"])).max(axis=1)
    assert misses.min() < 1e-9
    runs, start = runs_of(data, scene, optimizer, choice, batch), misses.argmin()
    return Runs(*runs[:2], *(array[start] for array in runs[2:]))

"""The jobs that sgdjax and its peers are timed on."""

import dataclasses
import functools
import math
from pathlib import Path

import numpy as np

import sgdjax as sj

HIDDEN_UNITS = 64


@dataclasses.dataclass(frozen=True)
class Case:
    """One sweep.

    Attributes:
        data: A file's name, "digits", or the shape of random data, such as "10000x20".
        model: "logistic", "ridge", "softmax", "svm" or "mlp".
    """

    data: str
    batch_sizes: tuple[int, ...]
    step_sizes: int
    epochs: float
    seeds: int = 64
    records: int = 10
    model: str = "logistic"
    optimizer: str = "sgd"
    x64: bool = False

    @property
    def label(self) -> str:
        first, *_, last = self.batch_sizes * 2
        parts = [
            self.data.replace("x", " x ") if self.data[0].isdigit() else self.data,
            f"b = {first}" if first == last else f"b = {first} to {last}",
            f"{self.seeds:,} x {self.step_sizes} runs",
            *[self.model] * (self.model != "logistic"),
            *[self.optimizer] * (self.optimizer != "sgd"),
            *["float64"] * self.x64,
            *[f"{self.records} records"] * (self.records != 10),
        ]
        return ", ".join(parts)

    @property
    def learning_rates(self) -> np.ndarray:
        largest = {"sgd": 0.03, "momentum": 0.003, "adam": 0.001}[self.optimizer]
        return largest * 0.7 ** np.arange(self.step_sizes)

    def steps(self, n: int, batch_size: int) -> int:
        return math.ceil(self.epochs * n / batch_size)


SUITES = {
    "main": [
        Case("a9a", (1,), 1, 10),
        Case("a9a", (64,), 1, 15),
        Case("a9a", (8,), 8, 4),
        Case("a9a", (512,), 8, 6),
        Case("w8a", (8,), 1, 3),
        Case("w8a", (2048,), 1, 2),
        Case("w8a", (1,), 8, 0.7),
        Case("w8a", (64,), 8, 2),
        Case("10000x20", (1,), 1, 60),
        Case("10000x20", (512,), 1, 150),
        Case("10000x20", (64,), 8, 60),
        Case("10000x100", (8,), 1, 60),
        Case("10000x100", (2048,), 8, 25),
        Case("10000x1000", (64,), 1, 6),
        Case("10000x1000", (1,), 8, 1),
        Case("10000x1000", (512,), 8, 2),
    ],
    "accelerator": [
        Case("a9a", tuple(2**k for k in range(12)), 8, 4, seeds=256),
        Case("500000x1000", (8, 64, 512, 2048), 8, 1, seeds=256),
        Case("digits", (8, 32, 128, 512), 8, 100, seeds=32, model="mlp"),
    ],
}


@functools.lru_cache(maxsize=1)
def arrays(data: str, model: str, folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Features and targets: signs for two classes, positions for many."""
    if data == "digits":
        digits = sj.datasets.builtin("digits")
        return digits.X / 16, digits.y.astype(int)
    if not data[0].isdigit():
        loaded = sj.datasets.load(Path(folder or ".", data))
        return loaded.X, loaded.y
    n, width = map(int, data.split("x"))
    random = np.random.default_rng(0)
    X = random.standard_normal((n, width), np.float32) / np.float32(math.sqrt(width))
    scores = 2 * X @ random.standard_normal((width, 5), np.float32) + random.normal(size=(n, 5))
    if model in ("softmax", "mlp"):
        return X, scores.argmax(axis=1)
    return X, scores[:, 0] if model == "ridge" else np.sign(scores[:, 0])


def mlp_start(width: int, classes: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(1)
    return {
        "hidden": random.normal(size=(width, HIDDEN_UNITS)) / math.sqrt(width),
        "hidden_bias": np.zeros(HIDDEN_UNITS),
        "output": random.normal(size=(HIDDEN_UNITS, classes)) / math.sqrt(HIDDEN_UNITS),
        "output_bias": np.zeros(classes),
    }

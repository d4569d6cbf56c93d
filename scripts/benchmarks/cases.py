"""The jobs that sgdjax and its peers are timed on."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import sgdjax as sj

HIDDEN_UNITS = 64
#: What is timed. It returns the losses by batch size, step size, seed and record.
Run = Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Case:
    """One sweep.

    Attributes:
        data: A file's name, "digits", or the shape of random data, such as "10000x20", or
            "10000x5000/30" for sparse rows of 30 entries.
        model: The name of a linear model in `sj.problems`, or "mlp".
        l1: With SGD, this makes the steps proximal.
        decays: Whether the step size falls as 1/k.
    """

    data: str
    batch_sizes: tuple[int, ...]
    step_sizes: int
    epochs: float
    seeds: int = 64
    records: int = 10
    model: str = "logistic"
    optimizer: str = "sgd"
    dtype: str = "float32"
    sampler: str = "nice"
    has_importance: bool = False
    estimator: str = "minibatch"
    has_default_metrics: bool = False
    l1: float = 0.0
    nonconvex: float = 0.0
    is_averaged: bool = False
    decays: bool = False

    @property
    def is_file(self) -> bool:
        return self.data != "digits" and not self.data[0].isdigit()

    @property
    def label(self) -> str:
        first, *_, last = self.batch_sizes * 2
        parts = [
            self.data.replace("x", " x ").replace("/", ", sparse rows of ")
            if self.data[0].isdigit()
            else self.data,
            f"b = {first}" if first == last else f"b = {first} to {last}",
            f"{self.seeds:,} x {self.step_sizes} runs",
            *[self.model] * (self.model != "logistic"),
            *[self.optimizer] * (self.optimizer != "sgd"),
            *[self.dtype] * (self.dtype != "float32"),
            *[self.sampler] * (self.sampler != "nice"),
            *["importance"] * self.has_importance,
            *[self.estimator] * (self.estimator != "minibatch"),
            *["proximal l1"] * bool(self.l1),
            *["nonconvex regulariser"] * bool(self.nonconvex),
            *["averaged"] * self.is_averaged,
            *["1/k schedule"] * self.decays,
            *["default metrics"] * self.has_default_metrics,
            *[f"{self.epochs:g} epochs"] * (self.data == "news20.bz2"),
            *[f"{self.records} records"] * (self.records not in (1, 10)),
        ]
        return ", ".join(parts)

    @property
    def learning_rates(self) -> np.ndarray:
        largest = {"sgd": 0.03, "momentum": 0.003, "adagrad": 0.1, "polyak": 0.03, "lbfgs": 1.0}
        return largest.get(self.optimizer, 0.001) * 0.7 ** np.arange(self.step_sizes)

    def steps(self, n: int, batch_size: int) -> int:
        return math.ceil(self.epochs * n / batch_size)


#: Data, epochs and what else differs. The second has ten times the columns of the first.
SPARSE: list[tuple[str, int, dict[str, Any]]] = [
    ("20000x30000/50", 5, {}),
    ("20000x300000/50", 5, {}),
    ("50000x100000/10", 5, {}),
    ("4000x50000/400", 5, {}),
    ("news20.bz2", 1, {}),
    ("news20.bz2", 5, {}),
    ("news20.bz2", 3, {"l1": 1e-5}),
    ("news20.bz2", 3, {"is_averaged": True}),
    ("news20.bz2", 3, {"estimator": "saga"}),
    ("20000x30000/50", 3, {"estimator": "saga", "l1": 1e-5}),
    ("20000x30000/50", 3, {"estimator": "saga"}),
]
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
    "wide": [
        Case("30000x50", (4,), 4, 6, model="ridge"),
        Case("30000x200", (32,), 3, 4, model="svm"),
        Case("20000x40", (16,), 4, 3, model="softmax"),
        Case("20000x60", (1,), 4, 5, optimizer="momentum"),
        Case("20000x250", (128,), 6, 6, optimizer="momentum"),
        Case("20000x60", (2,), 4, 5, optimizer="adam"),
        Case("20000x250", (32,), 6, 4, optimizer="adam"),
        Case("20000x40", (8,), 5, 12, optimizer="adagrad"),
        Case("20000x120", (1,), 3, 4, optimizer="rmsprop"),
        Case("digits", (32,), 4, 40, seeds=8, model="mlp"),
        Case("20000x80", (16,), 4, 6, dtype="float64"),
        Case("20000x80", (1,), 1, 500, seeds=1),
        Case("20000x80", (256,), 1, 1000, seeds=1),
        Case("2000x30", (4,), 5, 4, seeds=2000),
        Case("100x10", (10,), 4, 5000),
        Case("1000000x100", (32,), 4, 0.5, seeds=16, records=2),
        Case("20000x150", (16,), 4, 5, records=50),
        Case("5000x500", (3,), 2, 6),
    ],
    "parts": [
        Case("15000x70", (16,), 4, 15, sampler="shuffle"),
        Case("15000x70", (16,), 4, 15, sampler="partition"),
        Case("15000x70", (16,), 4, 15, sampler="independent"),
        Case("15000x70", (16,), 4, 15, sampler="independent", has_importance=True),
        Case("15000x70", (1,), 4, 5, sampler="replacement", has_importance=True),
        Case("15000x70", (15000,), 8, 1000, seeds=1, sampler="full"),
        Case("200000x100", (200000,), 1, 100, seeds=1, sampler="full"),
        Case("15000x70", (1,), 1, 20, estimator="saga"),
        Case("15000x70", (16,), 4, 6, estimator="saga"),
        Case("15000x70", (1,), 1, 10, estimator="svrg"),
        Case("15000x70", (16,), 4, 10, estimator="svrg"),
        Case("15000x70", (8,), 4, 10, optimizer="adamw"),
        Case("15000x70", (8,), 4, 10, optimizer="polyak"),
        Case("15000x70", (5000,), 1, 10, seeds=16, optimizer="lbfgs"),
        Case("20000x5000/30", (1,), 1, 1, seeds=16),
        Case("20000x5000/30", (64,), 4, 2, seeds=16),
        Case("5000x300", (64,), 4, 5, seeds=16, model="softmax"),
        Case("5000x200", (64,), 3, 10, seeds=8, model="mlp", optimizer="adam"),
        Case("a9a", (1, 8, 64, 512), 4, 2, records=50, has_default_metrics=True),
    ],
    "corners": [
        Case("8000x45", (2, 16, 128), 5, 10, seeds=32),
        Case("25000x180", (4, 32, 256, 2048), 3, 3, seeds=16),
        Case("3000x25", (1, 3, 10, 30, 100, 300), 6, 20, seeds=32, model="ridge"),
        Case("12000x90", tuple(2**k for k in range(12)), 4, 4, seeds=16),
        Case("20000x2", (1,), 4, 10),
        Case("20000x3", (32,), 8, 30),
        Case("20000x6", (512,), 1, 100),
        Case("20000x120", (8,), 32, 20, seeds=1),
    ],
    "estimators": [
        Case(data, (size,), rates, epochs, seeds=32, estimator=estimator)
        for estimator in ("saga", "svrg", "sarah")
        for data, size, rates, epochs in [
            ("10000x30", 1, 4, 10),
            ("10000x200", 8, 1, 10),
            ("10000x100", 50, 6, 10),
        ]
    ],
    # Each record is one epoch, which the peer's orders, growth and refreshes rely on.
    "baselines": [
        Case("16384x70", (16,), 4, 10, sampler="shuffle_once"),
        Case("16384x70", (16,), 24, 100, seeds=1, records=100, sampler="cyclic"),
        Case("16384x70", (4,), 4, 10, sampler="growing"),
        Case("16384x70", (16,), 4, 10, model="huber"),
        Case("16384x70", (16,), 4, 10, model="poisson"),
        Case("16384x70", (16,), 4, 10, nonconvex=1e-3),
        Case("16384x70", (16,), 4, 10, l1=1e-3),
        Case("16384x70", (16,), 4, 10, is_averaged=True),
        Case("16384x70", (16,), 4, 10, decays=True),
        Case("16384x70", (16,), 4, 10, estimator="sarah"),
    ],
    "scikit-learn": [
        Case("10000x20", (1,), 1, 100, seeds=16, records=1),
        Case("10000x100", (1,), 1, 60, seeds=16, records=1),
        Case("5000x1000", (1,), 1, 20, seeds=16, records=1),
        Case("a9a", (1,), 1, 30, seeds=16, records=1),
        Case("w8a", (1,), 1, 20, seeds=16, records=1),
    ],
    "sparse": [
        Case(data, (1,), step_sizes, epochs, seeds=16 // min(step_sizes, 4), records=1, **options)
        for data, epochs, options in SPARSE
        # scikit-learn takes minutes for eight step sizes of SAGA with l1.
        for step_sizes in ((1,) if {"estimator", "l1"} <= options.keys() else (1, 8))
    ],
    "accelerator": [
        Case("a9a", tuple(2**k for k in range(12)), 8, 4, seeds=256),
        Case("500000x1000", (1, 8, 64, 512), 8, 1, seeds=256),
        Case("500000x1000", (256, 1024, 8192), 8, 1, seeds=256),
        Case("digits", (8, 32, 128, 512), 8, 100, seeds=32, model="mlp"),
    ],
}


def random_suite(seed: int, count: int = 16) -> list[Case]:
    """Dense linear sweeps of shapes that nothing was tuned on, of about equal work."""
    random = np.random.default_rng(seed)

    def between(low: float, high: float) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    def case() -> Case:
        n, width, step_sizes, seeds = (
            between(500, 1e5),
            between(5, 1000),
            between(1, 12),
            between(8, 200),
        )
        batch_size, model = between(1, min(n, 2000)), random.choice(["logistic", "ridge", "svm"])
        example = (width + 30) * (step_sizes + 2) * (1 + 2 / batch_size)
        steps = 10 * math.ceil(1e9 / (seeds * example * batch_size))
        return Case(
            f"{n}x{width}",
            (batch_size,),
            step_sizes,
            (steps - 0.5) * batch_size / n,
            seeds,
            model=str(model),
        )

    return [case() for _ in range(count)]


@functools.lru_cache(maxsize=1)
def arrays(data: str, model: str, folder: Path | None) -> tuple[Any, np.ndarray]:
    """Features and targets: signs for two classes, positions for many."""
    if data == "digits":
        digits = sj.datasets.builtin("digits")
        return digits.X / 16, digits.y.astype(int)
    if not data[0].isdigit():
        loaded = sj.datasets.load(Path(folder or ".", data))
        return loaded.X, np.where(loaded.y > np.unique(loaded.y).mean(), 1.0, -1.0)
    n, width, *entries = map(int, data.replace("/", "x").split("x"))
    random, length = np.random.default_rng(0), entries[0] if entries else width
    X = random.standard_normal((n, length), np.float32) / np.float32(math.sqrt(length))
    if entries:
        band = width // length
        columns = random.integers(band, size=X.shape) + band * np.arange(length)
        X = scipy.sparse.csr_array(
            (X.ravel(), columns.ravel(), length * np.arange(n + 1)), (n, width)
        )
    scores = 2 * X @ random.standard_normal((width, 5), np.float32) + random.normal(size=(n, 5))
    if model in ("softmax", "mlp"):
        return X, scores.argmax(axis=1)
    if model == "poisson":
        return X, random.poisson(np.exp(scores[:, 0] / 4)).astype(float)
    return X, scores[:, 0] if model in ("ridge", "huber") else np.sign(scores[:, 0])


def mlp_start(width: int, classes: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(1)
    return {
        "hidden": random.normal(size=(width, HIDDEN_UNITS)) / math.sqrt(width),
        "hidden_bias": np.zeros(HIDDEN_UNITS),
        "output": random.normal(size=(HIDDEN_UNITS, classes)) / math.sqrt(HIDDEN_UNITS),
        "output_bias": np.zeros(classes),
    }

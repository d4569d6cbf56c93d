"""From `--model` to a neural network."""

import re
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from sgdjax import problems
from sgdjax.datasets import Dataset

_SIZES = r"([1-9]\d*(?:,[1-9]\d*)*)"
_HIDDEN, _CHANNELS = "64,64", "16,32"
_MAX_COLOURS = 4


class Architecture(NamedTuple):
    """The channels of each convolution, if any, and the width of each hidden layer after them."""

    channels: tuple[int, ...]
    hidden: tuple[int, ...]

    @classmethod
    def parse(cls, model: str) -> Self | None:
        """The network that `model` names, or None for a linear model."""
        model = model.replace(" ", "")
        if model == "linear":
            return None
        if match := re.fullmatch(f"mlp(?::{_SIZES})?", model):
            return cls((), _sizes(match[1] or _HIDDEN))
        if match := re.fullmatch(f"cnn(?::{_SIZES}(?::{_SIZES})?)?", model):
            return cls(_sizes(match[1] or _CHANNELS), _sizes(match[2]))
        raise ValueError(
            "--model takes linear, or a network with the sizes of its layers, such as mlp:64,64, "
            f"cnn:16,32 or cnn:16,32:64, but got {model!r}."
        )

    def prepared(self, data: Dataset) -> Dataset:
        """The data in the layout that the network takes."""
        if sparse.issparse(data.X):
            raise ValueError(
                f"{data.name} is too large and sparse for a network, which needs dense rows. "
                "Leave out --model."
            )
        shape = data.X.shape[1:]
        if self.channels and len(shape) == 1:
            return data.noting(
                "The convolutions read each row as a signal, in the order of its columns. For "
                "images, give an .npz whose X has the shape (n, height, width)."
            )
        if self.channels and len(shape) == 3 and shape[0] <= _MAX_COLOURS < shape[-1]:
            data = data.noting(f"Took the first axis of an image, of {shape[0]}, as its channels.")
            return data.mapped(lambda X: np.moveaxis(X, 1, -1))
        return data

    def problem(self, X: np.ndarray, y: np.ndarray, **options: Any) -> problems.ModuleProblem:
        if self.channels:
            return problems.cnn(X, y, self.channels, hidden=self.hidden, **options)
        return problems.mlp(X, y, self.hidden, **options)

    def __str__(self) -> str:
        channels, hidden = (", ".join(map(str, sizes)) for sizes in self)
        layers = (
            channels and f"convolutions of {channels} channels",
            hidden and f"hidden layers of {hidden} units",
        )
        return " and ".join(filter(None, layers))


def _sizes(listed: str | None) -> tuple[int, ...]:
    return tuple(map(int, listed.split(","))) if listed else ()

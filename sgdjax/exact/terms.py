"""Weighted sums over a problem's terms, without a matrix for each term."""

import dataclasses
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np


class Block(NamedTuple):
    """Terms of one rank: `left` and `right` run over (term, rank, coordinate)."""

    left: np.ndarray
    right: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Terms:
    """The matrices `J_i = left_i.T @ right_i + sizes_i * shared`, each with a weight w_i."""

    blocks: list[Block]
    shared: np.ndarray

    @cached_property
    def transposed(self) -> Self:
        """The same for every `J_i.T`."""
        blocks = [block._replace(left=block.right, right=block.left) for block in self.blocks]
        return dataclasses.replace(self, blocks=blocks, shared=self.shared.T)

    @property
    def operations(self) -> float:
        """The arithmetic in one `sandwich`."""
        width = max(self.shared.shape)
        return (
            4.0
            * width
            * sum(b.left.size + b.left.size * b.left.shape[1] / width for b in self.blocks)
        )

    def sandwich(self, matrix: np.ndarray) -> np.ndarray:
        """`sum_i w_i J_i @ matrix @ J_i.T` for a symmetric matrix, in one pass over the terms."""
        half = self._beside_shared @ matrix @ self.shared.T
        total = half + half.T
        for left, right, _, weights in self.blocks:
            carried = (_stacked(right) @ matrix).reshape(right.shape)
            if left.shape[1] == 1:  # Products of 1-by-1 matrices would be far slower.
                scaled = (weights * np.einsum("isk,isk->i", carried, right))[:, None, None] * left
            else:
                scaled = (weights[:, None, None] * (carried @ right.mT)) @ left
            total += _stacked(left).T @ _stacked(scaled)
        return total

    def squares(self) -> np.ndarray:
        """`sum_i w_i J_i**2`, entry by entry."""
        total = 2 * self._beside_shared * self.shared
        for left, right, _, weights in self.blocks:
            if left.shape[1] == 1:
                total += (weights * np.square(left[:, 0].T)) @ np.square(right[:, 0])
            else:
                total += np.tensordot(weights, np.square(left.mT @ right), 1)
        return total

    @cached_property
    def _beside_shared(self) -> np.ndarray:
        """The B for which `shared` adds `B M shared.T`, and its transpose, to a sandwich of M."""
        total = np.zeros_like(self.shared)
        for left, right, sizes, weights in self.blocks:
            total += _stacked((weights * sizes)[:, None, None] * left).T @ _stacked(right)
            total += weights @ np.square(sizes) / 2 * self.shared
        return total


def _stacked(factors: np.ndarray) -> np.ndarray:
    return factors.reshape(-1, factors.shape[-1])

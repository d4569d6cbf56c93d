"""Every outcome of small samplings, listed from their definitions and not from our samplers.

A law is a pair: the outcomes' probabilities, and a matrix with each outcome's weight on each row.
"""

import itertools

import jax
import numpy as np

import sgdjax as sj


def of_sets(n, sets, probabilities):
    probabilities = np.asarray(probabilities, float)
    holds = np.array([[row in rows for row in range(n)] for rows in sets])
    return probabilities, holds / (n * (probabilities @ holds))


def nice(n, size):
    sets = list(itertools.combinations(range(n), size))
    return of_sets(n, sets, np.full(len(sets), 1 / len(sets)))


def independent(inclusion):
    holds = np.array(list(itertools.product([False, True], repeat=len(inclusion))))
    probabilities = np.where(holds, inclusion, 1 - np.asarray(inclusion)).prod(axis=1)
    weights = holds / (len(inclusion) * np.asarray(inclusion))
    return probabilities[probabilities > 0], weights[probabilities > 0]


def replacement(shares, size):
    n = len(shares)
    draws = np.array(list(itertools.product(range(n), repeat=size)))
    counts, outcome = np.unique(np.eye(n)[draws].sum(axis=1), axis=0, return_inverse=True)
    return np.bincount(outcome, shares[draws].prod(axis=1)), counts / (size * n * shares)


N = 7
SCORES = np.array([1.0, 2.0, 1.0, 12.0, 3.0, 1.0, 2.0])
_SHARES, _EVEN = SCORES / SCORES.sum(), np.full(N, 1 / N)
_RUNS, _BLOCKS = [[0, 1, 2], [3, 4, 5], [6]], [[5, 0], [2], [1, 6, 3, 4]]
_SETS, _CHANCES = [[0, 1, 2, 3], [3, 4], [], [6, 5, 0], [4]], [0.3, 0.2, 0.1, 0.25, 0.15]

#: For each name, a sampler on `N` rows and its law.
CASES = {
    "single": (sj.samplers.single(N), replacement(_EVEN, 1)),
    "single, importance": (sj.samplers.single(N, importance=SCORES), replacement(_SHARES, 1)),
    "nice": (sj.samplers.nice(N, 3), nice(N, 3)),
    "full": (sj.samplers.full(N), nice(N, N)),
    "replacement": (sj.samplers.replacement(N, 3), replacement(_EVEN, 3)),
    "replacement, importance": (
        sj.samplers.replacement(N, 2, importance=SCORES),
        replacement(_SHARES, 2),
    ),
    "independent": (sj.samplers.independent(N, 2.5), independent(2.5 * _EVEN)),
    "independent, capped": (
        sj.samplers.independent(N, 3, importance=SCORES),
        independent([0.2, 0.4, 0.2, 1.0, 0.6, 0.2, 0.4]),
    ),
    "partition": (sj.samplers.partition(N, 3), of_sets(N, _RUNS, [1 / 3] * 3)),
    "partition, importance": (
        sj.samplers.partition(N, 3, importance=SCORES),
        of_sets(N, _RUNS, [4 / 22, 16 / 22, 2 / 22]),
    ),
    "partition, blocks": (
        sj.samplers.partition(N, blocks=_BLOCKS, importance=[1, 2, 5]),
        of_sets(N, _BLOCKS, [1 / 8, 2 / 8, 5 / 8]),
    ),
    "subsets": (sj.samplers.subsets(N, _SETS, _CHANCES), of_sets(N, _SETS, _CHANCES)),
}


@jax.jit
def _draws(sampler, seeds, steps):
    over_steps = jax.vmap(sampler.draw, (None, 0))
    return jax.vmap(over_steps, (0, None))(jax.vmap(jax.random.key)(seeds), steps)


def draws(sampler, seeds, steps):
    """The real indices and weights, over (seed, step, slot). `steps` is a count or a list."""
    steps = np.arange(steps) if np.ndim(steps) == 0 else steps
    batch = _draws(sampler, np.arange(seeds, dtype=np.uint32), np.asarray(steps, np.int32))
    return np.asarray(batch.indices), np.asarray(batch.weights)


def row_weights(n, indices, weights):
    """The total weight that each batch puts on each row."""
    indices = indices.reshape(-1, indices.shape[-1])
    places = indices + n * np.arange(len(indices))[:, None]
    return np.bincount(places.ravel(), weights.ravel(), n * len(indices)).reshape(-1, n)

"""Real runs, averaged over many seeds, stay under the theorems' bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgdjax as sj
from sgdjax import theory
from sgdjax._pytree import pytree, static

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(100, 3)) * RANDOM.lognormal(sigma=0.5, size=(100, 1))
PROBLEM = sj.problems.logistic(X, X[:, 0] + RANDOM.normal(size=100) > 0, l2=0.5, init=np.ones(3))
CONSTANTS = theory.constants(PROBLEM)


@pytree
class Pairs(sj.samplers.Sampler):
    """A user's own sampler: two uniform rows."""

    n: int = static()
    batch_size = capacity = 2

    def draw(self, key, step):
        rows = jax.random.randint(jax.random.fold_in(key, step), (2,), 0, self.n, jnp.int32)
        return sj.samplers.Batch(rows, jnp.full(2, 0.5))

    def second_moments(self):
        ones = np.ones(self.n)
        return sj.samplers.SecondMoments(0.5, ones / (2 * self.n), 1 - (ones - 1 / self.n) ** 2)


@pytest.mark.parametrize(
    ("sampler", "learning_rate"),
    [
        (sj.samplers.independent(100, 4, importance=theory.importance(CONSTANTS)), "theory"),
        (sj.samplers.partition(100, 8), "switching"),
        (Pairs(100), "switching"),
    ],
)
def test_the_mean_error_stays_under_the_bound(sampler, learning_rate):
    result = sj.sweep(PROBLEM, sampler=sampler, learning_rate=learning_rate, seeds=128, steps=400)
    rule = theory.step_size if learning_rate == "theory" else theory.switching_schedule
    bound = theory.bound(CONSTANTS, sampler, rule(CONSTANTS, sampler), result["step"].values)
    assert np.all(result["squared_distance"].mean("seed") <= bound)
    assert bound[-1] < bound[0] / 5
    cost = result["gradient_evaluations"].isel(record=-1).mean()
    assert cost == pytest.approx(400 * sampler.batch_size, rel=0.02)


def test_the_eigenvalues_of_blocks_are_found_once_for_a_problem(monkeypatch):
    def smoothness(problem, size):
        return theory.expected_smoothness(theory.constants(problem), partition(100, size))

    partition, found = sj.samplers.partition, []
    eigvalsh = np.linalg.eigvalsh
    monkeypatch.setattr(np.linalg, "eigvalsh", lambda A: found.append(A) or eigvalsh(A))
    problems = [sj.problems.ridge(scale * X, X[:, 0], l2=0) for scale in (1, 2)]
    for _ in range(2):
        for scale, size in [(1, 50), (1, 25), (2, 25)]:
            blocks = scale * X.reshape(-1, size, 3)
            expected = np.linalg.norm(blocks, 2, axis=(1, 2)).max() ** 2 / size
            assert smoothness(problems[scale - 1], size) == pytest.approx(expected)
    assert len(found) == 2 + 4 + 4

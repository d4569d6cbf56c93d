"""Step sizes, schedules and bounds."""

import math

import chex
import jax
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax import theory

SINGLE = sj.samplers.single(2)


def given(smoothness, noise=9.0, distance=4.0):
    """Constants with mu = 0.5, and this expected smoothness and noise under `SINGLE`."""
    return theory.constants(
        convex=True,
        strong_convexity=0.5,
        example_smoothness=smoothness,
        gradients=math.sqrt(noise) * np.array([1, -1]),
        initial_squared_distance=distance,
    )


@pytest.mark.parametrize("tolerance", [0.9, 1e-2, 1e-12])
@pytest.mark.parametrize("noise", [0, 0.01, 9])
def test_the_step_size_and_iterations_meet_the_tolerance(tolerance, noise):
    constants = given(5, noise)
    rate = theory.step_size(constants, SINGLE, tolerance)
    steps = theory.iterations(constants, SINGLE, tolerance)
    assert rate == pytest.approx(min(0.1, tolerance * 4 * 0.5 / (4 * noise)) if noise else 0.1)
    assert steps == pytest.approx(math.log((2 if noise else 1) / tolerance) * 2 / rate, 1e-9, 1)
    assert theory.bound(constants, SINGLE, rate, steps) <= 4 * tolerance * (1 + 1e-9)


def test_the_constant_step_bound():
    k = np.array([[0, 1], [10, 1000]])
    expected = 4 * 0.98**k + 2 * 0.04 * 9 / 0.5
    np.testing.assert_allclose(theory.bound(given(5), SINGLE, 0.04, k), expected)
    assert isinstance(theory.bound(given(5), SINGLE, np.float32(0.1), 3), float)


def test_the_switching_schedule_and_its_bound():
    constants = given(5.2)
    schedule = theory.switching_schedule(constants, SINGLE)
    k = np.array([0, 44, 45, 46_341, 2**31 - 1])
    expected = np.where(k <= 44, 1 / 10.4, (2 * k + 1) / ((k + 1.0) ** 2 * 0.5))
    np.testing.assert_allclose(jax.jit(schedule)(k.astype(np.int32)), expected, rtol=1e-6)
    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(schedule)(k.astype(np.int32)), expected, rtol=1e-14)
    late = k[1:].astype(float)
    stated = 8 * 9 / (0.25 * late) + 16 * 11**2 * 4 / (math.e * late) ** 2
    bounds = theory.bound(constants, SINGLE, schedule, k)
    np.testing.assert_allclose(bounds, [theory.bound(constants, SINGLE, 1 / 10.4, 0), *stated])


def test_a_new_schedule_compiles_nothing_in_an_optax_loop():
    @jax.jit
    @chex.assert_max_traces(1)
    def first_update(schedule):
        optimizer = optax.sgd(schedule)
        return optimizer.update(np.float32(1), optimizer.init(0.0))[0]

    for smoothness in 5, 1e12:
        schedule = theory.switching_schedule(given(smoothness), SINGLE)
        assert float(first_update(schedule)) == pytest.approx(-0.5 / smoothness)


@pytest.mark.parametrize("condition", [1, 1.001, 1.06, 1.125, 2, 7.5])
@pytest.mark.parametrize("distance", [1e-6, 1e6])
def test_the_switching_bound_is_never_below_the_one_step_recursion(condition, distance):
    constants = given(0.5 * condition, distance=distance)
    schedule = theory.switching_schedule(constants, SINGLE)
    recursion = [distance]
    for k in range(200):
        rate = 1 / condition if k <= 4 * math.ceil(condition) else 2 * (2 * k + 1) / (k + 1) ** 2
        recursion.append((1 - rate * 0.5) * recursion[-1] + 2 * rate**2 * 9)
    bounds = theory.bound(constants, SINGLE, schedule, np.arange(201))
    assert np.all(recursion <= bounds * (1 + 1e-12))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda c: theory.bound(c, SINGLE, 0.11, 5), r"at most 1/\(2 ES\) = 0.1, but got 0.11"),
        (lambda c: theory.bound(c, SINGLE, -1, 5), "learning_rate must be a positive"),
        (lambda c: theory.bound(c, SINGLE, 0.1, [3, -1]), "none negative"),
        (lambda c: theory.bound(c, SINGLE, optax.constant_schedule(0.1), 5), "this schedule"),
        (
            lambda c: theory.bound(c, SINGLE, theory.switching_schedule(given(1), SINGLE), 5),
            "this schedule",
        ),
        (lambda c: theory.step_size(c, SINGLE, 0), "tolerance must be a positive"),
        (lambda c: theory.step_size(given(5, distance=0), SINGLE, 0.1), "Start elsewhere"),
        (lambda c: theory.step_size(None, SINGLE), r"sj.theory.constants\(problem\)"),
    ],
)
def test_bad_arguments_are_named(use, message):
    with pytest.raises(ValueError, match=message):
        use(given(5))

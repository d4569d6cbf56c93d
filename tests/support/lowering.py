"""Lowers the sweep's loop for devices that this machine need not have."""

import functools

import jax
import numpy as np

import sgdjax as sj
from sgdjax.engine import loop
from sgdjax.engine.factory import MethodFactory
from sgdjax.engine.layout import Layout


def recipe_of(problem, optimizer=sj.optim.sgd, sampler=None, estimator=sj.estimators.minibatch):
    return MethodFactory(sampler or sj.samplers.nice(problem.n, 4), estimator(), None, optimizer)


def lowered(problem, factory, platforms, kernel=None):
    """The StableHLO of the loop over 2 seeds and 3 step sizes."""
    layout = Layout("highest", 2, 3, block=2, stops=1, unroll=1, kernel=kernel)
    rates, seeds = np.float32([0.1, 0.2, 0.3]), np.uint32([0, 1])
    problem, tile = problem.on_device(), loop.Tile(factory, {"learning_rate": rates}, seeds)
    carry = jax.eval_shape(functools.partial(loop.start, layout=layout), problem, tile)
    advance = jax.jit(functools.partial(loop.advance, layout=layout))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    export = jax.export.export(advance, platforms=platforms, disabled_checks=allowed)
    return export(loop.Data(problem), tile, carry, np.int32(0), np.int32([5])).mlir_module()

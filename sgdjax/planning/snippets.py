"""A plan's settings as text."""

from sgdjax.planning.sampling import Sampling
from sgdjax.planning.schedules import DecaySchedule

_IMPORTS = "import jax\nimport jax.numpy as jnp\nimport optax\nimport sgdjax as sj\n\n"
_DECAY = """\
def learning_rate(count):
    t = jnp.maximum(count - {0.hold}, 0)
    return {0.peak} * (1 - {0.taper} * jnp.minimum(t / {0.span}, 1)) / (1 + {0.slope} * t)
"""
_LOOP = """
optimizer = optax.sgd(learning_rate)
{sampler}
steps = {steps:_}

@jax.jit
def train(problem, sampler, key):
    def objective(params, batch):
        losses, _ = problem.losses(params, None, problem.take(batch.indices), key, True)
        return batch.weights @ losses + batch.weights.sum() * problem.regularizer(params)

    def step(count, carry):
        params, state = carry
        grad = jax.grad(objective)(params, sampler.draw(key, count))
        updates, state = optimizer.update(grad, state)
        return optax.apply_updates(params, updates), state

    params, _ = problem.initial(key)
    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]

params = train(problem.on_device(), sampler, jax.random.key(0))
"""


def optax_loop(
    sampling: Sampling, batch_size: int, learning_rate: float | DecaySchedule, steps: int
) -> str:
    """A whole training loop, which leaves its result in `params`."""
    sampler = f"sampler = sj.samplers.{sampling.factory}(problem.n, {batch_size}"
    if sampling.by:
        chosen = f'sj.theory.constants(problem), by="{sampling.by}", mix={sampling.mix}'
        sampler = f"scores = sj.theory.importance({chosen})\n{sampler}, importance=scores"
    rate = _DECAY if callable(learning_rate) else "learning_rate = {0}\n"
    return _IMPORTS + rate.format(learning_rate) + _LOOP.format(sampler=f"{sampler})", steps=steps)


def in_brief(learning_rate: float | DecaySchedule, steps: int) -> str:
    """A step size, or a schedule's first and last."""
    if callable(learning_rate):
        return f"{learning_rate.peak:.3g} to {float(learning_rate(steps - 1)):.3g}"
    return f"{learning_rate:.3g}"

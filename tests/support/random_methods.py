"""Random Optax chains and schedules, with rules that read shapes or compare numbers among them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdjax as sj


def pick(random, choices):
    return list(choices)[random.integers(len(choices))]


def leafwise(function):
    return optax.stateless_with_tree_map(function)


def is_largest(x):
    # Rounded, since XLA's own division is inexact on jax 0.10, and must err alike in all runs.
    sizes = 1 + jnp.round(300 * abs(jax.lax.stop_gradient(x)))
    return sizes / sizes.max() == 1


def row_numbers(g):
    return jnp.arange(1, g.shape[0] + 1, dtype=g.dtype).reshape(-1, *[1] * (g.ndim - 1))


#: Parts that only scale the gradient of a model with one array of parameters.
SCALINGS = {
    "half": optax.scale(0.5),
    "by size": leafwise(lambda g, _: g * 10 / (g.size + 9)),
    "by rows": leafwise(lambda g, _: g / g.shape[0]),
    "by rank": leafwise(lambda g, _: g * g.ndim),
    "by step": optax.scale_by_schedule(lambda step: 1 / (1 + step % 3)),
}
SMOOTH = {
    "centralize": optax.centralize(),
    "decay": optax.add_decayed_weights(0.3),
    "decay of matrices": leafwise(lambda g, w: g + w / 2 if w.ndim > 1 else g + w / 100),
    "by row number": leafwise(lambda g, _: g / row_numbers(g)),
    "less its mean": leafwise(lambda g, _: g - g.mean() / 2),
    "reversed": leafwise(lambda g, _: g + g[::-1] / 4),
    "shifted": leafwise(lambda g, _: g + 0.01),
    "ema": optax.ema(0.7),
}
WITH_CORNERS = {
    "clip": optax.clip(0.05),
    "clip by norm": optax.clip_by_global_norm(0.1),
    "largest only": leafwise(lambda g, _: g * is_largest(g)),
    "half precision": leafwise(lambda g, _: jax.lax.reduce_precision(g, 8, 7)),
    "trust ratio": optax.scale_by_trust_ratio(eps=1e-3),
}
CORES = {
    "sgd": optax.sgd,
    "own sgd": sj.optim.sgd,
    "injected sgd": optax.inject_hyperparams(optax.sgd),
    "nesterov": lambda rate: optax.sgd(rate, 0.8, nesterov=True),
    "own momentum": sj.optim.momentum,
    "adam": lambda rate: optax.adam(rate, eps=1e-3),
    "masked adamw": lambda rate: optax.adamw(
        rate, eps=1e-3, weight_decay=0.5, mask=lambda w: jax.tree.map(lambda x: x.ndim > 1, w)
    ),
    "rmsprop": lambda rate: optax.rmsprop(rate, eps=1e-3),
}


@dataclasses.dataclass
class RandomRule:
    names: list[str]
    is_averaged: bool

    def plain(self, learning_rate):
        parts = [(SCALINGS | SMOOTH | WITH_CORNERS)[name] for name in self.names[:-1]]
        return optax.chain(*parts, CORES[self.names[-1]](learning_rate))

    @property
    def factory(self):
        return sj.optim.averaged(self.plain) if self.is_averaged else self.plain

    @property
    def is_plain_sgd(self):
        return self.names[-1].endswith("sgd") and SCALINGS.keys() >= {*self.names[:-1]}

    @property
    def has_corners(self):
        return not WITH_CORNERS.keys().isdisjoint(self.names)

    def scored(self, path):
        """Where a run is scored, given its start and its iterates along the first axis."""
        if not self.is_averaged:
            return path
        return np.stack([path[0], *(path[1 : step + 1].mean(0) for step in range(1, len(path)))])


def random_rule(random):
    kinds = [pick(random, [SCALINGS, SCALINGS, SMOOTH, WITH_CORNERS]) for _ in range(2)]
    parts = [pick(random, kind) for kind in kinds[: random.integers(3)]]
    core = pick(random, [*CORES, "sgd", "sgd", "own sgd"])
    return RandomRule([*parts, core], is_averaged=random.random() < 0.25)


def warm_up_and_decay(steps):
    return optax.warmup_cosine_decay_schedule(0.0, 1.0, 3, steps)


def in_stages(steps):
    return optax.piecewise_constant_schedule(1.0, {steps // 2: 0.1})


def random_schedule(random):
    return pick(random, [None, None, sj.schedules.inverse_sqrt, warm_up_and_decay, in_stages])

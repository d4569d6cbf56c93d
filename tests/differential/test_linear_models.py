"""`sj.sweep` against a plain loop, on random linear set-ups. A failure prints its set-up.

The loop shares only the samplers' draws and the refresh coin with sgdjax. Its gradients and
estimators are NumPy, and it calls the Optax rule as Optax documents.
"""

import functools

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
import scipy.special

import sgdjax as sj
from sgdjax.problems import storage
from tests.support.random_methods import pick, random_rule, random_schedule

ROWS = 60


def one_hot(y, classes):
    return np.eye(classes)[y]


def hinge(scores, signs):
    slack = np.maximum(1 - signs * scores, 0)
    return slack.sum(1), -signs * (slack > 0)


def huber(scores, y):
    slope = np.clip(scores - y, -1, 1)
    return (slope * (scores - y - slope / 2)).sum(1), slope


def softmax(scores, hot):
    losses = scipy.special.logsumexp(scores, 1) - (scores * hot).sum(1)
    return losses, scipy.special.softmax(scores, 1) - hot


def logistic(scores, signs):
    return np.logaddexp(0, -signs * scores).sum(1), -signs * scipy.special.expit(-signs * scores)


#: For each name and number of classes: the losses and their slopes, given scores and targets.
LOSSES = {
    ("ridge", 0): lambda scores, y: (((scores - y) ** 2).sum(1) / 2, scores - y),
    ("huber", 0): huber,
    ("logistic", 2): logistic,
    ("svm", 2): hinge,
    ("svm", 3): hinge,
    ("softmax", 2): softmax,
    ("softmax", 5): softmax,
}


class LinearModel:
    """A random problem, both as sgdjax's `problem` and in NumPy."""

    def __init__(self, random, form):
        (self.name, classes), width = pick(random, LOSSES), pick(random, [1, 2, 7, 32, 45, 130])
        self.scored = LOSSES[self.name, classes]
        X = random.normal(size=(ROWS, width)) / np.sqrt(width)
        if form != "dense":
            X = random.integers(-2, 3, X.shape) * (random.random(X.shape) < 0.1 + 1 / width) * 1.0
        y = np.arange(ROWS) % classes if classes else X[:, 0] + random.normal(size=ROWS)
        if self.name == "softmax" or classes > 2:
            hot = one_hot(y, classes)
            self.targets = hot if self.name == "softmax" else 2 * hot - 1
        else:
            self.targets = (2.0 * y - 1 if classes else y)[:, None]
        self.l2, self.l1 = pick(random, [0, 0.05]), pick(random, [0, 0, 0.02])
        intercept, weights = pick(random, [False, True]), pick(random, [None, 1 + y.argsort() % 3])
        self.X = np.c_[X, np.ones(ROWS)] if intercept else X
        self.weights = np.ones(ROWS) if weights is None else weights / weights.mean()
        outputs = self.targets.shape[1:] if self.name == "softmax" or classes > 2 else ()
        # A random start keeps the hinge off its corner, where either slope is right.
        self.start = 0.1 * random.normal(size=(self.X.shape[1], *outputs))
        self.is_penalised = np.ones_like(self.start)
        self.is_penalised[width:] = 0
        self.options = dict(l2=self.l2, l1=self.l1, intercept=intercept)
        given = scipy.sparse.csr_array(X) if form == "sparse" else X
        self.problem = getattr(sj.problems, self.name)(
            given, y, sample_weight=weights, init=self.start, **self.options
        )

    def loss(self, w):
        losses, _ = self.scored(self.X @ w.reshape(len(w), -1), self.targets)
        penalty = self.is_penalised * (self.l2 / 2 * w**2 + self.l1 * abs(w))
        return self.weights @ losses / ROWS + penalty.sum()

    def gradients(self, w):
        """Each example's, without the regulariser."""
        _, slopes = self.scored(self.X @ w.reshape(len(w), -1), self.targets)
        return np.einsum("i,id,ic->idc", self.weights, self.X, slopes).reshape(ROWS, *w.shape)


def random_sampler(random):
    size, importance = pick(random, [1, 2, 5, 16, 41]), random.uniform(1, 1.4, ROWS)
    samplers = sj.samplers
    choices = [
        *[functools.partial(samplers.nice, ROWS, size)] * 4,
        *(functools.partial(x, ROWS, size) for x in (samplers.shuffle, samplers.cyclic)),
        *(
            functools.partial(x, ROWS, size, importance=importance)
            for x in (samplers.replacement, samplers.independent, samplers.partition)
        ),
        functools.partial(samplers.growing, ROWS, size, every_steps=6),
        functools.partial(samplers.full, ROWS),
    ]
    return pick(random, choices)()


def plain_loop(model, rule, rate, sampler, estimator, seed, steps):
    """The point at which the run is scored, before each step and after the last."""
    optimizer, key, name = rule.plain(rate), jax.random.key(seed), type(estimator).__name__
    batches = jax.jit(jax.vmap(sampler.draw, (None, 0)))(key, np.arange(steps))
    is_proximal, update = bool(model.l1) and rule.is_plain_sgd, jax.jit(optimizer.update)
    if name in ("Svrg", "Sarah"):
        refreshes = estimator.is_due(key, np.arange(steps), np.uint32(0.2 * 2**31))

    def pull(w):
        return model.is_penalised * (model.l2 * w + (not is_proximal) * model.l1 * np.sign(w))

    w, state = model.start, optimizer.init(model.start)
    path, table, known = [w], np.zeros((ROWS, *w.shape)), 0
    for step, (rows, weights) in enumerate(zip(*np.broadcast_arrays(*batches), strict=True)):
        now = model.gradients(w) + (0 if name == "Saga" else pull(w))
        if name in ("Svrg", "Sarah") and refreshes[step]:
            table, known = now, now.mean(0)
        gradient = np.tensordot(weights, (now - table)[rows], 1) + known
        if name == "Saga":
            gradient += table.mean(0) + pull(w)
            table[rows[weights != 0]] = now[rows[weights != 0]]
        if name == "Sarah":
            table, known = now, gradient
        step_size = -np.ravel(update(np.ones_like(w), state, w)[0])[0]
        change, state = update(gradient, state, w)
        w = w + np.asarray(change)
        if is_proximal:
            w = np.sign(w) * np.maximum(abs(w) - step_size * model.l1 * model.is_penalised, 0)
        path.append(w)
    return rule.scored(np.array(path))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", range(150))
def test_a_sweep_takes_the_steps_of_a_plain_loop(seed, monkeypatch):
    random = np.random.default_rng(seed)
    form = pick(random, ["dense", "int8", "sparse", "sparse"])
    # Real data takes these forms only when it is large.
    monkeypatch.setattr(storage, "_CACHED", 0 if form == "int8" else 10**9)
    monkeypatch.setattr(storage, "_MAX_EXPANDED", 0)
    model, sampler, rule = LinearModel(random, form), random_sampler(random), random_rule(random)
    often = sj.estimators.svrg(0.2), sj.estimators.sarah(0.2)
    estimator = pick(
        random, [*[sj.estimators.minibatch()] * 4, *[sj.estimators.saga()] * 2, *often]
    )
    schedule, steps = random_schedule(random), pick(random, [9, 40])
    rates = np.linspace(0.004, 0.02, pick(random, [1, 3, 9])).tolist()
    options = dict(seeds=pick(random, [1, 2, 5]), layout=pick(random, [None] * 5 + ["accelerator"]))
    # A rule with corners can turn a rounding error into another path.
    dtype = "float64" if rule.has_corners or model.l1 or model.name == "svm" else "float32"
    print(form, model.name, model.start.shape, model.options, sampler.name, sampler.batch_size)
    print(rule.names, estimator, schedule, steps, len(rates), options, dtype)

    result = sj.sweep(
        model.problem,
        optimizer=rule.factory,
        learning_rate=rates,
        schedule=schedule,
        sampler=sampler,
        estimator=estimator,
        steps=steps,
        records=3,
        metrics=["loss"],
        dtype=dtype,
        **options,
    )
    run = result.isel(learning_rate=-1, seed=-1).squeeze()
    with jax.enable_x64(True):
        shape = schedule(steps) if schedule else optax.constant_schedule(1.0)

        def rate(step):
            return rates[-1] * shape(step)

        path = plain_loop(model, rule, rate, sampler, estimator, int(run["seed"]), steps)
    # Samplers hold their weights in float32.
    tolerance = (1e-6 if dtype == "float64" else 2e-4) * np.abs(path).max()
    np.testing.assert_allclose(run["params"].values.ravel(), path[-1].ravel(), atol=tolerance)
    losses = [model.loss(path[step]) for step in run["step"].values]
    np.testing.assert_allclose(run["loss"], losses, rtol=1e-5 if dtype == "float64" else 2e-4)

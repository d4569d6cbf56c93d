"""Small data sets, and plain NumPy versions of the linear models' objectives."""

import numpy as np
from scipy.special import logsumexp

import sgdjax as sj

#: For each model: its factory's name, that factory's options, and its number of classes.
MODELS = {
    "ridge": ("ridge", {}, 0),
    "logistic": ("logistic", {}, 2),
    "softmax": ("softmax", {}, 3),
    "hinge": ("svm", {}, 2),
    "squared hinge": ("svm", {"squared": True}, 2),
    "hinge, 3 classes": ("svm", {}, 3),
    "squared hinge, 3 classes": ("svm", {"squared": True}, 3),
}


def data(model, seed=0, n=60, d=5):
    """Features, and targets that overlap enough for a finite optimum. Classes count from 0."""
    random = np.random.default_rng(seed)
    classes = MODELS[model][2]
    X = random.normal(size=(n, d)) + 0.3
    scores = X @ random.normal(size=(d, max(classes, 1))) / np.sqrt(d)
    scores += 1.5 * random.normal(size=scores.shape)
    return X, scores.argmax(1) if classes else scores[:, 0] + 2


def build(model, X, y, **options):
    factory, fixed, _ = MODELS[model]
    return getattr(sj.problems, factory)(X, y, **fixed, **options)


def objective(model, X, y, params, *, l2, l1=0, intercept=False, sample_weight=None):
    w, b = (params[:-1], params[-1]) if intercept else (params, 0)
    scores = (X @ w + b).reshape(len(y), -1)
    signs = 2 * (y[:, None] == (np.arange(3) if scores.shape[1] == 3 else 1)) - 1
    if model == "ridge":
        losses = (scores[:, 0] - y) ** 2 / 2
    elif model == "logistic":
        losses = np.logaddexp(0, -signs * scores)[:, 0]
    elif model == "softmax":
        losses = logsumexp(scores, 1) - scores[np.arange(len(y)), y]
    else:
        losses = (np.maximum(0, 1 - signs * scores) ** (2 if "squared" in model else 1)).sum(1)
    return np.average(losses, weights=sample_weight) + l2 / 2 * np.sum(w**2) + l1 * np.abs(w).sum()

"""Made-up results of `sj.tune` whose critical batch size and work to a target are known."""

import json

import numpy as np
import xarray as xr

N, TARGET = 10_000, 0.01
SIZES = (1, 4, 16, 64, 256, 1024, 4096)
FACTORY = json.dumps(["sj.optim.sgd", {}])


def tuned(*, fewest=50, critical=64, sizes=SIZES, seeds=16, noise=0.02, random=0, **changes):
    """Seeds that reach `TARGET` in about `fewest * (1 + critical / batch_size)` steps.

    `steps=` gives other steps, `outcome=` another outcome, and `passes=` a fixed length with no
    target. Other keywords become attrs.
    """
    sizes, random = np.array(sizes), np.random.default_rng(random)
    needed = np.array(changes.pop("steps", fewest * (1 + critical / sizes)), float)
    passes, outcome = changes.pop("passes", None), changes.pop("outcome", "tuned")
    luck = random.lognormal(0, noise, (len(sizes), seeds, 1))
    # As in sj.tune, runs end soon after their mean reaches the target.
    shares = np.geomspace(0.1, 10, 500)
    crossing = shares[((TARGET ** (shares * luck)).mean(axis=1) <= TARGET).argmax(axis=1)]
    last = 1.1 * crossing * needed if passes is None else passes * N / sizes
    step = np.ceil(last[:, None] * np.append(0, 1.05 ** np.arange(-60, 1))).astype(int)
    values = TARGET ** (step[:, None] / needed[:, None, None] * luck)
    dims = ("batch_size", "seed", "record")
    attrs = {"format_version": 2, "optimizer": "sgd", "n": N, "data_fingerprint": "a"}
    attrs |= {"factory": FACTORY, "tuned": '["learning_rate"]', "tuned_metric": "suboptimality"}
    attrs |= {"target": TARGET} if passes is None else {}
    return xr.Dataset(
        {
            "suboptimality": (dims, values),
            "gradient_evaluations": (dims, (step * sizes[:, None])[:, None] + 0 * values),
            "diverged": (dims[:2], np.zeros(values.shape[:2], bool)),
            "outcome": ("batch_size", [outcome] * len(sizes)),
        },
        {
            "batch_size": sizes,
            "learning_rate": ("batch_size", (sizes / (sizes + critical)).round(5)),
            "seed": np.arange(seeds),
            "record": np.arange(step.shape[1]),
            "step": (dims[::2], step),
            "epoch": (dims[::2], step * sizes[:, None] / N),
        },
        attrs | changes,
    )


def diverged(result):
    """The same runs, overflowing at their first step."""
    values = result["suboptimality"].where(result["record"] == 0, np.inf)
    outcome = xr.full_like(result["outcome"], "diverged", dtype=object)
    return result.assign(suboptimality=values, diverged=~result["diverged"], outcome=outcome)

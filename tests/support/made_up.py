"""Results built by hand, whose right summaries can be worked out on paper."""

import itertools

import numpy as np
import xarray as xr

N = 100


def from_values(values, *, batch_size=1, learning_rate=0.1, metric="suboptimality", **others):
    """A result with these values over (swept settings..., seed, record) and an epoch a record.

    Keywords that hold lists are dimensions, in the order of the arguments.
    """
    attrs = others.pop("attrs", {})
    settings = {"batch_size": batch_size, "learning_rate": learning_rate, **others}
    settings = {name: value for name, value in settings.items() if value is not None}
    dims = [name for name, value in settings.items() if isinstance(value, list)]
    values = np.asarray(values, float)
    seeds, records = values.shape[-2:]
    result = xr.Dataset(
        {metric: ((*dims, "seed", "record"), values)},
        {**settings, "seed": np.arange(seeds), "record": np.arange(records)},
        {"format_version": 2, "optimizer": "sgd", "n": N, "data_fingerprint": "a"} | attrs,
    )
    step = (N // result["batch_size"] * result["record"]).variable
    result = result.assign_coords(step=step, epoch=step * result["batch_size"].variable / N)
    work = (result["epoch"] * N).variable.set_dims(result[metric].sizes)
    return result.assign(gradient_evaluations=work, diverged=np.isinf(result[metric]).any("record"))


def lifelike(*, batch_size=1, learning_rate=0.1, seeds=4, records=10, **others):
    """Runs that fall to a noise floor, and diverge from the second record at a step size over 1."""
    settings = {"batch_size": batch_size, "learning_rate": learning_rate, **others}
    settings.pop("attrs", None)
    swept = {name: value for name, value in settings.items() if isinstance(value, list)}
    random = np.random.default_rng(0)
    values = []
    for point in itertools.product(*swept.values()):
        chosen = settings | dict(zip(swept, point, strict=True))
        size, rate = chosen["batch_size"], chosen["learning_rate"] or 0.1
        descent = np.exp(-rate * np.arange(records + 1) * N / size)
        runs = descent + (1 - descent) * rate / size * random.lognormal(
            0, 0.3, (seeds, records + 1)
        )
        runs[:, 2:] = np.inf if rate > 1 else runs[:, 2:]
        values.append(runs)
    shape = (*map(len, swept.values()), seeds, records + 1)
    return from_values(
        np.reshape(values, shape), batch_size=batch_size, learning_rate=learning_rate, **others
    )


def comparison(**methods):
    return xr.DataTree.from_dict(methods)


GRID = {"batch_size": [1, 10, 50], "learning_rate": [0.01, 0.1, 0.5, 3.0]}

#: Every shape of result that tables and plots must take.
SHAPES = {
    "grid": lambda: lifelike(**GRID),
    "no axes, one seed": lambda: lifelike(seeds=1),
    "built optimizer": lambda: lifelike(batch_size=[1, 10], learning_rate=None),
    "hyperparameters": lambda: lifelike(learning_rate=[0.1, 3.0], nesterov=[False, True], eps=0.1),
    "all diverged": lambda: lifelike(batch_size=[1, 10], learning_rate=[2.0, 3.0]),
    "one seed selected": lambda: lifelike(**GRID).sel(seed=2, batch_size=10),
    "averaged over seeds": lambda: lifelike(**GRID).mean("seed"),
    "one record selected": lambda: lifelike(**GRID).isel(record=-1),
    "comparison": lambda: comparison(
        sgd=lifelike(**GRID),
        lbfgs=lifelike(batch_size=100, learning_rate=None, seeds=1),
        wild=lifelike(learning_rate=5.0, kind=["a", "b"]),
    ),
    "data sets": lambda: {
        "first": comparison(sgd=lifelike(), adam=lifelike(learning_rate=[0.01, 0.2])),
        "second": comparison(sgd=lifelike(batch_size=10), adam=lifelike(batch_size=10)),
    },
}

"""Trains the MLP and the CNN of MNIST-1D: `python -m scripts.benchmarks.mnist_1d`.

The data and the architectures are those of https://github.com/greydanus/mnist1d. Its package makes
the data offline: `pip install mnist1d`.
"""

import functools

import flax.linen as nn
import jax
from mnist1d.data import get_dataset_args, make_dataset

import sgdjax as sj

# The law of PyTorch's first weights, which the authors' networks start from.
_START = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_dense = functools.partial(nn.Dense, kernel_init=_START)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(_dense(100)(x))
        return _dense(10)(x + nn.relu(_dense(100)(x)))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[..., None]
        for width in 5, 3, 3:
            x = nn.relu(nn.Conv(25, (width,), strides=2, padding=1, kernel_init=_START)(x))
        return _dense(10)(x.reshape(len(x), -1))


def main() -> None:
    data = make_dataset(get_dataset_args())
    for module in MLP(), CNN():
        problem = sj.problems.from_module(module, data["x"], data["y"])
        result = sj.sweep(
            problem,
            optimizer=sj.optim.adam,
            sampler=sj.samplers.shuffle,
            batch_size=100,
            learning_rate=1e-2,
            seeds=8,
            steps=6000,
            records=24,
            test=problem.held_out(data["x_test"], data["y_test"]),
            metrics=["test_accuracy"],
        )
        accuracy = result["test_accuracy"].values
        for name, values in {"final": accuracy[:, -1], "best": accuracy.max(axis=1)}.items():
            print(
                f"{problem.name}, {result.sizes['parameter']:,} parameters, {name} test accuracy: "
                f"{values.mean():.1%} ({values.min():.1%} to {values.max():.1%})"
            )


if __name__ == "__main__":
    main()

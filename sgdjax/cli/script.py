"""`train.py`: a tuning's winner as a script, from the user's raw file to the held-out score."""

from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np
from scipy import sparse

from sgdjax._text import counted
from sgdjax.cli.data import Loaded
from sgdjax.cli.methods import Variant, sampler_settings
from sgdjax.cli.options import MethodOptions, ProblemOptions
from sgdjax.results.goals import Goal
from sgdjax.results.judging import Entry
from sgdjax.tuning.verdict_code import optimizer_code, settings_of
from sgdjax.tuning.verdict_table import number

_PLAIN_SAMPLERS = ("nice", "shuffle", "full")


def written(
    winner: Entry, variant: Variant, method: MethodOptions, model: ProblemOptions, loaded: Loaded
) -> str:
    """The script. A method that a plain Optax loop cannot repeat is run by sgdjax."""
    problem, preparation, result = loaded.problem, loaded.preparation, winner.curve.sweep.result
    code, is_sparse = optimizer_code(winner), sparse.issparse(loaded.data.X)
    usage = code and code.usage
    is_plain = variant.estimator == "minibatch" and variant.sampler in _PLAIN_SAMPLERS
    is_plain = is_plain and not is_sparse and usage is not None and not usage.is_schedule_free
    loss, settings = problem.prediction_loss, dict(winner.curve.settings)
    l2 = settings.pop("l2") if settings_of(winner, "problem") else problem.l2
    params, _ = jax.eval_shape(lambda: problem.initial(jax.random.key(0)))
    values = {
        "reading": _reading(*preparation.reader),
        "prepared": preparation,
        "is_sparse": is_sparse,
        "has_test": loaded.test is not None,
        "is_float64": result.attrs["dtype"] == "float64",
        "loss": loss.name,
        "is_classifier": bool(problem.classes),
        "classes": len(problem.classes or ()) if loss.multiclass else 0,
        "l2": 0.0 if l2 is None else float(np.max(l2)),
        "shapes": preparation.network and [layer["weight"].shape for layer in params],
        "model": model,
        "input_axes": loaded.data.X.ndim - 1,
        "code": code if is_plain else None,
        "is_proximal": result.attrs["step_kind"] == "proximal",
        "variant": variant,
        "sampler_settings": sampler_settings(variant),
        "importance_mix": method.importance_mix,
        "settings": settings,
        "arguments": _arguments(settings, variant),
        "steps": int(winner.curve.step[-1]) if winner.curve.is_scheduled else winner.steps,
        "stops_early_on": result.attrs.get("early_stopping") and winner.curve.metric,
        "records": len(winner.curve.step) - 1,
        "optimal_loss": result.attrs.get("optimal_loss"),
        "promise": _promise(winner),
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sgdjax.cli", "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["repr"] = repr
    return environment.get_template("train.py.jinja").render(values)


def _reading(function: str, name: str, arguments: dict[str, Any]) -> str:
    """The call, with whole paths. The user's text is only ever a Python literal."""
    test = arguments.get("test")
    if isinstance(test, str):
        test = str(Path(test).absolute()) if Path(test).exists() else float(test)
        arguments = arguments | {"test": test}
    source = str(Path(name).absolute()) if function == "load" else name
    listed = ", ".join([repr(source), *(f"{key}={value!r}" for key, value in arguments.items())])
    return f"sj.datasets.{function}({listed})"


def _arguments(settings: dict[str, Any], variant: Variant) -> dict[str, Any]:
    """The winning settings, as `sj.sweep` takes them."""
    arguments = {x: settings[x] for x in ("batch_size", "learning_rate") if x in settings}
    hyperparameters = {x: y for x, y in settings.items() if x not in arguments}
    if isinstance(variant.learning_rate, str):
        arguments["learning_rate"] = variant.learning_rate
    return arguments | ({"hyperparameters": hyperparameters} if hyperparameters else {})


def _promise(winner: Entry) -> str:
    """The means over the tuning's seeds of what the script prints."""
    curve, promised = winner.curve, []
    if "loss" in curve.sweep.result:
        promised.append(f"a training loss of {curve.in_metric(Goal.on('loss')).final:.6g}")
    if held_out := winner.held_out:
        promised.append(f"a held-out {held_out.name} of {number(*held_out)}")
    return (
        f"On {counted(len(curve.seeds), 'seed')}, the tuning's mean was {' and '.join(promised)}."
    )

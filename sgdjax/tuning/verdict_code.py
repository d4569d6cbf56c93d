"""The Python under a verdict, which builds the winner's optimizer."""

import re
from typing import Any, NamedTuple

from sgdjax._text import printable
from sgdjax.optim import export
from sgdjax.results.judging import Entry

_UNKNOWN = "# The result does not hold all of this optimizer. Build it as you did for the runs."
_NO_LOOP = "# A plain Optax loop cannot repeat these runs. Run this method with sj.method."


class OptimizerCode(NamedTuple):
    """Python that defines `optimizer`, and before it any `schedule`."""

    imports: list[str]
    lines: str
    usage: export.Usage | None


def settings_of(entry: Entry, part: str) -> dict[str, Any]:
    """The hyperparameters of the "optimizer", the "schedule", the "estimator" or the "problem"."""
    own = entry.curve.settings.items()
    return {x: y for x, y in own if x != "batch_size" and entry.curve.owner(x) == part}


def has_schedule(entry: Entry) -> bool:
    """Whether one was given beside the optimizer, and not built into it."""
    attrs = entry.curve.sweep.result.attrs
    return bool(attrs.get("schedule")) or attrs.get("step_size_rule") in ("schedule", "switching")


def optimizer_code(entry: Entry) -> OptimizerCode | None:
    """None if the result does not hold enough."""
    attrs, settings = entry.curve.sweep.result.attrs, settings_of(entry, "optimizer")
    factory, shape, lines = attrs.get("factory"), attrs.get("schedule", ""), []
    # A result keeps only the name of a setting that is not a number.
    is_named = any(isinstance(value, str) for value in entry.curve.settings.values())
    is_shaped = bool(shape) and "learning_rate" in settings
    if not factory or is_named or (has_schedule(entry) and not is_shaped):
        return None
    if is_shaped:
        steps, own = int(entry.curve.step[-1]), settings_of(entry, "schedule")
        schedule = export.schedule_source(shape, own, steps, settings["learning_rate"])
        lines.append(f"schedule = {schedule}")
        settings["learning_rate"] = export.Code("schedule")
    imports, call = export.source(factory, settings)
    remark = "  # Your own function. Step with it as sj.method does." if not imports else ""
    lines.append(f"optimizer = {call}{remark}")
    needed = ["import optax" if is_shaped else "", imports]
    return OptimizerCode([*filter(None, needed)], "\n".join(lines), export.usage(factory, settings))


def optax_lines(winner: Entry) -> str:
    """The code, or a comment on why there is none."""
    attrs = winner.curve.sweep.result.attrs
    if attrs.get("estimator", "minibatch") != "minibatch":
        return printable(f"# Optax has no {attrs['estimator']} estimator. Run it with sj.method.")
    if kind := re.search("proximal|projected", attrs.get("step_kind", "")):
        return f"# Optax alone takes no {kind[0]} steps. Run this method with sj.method."
    if (code := optimizer_code(winner)) is None or code.usage is None:
        return _NO_LOOP if code else _UNKNOWN
    step, sampler = code.usage.functions, attrs.get("sampler", "nice")
    imports = dict.fromkeys([*(["import jax", "import optax"] if step else []), *code.imports])
    drawn = "" if sampler in ("nice", "full") else f" (sampler: {printable(sampler)})"
    remark = f"The loss is the batch's mean{drawn}, plus any regulariser."
    size = f"batch_size = {winner.batch_size!r}  # {remark}"
    return "\n\n".join(filter(None, ["\n".join(imports), f"{size}\n{code.lines}", step]))

"""The verdict's sentences on how the winner does on new data."""

import math

from scipy.special import stdtrit

from sgdjax._text import counted
from sgdjax.results.goals import Goal
from sgdjax.results.judging import Entry, HeldOut
from sgdjax.tuning.verdict_table import number

#: A 95% interval reaches so many standard errors.
_Z = 1.96
#: A change is slight if it is within this share of the held-out score's margin.
_SLIGHT = 0.25
#: A model overfits if its held-out loss is surely so many times its training loss; or if its
#: validation loss ends so many times its best.
_OVER_TRAINING, _OVER_BEST = 1.5, 1.1


def on_held_out(winner: Entry) -> list[str]:
    """Its score with its uncertainty over the rows, beside those that `sj.tune` recorded for it."""
    held_out = winner.held_out
    if held_out is None or not math.isfinite(held_out.value):
        return _on_overfitting(winner)
    name, value = held_out
    said = f"Its held-out {'RMSE (typical error)' if name == 'RMSE' else name} is "
    low, high = _interval(winner, held_out)
    if math.isnan(low):
        is_said = winner.curve.metric == f"test_{name.lower()}"
        return [] if is_said else [f"{said}then {number(name, value)}.", *_on_overfitting(winner)]
    rows = counted(int(winner.recorded("test_rows")), "row")
    said += f"{number(name, value)} ({number(name, low)} to {number(name, high)} on {rows})"

    trivial, optimum = (_score(winner, model, name) for model in ("trivial", "optimum"))
    guess = "the commonest class" if name == "accuracy" else "a constant"
    others = {f"for {guess}": trivial, "at the exact optimum": optimum}
    known = [f"{number(name, x)} {what}" for what, x in others.items() if not math.isnan(x)]
    sentences = [f"{said}, against {' and '.join(known)}." if known else f"{said}."]
    if trivial >= low if name == "accuracy" else trivial <= high:
        sentences.append(f"So the model is not clearly better than {guess}.")
    if abs(optimum - value) <= _SLIGHT * (high - low) / 2:
        sentences.append("More optimisation would barely change that.")
    return sentences + _on_overfitting(winner)


def _on_overfitting(winner: Entry) -> list[str]:
    curve = winner.curve
    if curve.sweep.result.attrs.get("early_stopping") and curve.metric == "validation_loss":
        last = curve.read(curve.metric)[:, curve.end].mean()
        if last > _OVER_BEST * curve.final > 0:
            return [f"Run to its end it overfits, to a validation loss of {number('loss', last)}."]
    if not {"loss", "test_loss"} <= curve.sweep.result.keys():
        return []
    trained, tested = (curve.in_metric(Goal.on(x)).final for x in ("loss", "test_loss"))
    # The training loss includes any regulariser, which only makes this harder to meet.
    is_sure = tested - _loss_margin(winner) > _OVER_TRAINING * trained >= 0
    guessed = winner.recorded("trivial_test_loss")
    if not (is_sure or tested > guessed > _OVER_TRAINING * trained):
        return []
    guess = f", and {number('loss', guessed)} for guessing" if tested > guessed else ""
    return [
        f"It overfits: its loss is {number('loss', tested)} on the held-out rows, against "
        f"{number('loss', trained)} in training{guess}."
    ]


def _interval(winner: Entry, held_out: HeldOut) -> tuple[float, float]:
    """Where the score on endless new rows lies, with 95% confidence. NaN if that is not known."""
    name, value = held_out
    if name == "accuracy":
        # Wilson's interval, which also holds near 100%.
        share = _Z**2 / winner.recorded("effective_test_rows")
        half = math.sqrt(max(value * (1 - value), 0) * share + share**2 / 4)
        return (value + share / 2 - half) / (1 + share), (value + share / 2 + half) / (1 + share)
    margin = _loss_margin(winner)
    if name == "loss":
        return value - margin, value + margin
    if "test_rmse" in winner.curve.sweep.result or not 0 < value + margin < math.inf:
        return math.nan, math.nan
    # The loss is half the squared error. Its mean is skewed upwards, so the interval is a ratio.
    factor = math.exp(min(margin / value**2, 100))
    return value / factor, value * factor


def _loss_margin(winner: Entry) -> float:
    rows = winner.recorded("test_rows")
    error = winner.recorded("test_loss_deviation") / math.sqrt(rows)
    return float(stdtrit(rows - 1, 0.975) * error)  # Student's t, since the rows may be few.


def _score(winner: Entry, model: str, name: str) -> float:
    if name == "RMSE":
        return math.sqrt(2 * winner.recorded(f"{model}_test_loss"))
    return winner.recorded(f"{model}_test_{name}")

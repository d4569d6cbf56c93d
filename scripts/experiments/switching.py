"""Claim: switching to a falling step size reaches a higher accuracy than a constant one."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

import sgdjax as sj
from scripts.experiments import measuring, setups
from sgdjax.theory import Constants


def on_convex_losses(data: Path | None) -> measuring.Outcome:
    problems = {
        "ridge, synthetic": setups.gaussian("ridge", 1000, 400),
        "logistic, synthetic": setups.gaussian("logistic", 2000, 100),
    }
    if data:
        problems["ridge, abalone"] = setups.from_file("ridge", data / "abalone_scale")
        problems["logistic, a1a"] = setups.from_file("logistic", data / "a1a")
    figure, axes = measuring.panels(len(problems) // 2, 2)
    rows = [
        compare(name, sj.theory.constants(problem), ax)
        for (name, problem), ax in zip(problems.items(), axes.flat, strict=True)
    ]
    return figure, [rows]


def compare(name: str, constants: Constants, ax: Axes) -> dict[str, Any]:
    """Both rules at batch size 1, until ten times the switch and for at least 100 epochs."""
    n, sampler = constants.n, sj.samplers.single(constants.n)
    schedule = sj.theory.switching_schedule(constants, sampler)
    steps = int(max(10 * schedule.switch_step, 100 * n))
    constant = measuring.run(constants, sampler, schedule.initial, steps)
    switching = measuring.run(constants, sampler, schedule, steps)
    constant.draw(ax, "constant", n)
    switching.draw(ax, "switching", n)
    ax.axvline(schedule.switch_step / n, color="0.7", linewidth=0.8)
    ax.set_title(name)
    return {
        "problem": name,
        "epochs": steps / n,
        "switch at epoch": schedule.switch_step / n,
        "constant": constant.mean[-1],
        "switching": switching.mean[-1],
        "switching wins": bool(switching.mean[-1] < constant.mean[-1]),
        "under the bounds": constant.obeys_bound and switching.obeys_bound,
    }

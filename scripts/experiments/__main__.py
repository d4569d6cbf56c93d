"""Redraws the experiments of Gower et al. (2019), and says for each claim whether it held."""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt

from scripts.experiments import assumptions, batch_sizes, importance, noise, switching

EXPERIMENTS = {
    "switching": switching.on_convex_losses,
    "batch-size": batch_sizes.on_convex_losses,
    "pca": batch_sizes.on_pca,
    "noise": noise.run,
    "importance": importance.run,
    "assumptions": assumptions.run,
}
FILES = "abalone_scale", "a1a", "w8a", "australian"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.experiments", description=__doc__)
    parser.add_argument("--data", type=Path, help=f"a folder that holds {', '.join(FILES)}")
    parser.add_argument("--out", type=Path, default=Path("out/experiments"), help="for figures")
    parser.add_argument("--only", choices=EXPERIMENTS, nargs="+", default=list(EXPERIMENTS))
    options = parser.parse_args(arguments)
    if options.data and (missing := [f for f in FILES if not (options.data / f).is_file()]):
        parser.error(f"{options.data} lacks {', '.join(missing)}. Add them, or leave out --data.")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        figure, tables = EXPERIMENTS[name](options.data)
        figure.savefig(options.out / f"{name}.png", dpi=75)
        plt.close(figure)
        print(f"## {name}", *map(markdown, tables), sep="\n\n", end="\n\n", flush=True)


def markdown(rows: list[dict[str, object]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, bool):
            return "yes" if value else "**no**"
        if isinstance(value, float):
            return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"
        return f"{value:,}" if isinstance(value, int) else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # Late 1/k steps round away in float32.
    main()

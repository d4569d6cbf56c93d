"""Users' text and numbers in Markdown and LaTeX."""

import math
import re
from collections.abc import Callable

# Other brackets stay bare: notebooks would typeset an escaped pair as mathematics.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|$&~]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])")
_MATHEMATICS = re.compile(r"((?<!\\)\$[^$]+(?<!\\)\$)")
_NUMBER = re.compile(r"(≤ )?(-?\d+\.?(\d*))(?:e([+-]\d+))?")
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho "
    "varsigma sigma tau upsilon varphi chi psi omega"
)
# LaTeX's own syntax, and the symbols that its default font misprints or rejects.
_LATEX_SYMBOLS = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "≤": r"$\le$", "≥": r"$\ge$", "√": r"$\surd$"}
    | {chr(0x3B1 + index): f"$\\{name}$" for index, name in enumerate(_GREEK.split())}
)


def markdown(text: str, has_math: bool = False) -> str:
    """`text` as it is, but for what lies between dollar signs if it `has_math`."""

    def in_cell(mathematics: str) -> str:
        return mathematics.replace(r"\|", r"\Vert ").replace("|", r"\vert ")

    return _escaped(text, lambda part: _MARKDOWN_SYNTAX.sub(r"\\\g<0>", part), in_cell, has_math)


def latex(text: str, has_math: bool = False) -> str:
    """`text` as it is, but for what lies between dollar signs if it `has_math`."""
    text = _escaped(text, lambda part: part.translate(_LATEX_SYMBOLS), str, has_math)
    # After a line break, a leading bracket or star would be read as an argument.
    return re.sub(r"^[\[*]", r"{\g<0>}", text)


def latex_number(text: str, low: float, high: float) -> tuple[str, str]:
    """A rounded number, and an interval with the same decimals, in units of its power of ten."""
    if not (match := _NUMBER.fullmatch(text)):
        return latex(text), ""
    at_most, digits, decimals, exponent = match.groups()
    power = f"{{\\cdot}}10^{{{int(exponent)}}}" if exponent else ""

    def end(value: float) -> str:
        if math.isinf(value):
            return r"-\infty" if value < 0 else r"\infty"
        return f"{value / 10.0 ** int(exponent or 0):.{len(decimals)}f}" if value else "0"

    interval = "" if math.isnan(low) else f"$[{end(low)}, {end(high)}]$"
    return (r"${\le}\," if at_most else "$") + f"{digits}{power}$", interval


def _escaped(
    text: str, in_text: Callable[[str], str], in_math: Callable[[str], str], has_math: bool
) -> str:
    parts = _MATHEMATICS.split(text) if has_math else [text]
    return "".join((in_text, in_math)[index % 2](part) for index, part in enumerate(parts))

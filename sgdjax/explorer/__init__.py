"""The playground: one web page on which optimizers race from wherever the reader clicks."""

from sgdjax.explorer.api import playground
from sgdjax.explorer.page import Playground

__all__ = ["Playground", "playground"]

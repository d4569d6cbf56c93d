"""Which of a sweep's programs must run one at a time."""

import contextlib
import dataclasses
import threading
import weakref
from typing import Any

from jax.extend.core import jaxprs_in_params

_LAPACK_PRIMITIVES = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}
_calls_lapack: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Turns:
    """Keeps two kinds of program from running side by side, where they could wait for ever.

    Those that span devices must reach them all in one order. And on a CPU, a batch of matrices
    blocks one of XLA's threads until the others have factorised it, so all can be blocked at once.
    """

    platform: str
    devices: int
    _running: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    _tracing: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    _runs_alone: dict[Any, bool] = dataclasses.field(default_factory=dict)

    def of(self, program: Any, *arguments: Any) -> contextlib.AbstractContextManager[Any]:
        """Waits for the turn of a jitted program, if it needs one."""
        if self.devices == 1 and self.platform == "cpu" and program not in self._runs_alone:
            with self._tracing:
                self._runs_alone[program] = _factorises(program.trace(*arguments).jaxpr.jaxpr)
        is_alone = self.devices > 1 or self._runs_alone.get(program)
        return self._running if is_alone else contextlib.nullcontext()


def _factorises(jaxpr: Any) -> bool:
    if jaxpr not in _calls_lapack:
        _calls_lapack[jaxpr] = any(
            equation.primitive.name in _LAPACK_PRIMITIVES
            or any(map(_factorises, jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )
    return _calls_lapack[jaxpr]

"""Compiling with options for XLA, the compiler behind JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jaxlib

from sgdjax._traces.freshness import afresh, is_library_code

#: jaxlib 0.10.2 gives wrong sums on a CPU when it fuses them with a matrix product
#: (https://github.com/jax-ml/jax/issues/39103). This hands its library the products alone.
WORKAROUNDS: dict[str, Any] = (
    {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    if jaxlib.__version__ == "0.10.2"
    else {}
)

# Passes that a CPU program may be faster without. XLA ignores a name that it does not know.
#: Hands products and sums to a library, which is slow on short ones and stops loops from fusing.
LIBRARY_CALLS = "dot-library-rewriter"
#: Sums a row as a tree of scalars, without SIMD.
TREE_REDUCTIONS = "tree_reduction_rewriter"


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with the `WORKAROUNDS`. JAX does not let it be called from inside another jit."""
    return jax.jit(function, compiler_options=WORKAROUNDS or None, **options)


def jit_for(code: Any, function: Callable[..., Any], *static: str) -> Any:
    """`jit(function)`, for arguments that hold `code`, such as a problem.

    `jax.jit` knows a user's function by its identity, and would keep the old value of a variable
    that it reads. So unless all of `code` is the library's, this compiles anew.
    """
    if is_library_code(code):
        return _lasting_jit(function, static)

    @functools.wraps(function)
    def fresh(*given: Any, **named: Any) -> Any:
        with afresh(code):
            return function(*given, **named)

    return jit(fresh, static_argnames=static)


@functools.cache
def _lasting_jit(function: Callable[..., Any], static: tuple[str, ...]) -> Any:
    return jit(function, static_argnames=static)


def cpu_options(is_serial: bool, skipped_passes: tuple[str, ...]) -> dict[str, Any]:
    """The options of a CPU program. Each operation of a serial one keeps to one core."""
    # XLA uses half of each AVX-512 register unless asked.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if is_serial:
        options["xla_cpu_multi_thread_eigen"] = False
        skipped_passes += ("cpu-parallel-task-assigner",)
    if skipped_passes:
        options["xla_disable_hlo_passes"] = ",".join(skipped_passes)
    return options


def compiled(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    """Compiles with the `WORKAROUNDS` and those of `options` that this XLA accepts."""
    try:
        return lowered.compile(WORKAROUNDS | options)
    except jax.errors.JaxRuntimeError:
        accepted = {name: value for name, value in options.items() if _is_accepted(name, value)}
        if accepted == options:
            raise
        return lowered.compile(WORKAROUNDS | accepted)


@functools.cache
def _is_accepted(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True

"""Compiling with options for XLA, the compiler behind JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jaxlib

from sgdjax._traces.fingerprints import trace_fingerprint
from sgdjax._traces.freshness import afresh, is_library_code, jax_settings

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
#: Moves what a loop does not change in front of it, as many small kernels that each need compiling.
HOISTING = "while-loop-invariant-code-motion"


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with the `WORKAROUNDS`. JAX does not let it be called from inside another jit."""
    return jax.jit(function, compiler_options=WORKAROUNDS or None, **options)


def jit_for(code: Any, function: Callable[..., Any], *static: str) -> Any:
    """`jit(function)`, for arguments that hold `code`, such as a problem.

    `jax.jit` knows a user's function by its identity, and would keep the old value of a variable
    that it reads. So unless all of `code` is the library's, the function that this returns traces
    it anew, and shares a program only with an equal trace. Pass `static` arguments by name.
    """
    if is_library_code(code):
        return _lasting_jit(function, static)
    programs: dict[Any, jax.stages.Compiled] = {}

    def call(*given: Any, **named: Any) -> Any:
        fixed = {name: named.pop(name) for name in static if name in named}
        leaves, structure = jax.tree.flatten((given, named))

        def of_leaves(leaves: list[Any]) -> Any:
            given, named = jax.tree.unflatten(structure, leaves)
            return function(*given, **named, **fixed)

        types = structure, *map(jax.typeof, leaves), *fixed.values()
        if types not in programs:
            slot = _recent_program(function, trace_fingerprint(of_leaves, leaves), jax_settings())
            if not slot:
                # Only the executable is kept. While a float64 trace lives, jax 0.10 hands its
                # copies of the loss's arrays to float32 traces, which then fail.
                with afresh(code):
                    slot.append(compiled(jax.jit(of_leaves).lower(leaves), {}))
            programs[types] = slot[0]
        return programs[types](leaves)

    return call


@functools.lru_cache(maxsize=8)  # A program keeps alive whatever its loss closes over.
def _recent_program(*key: Any) -> list[jax.stages.Compiled]:
    return []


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

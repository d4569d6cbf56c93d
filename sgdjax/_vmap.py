"""Control flow that stays real under `vmap`."""

import jax


@jax.custom_batching.custom_vmap
def largest_under_vmap(value: jax.Array) -> jax.Array:
    """`value`, or its maximum over all mapped axes.

    A branch on a value that differs between mapped runs computes both sides, and a loop whose
    length differs copies its whole carry at every turn.
    """
    return value


largest_under_vmap.def_vmap(lambda _, __, values: (largest_under_vmap(values.max(0)), False))

import jax

import sgdjax as sj


def test_jit_can_tell_classes_with_like_fields_apart():
    nice, shuffle = sj.samplers.nice(4, 4), sj.samplers.shuffle(4, 4)
    assert jax.tree.structure(nice) != jax.tree.structure(shuffle)

import functools

import optax
import pytest

from sgdjax import optim


def test_a_name_gives_the_very_factory():
    names = "adam", "optax.adam", "optax.nadam", "optax.contrib.muon"
    expected = optim.adam, optax.adam, optax.nadam, optax.contrib.muon
    assert tuple(map(optim.by_name, names)) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adm", r"no optimizer 'adm'. Choose from sgd.*Did you mean adam\?"),
        ("muon", r"Did you mean optax.contrib.muon\?"),
        ("optax.scale_by_adam", "not a whole optimizer"),
        ("optax.clip", "not a whole optimizer"),
        ("batch_passes", "no optimizer"),
        ("os.getcwd", "no optimizer"),
    ],
)
def test_any_other_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        optim.by_name(name)


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (optax.adam, (True, True, None)),
        (optim.newton, (True, False, 1.0)),
        (optax.lbfgs, (True, False, None)),
        (optax.polyak_sgd, (False, False, None)),
        (functools.partial(optax.adam, learning_rate=0.1), (True, False, 0.1)),
        (lambda **settings: optax.adam(**settings), (True, True, None)),
    ],
)
def test_what_a_factory_does_with_a_learning_rate(factory, expected):
    assert optim.rate_argument(factory) == expected

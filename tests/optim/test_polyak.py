import numpy as np
import pytest

from sgdjax import optim


@pytest.mark.parametrize(
    ("lower_bound", "value", "gradient", "expected"),
    [
        (None, 1.0, 2.0, -1.0),
        (None, 100.0, 2.0, -6.0),
        (None, 0.0, 2.0, -6.0),
        (None, -5.0, 2.0, -6.0),
        (None, 1.0, 0.0, 0.0),
        (None, 0.0, 0.0, 0.0),
        (-6.0, -5.0, 2.0, -1.0),
        (2.0, 1.0, 2.0, 0.0),
        (1.0, 1.0, 0.0, 0.0),
    ],
)
def test_the_step_is_capped_finite_and_never_uphill(lower_bound, value, gradient, expected):
    optimizer, gradient = optim.polyak(3.0, lower_bound=lower_bound), np.float32(gradient)
    assert optimizer.update(gradient, optimizer.init(gradient), value=value)[0] == expected

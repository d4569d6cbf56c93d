import jax
import numpy as np
import pytest

from sgdjax.problems.losses import LOGISTIC


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logistic_loss_is_exact_to_rounding_at_every_margin(dtype):
    margins = np.linspace(-80, 80, 20001).astype(dtype)
    with jax.enable_x64(dtype is np.float64):
        losses = jax.jit(LOGISTIC.value)(margins, dtype(1))
    expected = np.logaddexp(0, -margins.astype(np.float64))
    np.testing.assert_allclose(losses, expected, rtol=5 * np.finfo(dtype).eps)

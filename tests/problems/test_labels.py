import numpy as np
import pandas as pd
import pytest

from sgdjax.problems import loss_for


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, lambda y: pd.Series(y, dtype=object)])
@pytest.mark.parametrize(
    ("y", "name", "alternative"),
    [
        ([2, 4] * 3, "logistic", None),
        ([True, False], "logistic", None),
        ([*"abc"], "softmax", None),
        ([3, 5, 8] * 3, "softmax", "ridge"),
        ([3.0, 5.0, 8.0] * 3, "softmax", "ridge"),
        ([1, 2, 3.5] * 3, "ridge", None),
        ([1, 2, 3, 4], "ridge", None),
        (list(range(21)) * 9, "ridge", "softmax"),
    ],
)
def test_the_loss_suits_the_labels_and_names_the_other_reading(kind, y, name, alternative):
    choice = loss_for(kind(y))
    assert (choice.name, choice.alternative) == (name, alternative)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", "a"], "only one class: every label is 'a'"),
        (["a", np.nan, "b"], "no label in row 1"),
        ([1, "1", 2], "mixes labels of types int and str"),
        ([0.0, np.inf], "inf in row 1"),
        ([], "a label for each example"),
    ],
)
def test_unusable_labels_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        loss_for(y)

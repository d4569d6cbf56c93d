"""What notebook 5 claims. `python -m scripts.notebooks` runs this after its last cell."""
# ruff: noqa: F821

steps = pd.DataFrame({key: fit.steps for key, fit in critical.items()})
assert steps.shape == (4, 6) and steps.notna().all(axis=None)

# The best step size grows with the batch, and far more slowly than the batch at the end.
assert (rates.loc[64] > 1.5 * rates.loc[4]).all() and (rates.loc[256] < 3 * rates.loc[64]).all()

for name in networks:
    # The noise scale rises again, and predicts plain SGD's critical batch size.
    assert noise[name][-1] > 1.3 * noise[name].min()
    assert 0.4 < critical[name, "SGD"].value / predicted[name] < 2.5

    # The optimizers are alike at small batches, and Adam gains the most from large ones.
    assert steps[name].loc[4].max() < 2.5 * steps[name].loc[4].min()
    assert steps[name, "Adam"][256] < steps[name, "SGD"][256] / 2
    assert critical[name, "Adam"].value > critical[name, "SGD"].value

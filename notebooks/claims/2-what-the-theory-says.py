"""What notebook 2 claims. `python -m scripts.notebooks` runs this after its last cell."""
# ruff: noqa: F821

# Neither bowl is convex, and every run gets home only in the one with a positive mu.
for ripple in mu:
    assert np.min(np.diff(bowl(x, ripple), 2)) < 0
    assert (mu[ripple] > 0) == np.allclose(ends[ripple], 0, atol=1e-3) == (ripple < 1)

# Ten times the condition number takes ten times the steps to the same end.
for result in valleys.values():
    assert 1e-5 < result["squared_distance"][0, -1] / 2 < 3e-5

# One row must allow for the sharpest row. All rows have the smoothness L, and no noise.
assert np.isclose(by_size["expected smoothness"][1], constants.max_smoothness)
assert np.allclose(by_size.iloc[-1, :2], [constants.smoothness, 0])

# The runs follow the exact curve, and the bound errs on the safe side.
exact = sj.exact.squared_distance(problem, sampler, safe, runs["step"].values)
assert np.allclose(runs["squared_distance"].mean("seed"), exact, rtol=0.2)
assert (exact <= runs["bound"]).all() and 9 < floor / lower_floor < 13 and limit > 3 * safe

# Switching keeps the error falling, under its bound.
constant = schedules["constant"]["squared_distance"].mean("seed")
switching = schedules["switching"]["squared_distance"].mean("seed")
assert switching[-1] < constant[-1] / 50 and (switching <= schedules["switching"]["bound"]).all()

# Blocks of copies are the worst batches, and the final error follows the noise.
errors = by_sampler["final error"]
errors_per_noise = errors / by_sampler["noise"]
assert errors["partition"] > 6 * errors["nice"]
assert errors_per_noise.max() < 1.6 * errors_per_noise.min()

# Importance sampling gets there more than twenty times sooner.
steps = by_weighting["steps to error 0.1"]
assert steps["uniform"] > 20 * steps["importance"]

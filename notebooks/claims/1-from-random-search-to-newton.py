"""What notebook 1 claims. `python -m scripts.notebooks` runs this after its last cell."""
# ruff: noqa: F821

# Following the slope beats guessing.
final = sj.summary(first_race).set_index("method")["mean"]
assert final["gradient descent"] < final["random search"] / 100

# The check catches the forgotten regulariser.
assert right.ok and not slip.ok

# A minibatch is right on average, with an error that shrinks as 1 / sqrt(b).
for size, means in polls.items():
    assert abs(means.mean() - losses.mean()) < means.std() / 10
    assert np.isclose(means.std(), losses.std() / np.sqrt(size), rtol=0.1)

# Momentum gets along the valley, and over the ridge unless it has more friction.
assert valley.loss(valley_tracks["momentum"][-1]) < valley.loss(valley_tracks["SGD"][-1]) / 100
deep, shallow = hills.minima
ends = [track[-1] for track in hill_tracks.values()]
assert np.allclose(ends, [shallow, deep, shallow], atol=0.05)

# Adaptive rules move both weights alike. AdaGrad slows down, and the others keep their pace.
for move in moves.values():
    assert np.allclose(move[:, 0], move[:, 1], rtol=0.01)
assert np.allclose(moves["AdaGrad"][:, 0], 0.1 / np.sqrt(np.arange(1, 1001)), rtol=0.01)
assert np.allclose([moves["RMSProp"][-1], moves["Adam"][0], moves["Adam"][-1]], 0.1, rtol=0.01)

# SGD lingers at the saddle, and saddles are the common trap in many dimensions.
assert saddle.loss(saddle_tracks["Adam"][-1]) < 0.02 < 0.2 < saddle.loss(saddle_tracks["SGD"][-1])
assert kinds[1]["saddles"] == 0 and kinds[6]["saddles"] > 15 * kinds[6]["minima"]

# Newton solves a quadratic in one step, and Rosenbrock's valley in about twenty.
assert np.allclose(sj.optim.newton_step(valley.fn, valley.init), 0, atol=1e-6)
assert np.allclose([banana_tracks["Newton"][25], banana_tracks["BFGS"][50]], 1, atol=0.01)
assert banana.loss(banana_tracks["SGD"][50]) > 1

# Newton is exact on all rows, and loses to SGD on 16.
noisy, exact = newton["suboptimality"].mean("seed")
assert exact[10] < 1e-6 and noisy[-1] > 10 * sgd["suboptimality"].mean("seed")[-1]

# The step size matters more than the rule.
final = sj.summary(tuned)["mean"]
by_step_size = tuned["SGD"]["suboptimality"].mean("seed").isel(record=-1)
assert final.max() < 5 * final.min() and by_step_size.max() > 50 * by_step_size.min()

"""What notebook 6 claims. `python -m scripts.notebooks` runs this after its last cell."""
# ruff: noqa: F821

new = list(methods)[-1]
means, tied = (
    ranking.set_index(["data", "method"])[name].unstack() for name in ("mean", "is_tied")
)

# Every method had the same budget for its search, and is read at the same work.
assert len({tree[name].attrs["budget"] for tree in results.values() for name in methods}) == 1
assert ranking["equal_work"].all() and np.allclose(ranking["passes"], 12, rtol=0.06)

# On the first two data sets, both forms of SAGA end ten times lower than SGD and Adam.
for name in ["breast cancer", "Gaussian"]:
    assert 10 * means.loc[name, ["SAGA", new]].max() < means.loc[name, ["SGD", "Adam"]].min()

# The new method ranks first, but beats SAGA only on uneven rows.
assert sj.results.mean_ranks(ranking).index[0] == new
assert list(tied.index[~tied["SAGA"]]) == ["uneven rows"]

# The files are ready for a paper.
assert Path("table.tex").read_text(encoding="utf-8").count(r"\textbf") == tied.values.sum()
assert all(
    Path(name).read_bytes().startswith(b"%PDF") for name in ["convergence.pdf", "profile.pdf"]
)

"""`best`, `summary`, `ranking` and the verdict are views of one table, and name one winner."""

import numpy as np
import pytest

import sgdjax as sj
from tests.support.made_up import from_values

SIZES, RATES = [1, 4, 16], [0.1, 0.2]


def random_comparison(seed):
    """Three methods whose settings lie about as far apart as the noise, so that many tie."""
    random = np.random.default_rng(seed)
    seeds, progress = random.choice([3, 8, 16]), np.linspace(0, 1, 41)

    def sweep():
        speeds = random.uniform(3, 3.3, (3, 2, 1, 1)) * random.lognormal(0, 0.08, (3, 2, seeds, 1))
        return from_values(np.exp(-speeds * progress), batch_size=SIZES, learning_rate=RATES)

    return sj.results.as_tree({name: sweep() for name in "abc"})


@pytest.mark.parametrize("target", [None, 0.1])
@pytest.mark.parametrize("seed", range(12))
def test_all_views_name_one_winner_and_the_same_ties(seed, target):
    results = random_comparison(seed)
    verdict, ranking = (
        sj.verdict(results, target=target),
        sj.results.ranking(results, target=target),
    )
    settings = dict(verdict.winner)
    method = settings.pop("method")

    best = sj.best(results, target=target)
    assert best[method] == settings
    rows = ranking.set_index("method")
    assert rows.index[rows["is_best"]].tolist() == [method]
    assert rows[[*settings]].to_dict("index") == best
    assert {*rows.index[rows["is_tied"]]} == {method, *verdict.ties}
    assert rows["ratio"].min() == 1

    summary = sj.summary(results, target=target, by=()).set_index("method")
    chosen = summary[[f"fastest_{name}" if target else name for name in settings]]
    assert chosen.set_axis([*settings], axis=1).to_dict("index") == best
    assert set(summary["baseline"]) == {method}

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import sgdjax as sj
from tests.support.made_up import GRID, SHAPES, comparison, from_values, lifelike

INF = np.inf
RATES = [0.1, 0.2, 0.4]


def only_row(results, *arguments, **options):
    (row,) = sj.summary(results, *arguments, **options).to_dict("records")
    return row


def notes(results):
    return " ".join(sj.summary(results).attrs["notes"])


@pytest.mark.parametrize("shape", SHAPES)
def test_every_run_is_counted_once(shape):
    results = SHAPES[shape]()
    flags = [sweep.result["diverged"] for sweep in sj.results.comparisons.named_results(results)]
    table = sj.summary(results)
    assert table["runs"].sum() == sum(flag.size for flag in flags)
    assert table["diverged"].sum() == sum(flag.sum() for flag in flags)


def test_rows_match_xarray_and_scipy():
    result = lifelike(**GRID, seeds=3)
    final = result["suboptimality"].isel(record=-1)
    table = sj.summary(result).set_index("batch_size")
    assert table["learning_rate"].tolist() == list(final.mean("seed").idxmin("learning_rate"))
    for size, row in table.iterrows():
        seeds = final.sel(batch_size=size, learning_rate=row["learning_rate"]).values
        interval = np.maximum(stats.ttest_1samp(seeds, 0).confidence_interval(), 0)
        np.testing.assert_allclose(row[["mean", "low", "high"]].tolist(), [seeds.mean(), *interval])


def test_the_order_of_dimensions_does_not_matter():
    result = lifelike(**GRID)
    assert sj.summary(result.transpose()).equals(sj.summary(result))


@pytest.mark.parametrize("seed", range(5))
def test_the_default_target_is_the_tightest_that_every_batch_size_reaches(seed):
    values = np.random.default_rng(seed).uniform(size=(3, 3, 2, 6))
    values[..., 0] = 1
    result = from_values(values, batch_size=[1, 2, 4], learning_rate=RATES)
    table = sj.summary(result)
    target = table["target"][0]
    assert table["steps_to_target"].notna().all()
    tightest = values.mean(axis=2).min(axis=(1, 2)).max()
    assert tightest <= target < 1.01 * tightest
    first = (values.mean(axis=2) <= tightest).any(axis=1).argmax(axis=1)
    assert table["epochs_to_target"].tolist() == list(first)


@pytest.mark.parametrize(
    ("metric", "course", "printed"),
    [
        ("loss", [9, 1, 0.21184], "0.212"),
        ("loss", [9, 0.3245129, 0.3245112], "0.324512"),
        ("accuracy", [0.5, 0.9, 37 / 38], "0.973"),
    ],
)
def test_the_printed_target_gives_the_same_table(metric, course, printed):
    result = from_values([course], metric=metric)
    table = sj.summary(result)
    assert f"{metric} of {printed}," in sj.results.to_markdown(table)
    assert table["epochs_to_target"][0] == 2
    assert sj.summary(result, target=float(printed)).equals(table)


def test_held_out_metrics_are_given_at_the_winning_settings():
    result = from_values([[[9, 2], [9, 2]], [[9, 1], [9, 1]]], learning_rate=[0.1, 1.0])
    held_out = [[[0.5, 0.9], [0.5, 0.9]], [[0.5, 0.6], [0.5, 0.8]]]
    result["test_accuracy"] = result["suboptimality"].copy(data=held_out)
    assert sj.results.readable(sj.summary(result))["test accuracy"][0] == "0.7000"
    assert "test_accuracy" not in sj.summary(result, "test_accuracy")


def test_the_fastest_step_size_need_not_be_the_best():
    values = [[[8, 7, 6, 5]], [[8, 6, 4, 1]], [[8, 5, 3, 3]]]
    row = only_row(from_values(values, batch_size=10, learning_rate=RATES), target=3)
    assert (row["learning_rate"], row["at_edge"]) == (0.2, "")
    assert (row["fastest_learning_rate"], row["fastest_at_edge"]) == (0.4, "learning_rate")
    assert (row["steps_to_target"], row["epochs_to_target"]) == (20, 2)
    assert row["gradients_to_target"] == 200
    assert not row["by_first_record"]


def test_a_crossing_by_the_first_record_is_an_upper_bound():
    result = from_values([[8, 1, 1]])
    assert only_row(result)["by_first_record"]
    assert "upper bound" in notes(result)
    assert not only_row(from_values([[8, 1, 1]], batch_size=100))["by_first_record"]


def test_a_setting_with_one_diverged_run_is_neither_best_nor_fastest():
    values = [[[8, 6, 4], [8, 6, 4]], [[8, 1, 0.1], [8, 1, INF]]]
    row = only_row(from_values(values, learning_rate=RATES[:2]), target=5)
    assert row["learning_rate"] == row["fastest_learning_rate"] == 0.1
    assert (row["diverged"], row["runs"], row["worsened"]) == (1, 4, 0)


def test_rows_that_fail_do_not_set_the_target():
    result = from_values([[[8, 9, 20]], [[8, INF, INF]], [[8, 4, 2]]], batch_size=[1, 2, 4])
    table = sj.summary(result)
    assert table["target"].tolist() == [2] * 3
    assert table["mean"].tolist() == [20, INF, 2]
    assert table["ends_worse"].tolist() == [True, False, False]
    assert table["steps_to_target"].isna().tolist() == [True, True, False]
    assert "1 of 3 runs diverged" in notes(result)
    assert "1 of 3 runs ended worse" in notes(result)


def test_accuracy_is_maximised_and_its_interval_stops_at_one():
    values = [[[0.5, 0.6, 0.7]] * 2, [[0.5, 0.9, 1], [0.5, 0.8, 0.9]], [[0.5, INF, INF]] * 2]
    row = only_row(from_values(values, learning_rate=RATES, metric="test_accuracy"), target=0.8)
    assert (row["learning_rate"], row["mean"], row["high"]) == (0.2, 0.95, 1)
    assert (row["epochs_to_target"], row["worsened"]) == (1, 0)


def test_a_tie_at_the_rounding_floor_goes_to_the_first_to_get_there():
    values = [[[1, 0.1, 1e-7]], [[1, 1e-3, 1e-7]], [[1, 1e-7, 1e-7]]]
    result = from_values(values, learning_rate=RATES, attrs={"rounding_floor": 1e-7})
    row = only_row(result)
    assert (row["learning_rate"], row["at_floor"], row["at_edge"]) == (0.4, True, "")
    assert "rounding floor" in notes(result)


def test_a_grid_that_cannot_be_widened_has_no_edge():
    values = np.arange(1, 5).reshape(2, 2, 1, 1) * [9, 1]
    assert only_row(from_values(values, batch_size=[1, 2], rho=[0.0, 0.9]), by=())["at_edge"] == ""
    widenable = from_values(values, batch_size=[2, 4], rho=[0.5, 0.9])
    assert only_row(widenable, by=())["at_edge"] == "batch_size, rho"


def test_differences_are_paired_by_seed():
    luck, gap = np.array([10, 20, 30, 40.0]), np.array([1, 1.1, 0.9, 1.2])
    first, second = (from_values(np.c_[[99] * 4, end]) for end in (luck, luck + gap))
    tree = comparison(first=first, second=second.isel(seed=[3, 1, 0]))
    row = sj.summary(tree, baseline="first").iloc[1]
    shared = gap[[0, 1, 3]]
    expected = shared.mean(), *stats.ttest_1samp(shared, 0).confidence_interval()
    np.testing.assert_allclose(row.filter(like="difference").tolist(), expected)


def test_each_data_set_has_its_own_target_and_baseline():
    low, high = from_values([[9, 1]]), from_values([[9, 3]])
    table = sj.summary(
        {"x": comparison(a=low, b=high), "y": comparison(a=from_values([[18, 6]]), b=low)}
    )
    assert table["data"].tolist() == ["x", "x", "y", "y"]
    assert table["baseline"].tolist() == ["a", "a", "b", "b"]
    assert table["target"].tolist() == [3, 3, 6, 6]
    np.testing.assert_array_equal(table["difference"], [np.nan, 2, 5, np.nan])


def test_a_dict_names_methods_if_they_share_the_problem():
    same, other = lifelike(), lifelike(attrs={"data_fingerprint": "b"})
    assert sj.summary({"a": same, "b": same})["method"].tolist() == ["a", "b"]
    assert sj.summary({"a": same, "b": other})["data"].tolist() == ["a", "b"]


def test_a_lone_sweep_is_named_after_its_parts():
    assert only_row(lifelike(attrs={"estimator": "minibatch"}))["method"] == "sgd"
    assert only_row(lifelike(attrs={"estimator": "saga"}))["method"] == "saga"


def test_time_and_extra_work_are_counted():
    result = from_values([[[8, 4, 2]]] * 2, batch_size=[1, 10])
    result["seconds_per_step"] = xr.DataArray([1e-3, 2e-3], {"batch_size": [1, 10]})
    result["gradient_evaluations"] = 3 * result["gradient_evaluations"]
    table = sj.summary(result)
    np.testing.assert_allclose(table["seconds_to_target"], [0.2, 0.04])
    assert table["passes_to_target"].tolist() == [6, 6]


def test_huge_values_keep_a_finite_interval():
    assert np.isfinite(only_row(from_values([[1, 1e200], [1, 3e200]]))["high"])


def test_notes_name_whom_they_concern():
    tree = comparison(
        a=lifelike(attrs={"notes": "Both.\nOne."}), b=lifelike(attrs={"notes": "Both."})
    )
    assert sj.summary(tree).attrs["notes"][-2:] == ["Both.", "a: One."]


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        (lifelike(), {"metric": "los"}, "'los' was not recorded. Choose from suboptimality"),
        (lifelike(), {"metric": "diverged"}, "not recorded"),
        (lifelike(), {"target": np.nan}, "target must be a finite number"),
        (lifelike(), {"by": "rho"}, "by names 'rho'"),
        (lifelike(), {"baseline": "adam"}, "baseline names 'adam'"),
        ([lifelike()], {}, "but got list"),
        ({}, {}, "an empty dict"),
        (xr.Dataset(), {}, "no metric"),
    ],
)
def test_bad_arguments(results, options, message):
    with pytest.raises(ValueError, match=message):
        sj.summary(results, **options)


@pytest.mark.parametrize("poor", [1, 2])
def test_poor_methods_do_not_make_the_good_ones_look_alike(poor):
    speeds = {f"good {i}": 0.2 + 0.03 * i for i in range(8)} | {
        f"poor {i}": 0.001 * (i + 1) for i in range(poor)
    }
    runs = {name: from_values([np.exp(-speed * np.arange(51))]) for name, speed in speeds.items()}
    table = sj.summary(comparison(**runs))
    assert table["target"][0] == pytest.approx(np.exp(-0.2 * 50), rel=0.01)
    assert table["epochs_to_target"][:8].tolist() == [50, 44, 39, 35, 32, 29, 27, 25]
    assert table["epochs_to_target"][8:].isna().all()


@pytest.mark.parametrize("stored", [0, INF])
def test_a_method_that_diverged_has_the_worst_accuracy(stored):
    lost = from_values([[0.5, stored]], metric="accuracy").assign(diverged=True)
    tree = comparison(lost=lost, fine=from_values([[0.5, 0.6]], metric="accuracy"))
    table = sj.summary(tree)
    assert table["mean"].tolist() == [0, 0.6]
    assert sj.results.readable(table)["final accuracy"][0] == "diverged"


def test_an_outer_join_counts_only_the_runs_that_were_made():
    first = lifelike(batch_size=[1], learning_rate=[0.01, 0.1], seeds=3)
    second = lifelike(batch_size=[10], learning_rate=[0.1, 0.5, 3.0], seeds=5, records=6)
    table = sj.summary(xr.concat([first, second], "batch_size", join="outer"))
    assert table[["runs", "diverged", "seeds"]].values.tolist() == [[6, 0, 3], [15, 5, 5]]
    for column in ("mean", "low", "high", "learning_rate", "at_edge"):
        assert table[column].tolist() == [only_row(part)[column] for part in (first, second)]


def test_seeds_of_different_lengths_have_no_mean():
    longer = lifelike(records=20).assign_coords(seed=[4, 5, 6, 7])
    with pytest.raises(ValueError, match="recorded at different steps"):
        sj.summary(
            xr.concat(
                [lifelike(), longer], "seed", join="outer", coords="different", compat="equals"
            )
        )


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("stored", [np.nan, INF])
def test_a_metric_without_a_value_is_not_a_divergence(stored, maximize):
    values = [[[1, stored], [1, 1]], [[1, 1], [1, 1]]]
    result = from_values(values, learning_rate=RATES[:2], metric="mine").assign(diverged=False)
    row = only_row(result, maximize=maximize)
    assert (row["learning_rate"], row["diverged"], row["undefined"], row["worsened"]) == (
        0.2,
        0,
        1,
        0,
    )
    assert only_row(result.isel(learning_rate=0), maximize=maximize)["failure"] == "undefined"
    with pytest.raises(ValueError, match="'mine' is NaN or infinite"):
        sj.best(result.isel(learning_rate=0), maximize=maximize)


@pytest.mark.parametrize("shared", [2, 0])
def test_the_caption_counts_the_seeds_that_are_paired(shared):
    first = lifelike(seeds=8)
    table = sj.summary(comparison(a=first, b=first.assign_coords(seed=first["seed"] + 8 - shared)))
    assert table["paired_seeds"][1] == shared
    assert f"over the {shared} seeds that both ran" in sj.results.to_markdown(table)

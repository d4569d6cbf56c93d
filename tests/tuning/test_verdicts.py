import json
import pickle
import re

import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax import verdict
from tests.support.made_up import GRID, SHAPES, from_values, lifelike
from tests.support.scaling import SIZES, diverged, tuned


def methods(**results):
    return sj.results.as_tree(results)


def test_it_recommends_the_method_that_needs_least_work_and_says_by_how_much():
    answer = verdict(methods(slow=tuned(sizes=[1, 64], fewest=150), fast=tuned(sizes=[1, 64])))
    assert answer.startswith("Use fast with batch size 1 and step size 0.0154. It reaches")
    assert answer.winner == {"method": "fast", "batch_size": 1, "learning_rate": 0.01538}
    steps = int(re.search(r"in ([\d,]+) steps", answer)[1].replace(",", ""))
    assert 50 * 65 <= steps <= 1.06 * 50 * 65
    passes = float(re.search(r"It beats slow \(([\d.]+) pass(?:es)? at best\)", answer)[1])
    assert passes == pytest.approx(150 * 65 / 10_000, rel=0.06)
    assert answer.ties == ()


def test_of_batch_sizes_that_take_equal_work_the_largest_is_recommended():
    steps = [6400, 1600, 400, 100, 50, 40, 40]
    assert verdict(tuned(steps=steps, noise=0)).winner["batch_size"] == 64


def test_methods_are_judged_against_the_batch_size_that_is_recommended():
    def sweep(*finals):
        values = np.stack([np.ones_like(finals), finals], axis=-1)
        return from_values(values, batch_size=[1, 10][: len(finals)])

    luck = np.tile([-0.1, 0.1], 4)
    ours, rival = sweep(0.5 + luck, 0.53 - luck), sweep(0.52 + luck)
    answer = verdict(methods(ours=ours, rival=rival))
    # The rival loses to batch size 1 on every seed, but not to batch size 10.
    assert (answer.winner["batch_size"], answer.ties) == (10, ("rival",))
    assert "beats" not in answer
    assert verdict(ours).winner["batch_size"] == 10
    # Four seeds cannot vouch for a tie.
    assert verdict(ours.isel(seed=slice(4))).winner["batch_size"] == 1


def test_identical_copies_tie():
    answer = verdict(methods(one=tuned(sizes=[1, 64]), two=tuned(sizes=[1, 64])))
    assert answer.ties == ("two",)
    assert "It ties with two: these runs cannot" in answer


def test_a_near_miss_of_the_target_ties():
    def sweep(final, sign):
        return from_values([[1, final + sign * luck] for luck in (-0.1, 0, 0.1)])

    answer = verdict(methods(a=sweep(0.49, 1), b=sweep(0.51, -1), c=sweep(0.7, 1)), target=0.5)
    assert answer.ties == ("b",)
    assert "b did not reach the target before its runs ended, but came close" in answer


@pytest.mark.slow
@pytest.mark.parametrize("length", [{}, {"passes": 0.1}])
def test_copies_with_luck_of_their_own_tie_nine_times_in_ten(length):
    def copy(random):
        return tuned(sizes=[1, 4], critical=1000, fewest=2, noise=0.3, random=random, **length)

    trials = [verdict({"a": copy(2 * k), "b": copy(2 * k + 1)}) for k in range(30)]
    assert np.mean([bool(answer.ties) for answer in trials]) >= 0.9


@pytest.mark.parametrize("critical", [8, 64, 500])
def test_it_finds_the_critical_batch_size(critical):
    found = re.search(r"From a batch size of about (\d+)", verdict(tuned(critical=critical)))
    assert int(found[1]) == pytest.approx(critical, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"critical": 1e6, "fewest": 0.1}, "still saved steps up to 4,096, the largest tried"),
        ({"critical": 1e6, "sizes": [100, 1000, 10_000]}, "up to 10,000, which is all the data"),
        ({"critical": 1, "sizes": [64, 256, 1024]}, "From a batch size of 64 or less"),
        ({"steps": 9000 / np.sqrt(SIZES)}, "still saved steps up to 4,096"),
        ({"steps": [900, 60, 800, 900, 50, 700, 400]}, "too irregularly"),
        ({"sizes": [1, 64]}, "try at least three batch sizes"),
    ],
)
def test_it_claims_no_knee_that_the_runs_do_not_show(changes, said):
    assert said in verdict(tuned(**changes))


@pytest.mark.parametrize(
    ("finals", "said"),
    [
        ([1, 1, 1, 5], "does as well for the same work is 10."),
        ([1, 1, 1, 1], "does as well for the same work is 50, the largest tried."),
        ([1, 2, 3, 5], "Larger batches do worse for the same work."),
    ],
)
def test_without_a_target_only_final_values_at_equal_work_are_compared(finals, said):
    values = [[np.geomspace(100, final, 30)] * 2 for final in finals]
    ours = from_values(values, batch_size=[1, 2, 10, 50], attrs={"tuned_metric": "suboptimality"})
    for results in (
        methods(ours=ours),
        methods(ours=ours, poor=ours.assign(suboptimality=ours.suboptimality + 20)),
    ):
        assert verdict(results).endswith(said) and "saving" not in verdict(results)
    assert "target" not in sj.results.to_markdown(sj.summary(ours))
    assert "target suboptimality of 7" in sj.results.to_markdown(sj.summary(ours, target=7))


def test_a_target_out_of_reach_is_said_first_and_the_closest_is_named():
    results = methods(slow=tuned(passes=0.1, fewest=150), fast=tuned(passes=0.1))
    answer = verdict(results, target=1e-9)
    assert answer.startswith("The target, a training loss 1e-09 above the least possible, was not")
    assert "short of it, use fast" in answer
    assert "closest" in answer.table


def test_methods_that_failed_are_named_with_the_cause():
    idle = tuned().assign(suboptimality=lambda result: 2 - result["suboptimality"])
    short = tuned().isel(record=slice(40))
    answer = verdict(methods(wild=diverged(tuned()), idle=idle, short=short, good=tuned()))
    assert answer.startswith("Use good")
    assert "The method wild diverged" in answer
    assert "The method idle did not lower the training loss" in answer
    assert "The method short did not reach the target" in answer
    assert "beats" not in answer


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (lambda: diverged(tuned()), "diverged .* Check the data"),
        (SHAPES["all diverged"], "diverged .* Try smaller step sizes"),
        (lambda: from_values(np.ones((4, 5))), "did not lower the training loss"),
    ],
)
def test_nothing_is_recommended_if_all_failed(result, said):
    answer = verdict(result())
    assert re.match(f"There is nothing to recommend. .*{said}", answer)
    assert (answer.winner, answer.optax) == (None, "")


def test_flat_and_noisy_responses_are_not_passed_off_as_an_optimum():
    assert "exact settings matter little" in verdict(tuned(outcome="flat"))
    values = np.random.default_rng(0).lognormal(-3, 0.5, (3, 8, 4))
    values[..., 0] = 1
    answer = verdict(from_values(values, learning_rate=[0.01, 0.1, 1.0]))
    assert re.search("best step size is uncertain: .* step sizes [0-9.]+ and", answer)


def test_an_edge_is_reported_for_the_winner_and_for_those_behind():
    narrow, wide = lifelike(learning_rate=[1e-4, 1e-3]), lifelike(learning_rate=[1e-3, 0.01, 0.5])
    assert "step size is at the edge of the grid" in verdict(narrow)
    assert "edge" not in verdict(wide)
    assert "settings of narrow are at the edge" in verdict(methods(narrow=narrow, wide=wide))
    assert "at an end of its range" in verdict(tuned(outcome="range_end"))


def test_one_seed_beats_nothing():
    answer = verdict(methods(slow=tuned(fewest=60, seeds=1), fast=tuned(seeds=1)))
    assert "only one seed" in answer
    assert "beats" not in answer


def test_held_out_values_are_read_where_the_target_is_reached():
    result = tuned(sizes=[4], noise=0)
    is_early = result["suboptimality"] > 0.0079
    classes = result.assign(test_accuracy=0.5 + 0.25 * is_early, test_loss=1.0 * is_early)
    numbers = result.assign(test_loss=4.5 * is_early).assign_attrs(problem="ridge")
    answer = verdict({"classes": methods(sgd=classes), "numbers": methods(sgd=numbers)})
    assert "held-out accuracy is then 75.0%" in answer.by_data["classes"]
    assert "held-out RMSE (typical error) is then 3." in answer.by_data["numbers"]
    assert "held-out loss is then 4.5" in verdict(numbers.assign_attrs(problem="huber"))


def test_choosing_by_held_out_data_is_admitted():
    result = tuned(passes=0.1).assign(test_accuracy=lambda result: 1 - result["suboptimality"])
    assert "held-out data chose" in verdict(result, "test_accuracy")
    assert "held-out data chose" not in verdict(result)


def test_data_sets_get_a_count_and_a_paragraph_each():
    fast = tuned(sizes=[4])
    first = methods(a=fast, b=tuned(sizes=[4], fewest=150))
    answer = verdict({"one": first, "two": methods(a=fast, b=fast)})
    overall, *paragraphs = answer.split("\n\n")
    assert "a on 2 of 2 data sets and b on 1 of 2" in overall
    assert paragraphs[0] == f"one: {verdict(first)}"
    assert answer.by_data["two"].ties == ("b",)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_result_gets_a_verdict_that_can_be_stored(shape):
    answer = verdict(SHAPES[shape]())
    assert answer.endswith(".")
    assert not re.search(r"\b(nan|inf|None)\b", answer + answer.table)
    assert pickle.loads(pickle.dumps(answer)).table == answer.table


def test_without_a_target_it_agrees_with_best():
    result = lifelike(**GRID)
    assert verdict(result).winner == {"method": "sgd", **sj.best(result)}


def test_the_table_fits_whatever_the_names_and_loses_nothing():
    settings = {f"setting_{letter}": [0.5, 0.9999] for letter in "abcd"}
    wide = lifelike(batch_size=[1, 10], seeds=2, **settings)
    answer = verdict(sj.results.as_tree({"long name " * 20: wide, "\x1b[31m" + "Q" * 150: wide}))
    assert max(map(len, answer.table.splitlines())) <= 100
    assert (answer.table.count("Q"), answer.full_table.count("Q")) == (150, 2 * 150)
    assert "=0.9999" in answer.table
    assert "\x1b" not in answer + answer.table


def test_the_optax_lines_run():
    factory = json.dumps(["sj.optim.momentum", {"nesterov": True}])
    namespace = {}
    exec(verdict(tuned(sizes=[64], factory=factory).assign_coords(rho=0.5)).optax, namespace)
    assert namespace["batch_size"] == 64
    optimizer = namespace["optimizer"]
    assert isinstance(optimizer, optax.GradientTransformation)
    # -step size * (g + rho * g)
    assert optimizer.update(2.0, optimizer.init(0.0))[0] == -0.5 * (2 + 0.5 * 2)


@pytest.mark.parametrize(
    "attrs",
    [
        {"factory": ""},
        {"estimator": "saga"},
        {"step_size_rule": "schedule"},
        {"step_kind": "proximal"},
    ],
)
def test_no_code_is_given_that_would_build_another_method(attrs):
    assert re.fullmatch("#.*", verdict(tuned(sizes=[4], **attrs)).optax)


@pytest.mark.parametrize(
    ("result", "arguments", "message"),
    [
        (list, {}, "Expected the result"),
        (tuned, {"target": 5.0}, "at their start"),
        (tuned, {"target": np.nan}, "finite number"),
        (tuned, {"metric": "speed"}, "was not recorded"),
        (lambda: tuned().drop_vars("gradient_evaluations"), {}, "has lost"),
    ],
)
def test_bad_input_is_refused(result, arguments, message):
    with pytest.raises(ValueError, match=message):
        verdict(result(), **arguments)

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight.models.outcomes import Outcomes
from boresight.models.store import ModelStore
from boresight.tools.analysis.comparison import compare_models
from boresight.tools.analysis.pairing import compare_scores
from boresight.tools.analysis.retraining import retrain_model
from boresight.tools.models import delete_model, list_stored_models, rollback_model


def test_compare_names_the_better_model_on_unseen_flights(
    near, stored, nearest_model, gps_model, simulated, new_flights, tmp_path
):
    data = [str(simulated()), str(simulated(seed=1))]
    result = compare_models(models=[near, stored], data=data, out=tmp_path / "out")
    expected = [model.evaluate(new_flights).scores.top3 for model in (gps_model, nearest_model)]
    assert [model.score for model in result.models] == pytest.approx(expected)
    assert (result.winner, result.flights) == (stored, 8) and "no model saw" in str(result)
    low, high = result.models[1].deficit.interval
    assert 0 < low < expected[0] - expected[1] < high
    table, plot = result.artifacts
    assert len(pd.read_csv(table)) == 2 * 8 and plot.read_bytes().startswith(b"\x89PNG")


def test_compare_discloses_training_flights_in_any_order(near, simulated):
    data = str(simulated(seed=1))
    recording = boresight.load(simulated(), data)
    boresight.train(recording, "other", family="nearest", history=5, horizon=2)
    result = compare_models(models=[near, "other"], data=data)
    assert result == compare_models(models=["other", near], data=data)
    assert {model.name: model.training_flights for model in result.models} == {near: 0, "other": 8}
    assert "train other were scored out of fold" in str(result)
    assert result.predictions == 2 * (1200 - 8 * 14)
    assert result.baselines["nearest"] == max(model.score for model in result.models)


def test_identical_versions_are_inconclusive(near, nearest_model, store_copy):
    store_copy(nearest_model, near)
    result = compare_models(models=[near, f"{near}@1"])
    assert (result.verdict, result.winner) == ("inconclusive", None)
    assert result.models[1].deficit.interval == (0, 0)


def test_single_extra_hit_is_not_significant(nearest_model):
    outcomes = Outcomes.from_result(nearest_model.validation_result)
    samples = outcomes.samples.copy()
    samples.loc[samples["rank"].idxmax(), "rank"] = 0
    difference = compare_scores(replace(outcomes, samples=samples), outcomes, 3)
    assert difference.mean == pytest.approx(1 / len(samples)) and not difference.is_positive


@pytest.mark.parametrize(
    ("models", "code"),
    [
        (["near", "near"], "bad_argument"),
        (["near", "near@2"], "unknown_model"),
        (["near", "far"], "unknown_model"),
    ],
)
def test_compare_rejects_bad_references(near, get_error, models, code):
    assert get_error(compare_models, models=models).code == code


def test_retrain_adds_new_flights_and_replaces_the_model(simulated, edited, get_error):
    earlier = edited(simulated(600), lambda table: table)
    boresight.train(boresight.load(earlier), "site", family="nearest")
    earlier.unlink()
    arguments = {"model": "site", "data": str(simulated(seed=1))}
    trial = retrain_model(**arguments, dry_run=True)
    assert (trial.better, trial.replaced, trial.version) == (True, False, 1)
    result = retrain_model(**arguments)
    assert (result.version, result.earlier_flights, result.new_flights) == (2, 8, 8)
    assert result.comparison.new_score > result.comparison.old_score
    store = ModelStore()
    assert len(store.read_outcomes(store.read_card("site")).recording) == 600 + 1200
    assert get_error(retrain_model, **arguments).code == "no_new_flights"
    assert rollback_model(model="site").version == 1


def test_retrain_keeps_the_model_after_mislabelled_flights(near, simulated, edited):
    def shuffle_labels(table):
        beams = np.random.default_rng(0).permutation(table["beam"])
        return table.filter(regex="^(?!pwr_)").assign(beam=beams)

    result = retrain_model(model=near, data=str(edited(simulated(seed=1), shuffle_labels)))
    assert (result.better, result.replaced) == (False, False)
    assert ModelStore().list_versions(near) == [1]


def test_delete_removes_only_the_named_model(near, nearest_model, store_copy, home, get_error):
    for name in (near, "other"):
        store_copy(nearest_model, name)
    (home / "models/near/2/card.json").write_text("damaged")
    assert delete_model(model=near).versions == [1, 2]
    assert [model.name for model in list_stored_models().models] == ["other"]
    assert not (home / "models/near").exists()
    assert get_error(delete_model, model=near).code == "unknown_model"
    assert get_error(delete_model, model="..").code == "bad_name"


def test_retrain_of_a_model_without_outcomes_needs_its_training_data(simulated, edited, get_error):
    earlier, new = edited(simulated(600), lambda table: table), str(simulated(seed=1))
    model = boresight.train(boresight.load(earlier), family="nearest")
    ModelStore().save(replace(model, validation_result=None), "old")
    moved = earlier.rename(earlier.with_name("moved.csv"))
    assert get_error(retrain_model, model="old", data=new).code == "no_stored_flights"
    result = retrain_model(model="old", data=[str(moved), new])
    assert (result.replaced, result.earlier_flights, result.new_flights) == (True, 8, 8)

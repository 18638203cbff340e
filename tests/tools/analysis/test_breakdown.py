import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight.models.store import ModelStore
from boresight.tools.analysis.breakdown import build_breakdown
from boresight.tools.analysis.coverage import count_beams_needed
from boresight.tools.models import evaluate_model


@pytest.mark.parametrize("has_data", [False, True])
def test_flight_scores_equal_those_of_evaluate(near, simulated, has_data):
    arguments = {"model": near} | ({"data": str(simulated(seed=1))} if has_data else {})
    evaluation, breakdown = evaluate_model(**arguments), build_breakdown(**arguments)
    expected = {name: scores.top3 for name, scores in evaluation.by_flight.items()}
    assert {group.name: group.score for group in breakdown.groups} == pytest.approx(expected)
    assert breakdown.worst.name == min(expected, key=expected.get)
    assert breakdown.best.name == max(expected, key=expected.get)
    assert ("never saw (" in str(evaluation)) == has_data


@pytest.mark.parametrize("by", ["day", "place", "height", "beam"])
def test_groups_partition_the_predictions(near, nearest_model, by):
    groups = build_breakdown(model=near, by=by).groups
    counts, validation = [group.predictions for group in groups], nearest_model.card.validation
    assert sum(counts) == validation.windows * validation.horizon
    mean = np.average([group.score for group in groups], weights=counts)
    assert mean == pytest.approx(validation.scores.top3)


def test_causes_name_an_injected_gps_bias(stored, simulated, edited):
    def shift_flight(table):
        shift_deg = np.where(table["seq_index"] == "4", 1.2e-4, 0)
        return table.assign(lon=table["lon"].astype(float) + shift_deg)

    breakdown = build_breakdown(model=stored, data=str(edited(simulated(seed=1), shift_flight)))
    assert (breakdown.worst.name, breakdown.causes[0].feature) == ("4", "beam_offset")
    assert "GPS bias" in str(breakdown)


def test_causes_name_the_distance_from_training(near, simulated, edited):
    def raise_flight(table):
        shift_m = np.where(table["seq_index"] == "2", 70, 0)
        return table.assign(height_m=table["height_m"].astype(float) + shift_m)

    data = str(edited(simulated(seed=1), raise_flight))
    causes = {c.feature: c for c in build_breakdown(model=near, data=data, group="2").causes}
    distance = causes["training_distance_m"]
    assert distance.value > 3 * distance.value_elsewhere and "height_m" in causes


def test_data_statistics_match_the_table(simulated):
    table = pd.read_csv(simulated())
    breakdown = build_breakdown(data=str(simulated()), group="flight 3")
    flight, actual = table[table["seq_index"] == 3], breakdown.selected
    assert (actual.rows, len(breakdown.groups)) == (len(flight), table["seq_index"].nunique())
    assert actual.duration_s == pytest.approx(np.ptp(flight["time_s"]))
    assert actual.max_height_m == pytest.approx(flight["height_m"].max())
    shares = flight["beam"].value_counts(normalize=True)
    assert shares[actual.most_used_beams[0].beam] == shares.max() == actual.most_used_beams[0].share
    true_m = flight[["true_x_m", "true_y_m", "true_z_m"]].diff()
    true_speed = (np.linalg.norm(true_m, axis=1) / flight["time_s"].diff()).mean()
    assert actual.mean_speed_m_per_s == pytest.approx(true_speed, rel=0.2)


@pytest.mark.parametrize(
    ("epoch_s", "expected"), [(0, ["1", "3"]), (1_800_000_000, ["2027-01-15", "2027-01-17"])]
)
def test_days_are_dates_or_numbers(simulated, edited, epoch_s, expected):
    def delay_flights(table):
        delay_s = np.where(table["seq_index"].astype(int) > 2, 2 * 86_400, 0)
        return table.assign(time_s=table["time_s"].astype(float) + epoch_s + delay_s)

    groups = build_breakdown(data=str(edited(simulated(), delay_flights)), by="day").groups
    assert [(group.name, group.flights) for group in groups] == [(expected[0], 2), (expected[1], 6)]


def test_breakdown_rejects_missing_inputs(simulated, edited, get_error):
    untimed = str(edited(simulated(), lambda table: table.drop(columns="time_s")))
    assert get_error(build_breakdown).field == "model"
    assert get_error(build_breakdown, data=untimed, by="day").code == "missing_column"
    assert get_error(build_breakdown, data=untimed, group="99").code == "unknown_group"


@pytest.mark.parametrize("coverage", [0.5, 0.95, 1.0])
def test_beams_needed_is_the_smallest_sufficient_count(near, nearest_model, coverage):
    shares = [0, *nearest_model.card.validation.top_k]
    result = count_beams_needed(model=near, coverage=coverage)
    assert shares[result.beams_needed - 1] < coverage <= shares[result.beams_needed]
    assert result.beams_needed <= result.beams_for_confidence <= 64


def test_model_without_outcomes_uses_its_training_data(simulated, tmp_path, get_error):
    data = shutil.copy(simulated(), tmp_path / "training.csv")
    model = boresight.train(boresight.load(data), "new", family="nearest")
    ModelStore().save(replace(model, validation_result=None), "old")
    old, new = (build_breakdown(model=name) for name in ("old", "new"))
    assert [group.score for group in old.groups] == [group.score for group in new.groups]
    shutil.copy(simulated(seed=1), data)
    assert get_error(build_breakdown, model="old").code == "no_stored_flights"
    assert evaluate_model(model="old").scores == model.card.validation.scores
    assert (
        count_beams_needed(model="old").beams_needed == count_beams_needed(model="new").beams_needed
    )
    data.unlink()
    assert build_breakdown(model="new") == new


def test_truncated_outcomes_are_a_damaged_model(near, home, get_error):
    path = home / "models/near/1/outcomes.npz"
    path.write_bytes(path.read_bytes()[:5000])
    assert get_error(build_breakdown, model=near).code == "damaged_model"

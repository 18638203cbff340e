"""What `inspect` finds in rows that are no track, and how training acts on it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight.data.summary import summarize_recording
from boresight.models.config import TrainingConfig
from boresight.models.training.pipeline import resolve_config
from boresight.models.training.splits import split_flights
from tests.synthetic_logs import make_flight, write_tables

TRACK = make_flight(900)[["lat", "lon", "beam"]]
SHUFFLED = TRACK.sample(frac=1, random_state=0)
USERS = pd.concat([make_flight(200, n).assign(terminal=n) for n in range(3)]).sort_values(
    ["time_s", "terminal"]
)
STRAY = TRACK.assign(lat=TRACK["lat"] + 0.002 * (TRACK.index == 70))


@pytest.fixture
def load(tmp_path):
    return lambda table: boresight.load(write_tables(tmp_path, log=table))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (SHUFFLED, "not in time order"),
        (SHUFFLED.assign(time_s=np.arange(900) / 10), "not in time order"),
        (SHUFFLED[["beam"]], "not in time order"),
        (SHUFFLED.assign(tick=SHUFFLED.index + 5000), "--column index=tick"),
        (USERS[["lat", "lon", "beam"]], "3 users are interleaved"),
        (USERS.drop(columns="centre"), "--column drone=terminal"),
        (TRACK.round(4), "have 4 decimals"),
        (STRAY, "2 times, first in row 71"),
        (STRAY.assign(time_s=TRACK.index / 10), "faster than 150 m/s 2 times"),
        (TRACK.assign(beam=5), 'Column "beam" gives beam 5 in every row'),
        (TRACK.rename(columns={"beam": "Strahl"}), "--label Strahl"),
        (TRACK.assign(Fahrt=TRACK.index // 300), "--column flight=Fahrt"),
        (TRACK.rename(columns={"lat": "Breite", "lon": "Länge"}), "--column lat=Breite"),
    ],
)
def test_summary_reports_finding(load, table, expected):
    assert expected in " ".join(summarize_recording(load(table)).problems)


def test_tracks_and_noisy_hovers_have_no_finding(load):
    noise = np.random.default_rng(0).normal(size=(3, 900))
    hover = pd.DataFrame({"x": 40 + noise[0], "y": noise[1], "beam": 9 + (noise[2] > 0)})
    for table in (TRACK, hover, TRACK.assign(beam=SHUFFLED["beam"].to_numpy())):
        recording = load(table)
        assert (recording.sample_shape, recording.problems) == (None, ())


def test_summary_lists_unused_columns_of_windows_1252_file(tmp_path):
    TRACK.assign(Böe=1, pwr_1=1, pwr_2=2).drop(columns="beam").to_csv(
        tmp_path / "a.csv", index=False, encoding="cp1252"
    )
    assert summarize_recording(boresight.load(tmp_path)).unused_columns == ["Böe"]


def test_shuffled_samples_get_current_beam_model(load):
    model = boresight.train(load(SHUFFLED), family="nearest")
    assert (model.card.spec.history, model.card.spec.horizon) == (1, 0)
    assert model.card.validation.scores.top3 > 0.9
    assert "not in time order" in " ".join(model.card.validation.warnings)


@pytest.mark.parametrize(("fold_count", "test_share"), [(5, 0), (5, 0.25), (1, 0.25)])
def test_splits_hold_out_whole_cities(load, fold_count, test_share):
    recording = load(TRACK.assign(flight=TRACK.index // 75))
    recording = replace(recording, city=(TRACK.index // 300).to_numpy().astype(str))
    spec = resolve_config(TrainingConfig(family="nearest"), recording)
    split = split_flights(recording, spec, test_share, fold_count)
    groups = filter(None, [*split.folds, split.taught, split.test])
    assert sorted(len(group) for group in groups) == [4, 4, 4]
    assert all(len({int(name) // 4 for name in group}) == 1 for group in split.folds)

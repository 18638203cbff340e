"""One small hybrid model on camera and GPS, through training, storing and each mode."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import boresight
from boresight.data.sensors.raw import load_camera
from boresight.data.simulation.drone import TABLE_NAME
from boresight.models.layers.pretrained import load_resnet18
from boresight.models.store import ModelStore


@pytest.fixture(scope="module")
def model(simulated, tmp_path_factory):
    recording = boresight.load(simulated(600, camera=True))
    store = ModelStore(tmp_path_factory.mktemp("home"))
    store.save(boresight.train(recording, layers=1), "multi")
    return store.load("multi")


def test_pretrained_resnet_distinguishes_stripe_orientation():
    images = torch.zeros(3, 3, 64, 64)
    images[0, :, :, ::8], images[1, :, :, 3::8], images[2, :, ::8] = 2, 2, 2
    network = load_resnet18()
    vertical, shifted, horizontal = network(images.to(network.device)).pooler_output.flatten(1)
    assert torch.dist(vertical, shifted) < torch.dist(vertical, horizontal)


def test_every_mode_beats_baseline_with_shared_weights(model, simulated):
    evaluation = model.evaluate(boresight.load(simulated(240, 1, camera=True)))
    assert set(evaluation.modes) == {"camera", "gps"}
    for scores in (evaluation.scores, *evaluation.modes.values()):
        assert scores.top3 > evaluation.baselines["most_frequent"].top3 + 0.3


def test_image_mode_fails_when_drone_is_erased(model, simulated):
    erased = boresight.load(simulated(240, 1, ["camera:erased:0:240"], camera=True))
    assert model.evaluate(erased, ["camera"]).scores.top3 < 0.2


def test_windows_with_corrupt_frame_fall_back_to_gps(model, simulated, tmp_path):
    directory = shutil.copytree(simulated(240, 1, camera=True).parent, tmp_path / "site")
    (directory / "frames/000015.jpg").write_bytes(b"not a picture")
    forecast = model.forecast(boresight.load(directory / TABLE_NAME))
    assert len(forecast.windows) == 8 * (30 - 9)
    assert forecast.warnings == ["10 windows had only gps to go by."]


def test_forecaster_matches_predict_for_bytes_paths_and_arrays(model, simulated):
    path = simulated(240, 1, camera=True)
    table, expected = pd.read_csv(path), model.predict(boresight.load(path).select(np.arange(12)))
    forecaster, loaders = boresight.Forecaster(model), (str, Path.read_bytes, load_camera)

    def run_step(row, camera):
        return forecaster.step({**table.loc[row, ["lat", "lon", "height_m"]], "camera": camera})

    forecasts = [
        run_step(row, loaders[row % 3](path.parent / table.camera[row])) for row in range(12)
    ]
    assert [forecast.inputs for forecast in forecasts[8:10]] == [(), ("gps", "camera")]
    np.testing.assert_allclose(
        [a.chances[:, 0] for a in forecasts[9:]], expected.p_1.to_numpy().reshape(3, 5), atol=5e-3
    )
    broken = run_step(12, b"no image")
    assert broken.inputs == ("gps",)
    assert "not a readable image" in broken.lacking["camera"]


def test_model_trains_and_tracks_on_sweeps_alone(flights):
    recording = replace(flights, position_m=None)
    model = boresight.train(recording, family="geometric", inputs=("sweeps",), epochs=1)
    assert len(boresight.Tracker(model, 8, max_probes=8).propose(None)) == 8

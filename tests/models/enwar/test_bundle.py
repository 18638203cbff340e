import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight import BoresightError
from boresight.data.sensors import raw
from boresight.models.beam_model import BeamModel
from boresight.models.enwar import views
from boresight.models.enwar.live import LiveAgents
from boresight.models.runtime.compilation import wrap_eager
from boresight.models.store import ModelStore
from boresight.tools.models import evaluate_model, list_stored_models, write_predictions


@pytest.fixture(scope="module")
def recording(street):
    return boresight.load(street)


@pytest.fixture(scope="module")
def one_pass(recording):
    return recording.select(np.arange(12))


@pytest.fixture
def bundle(street_bundle):
    """A copy of the shared bundle in this test's workspace."""
    beam, blockage = (
        replace(model, card=model.card.model_copy())
        for model in (street_bundle.beam, street_bundle.blockage)
    )
    ModelStore().save(replace(street_bundle, beam=beam, blockage=blockage), "street")
    return "street"


def test_bundle_rates_and_routes_all_15_sensor_subsets(street_bundle):
    ratings = street_bundle.ratings
    for agent in (ratings.beam, ratings.blockage):
        assert len(agent) == 15
        assert all(0 <= rating.score <= 1 and rating.latency_ms > 0 for rating in agent.values())
    assert street_bundle.blockage.card.stations == 2 and len(street_bundle.stations) == 1
    route = street_bundle.router.select_route(["camera", "gps"])
    assert route.beam and set(route.beam + route.blockage) <= {"lidar", "radar"}


def test_bundle_round_trips_without_pickle(street_bundle, bundle, one_pass, home):
    ModelStore().save(boresight.load_model(bundle), "copy")
    loaded = boresight.load_model("copy")
    assert loaded.predict(one_pass).equals(street_bundle.predict(one_pass))
    assert loaded.handover == street_bundle.handover
    assert loaded.router.build_route_table() == street_bundle.router.build_route_table()
    files = (path for path in (home / "models/copy/1").rglob("*") if path.is_file())
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    beams = ModelStore().load("copy").get_part(BeamModel).predict(one_pass)
    assert beams.equals(loaded.predict(one_pass)[list(beams)])


@pytest.mark.parametrize("sensors", [("gps", "camera", "lidar", "radar"), ("lidar",)])
def test_streaming_predictions_match_batch(street_bundle, one_pass, sensors):
    def get_reading(sensor, row):
        if sensor == "gps":
            return one_pass.position_m[row]
        return raw.read(sensor, one_pass.files[sensor].paths[row])

    window = {
        s: [street_bundle.encode(s, get_reading(s, row)) for row in range(3, 8)] for s in sensors
    }
    table = street_bundle.predict(one_pass, sensors)
    table = table[table["index"] == one_pass.index[7]]
    assert street_bundle.predict_beams(window)[0].probability[:, 0] == pytest.approx(
        table.p_1, abs=1e-3
    )
    probs = street_bundle.predict_blockage(window)[0]
    assert pytest.approx(table[["p_blocked", "p_blocked_2"]].to_numpy(), abs=1e-3) == probs.T
    short = {sensor: items[-1:] for sensor, items in window.items()}
    assert np.isfinite(street_bundle.predict_beams(short)[0].probability).all()


def test_forecaster_accepts_bundle_beam_model(street_bundle, one_pass):
    forecaster, rows = boresight.Forecaster(street_bundle.beam), one_pass.select(np.arange(5))
    for row, (lat, lon) in enumerate(
        zip(*rows.origin.to_geodetic(rows.position_m[:, :2]), strict=True)
    ):
        paths = {sensor: str(files.paths[row]) for sensor, files in rows.files.items()}
        forecast = forecaster.step({"lat": lat, "lon": lon, **paths})
    assert forecast.chances[:, 0] == pytest.approx(street_bundle.predict(rows).p_1, abs=1e-3)


def test_corrupt_frame_drops_only_camera_from_its_windows(street_bundle, one_pass, tmp_path):
    (broken := tmp_path / "broken.jpg").write_bytes(b"not an image")
    paths = one_pass.files["camera"].paths.astype(object)
    paths[5] = str(broken)
    files = {**one_pass.files, "camera": replace(one_pass.files["camera"], paths=paths.astype(str))}
    forecast = street_bundle.forecast(replace(one_pass, files=files))
    assert "5 windows had only gps, lidar and radar to go by." in forecast.warnings
    assert any("1 camera file could not be read" in note for note in forecast.warnings)
    assert len(forecast.to_dataframe()) == 8 * 5 and forecast.to_dataframe().notna().all(axis=None)


def test_tools_score_only_validation_passes_of_training_data(
    street_bundle, bundle, street, tmp_path
):
    result = evaluate_model(
        data=str(street), model=bundle, inputs=["gps"], report=tmp_path / "r.html"
    )
    assert result.windows == result.blockage.windows == street_bundle.card.validation.windows
    assert "validation" in result.split and "F1 t+1" in result.format_details()
    assert result.model_dump()["blockage"]["scores"]["roc_auc"].keys() == {1, 2, 3, 4, 5}
    out = write_predictions(data=str(street), model=bundle, inputs=["gps"], out=tmp_path / "p.csv")
    assert {"beam_1", "sweep_set", "p_blocked", "blocked_2"} <= set(pd.read_csv(out.predictions))
    assert "top-3" in str(list_stored_models()) and "blockage F1" in str(list_stored_models())
    assert boresight.Tracker(bundle).propose(None)


def test_load_rejects_incomplete_bundle(bundle, home):
    shutil.rmtree(home / "models/street/1/blockage")
    with pytest.raises(BoresightError, match="cannot be read"):
        boresight.load_model(bundle)


def test_memory_mapped_views_equal_in_memory_views(street_bundle, one_pass, monkeypatch):
    in_memory = street_bundle.beam.encoder.encode(one_pass, ["radar"])["radar"]
    monkeypatch.setattr(views, "_MAX_IN_MEMORY_BYTES", 0)
    on_disk = street_bundle.beam.encoder.encode(one_pass, ["radar"])["radar"]
    assert isinstance(on_disk, np.memmap) and (on_disk == in_memory).all()


def test_gps_only_drone_bundle_has_no_blockage_model(flights, new_flights):
    boresight.train(flights, name="park", family="enwar", epochs=3)
    bundle = boresight.load_model("park")
    result = bundle.evaluate(new_flights)
    assert bundle.sensors == ("gps",) and bundle.blockage is result.blockage is None
    assert any("no blockage agent" in note for note in bundle.card.validation.warnings)
    assert result.scores.top3 > result.baselines["nearest"].top3
    with pytest.raises(BoresightError, match="no blockage agent"):
        bundle.predict_blockage({"gps": [bundle.encode("gps", np.zeros(3))]})
    with pytest.raises(BoresightError, match="not trained on camera"):
        bundle.encode("camera", np.zeros((8, 8, 3), np.uint8))


def test_drone_bundle_supports_camera_and_sweeps(simulated):
    flights = boresight.load(simulated(steps=400, camera=True))
    bundle = boresight.train(flights, family="enwar", inputs=["camera", "sweeps"], epochs=2)
    assert bundle.ratings.beam.keys() == {"camera+sweeps", "camera", "sweeps"}
    live = LiveAgents(bundle.beam, None, wrap_eager)  # one more design would take seconds to export
    window = {"sweeps": [live.encode("sweeps", power) for power in flights.power[:5]]}
    table = bundle.predict(flights.select(np.arange(5)), ["sweeps"])
    assert live.predict_beams(window)[0].probability[:, 0] == pytest.approx(table.p_1, abs=1e-3)


def test_single_scan_blockage_model_stores_beam_predictor(recording, one_pass):
    design = {"inputs": ["lidar"], "history": 1, "horizon": 1, "epochs": 1}
    model = boresight.train(recording, name="scan", target="blockage", **design)
    table = boresight.load_model("scan").predict(one_pass)
    assert model.beam_predictor and table.equals(model.predict(one_pass))
    assert len(table) == 12 and table.p_blocked.between(0, 1).all()

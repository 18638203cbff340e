import numpy as np
import pandas as pd
import pytest

import boresight
from boresight import BoresightError
from boresight.models.enwar.bundle import Enwar
from boresight.models.store import ModelStore
from boresight.models.training.splits import HELD_OUT_FOLD
from boresight.tools.analysis.breakdown import build_breakdown
from boresight.tools.analysis.comparison import compare_models
from boresight.tools.analysis.coverage import count_beams_needed
from boresight.tools.analysis.readiness import check_readiness
from boresight.tools.analysis.summary import write_summary
from boresight.tools.models import (
    evaluate_model,
    list_stored_models,
    rollback_model,
    train_model,
    write_predictions,
)

BEAM_COUNT = 16


def simulate_fixed_link(row_count, seed):
    """Simulate random blockages, each preceded by an echo that crosses the beams in four rows."""
    rng = np.random.default_rng(seed)
    level_db = -np.abs(np.arange(BEAM_COUNT) - 8.0) + rng.normal(0, 0.15, (row_count, BEAM_COUNT))
    blocked = np.zeros(row_count, int)
    for start in np.cumsum(rng.integers(16, 40, row_count // 16)):
        if start + 3 < row_count:
            level_db[np.arange(start - 4, start), [0, 2, 4, 6]] += 2
            level_db[start : start + 3] -= 15
            blocked[start : start + 3] = 1
    powers = {f"pwr_{beam + 1}": 10 ** (levels / 10) for beam, levels in enumerate(level_db.T)}
    return pd.DataFrame({"index": np.arange(row_count) + 1, "blocked": blocked, **powers})


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    directory, full = tmp_path_factory.mktemp("link"), simulate_fixed_link(1400, seed=0)
    for name, table in {"whole": full, "early": full[:900], "late": full[920:]}.items():
        table.to_csv(directory / f"{name}.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def model(logs):
    early = boresight.load(logs / "early.csv")
    return boresight.train(early, target="blockage", inputs=["sweeps"], horizon=3, epochs=8)


@pytest.fixture
def link(model):
    ModelStore().save(model, "link")
    return "link"


def test_model_predicts_onsets_that_persistence_misses(model, logs):
    result = model.evaluate(boresight.load(logs / "late.csv"))
    assert result.history == 8 and result.events[0] > 10 and "never saw" in result.split
    assert result.scores.f1[3] > 0.9 and result.scores.onset_f1[1] > 0.9
    assert result.baselines["same_as_now"].f1[1] == pytest.approx(2 / 3, abs=0.03)
    assert result.baselines["same_as_now"].onset_f1[1] == 0
    assert result.baselines["boosted_trees"].f1[1] > 0.8


def test_window_prediction_is_independent_of_other_rows(model, logs):
    late = boresight.load(logs / "late.csv")
    in_file = model.predict(late).set_index(["index", "step"])
    for last in (7, 100, 313):
        alone = model.predict(late.select(np.arange(last - 7, last + 1)))
        assert len(alone) == 3
        expected = in_file.loc[late.index[last]].p_blocked.to_numpy()
        assert alone.p_blocked.to_numpy() == pytest.approx(expected, abs=0.01)


def test_evaluate_excludes_training_rows_from_longer_log(model, logs):
    result = model.evaluate(boresight.load(logs / "whole.csv"))
    assert 400 < result.windows <= 500 and "never saw" in result.split
    assert any("left out" in warning for warning in result.warnings)


def test_evaluate_scores_training_log_out_of_fold(model, logs):
    result = model.evaluate(boresight.load(logs / "early.csv"))
    assert "member that never saw it" in result.split and "cut-offs" in result.split
    assert result.baselines["boosted_trees"].f1[1] > 0.7
    level_db = np.random.default_rng(0).normal(0, 3, (1, 8, BEAM_COUNT)).repeat(6, axis=0)
    by_fold = model.trees.predict_probability(level_db, np.array([HELD_OUT_FOLD, *range(5)]))
    assert len(np.unique(by_fold, axis=0)) == 6


def test_tools_accept_stored_model_and_unlabeled_data(model, link, logs, edited, tmp_path):
    assert evaluate_model(data=str(logs / "late.csv"), model=link).scores == (
        model.evaluate(boresight.load(logs / "late.csv")).scores
    )
    unlabeled = edited(logs / "late.csv", lambda table: table.drop(columns="blocked"))
    table = pd.read_csv(
        write_predictions(data=str(unlabeled), model=link, out=tmp_path / "p.csv").predictions
    )
    assert list(table)[:4] == ["index", "step", "p_blocked", "blocked"]
    assert len(table) == 3 * (480 - 7) and table.p_blocked.between(0, 1).all()
    derived = evaluate_model(data=str(unlabeled), model=link)
    assert derived.derived_labels and derived.scores.f1[1] > 0.9
    renamed = edited(logs / "late.csv", lambda table: table.rename(columns={"blocked": "truck"}))
    assert not evaluate_model(data=str(renamed), model=link, label="truck").derived_labels


def test_blockage_model_supports_rollback_and_rejects_beam_tasks(model, link, logs, tmp_path):
    ModelStore().save(boresight.load_model(link), link)
    assert rollback_model(model=link).version == 1
    assert "blockage F1" in str(list_stored_models())
    assert [card.kind for card in ModelStore().list_cards()[0]] == ["blockage model"]
    with pytest.raises(BoresightError, match="predicts blockage, not beams"):
        boresight.Tracker(link)
    with pytest.raises(BoresightError, match="not an Enwar bundle"):
        ModelStore().load(link).get_part(Enwar)
    with pytest.raises(BoresightError, match="report is about beams"):
        evaluate_model(data=str(logs / "late.csv"), model=link, report=tmp_path / "r.html")


def test_sweep_model_rejects_data_without_powers(model, logs, edited):
    labels = edited(logs / "late.csv", lambda table: table[["index", "blocked"]].assign(beam=9))
    with pytest.raises(BoresightError, match="powers at every station"):
        model.predict(boresight.load(labels))


@pytest.mark.parametrize(
    ("change", "design", "says"),
    [
        (lambda table: table.assign(blocked="0"), {}, "too few blockages"),
        (lambda table: table, {"inputs": []}, "--inputs from: sweeps"),
        (lambda table: table, {"family": "hybrid"}, "does not predict blockage"),
        (lambda table: table, {"horizon": 0}, "horizon cannot be 0"),
        (lambda table: table[["blocked"]].assign(beam=9), {}, "power of every beam"),
        (lambda table: table[["index"]].assign(beam=9), {}, "neither blockage labels nor powers"),
    ],
)
def test_train_rejects_unusable_data_or_config(logs, edited, change, design, says):
    data = str(edited(logs / "early.csv", change))
    with pytest.raises(BoresightError, match=says):
        train_model(data=data, name="link", target="blockage", **{"inputs": ["sweeps"]} | design)
    assert ModelStore().list_names() == []


def test_train_accepts_positions_and_labels_without_beams(tmp_path):
    rng = np.random.default_rng(0)
    x_m = np.concatenate([np.arange(40) + rng.random() for _ in range(15)])
    wall = pd.DataFrame(
        {"seq_index": np.arange(600) // 40, "x_m": x_m, "y_m": 20 + rng.random(600)}
    )
    wall.assign(blocked=((x_m > 20) & (x_m < 30)).astype(int)).to_csv(
        tmp_path / "w.csv", index=False
    )
    recording = boresight.load(tmp_path / "w.csv")
    model = boresight.train(recording, name="wall", target="blockage", epochs=24)
    assert model.card.validation.scores.f1[1] > 0.8
    assert boresight.load_model("wall").predict(recording).equals(model.predict(recording))


def test_analysis_tools_score_blockage_by_f1(link, model, logs):
    validation, late = model.card.validation, str(logs / "late.csv")
    assert build_breakdown(model=link).score == pytest.approx(validation.scores.f1[1])
    assert check_readiness(model=link).score == validation.cross_validated_f1.score
    assert "blockage F1" in write_summary(model=link, data=late).text
    ModelStore().save(model, link)
    comparison = compare_models(models=[link, "link@1"], data=late)
    evaluation = evaluate_model(model=link, data=late)
    assert comparison.models[0].score == pytest.approx(evaluation.scores.f1[1])
    assert comparison.baselines["same_as_now"] == evaluation.baselines["same_as_now"].f1[1]
    with pytest.raises(BoresightError, match="predicts blockage, not beams"):
        count_beams_needed(model=link)

"""DeepSense scenario 23. The bounds are other methods' scores under the same protocol."""

from dataclasses import replace

import numpy as np
import pytest

import boresight
from tests.measured.protocol import report_pooled_scores, split_folds, train_fold_models

pytestmark = pytest.mark.full


def test_hybrid_outperforms_mlp_baseline(real_data):
    scores = report_pooled_scores("Hybrid, GPS", train_fold_models(real_data, 23, family="hybrid"))
    assert scores["top1"] > 0.376
    assert scores["top3"] > 0.739


def test_gps_model_outperforms_geometric_baseline(real_data):
    scores = report_pooled_scores("Auto, GPS", train_fold_models(real_data, 23))
    assert scores["top1"] > 0.468
    assert scores["top3"] > 0.839
    assert scores["loss_db"] < 0.44
    assert 0.93 <= scores["sweep_set_coverage"] <= 0.97


def test_gps_model_from_200_labels_is_within_loss_margin(real_data):
    models = []
    for train, test in split_folds(real_data, 23):
        labelled = np.zeros((len(train), 1), dtype=bool)
        labelled[np.random.default_rng(0).choice(len(train), 200, replace=False)] = True
        beam = np.where(labelled, train.beam, -1)
        power = np.where(labelled[..., None], train.power, np.nan)
        models.append((boresight.train(replace(train, beam=beam, power=power)), test))
    scores = report_pooled_scores("Auto, GPS, 200 labels", models)
    assert (
        scores["loss_db"]
        - report_pooled_scores("Auto, GPS", train_fold_models(real_data, 23))["loss_db"]
        < 0.3
    )


def test_sweep_model_outperforms_mlp_on_same_inputs(real_data):
    scores = report_pooled_scores(
        "Auto, GPS and sweeps", train_fold_models(real_data, 23, inputs=("gps", "sweeps"))
    )
    assert scores["top1"] > 0.654
    assert scores["top3"] > 0.922
    assert scores["loss_db"] < 0.19

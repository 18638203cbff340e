"""The tracker on DeepSense 6G, with simulated reports, pooled over five folds of whole flights."""

# ruff: noqa: T201

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight.models.evaluation.scores import compute_flight_interval
from boresight.tools.tracking import ReplaySettings
from tests.control.tracking_sites import keep_best_reports
from tests.measured.protocol import split_folds, train_fold_models

pytestmark = pytest.mark.full
COLUMNS = ["beams_per_step", "loss_db", "within_1db", "switches_per_step", "top1", "top3", "top5"]
PERCENTILES = [50, 90, 95, 99]


def report_pooled_replay(title, models, budget=3.2, has_baselines=True, **options):
    """Print and return the pooled scores, with a row for the tracker and for each baseline."""
    folds, weights, losses_db, flights = [], [], [], []
    for seed, (model, test) in enumerate(models):
        settings = ReplaySettings(seed=seed, **options)
        comparison, link = settings.build_comparison(model, test, [])
        (run,) = comparison.run_tracker([budget])
        runs = {"tracker": run} | (comparison.run_baselines(budget, 10) if has_baselines else {})
        scores = {name: dict(item.compute_scores(link)) for name, item in runs.items()}
        folds.append(pd.DataFrame(scores).T[COLUMNS].astype(float))
        weights.append(np.isfinite(run.loss_db).sum())
        losses_db.append(run.loss_db)
        flights.append(run.recording.flight)
    table = sum(fold * weight for fold, weight in zip(folds, weights, strict=True)) / sum(weights)
    loss_db = np.concatenate(losses_db)
    print(f"\n{title}: {sum(weights)} steps\n{table.round(4).to_string()}")
    print("  loss interval", np.round(compute_flight_interval(loss_db, np.concatenate(flights)), 4))
    print("  loss percentiles", PERCENTILES, np.nanpercentile(loss_db, PERCENTILES).round(2))
    assert table.beams_per_step.tracker <= budget
    return table


def train_geometric_models(directory, scenario):
    return train_fold_models(directory, scenario, family="geometric")


@pytest.mark.parametrize(("budget", "max_loss_db"), [(3.2, 0.05), (6.4, 0.02)])
def test_loss_on_exact_reports(real_data, budget, max_loss_db):
    models = train_geometric_models(real_data, 23)
    table = report_pooled_replay("Exact", models, budget, False, error_db=0, delay_steps=0)
    assert table.loss_db.tracker <= max_loss_db
    assert table.within_1db.tracker >= 0.99


def test_loss_and_switches_on_late_noisy_reports(real_data):
    table = report_pooled_replay("2 dB, one step late", train_geometric_models(real_data, 23))
    assert table.loss_db.tracker <= 0.065
    assert table.switches_per_step.tracker <= 0.25


@pytest.mark.parametrize("options", [{"error_db": 4}, {"offset_share": 0.5}], ids=str)
def test_loss_is_half_of_best_baseline(real_data, options):
    loss_db = report_pooled_replay(
        options, train_geometric_models(real_data, 23), **options
    ).loss_db
    assert loss_db.tracker <= loss_db.drop("tracker").min() / 2


def test_loss_after_training_on_best_4_reports(real_data):
    """The tracker does not run a GPS model's network, so the family is the quickest."""
    models = [
        (boresight.train(keep_best_reports(train), family="nearest"), test)
        for train, test in split_folds(real_data, 23)
    ]
    assert (
        report_pooled_replay("Best-4 training", models, has_baselines=False).loss_db.tracker <= 0.12
    )


def test_mean_car_loss_is_half_of_best_baseline(real_data):
    losses_db = pd.DataFrame(
        report_pooled_replay(f"Scenario {n}", train_geometric_models(real_data, n)).loss_db
        for n in (1, 3, 5, 7, 9)
    )
    best_baseline_db = losses_db.drop(columns="tracker").min(axis=1).mean()
    print(f"Mean: tracker {losses_db.tracker.mean():.4f}, best baseline {best_baseline_db:.4f}")
    assert losses_db.tracker.mean() <= best_baseline_db / 2


@cache
def train_models_without_gps(directory):
    return [
        (
            boresight.train(
                replace(train, position_m=None), family="geometric", inputs=("sweeps",), epochs=1
            ),
            replace(test, position_m=None),
        )
        for train, test in split_folds(directory, 23)
    ]


@pytest.mark.parametrize(
    ("options", "max_loss_db"),
    [
        ({"delay_steps": 0}, 0.25),
        ({"delay_steps": 0, "fixed_probes": True}, None),
        ({"delay_steps": 1}, None),
    ],
    ids=str,
)
def test_loss_without_gps(real_data, options, max_loss_db):
    models, reports = train_models_without_gps(real_data), {"max_probes": 8, "report_beams": 4}
    loss_db = report_pooled_replay(f"No GPS {options}", models, 8, **reports, **options).loss_db
    assert loss_db.tracker <= (max_loss_db or loss_db.fixed_subset)

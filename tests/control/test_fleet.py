from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boresight import BoresightError, Tracker
from boresight.control.tracking.fleet import Fleet

POSITION_COLUMNS = ["lat", "lon", "height_m"]


@pytest.mark.parametrize(("error_db", "delay_steps"), [(0, 0), (2, 1)])
def test_fleet_matches_separate_trackers(gps_model, simulated, error_db, delay_steps):
    """Drones join late, skip steps, lose fixes and probes, land, leave and return."""
    table = pd.read_csv(simulated(1200, 1, ["gps:offset:620:900"]))
    power, rng = table.filter(regex="^pwr_").to_numpy(), np.random.default_rng(0)
    power = power * 10 ** (rng.normal(0, error_db, power.shape) / 10)
    create_tracker = partial(Tracker, gps_model, delay_steps=delay_steps)
    fleet, trackers = Fleet(gps_model, delay_steps=delay_steps), defaultdict(create_tracker)
    fleet.join(["uav3"], budget=9)
    trackers["uav3"], alarm_count = create_tracker(9), 0
    for step in range(70):
        active = rng.permutation(8)[: rng.integers(0, 9) if step % 3 else 8]
        rows = {f"uav{n}": 150 * n + step for n in active}
        fixes = table.loc[list(rows.values()), POSITION_COLUMNS].assign(**{"UAV id": list(rows)})
        fixes.loc[rng.random(len(fixes)) < 0.1, "lat"] = np.nan
        if step == 50:
            fleet.reset(["uav1", "never seen"])
            trackers["uav1"].reset()
            fleet.leave(["uav2"])
            del trackers["uav2"]
        probes = fleet.propose(fixes)
        powers = power[[rows[drone] for drone in probes.drone], probes.beam - 1]
        powers[rng.random(len(powers)) < 0.15] = np.nan
        served = fleet.observe(powers)
        assert served.drone.tolist() == list(rows)
        for n, (drone, fix) in enumerate(
            zip(rows, fixes[POSITION_COLUMNS].to_dict("records"), strict=True)
        ):
            mask = probes.drone == drone
            assert (beams := probes.beam[mask].tolist()) == trackers[drone].propose(fix)
            assert served.beam[n] == trackers[drone].observe(
                dict(zip(beams, powers[mask], strict=True))
            )
            assert served.drifting[n] == trackers[drone].drifting
        alarm_count += served.drifting.sum()
    assert alarm_count > 0


@settings(derandomize=True, deadline=None, database=None, max_examples=8)
@given(st.lists(st.floats(1, 80), min_size=1, max_size=6), st.integers(0, 99))
def test_fleet_respects_each_budget_for_random_powers(gps_model, budgets, seed):
    fleet = Fleet(gps_model, max_report_age_steps=0)
    rng = np.random.default_rng(seed)
    probes_by_drone = Counter()
    step_counts = Counter()
    for drone, budget in enumerate(budgets):
        fleet.join([drone], budget)
    for _ in range(80):
        drones = np.flatnonzero(rng.random(len(budgets)) < 0.9)
        lat, lon = np.array([[47], [8]]) + rng.normal(0, 3e-4, (2, len(drones)))
        height_m = np.where(rng.random(len(drones)) < 0.8, 40, np.nan)
        probes = fleet.propose({"drone": drones, "lat": lat, "lon": lon, "height_m": height_m})
        served = fleet.observe(
            rng.choice([0, 1e-300, 1e-3, 0.3, 1, 1e300, np.nan], len(probes.beam))
        )
        pairs = set(zip(probes.drone, probes.beam, strict=True))
        # Without any report, the previous or the predicted beam is served.
        unreported = {
            pair
            for pair in zip(served.drone, served.beam, strict=True)
            if pair[0] in served.rejected_inputs
        }
        assert len(pairs) == len(probes.beam)
        assert set(zip(served.drone, served.beam, strict=True)) <= pairs | unreported
        probes_by_drone.update(probes.drone.tolist())
        step_counts.update(drones.tolist())
        assert all(
            step_counts[n] <= probes_by_drone[n] <= budgets[n] * step_counts[n] + 64
            for n in step_counts
        )
        fleet.reset(drones[rng.random(len(drones)) < 0.05])


def test_drone_can_leave_between_propose_and_observe(gps_model):
    fleet = Fleet(gps_model)
    probes = fleet.propose({"drone": [7, "b"]})
    fleet.leave([7])
    served = fleet.observe(np.where(probes.beam == np.where(probes.drone == 7, 9, 30), 1.0, 0.1))
    assert (served.drone.tolist(), served.beam.tolist(), fleet.drones) == (["b"], [30], ["b"])


FIXES = {"drone": ["a", "b"], "lat": [47.0001] * 2, "lon": [8, 8], "height_m": [40, 40]}


@pytest.mark.parametrize(
    ("misuse", "named"),
    [
        (lambda f: f.propose(FIXES | {"drone": ["c", "c"]}), "'c' is named twice"),
        (lambda f: f.propose(FIXES | {"drone": ["c", None]}), "no id"),
        (lambda f: f.propose(FIXES | {"drone": "cd"}), "not a list"),
        (lambda f: f.propose(FIXES | {"drone": ["c"]}), "Give lat, lon, height_m"),
        (lambda f: f.propose({"lat": [47]}), "column of drone ids"),
        (lambda f: f.propose([FIXES]), "not a table"),
        (lambda f: f.observe([1.0]), "not 128 numbers"),
        (lambda f: f.observe([-60.0] * 128), "not dB"),
        (lambda f: f.join(["a"], 5), "joined already"),
        (lambda f: f.join(["c"], 0.5), "at least 1"),
    ],
)
def test_fleet_reports_invalid_calls_and_preserves_state(gps_model, misuse, named):
    fleet = Fleet(gps_model)
    with pytest.raises(BoresightError, match="propose first"):
        fleet.observe([])
    fleet.propose({"drone": ["a", "b"]})
    with pytest.raises(BoresightError, match=named):
        misuse(fleet)
    assert fleet.observe(np.arange(128.0)).beam.tolist() == [64, 64]
    assert fleet.drones == ["a", "b"]

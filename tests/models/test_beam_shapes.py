from dataclasses import replace

import numpy as np
import pytest

from boresight.models.beam_shapes import estimate_beam_shapes
from boresight.radio.codebook import build_steering_beams, compute_array_response


def test_beam_shapes_match_array_despite_reflections(flights):
    rng, row_count = np.random.default_rng(0), len(flights)
    angle = np.radians(rng.uniform(-50, 50, row_count))  # from north, where the array faces
    power = (
        np.abs(
            compute_array_response(np.sin(angle), 16).conj() @ build_steering_beams(64, 16, 90).T
        )
        ** 2
    )
    power[::7] = rng.permutation(power[::7])
    road = replace(
        flights,
        position_m=30 * np.column_stack([np.sin(angle), np.cos(angle), np.zeros(row_count)]),
        power=power[:, None],
        beam=power.argmax(axis=1)[:, None],
        stations_m=((0.0, 0.0, 0.0),),
    )
    (shapes,) = estimate_beam_shapes(road)
    first = flights.codebook.first_beam
    for beam in (8, 30, 55):
        centre_deg = -45 + 90 * beam / 63
        half_power_deg = 6.35 / np.cos(np.radians(centre_deg))
        assert shapes[beam + first] == pytest.approx((centre_deg % 360, half_power_deg), abs=0.8)
    assert estimate_beam_shapes(replace(road, power=None))[0][30][1] is None
    assert estimate_beam_shapes(replace(road, stations_m=())) == [{}]
    assert estimate_beam_shapes(replace(road, beam=rng.permutation(road.beam))) == [{}]

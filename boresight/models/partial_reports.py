"""Completes reports of the strongest few beams to full sweeps, by censored (Tobit) regression.

An unreported beam is at most as strong as the weakest reported one, so how often a beam is reported
reveals its level even where the reports' error exceeds the differences between beams.
"""

import numpy as np
import torch
from torch import Tensor, nn

from boresight.radio.lobes import list_beam_indices
from boresight.radio.types import FloatArray, IntArray

_UPDATE_COUNT = 70
_LEVELS_PER_UPDATE = 2**16
_KNOTS_PER_WIDTH = 6
_KNOT_COUNT = 24
_BLOCK_STEPS = 8  # rows that share a depth
_TYPICAL_DEPTH_DB = 8.0
_MIN_ERROR_DB = 0.2


class _LobeModel(nn.Module):
    """A row's level is its peak, plus its depth times a radial lobe with a gain for each beam."""

    def __init__(
        self, block: Tensor, centres: Tensor, widths: Tensor, track: Tensor, peak_db: Tensor
    ) -> None:
        super().__init__()
        self._centres, self._widths, self._track = centres, widths, track
        self._block, self._peak_db = block, peak_db
        self.log_width = nn.Parameter(torch.zeros(len(widths)))
        self.side_lobes = nn.Parameter(torch.zeros(_KNOT_COUNT + 1))
        self.log_gain = nn.Parameter(torch.zeros(centres.shape[1]))
        self.centre_shift = nn.Parameter(torch.zeros_like(centres))
        self.track_shift = nn.Parameter(torch.zeros_like(track))
        self.log_depth = nn.Parameter(torch.zeros(int(block.max()) + 1))
        self.block_shift = nn.Parameter(torch.zeros_like(self.log_depth))
        self.peak_shift = nn.Parameter(torch.zeros_like(peak_db))
        self.log_error = nn.Parameter(torch.zeros(()))

    def forward(self, rows: Tensor) -> Tensor:
        """Return the expected levels [dB], (rows, beams)."""
        scale = 0.3 * self._widths[:, None]
        track = self._track[:, rows] + scale * self.track_shift[:, rows]
        offset = (self._centres + 0.3 * scale * self.centre_shift)[:, None] - track[..., None]
        width = self._widths * self.log_width.exp()
        radius = ((offset / width[:, None, None]).square().sum(dim=0) + 1e-6).sqrt()
        knot = (radius * _KNOTS_PER_WIDTH).clamp(max=_KNOT_COUNT - 1e-3)
        low, high = (self.side_lobes.take(knot.long() + step) for step in (0, 1))
        side_lobes = 0.2 * torch.lerp(low, high, knot.frac()) * radius.square().clamp(max=1)
        lobe = (-2 * radius.square()).exp() + side_lobes
        block = self._block[rows]
        depth_db = _TYPICAL_DEPTH_DB * self.log_depth[block, None].exp()
        peak_db = self._peak_db[rows] + 3 * self.block_shift[block] + self.peak_shift[rows]
        return peak_db[:, None] + depth_db * (lobe * (0.1 * self.log_gain).exp() - 1)

    def compute_penalty(self) -> Tensor:
        """Return the negative log prior."""
        terms = (
            (self.side_lobes.diff(), 3.0),
            (self.side_lobes, 0.3),
            (self.log_gain, 3.0),
            (self.centre_shift, 2.0),
            (self.track_shift, 16.0),
            (self.log_depth, 1.0),
            (self.peak_shift, 0.5),
        )
        return torch.stack([weight * values.square().sum() for values, weight in terms]).sum()


def complete_reports(
    reported_db: FloatArray,
    track: FloatArray,
    spread: FloatArray,
    segment: IntArray,
    axes: tuple[int, ...],
) -> FloatArray:
    """Return every beam's expected level relative to the best one [dB], (rows, beams).

    reported_db: (rows, beams); NaN if unreported.
    track: an initial estimate of each row's beam coordinate, (axis_count, rows).
    spread: the median distance of a reported beam from `track`, (axis_count,).
    """
    centres, (row_count, beam_count) = list_beam_indices(axes).T, reported_db.shape
    widths = 3 * spread
    step = np.arange(row_count) - segment.searchsorted(segment)
    block = np.cumsum(step % _BLOCK_STEPS == 0) - 1
    peak_db = np.nanmean(reported_db, axis=1)
    block_peak_db = (np.bincount(block, peak_db) / np.bincount(block))[block]
    arrays = centres, widths, track, (peak_db + block_peak_db) / 2
    model = _LobeModel(torch.tensor(block), *(torch.tensor(a, dtype=torch.float32) for a in arrays))
    is_reported = torch.tensor(np.isfinite(reported_db))
    weakest_db = np.nanmin(reported_db, axis=1, keepdims=True)
    bound_db = torch.tensor(np.where(is_reported, reported_db, weakest_db), dtype=torch.float32)
    batches = torch.arange(row_count).tensor_split(row_count * beam_count // _LEVELS_PER_UPDATE + 1)
    with torch.enable_grad():
        optimiser = torch.optim.Adam(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _UPDATE_COUNT)
        for _ in range(_UPDATE_COUNT):
            optimiser.zero_grad()
            model.compute_penalty().backward()
            for batch in batches:
                error_db = _MIN_ERROR_DB + model.log_error.exp()
                score = (bound_db[batch] - model(batch)) / error_db
                # Both terms are logistic, whose tails tolerate reflections.
                below = nn.functional.softplus(-1.7 * score)
                density = 2 * below + 1.7 * score + error_db.log()
                loss = torch.where(is_reported[batch], density, below).sum()
                loss.backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        level_db = torch.cat([model(batch) for batch in batches]).numpy()
    return np.asarray(level_db - level_db.max(axis=1, keepdims=True))

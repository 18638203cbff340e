"""A model of a handset's L1-RSRP reports: measurement error, rounding and the best few beams."""

from typing import NamedTuple

import numpy as np

from boresight.radio.types import FloatArray, IntArray

_RESOLUTION_DB = 1.0


class ReportConditions(NamedTuple):
    error_db: float = 2.0  # standard deviation; 0 gives exact levels, without rounding
    offset_share: float = 0.0  # of the error's variance that is a fixed offset for each beam
    report_beams: int | None = None  # how many of the strongest probes a report holds
    seed: int = 0

    def add_error(self, level_db: FloatArray) -> FloatArray:
        """Return the level that a probe of each beam would report. level_db: (rows, beams)."""
        if not self.error_db:
            return level_db
        rng = np.random.default_rng(self.seed)
        error = np.sqrt(1 - self.offset_share) * rng.standard_normal(level_db.shape, np.float32)
        error += np.sqrt(self.offset_share) * rng.standard_normal(level_db.shape[1], np.float32)
        reported_db = ((level_db + self.error_db * error) / _RESOLUTION_DB).round() * _RESOLUTION_DB
        return np.asarray(reported_db, np.float32)

    def keep_strongest(self, level_db: FloatArray, report_index: IntArray) -> FloatArray:
        """Return level_db with NaN beyond each report's `report_beams` strongest probes.

        report_index: the report of each probe, ascending. Ties go to the earlier probe.
        """
        if self.report_beams is None:
            return level_db
        order = np.lexsort((-level_db, report_index))
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order)) - report_index.searchsorted(report_index)
        return np.where(rank < self.report_beams, level_db, np.nan)

"""A link budget that converts levels and probe counts to outage and estimated throughput."""

from typing import NamedTuple

import numpy as np

from boresight.radio.types import BoolArray, FloatArray

SHANNON_EFFICIENCY = 0.75
MAX_BITS_PER_HZ = 7.4  # 256-QAM at the highest code rate


class LinkBudget(NamedTuple):
    noise_db: float  # in the unit of the levels
    bandwidth_hz: float
    outage_snr_db: float
    probe_share: float  # of a step's air time that one probe takes

    def is_outage(self, level_db: FloatArray) -> BoolArray:
        return level_db - self.noise_db < self.outage_snr_db

    def compute_throughput_bps(self, level_db: FloatArray, probe_count: FloatArray) -> FloatArray:
        """Return the attenuated Shannon rate in the air time that the probes leave; 0 in outage."""
        bits = SHANNON_EFFICIENCY * np.log2(1 + 10 ** ((level_db - self.noise_db) / 10))
        data_share = np.maximum(1 - probe_count * self.probe_share, 0) * ~self.is_outage(level_db)
        return np.asarray(self.bandwidth_hz * np.minimum(bits, MAX_BITS_PER_HZ) * data_share)

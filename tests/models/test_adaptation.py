import numpy as np
import pandas as pd
import pytest

import boresight
from boresight.models.adaptation import adapt_model
from boresight.tools.analysis.comparison import compare_models
from boresight.tools.models import adapt_stored_model, rollback_model

ROTATED_ARRAY = ["array:turned:0:9999"]


def test_adapt_corrects_rotated_array_and_rollback_reverts(stored, simulated):
    short_log = str(simulated(240, 2, ROTATED_ARRAY))
    later = boresight.load(simulated(1200, 1, ROTATED_ARRAY))
    assert not adapt_stored_model(data=short_log, model=stored, dry_run=True).replaced
    adapted = adapt_stored_model(data=short_log, model=stored)
    assert (
        adapted.version == 2
        and f"`boresight rollback --model {stored}`" in adapted.format_details()
    )
    assert boresight.load_model(stored).evaluate(later).scores.loss_db < 1.5
    assert compare_models(models=[f"{stored}@1", stored]).models[0].name == stored
    rollback_model(model=stored)
    assert boresight.load_model(stored).evaluate(later).scores.loss_db > 5


def test_adapt_excludes_training_flights_from_appended_log(stored, simulated, edited):
    rotated = pd.read_csv(simulated(240, 2, ROTATED_ARRAY), dtype=str)
    log = edited(
        simulated(),
        lambda old: pd.concat([old, rotated.assign(seq_index="n" + rotated["seq_index"])]),
    )
    adapted = adapt_stored_model(data=str(log), model=stored)
    assert adapted.replaced
    assert "8 flights that the model never saw" in adapted.old.split


def test_adapt_keeps_model_without_drift(stored, simulated):
    adapted = adapt_stored_model(data=str(simulated(240, 2)), model=stored)
    assert (adapted.drifted, adapted.replaced, adapted.version) == (False, False, 1)


@pytest.mark.parametrize(
    "rows", [np.arange(0, 1200, 20), np.arange(150)], ids=["scattered", "one flight"]
)
def test_adapt_on_few_sweeps_generalises_to_whole_site(gps_model, simulated, rows):
    new, later = (boresight.load(simulated(1200, seed, ROTATED_ARRAY)) for seed in (2, 1))
    adaptation = adapt_model(gps_model, new.select(rows))
    assert adaptation.is_better
    assert adaptation.model.evaluate(later).scores.loss_db < 2.5

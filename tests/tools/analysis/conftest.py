from dataclasses import replace

import pytest

import boresight
from boresight.models.store import ModelStore


@pytest.fixture(scope="session")
def nearest_model(flights):
    return boresight.train(flights, family="nearest")


@pytest.fixture
def store_copy():
    def save_copy(model, name):
        ModelStore().save(replace(model, card=model.card.model_copy()), name)
        return name

    return save_copy


@pytest.fixture
def near(nearest_model, store_copy):
    """The name of a `nearest` model of `flights` in this test's workspace."""
    return store_copy(nearest_model, "near")


@pytest.fixture
def get_error():
    def call_tool(tool, **arguments):
        with pytest.raises(boresight.BoresightError) as caught:
            tool(**arguments)
        return caught.value

    return call_tool

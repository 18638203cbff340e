import json

import pytest
from safetensors.numpy import load_file, save_file

import boresight
from boresight import BoresightError
from boresight.models.store import ModelStore
from tests.formats.kinds import FIXTURES, unpack_fixture


def test_save_and_load_preserve_predictions_and_scores(gps_model, stored, new_flights, home):
    loaded = boresight.load_model(stored)
    assert loaded.predict(new_flights).equals(gps_model.predict(new_flights))
    assert loaded.evaluate(new_flights) == gps_model.evaluate(new_flights)
    assert sorted(path.name for path in (home / "models/park/1").iterdir()) == [
        "card.json",
        "outcomes.npz",
        "weights.safetensors",
    ]


def test_rollback_restores_replaced_version(stored):
    store = ModelStore()
    store.save(store.load(stored), stored)
    assert store.rollback(stored).version == 1
    assert store.save(store.load(stored), stored).version == 3
    assert store.rollback(stored).version == 1
    with pytest.raises(BoresightError, match="no earlier version"):
        store.rollback(stored)


def test_failed_save_keeps_current_version(stored, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    store = ModelStore()
    monkeypatch.setattr("boresight.models.model.save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        store.save(store.load(stored), stored)
    assert store.load(stored).card.version == 1


def test_load_refuses_newer_format_and_corrupt_weights(stored, home):
    directory = home / "models/park/1"
    (directory / "weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(BoresightError, match=r"weights .* cannot be read"):
        boresight.load_model(stored)
    (directory / "card.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(BoresightError, match="newer Boresight"):
        boresight.load_model(stored)


def test_load_cached_reads_each_version_once(stored):
    store = ModelStore()
    first = store.load_cached(stored)
    assert store.load_cached(stored) is first
    store.save(store.load(stored), stored)
    assert store.load_cached(stored).card.version == 2


def test_model_loads_from_renamed_directory(stored, home):
    (home / "models/park").rename(home / "models/quay")
    assert boresight.load_model("quay").card.name == "quay"


@pytest.mark.parametrize(
    ("name", "says"), [("../park", "cannot name"), ("prak", 'Did you mean "park"')]
)
def test_load_refuses_invalid_or_unknown_name(stored, name, says):
    with pytest.raises(BoresightError, match=says):
        boresight.load_model(name)


def test_entry_point_registers_family(flights, tmp_path, monkeypatch):
    (tmp_path / "own_family.py").write_text(
        "from boresight.models.baselines import NearestNeighbours\n"
        "class Own(NearestNeighbours): ..."
    )
    info = tmp_path / "own_family-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: own-family\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[boresight.families]\nown = own_family:Own\n")
    monkeypatch.syspath_prepend(tmp_path)
    boresight.train(flights, "mine", family="own")
    assert type(boresight.load_model("mine").ensemble.members[0]).__name__ == "Own"


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_load_refuses_weights_with_flipped_bit(stored, home):
    flip_last_bit(home / "models/park/1/weights.safetensors")
    for load in (ModelStore().load, ModelStore().load_cached, boresight.load_model):
        with pytest.raises(BoresightError, match=r"weights\.safetensors is corrupt"):
            load(stored)


def test_changed_card_value_is_refused_and_changed_whitespace_is_not(stored, home):
    path = home / "models/park/1/card.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields, indent=4), newline="\r\n")
    assert boresight.load_model(stored).card.version == 1
    fields["site"]["origin"][0] += 0.001
    path.write_text(json.dumps(fields))
    with pytest.raises(BoresightError, match=r"card\.json is corrupt"):
        boresight.load_model(stored)


def test_load_refuses_nan_weights_without_checksums(home):
    unpack_fixture(FIXTURES / "0.1.0/beam.tar.xz", home.parent)
    path = home / "models/site/1/weights.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    name = next(n for n in tensors if n.startswith("model.") and tensors[n].dtype.kind == "f")
    tensors[name].fill(float("nan"))
    save_file(tensors, path)
    with pytest.raises(BoresightError, match=r"weights\.safetensors is corrupt"):
        boresight.load_model("site")


@pytest.mark.parametrize("file_name", ["card.json", "weights.safetensors"])
def test_rollback_works_from_but_not_to_corrupt_version(stored, home, file_name):
    store = ModelStore()
    for _ in range(2):
        store.save(store.load(stored), stored)
    for version in (1, 3):
        flip_last_bit(home / f"models/park/{version}" / file_name)
    assert store.rollback(stored).version == 2
    with pytest.raises(BoresightError, match="version 1, cannot be read"):
        store.rollback(stored)
    assert store.load(stored).card.version == 2


@pytest.mark.parametrize("content", ["", "\0", "7"])
def test_retraining_repairs_corrupt_current_file(stored, flights, home, content):
    (home / "models/park/current").write_text(content)
    with pytest.raises(BoresightError, match="cannot be read"):
        boresight.load_model(stored)
    card = boresight.train(flights, stored, family="nearest").card
    assert (card.version, card.replaces, ModelStore().get_current_version(stored)) == (2, 1, 2)

"""Failed writes, damaged objects, rival publishers and devices that go wrong."""

import os
import shutil
import tempfile

import jax
import numpy as np
import pytest
from obstore.store import MemoryStore

import jaxrefit as jr
from jaxrefit.store.backends import Store
from jaxrefit.wire import container
from tests.platforms import each_platform, wrap_writes  # noqa: F401
from tests.support import abstract, assert_same_bits, count_changed, noise, on_device, step
from tests.sync.stores import STATES, failing


class Publisher(jr.Publisher):
    """It publishes JAX arrays, since NumPy ones take the same path on every platform."""

    def publish(self, weights):
        return super().publish(on_device(weights))


def published(url, count, **options):
    pub = Publisher(url, **options)
    for state in STATES[:count]:
        pub.publish(state)
    return pub


def assert_pull_refused(url, state, match):
    sub, held = jr.Subscriber(url), on_device(state)
    with pytest.raises(jr.RefitError, match=match):
        sub.pull(held, donate=True)
    assert_same_bits(held, state)
    assert sub.version is None


@pytest.mark.parametrize("baseline", ["device", "host", "mmap"])
@pytest.mark.parametrize("folder", ["parts", "versions"])
def test_after_a_failed_write_the_next_publish_carries_both_steps(tmp_path, folder, baseline):
    pub = published(tmp_path, 1, baseline=baseline)
    with failing(folder), pytest.raises(jr.RefitError, match="timed out"):
        pub.publish(STATES[1])
    assert jr.Subscriber(tmp_path).latest() == 0
    report = pub.publish(STATES[2])
    assert (report.version, report.kind) == (1, "delta")
    assert report.changed == count_changed(STATES[0], STATES[2])
    assert_same_bits(jr.Subscriber(tmp_path).pull(STATES[0]), STATES[2])


def test_a_real_file_system_failure_is_a_refit_error(tmp_path):
    pub = published(tmp_path, 1)
    (tmp_path / "parts").rename(tmp_path / "aside")
    (tmp_path / "parts").touch()
    with pytest.raises(jr.RefitError, match="Could not write parts/"):
        pub.publish(STATES[1])
    (tmp_path / "parts").unlink()
    (tmp_path / "aside").rename(tmp_path / "parts")
    assert pub.publish(STATES[2]).changed == count_changed(STATES[0], STATES[2])


def test_a_failed_first_publish_can_be_repeated(tmp_path):
    pub = Publisher(tmp_path)
    with failing("versions"), pytest.raises(jr.RefitError):
        pub.publish(STATES[0])
    assert (pub.publish(STATES[1]).version, pub.publish(STATES[2]).kind) == (0, "delta")


def test_a_commit_that_timed_out_but_landed_counts(tmp_path):
    pub = published(tmp_path, 1)
    with failing("versions", lands=True):
        assert pub.publish(STATES[1]).version == 1
    assert pub.publish(STATES[2]).changed == count_changed(STATES[1], STATES[2])


def test_a_commit_that_lands_late_is_followed_by_an_anchor(tmp_path):
    pub = published(tmp_path, 1)
    with failing("versions") as lost, pytest.raises(jr.RefitError):
        pub.publish(STATES[1])
    lost[0]()
    report, sub = pub.publish(STATES[2]), jr.Subscriber(tmp_path)
    assert (report.version, report.kind, pub.publish(STATES[3]).kind) == (2, "anchor", "delta")
    for version in (1, 2, 3):
        assert_same_bits(sub.pull(STATES[version - 1], version=version), STATES[version])


def test_a_failed_anchor_does_not_fail_its_version_and_is_made_up_for(tmp_path, caplog):
    pub = published(tmp_path, 2, anchor_every=2)
    with failing("anchors"):
        assert pub.publish(STATES[2]).anchor_bytes == 0
    assert "Version 2 has no anchor" in caplog.text
    assert pub.publish(STATES[3]).anchor_bytes > 0


@pytest.mark.parametrize("missed", ["versions/000000000002*", "parts/000000000002*"])
def test_a_missed_version_is_not_skipped(tmp_path, missed):
    pub = published(tmp_path, 4)
    next(tmp_path.glob(missed)).unlink()
    assert_pull_refused(tmp_path, STATES[1], "no way to version 3.*000000000002.*missing")
    pub.anchor()
    assert_same_bits(jr.Subscriber(tmp_path).pull(on_device(STATES[1]), donate=True), STATES[3])


@pytest.mark.parametrize("damaged", ["versions/000000000002*", "parts/000000000002*"])
def test_any_damaged_byte_leaves_the_weights_alone(tmp_path, damaged):
    published(tmp_path, 3)
    file = next(tmp_path.glob(damaged))
    data = file.read_bytes()
    for n in range(0, len(data), 3):
        for bad in (data[:n], data[:n] + bytes([data[n] ^ 0x10]) + data[n + 1 :]):
            file.write_bytes(bad)
            assert_pull_refused(tmp_path, STATES[0], "damaged")


def test_objects_that_are_swapped_are_noticed(tmp_path):
    published(tmp_path, 3)
    _, first, second = sorted(tmp_path.glob("parts/*"))
    shutil.copy(first, second)
    assert_pull_refused(tmp_path, STATES[1], "not the part that its manifest names")
    shutil.copy(*sorted(tmp_path.glob("versions/*"))[1:])
    assert_pull_refused(tmp_path, STATES[1], "holds version 1 instead")


def test_a_manifest_cannot_name_a_part_outside_the_store(tmp_path):
    published(tmp_path, 1)
    file = next(tmp_path.glob("versions/*"))
    index = container.read("version", file.read_bytes(), "").index
    index["parts"][0][0] = "../versions/000000000000.safetensors"
    file.write_bytes(container.write("version", index))
    assert_pull_refused(tmp_path, STATES[1], "a part has the name")


def test_a_changed_tree_is_named_on_both_sides(tmp_path):
    pub, renamed = (
        published(tmp_path, 1),
        {"table": STATES[0]["embed"], "layers": STATES[0]["layers"]},
    )
    assert_pull_refused(tmp_path, renamed, "embed: in version 0")
    with pytest.raises(jr.RefitError, match="table: in the given weights"):
        pub.publish(renamed)
    assert pub.publish(STATES[1]).kind == "delta"


def test_a_new_publisher_continues_and_the_old_one_is_refused():
    store = MemoryStore()
    old, new = published(store, 2), Publisher(store)
    report = new.publish(STATES[3])
    assert (report.version, report.kind) == (2, "anchor")
    for call in (lambda: old.publish(STATES[2]), old.anchor):
        with pytest.raises(jr.SupersededError):
            call()
    assert new.publish(STATES[4]).version == 3
    assert_same_bits(jr.Subscriber(store).pull(STATES[1]), STATES[4])


def test_a_takeover_during_a_publish_wins(tmp_path, monkeypatch):
    old, new, create = published(tmp_path, 1), Publisher(tmp_path), Store.create

    def interrupted(self, key, data):
        if key.startswith("versions"):
            monkeypatch.undo()
            new.publish(STATES[3])
        return create(self, key, data)

    monkeypatch.setattr(Store, "create", interrupted)
    with pytest.raises(jr.SupersededError):
        old.publish(STATES[1])
    assert_same_bits(jr.Subscriber(tmp_path).pull(STATES[0]), STATES[3])


def test_a_device_failure_hands_over_what_survives(tmp_path, monkeypatch):
    published(tmp_path, 2)
    sub = jr.Subscriber(tmp_path)

    def fail_on_layers(write, leaves):
        result = write()
        return result if len(leaves) == 1 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(jr.PartialWriteError) as caught:
        wrap_writes(patch, fail_on_layers)
        sub.pull(on_device(STATES[0]), donate=True)
    survivors = caught.value.weights
    assert_same_bits(survivors["embed"], STATES[1]["embed"])
    assert isinstance(survivors["layers"][0]["w"], jax.ShapeDtypeStruct)
    assert_same_bits(sub.pull(survivors, donate=True), STATES[1])


def test_an_anchor_repairs_a_batch_of_which_only_some_leaves_were_lost(tmp_path):
    published(tmp_path, 1)
    held = on_device(STATES[3])
    held["layers"][0] = abstract(held["layers"][0])
    assert_same_bits(jr.Subscriber(tmp_path).pull(held, donate=True), STATES[0])


def test_the_full_check_catches_a_write_that_went_wrong(tmp_path, monkeypatch):
    published(tmp_path, 2)
    sub = jr.Subscriber(tmp_path, verify_every=1)
    with (
        monkeypatch.context() as patch,
        pytest.raises(jr.PartialWriteError, match="full check") as caught,
    ):
        wrap_writes(patch, lambda write, leaves: [-leaf for leaf in leaves])
        sub.pull(on_device(STATES[0]), donate=True)
    assert sub.version is None
    assert_same_bits(sub.pull(caught.value.weights), STATES[1])


def test_a_damaged_baseline_is_never_anchored(tmp_path):
    pub = published(tmp_path, 2, baseline="host")
    baseline = pub._last.baseline  # No public call can damage it.
    baseline.shards(baseline.tree.batches[0])[0][0][0, 0] ^= 1
    with pytest.raises(jr.RefitError, match="no longer equals version 1"):
        pub.anchor()
    assert pub.publish(STATES[2]).kind == "anchor"


def test_large_updates_spool_to_disk_and_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    old = noise((1024, 1024))
    new, pub = step(old, 0.4), Publisher(tmp_path)
    pub.publish(old)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        with pytest.raises(jr.RefitError, match="Could not spool"):
            pub.publish(new)
    for weights in (new, step(new)):
        pub.publish(weights)
    assert_same_bits(jr.Subscriber(tmp_path).pull(abstract(old)), step(new))


def test_a_pull_with_more_changes_than_memory_allows_at_once_needs_no_disk(tmp_path, monkeypatch):
    states = [noise((1024, 1024), "uint16")]
    states += [step(states[0], 1e-5)] * 2
    states[2] = states[1] + (np.arange(1024) < 200).astype("uint16")[:, None]
    pub = Publisher(tmp_path)
    for state in states:
        pub.publish(state)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert_same_bits(jr.Subscriber(tmp_path).pull(on_device(states[0]), donate=True), states[2])


def test_a_write_that_cannot_be_flushed_is_not_called_durable(tmp_path, monkeypatch):
    pub = published(tmp_path, 1)
    with monkeypatch.context() as patch, pytest.raises(jr.RefitError, match="Bad file descriptor"):
        patch.setattr(os, "fsync", lambda descriptor: os.close(-1))
        pub.publish(STATES[1])
    assert pub.publish(STATES[2]).version == 1


def test_a_publisher_notices_that_its_store_was_cleared(tmp_path):
    pub = published(tmp_path / "store", 1)
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(jr.SupersededError, match="was cleared"):
        pub.publish(STATES[1])

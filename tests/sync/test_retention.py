"""``keep``, going back, and finding the head of a long run."""

import gc
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from obstore.store import MemoryStore

import jaxrefit as jr
from jaxrefit.cli import main
from jaxrefit.core.errors import StoreError
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from tests.support import abstract, assert_same_bits, on_device
from tests.sync.stores import (
    STATES,
    before,
    failing,
    intercepted,
    numbers,
    published,
    requests,
    unnamed_parts,
)


@pytest.mark.parametrize("kind", ["directory", "memory"])
@pytest.mark.parametrize(("keep", "oldest"), [(1, 9), (2, 6), (4, 0), (None, 0)])
def test_the_last_anchors_stay_with_the_deltas_after_them(tmp_path, kind, keep, oldest):
    url = tmp_path if kind == "directory" else MemoryStore()
    published(url, 11, anchor_every=3, keep=keep)
    assert numbers(url, "versions") == list(range(oldest, 11))
    assert numbers(url, "anchors") == [n for n in (3, 6, 9) if n >= (oldest if keep else 6)]
    assert not unnamed_parts(url)
    sub, held = jr.Subscriber(url), abstract(STATES[0])
    for version in reversed(range(oldest, 11)):
        held = sub.pull(held, version=version, donate=True)
        assert_same_bits(held, STATES[version])
    if oldest:
        with pytest.raises(jr.RefitError, match=f"at least {oldest}, the oldest .* larger keep"):
            sub.pull(held, version=oldest - 1, donate=True)
        assert_same_bits(held, STATES[oldest])
        assert sub.version == oldest


def counting(version):
    return {"w": (np.arange(512) < version).astype(np.int32)}


def count_up(publisher, versions):
    for version in versions:
        assert publisher.publish(counting(version)).version == version


def test_by_default_old_anchors_thin_out_and_every_version_stays(caplog):
    url = MemoryStore()
    count_up(pub := jr.Publisher(url, anchor_every=2), range(7))
    assert pub.anchor() == 0  # It has a periodic one, which is now wanted for good.
    count_up(pub, range(7, 14))
    pub.anchor()
    count_up(pub, range(14, 30))
    assert numbers(url, "anchors") == [6, 13, 24, 26, 28]
    count_up(jr.Publisher(url, anchor_every=2), range(30, 50))
    assert numbers(url, "anchors") == [13, 32, 46, 48]
    assert not unnamed_parts(url)
    for version in range(50):
        assert_same_bits(jr.HostSubscriber(url).pull(version), counting(version))
    assert not caplog.records


@pytest.mark.parametrize("lost", ["versions", "parts"])
def test_an_anchor_stays_while_it_is_the_only_way_to_its_version(tmp_path, lost):
    count_up(pub := jr.Publisher(tmp_path, anchor_every=2), range(5))
    next(tmp_path.glob(f"{lost}/000000000003*")).unlink()
    count_up(pub, range(5, 15))
    assert numbers(tmp_path, "anchors") == [4, 8, 12, 14]
    assert_same_bits(jr.HostSubscriber(tmp_path).pull(5), counting(5))


def test_a_pull_or_a_verify_that_thinning_overtakes_goes_on(tmp_path):
    count_up(pub := jr.Publisher(tmp_path, anchor_every=2), range(5))
    (anchor,) = Chain(Store(tmp_path)).anchor(2).parts
    with before("read", anchor.key, lambda: count_up(pub, range(5, 7))):
        assert main(["verify", str(tmp_path)]) == 0
    (anchor,) = Chain(Store(tmp_path)).anchor(6).parts
    with before("read", anchor.key, lambda: count_up(pub, range(7, 11))):
        assert_same_bits(jr.HostSubscriber(tmp_path).pull(6), counting(6))


@pytest.mark.parametrize("keep", [None, 1])
def test_a_publisher_that_may_not_delete_says_so_once_and_goes_on(tmp_path, caplog, keep):
    def refuse(*request):
        raise StoreError("Access denied") from PermissionError()

    with intercepted(refuse, ["delete"]):
        count_up(jr.Publisher(tmp_path, anchor_every=2, keep=keep), range(13))
    assert numbers(tmp_path, "anchors") == [2, 4, 6, 8, 10, 12]
    assert ["the store will grow" in record.message for record in caplog.records] == [True]


def test_a_subscriber_left_behind_comes_back_through_an_anchor(tmp_path, caplog):
    published(tmp_path, 11, anchor_every=3, keep=1)
    assert_same_bits(jr.Subscriber(tmp_path).pull(on_device(STATES[2]), donate=True), STATES[10])
    assert "unusable" not in caplog.text  # Nothing is damaged.


def test_a_link_that_is_pointed_at_another_run_does_not_take_retention_there(tmp_path):
    for run in ("own", "other"):
        published(tmp_path / run, 1)
    (link := tmp_path / "latest").symlink_to("own")
    pub = published(link, 1, anchor_every=2, keep=1)
    others = sorted(tmp_path.glob("other/*/*"))
    with before("sizes", "parts", lambda: [link.unlink(), link.symlink_to("other")]):
        pub.publish(STATES[1])
    assert sorted(tmp_path.glob("other/*/*")) == others
    assert numbers(tmp_path / "own", "versions") == [2]


@pytest.mark.parametrize("keep", [3, None])
def test_the_parts_of_failed_attempts_go_and_other_files_stay(tmp_path, keep):
    pub = published(tmp_path, 2, keep=keep)
    with failing("versions"), pytest.raises(jr.RefitError):
        pub.publish(STATES[2])
    (failed,) = unnamed_parts(tmp_path)
    killed, future = f"{failed}#1", failed.replace("000000000002-", "000000000003-")
    for name in (killed, future, "parts/notes.txt"):
        (tmp_path / name).touch()
    pub.publish(STATES[3])
    spared = {future, "parts/notes.txt"}
    assert unnamed_parts(tmp_path) == (spared if keep else spared | {failed, killed})


def test_an_anchor_counts_only_when_it_is_finished(tmp_path):
    pub = published(tmp_path, 2, anchor_every=2, keep=2)
    with failing("anchors") as lost:
        pub.publish(STATES[2])
    pub.publish(STATES[3])
    lost[0]()  # The record lands after its parts were cleared.
    assert numbers(tmp_path, "versions") == [0, 1, 2, 3]
    pub.publish(STATES[4])
    assert numbers(tmp_path, "versions") == [3, 4]
    next(tmp_path.glob("parts/000000000004-*")).unlink()
    for file in tmp_path.glob("parts/000000000004-*"):
        file.write_bytes(b"")
    pub.publish(STATES[5])
    pub.anchor()
    assert numbers(tmp_path, "versions") == [3, 4, 5]


def test_a_failed_deletion_is_logged_and_made_up_for(tmp_path, caplog):
    pub = published(tmp_path, 2, anchor_every=2, keep=1)
    with failing("", method="delete"):
        assert pub.publish(STATES[2]).anchor_bytes > 0
    assert "were not removed" in caplog.text
    pub.publish(STATES[3])
    assert numbers(tmp_path, "versions") == [2, 3]


def test_a_pull_that_retention_overtakes_goes_on_to_the_new_head(tmp_path):
    pub, sub = published(tmp_path, 2, anchor_every=2, keep=1), jr.Subscriber(tmp_path)
    with before("read", "parts", lambda: [pub.publish(state) for state in STATES[2:5]]):
        assert_same_bits(sub.pull(on_device(STATES[0]), donate=True), STATES[4])
    assert sub.version == 4


def test_a_stalled_publisher_cannot_reuse_a_number_that_retention_freed(tmp_path):
    old, new = published(tmp_path, 1), jr.Publisher(tmp_path, anchor_every=2, keep=1)
    takeover = before("create", "versions", lambda: [new.publish(x) for x in STATES[1:5]])
    with takeover, pytest.raises(jr.SupersededError):
        old.publish(STATES[0])  # An empty delta, which has no parts that retention could clear.
    assert numbers(tmp_path, "versions") == [1, 4]
    with pytest.raises(jr.RefitError, match="at least 4"):
        jr.Subscriber(tmp_path).pull(STATES[0], version=1)
    new.publish(STATES[5])
    new.anchor()
    assert numbers(tmp_path, "versions") == [5]


def test_a_stalled_sweep_spares_the_next_publishers_parts(tmp_path):
    old, new = published(tmp_path, 2, keep=1), jr.Publisher(tmp_path)

    def attempt():  # As if it had chosen its number just before version 1 was committed.
        (tmp_path / "versions/000000000001.safetensors").rename(aside := tmp_path / "aside")
        (tmp_path / "mark.safetensors").unlink()
        with failing("versions"), pytest.raises(jr.RefitError):
            new.publish(STATES[2])
        aside.rename(tmp_path / "versions/000000000001.safetensors")

    with before("sizes", "parts", attempt), pytest.raises(jr.SupersededError):
        old.anchor()
    assert len(unnamed_parts(tmp_path)) == 1


@pytest.mark.parametrize("lost", [None, "versions/000000000004.safetensors", "mark.safetensors"])
def test_a_restarted_trainer_never_reuses_a_version_number(tmp_path, lost):
    published(tmp_path, 5, anchor_every=2, keep=1)
    if lost:
        (tmp_path / lost).unlink()
    assert jr.Publisher(tmp_path, keep=1).publish(STATES[0]).version == 5
    assert numbers(tmp_path, "versions") == [5]


@pytest.mark.parametrize("kind", ["directory", "memory"])
@pytest.mark.parametrize("mark", ["stale", "damaged"])
def test_the_head_is_found_whatever_the_mark_says(tmp_path, kind, mark):
    url = tmp_path if kind == "directory" else MemoryStore()
    pub, store = published(url, 2), Store(url)
    stale = bytes(store.read("mark.safetensors"))
    for state in STATES[2:4]:
        pub.publish(state)
    store.overwrite("mark.safetensors", stale if mark == "stale" else stale[:-1])
    assert jr.Subscriber(url).latest() == 3


def test_a_lost_manifest_does_not_hide_the_versions_of_a_publisher_that_writes_no_mark(tmp_path):
    published(tmp_path, 1)
    os.utime(tmp_path / "mark.safetensors", (1, 1))
    with failing("mark", method="overwrite"):
        published(tmp_path, 2)
    (tmp_path / "versions/000000000001.safetensors").unlink()
    assert jr.Subscriber(tmp_path).latest() == 2


def test_the_head_of_a_directory_is_found_without_a_listing(tmp_path):
    published(tmp_path, 2)
    with requests() as seen:
        assert jr.Subscriber(tmp_path).latest() == 1
    assert seen == [("read", "mark.safetensors")]


def test_weights_of_no_version_do_not_walk_the_whole_run(monkeypatch):
    monkeypatch.setattr("jaxrefit.store.chain._LONGEST_WALK", 3)
    monkeypatch.setattr("jaxrefit.store.chain.READS_AT_ONCE", 2)
    pub = jr.Publisher(url := MemoryStore(), anchor_every=10)
    for _ in range(12):
        pub.publish(STATES[0])
    with requests() as seen:
        assert_same_bits(jr.Subscriber(url).pull(STATES[1]), STATES[0])
    assert sum(key.startswith("versions/") for _, key in seen) <= 4 + 1  # One is read ahead.


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts files through /proc")
def test_requests_threads_and_files_do_not_grow_with_the_run(tmp_path):
    pub, sub = jr.Publisher(tmp_path, anchor_every=5, keep=2), jr.Subscriber(tmp_path)
    gc.collect()  # Or earlier tests' files could close meanwhile.
    held, counts, others = abstract(STATES[0]), [], set(threading.enumerate())
    for _ in range(4):
        with requests() as seen:
            for state in STATES[:10]:
                pub.publish_async(state).result()
                held = sub.pull(held, version=sub.prefetch().result(), donate=True)
        for thread in threading.enumerate():
            if thread.name == "jaxrefit-request":
                thread.join(60)
        files = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        counts.append(
            (
                len(seen),
                len(set(threading.enumerate()) - others),
                files,
                len(list(tmp_path.rglob("*"))),
            )
        )
    assert counts[2][0] == counts[3][0]
    assert all(late <= early for early, late in zip(*counts[2:], strict=True))


@pytest.mark.parametrize("keep", [0, True, 1.5])
def test_keep_is_a_count(tmp_path, keep):
    with pytest.raises(jr.RefitError, match="keep: expected an integer of at least 1"):
        jr.Publisher(tmp_path, keep=keep)

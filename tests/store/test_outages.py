"""Stores that drop requests, fill up, stall, or go back in time."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from datetime import timedelta

import pytest

import jaxrefit as jr
from jaxrefit.replica.fetcher import Fetcher
from jaxrefit.store.directory import DirectoryBackend
from tests.support import abstract, assert_same_bits, noise, on_device, step
from tests.sync.stores import (
    STATES,
    before,
    contents,
    failing,
    faulty_writer,
    numbers,
    published,
    restore,
    unnamed_parts,
)

FAILURES = {
    "lost before": lambda serve: None,
    "lost after": lambda serve: serve() and None,
    "conflict": lambda serve: (409, b"<Error><Code>ConditionalRequestConflict</Code></Error>", {}),
    "timed out": lambda serve: (400, b"<Error><Code>RequestTimeout</Code></Error>", {}),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_every_write_survives_two_failures_in_a_row(s3, failure, caplog):
    tries = {}

    def fail_twice(method, key, serve):
        tries[method, key] = count = tries.get((method, key), 0) + 1
        return FAILURES[failure](serve) if method != "GET" and count <= 2 else serve()

    s3.hook = fail_twice
    published(s3.url(), 4, anchor_every=2, keep=1, storage_options=s3.options)
    written = {key.split("/")[1] if key else "" for method, key in tries if method != "GET"}
    assert written == {"epochs", "parts", "versions", "anchors", "mark.safetensors", ""}
    assert (numbers(s3.url(), "versions", s3.options), caplog.text) == ([2, 3], "")
    sub = jr.Subscriber(s3.url(), storage_options=s3.options)
    assert_same_bits(sub.pull(abstract(STATES[0])), STATES[3])


def test_a_write_that_gets_no_answer_in_time_is_made_again(s3):
    repeated, first = threading.Event(), [True]

    def hang_once(method, key, serve):
        if method == "PUT" and "/parts/" in key:
            return (
                repeated.wait(60) and None if first and first.pop() else repeated.set() or serve()
            )
        return serve()

    s3.hook = hang_once
    s3.options["client_options"]["timeout"] = timedelta(seconds=1)
    assert jr.Publisher(s3.url(), storage_options=s3.options).publish(STATES[0]).version == 0


@pytest.mark.parametrize(("answer", "tries"), [((403, b"", {}), 1), (None, 4)])
def test_a_refusal_is_not_retried_and_an_outage_only_as_often_as_configured(s3, answer, tries):
    s3.options["retry_config"]["max_retries"], seen = 3, []
    pub = published(s3.url(), 1, storage_options=s3.options)
    s3.hook = lambda method, key, serve: seen.append(key) or answer if method == "PUT" else serve()
    with pytest.raises(jr.StoreError, match="Could not write parts/"):
        pub.publish(STATES[1])
    assert len(seen) == tries


class Disk:
    """Makes directories refuse what would take ``folder`` past ``size`` bytes."""

    def __init__(self, monkeypatch, folder, size):
        self.size, create, lock = size, DirectoryBackend.create, threading.Lock()

        def create_if_room(backend, key, pieces):
            with lock:
                used = sum(file.stat().st_size for file in folder.glob("*/*"))
                if used + sum(map(len, pieces)) > self.size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return create(backend, key, pieces)

        monkeypatch.setattr(DirectoryBackend, "create", create_if_room)


def test_a_disk_that_was_full_for_a_moment_takes_anchors_again(tmp_path, monkeypatch, caplog):
    weights, disk = noise((2048, 1024)), Disk(monkeypatch, tmp_path, 7 * 2**20)
    pub = jr.Publisher(tmp_path, anchor_every=2, keep=1)
    for version in range(5):
        assert pub.publish(weights := step(weights, 1e-5)).version == version
        assert not unnamed_parts(tmp_path)
    assert caplog.text.count("has no anchor") == 3
    disk.size = 9 * 2**20
    assert pub.publish(weights).anchor_bytes > 0
    assert numbers(tmp_path, "versions") == [5]


def test_a_restarted_trainer_clears_what_a_killed_one_left_on_a_full_disk(tmp_path, monkeypatch):
    with failing("versions"), pytest.raises(jr.StoreError):
        published(tmp_path, 1)
    Disk(monkeypatch, tmp_path, 12_000)
    pub = jr.Publisher(tmp_path, keep=1)
    with pytest.raises(jr.StoreError, match="No space left"):
        pub.publish(STATES[1])
    assert pub.publish(STATES[1]).version == 0
    assert not unnamed_parts(tmp_path)


def test_after_a_restore_a_publisher_sends_whole_weights_under_a_new_number(tmp_path, caplog):
    pub, sub = published(tmp_path, 2), jr.Subscriber(tmp_path)
    snapshot = contents(tmp_path)
    for state in STATES[2:4]:
        pub.publish(state)
    held = sub.pull(abstract(STATES[0]))
    restore(tmp_path, snapshot)
    with pytest.raises(jr.StoreError, match=r"no longer has version 3\. Call publish"):
        pub.anchor()
    reports = [pub.publish(state) for state in STATES[4:6]]
    assert [(x.version, x.kind) for x in reports] == [(4, "anchor"), (5, "delta")]
    assert caplog.text.count("restore from a snapshot") == 1
    assert_same_bits(sub.pull(held, donate=True), STATES[5])


def test_a_restore_in_the_middle_of_a_publish_is_made_good_by_an_anchor(tmp_path):
    pub = published(tmp_path, 1)
    snapshot = contents(tmp_path)
    pub.publish(STATES[1])
    with before("create", "versions", lambda: restore(tmp_path, snapshot)):
        assert pub.publish(STATES[2]).anchor_bytes > 0
    assert_same_bits(jr.Subscriber(tmp_path).pull(STATES[1]), STATES[2])


@pytest.mark.parametrize("length", [1, 3, 4])
def test_wait_sees_the_run_that_follows_a_cleared_store(tmp_path, caplog, length):
    url, sub = tmp_path / "store", jr.Subscriber(tmp_path / "store")
    published(url, 3)
    held = sub.pull(abstract(STATES[0]))
    shutil.rmtree(url)
    assert sub.wait(timeout=0) is None
    pub = jr.Publisher(url)
    for state in STATES[5 : 5 + length]:
        pub.publish(state)
    assert sub.wait(timeout=60) == length - 1
    assert_same_bits(sub.pull(held, donate=True), STATES[4 + length])
    assert caplog.text.count("cleared or restored") == 1
    assert sub.wait(timeout=0) is None


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 40)])
def test_damage_to_the_version_that_a_server_holds_does_not_send_it_back(tmp_path, damage):
    published(tmp_path, 3)
    sub = jr.Subscriber(tmp_path)
    sub.pull(STATES[0])
    damage(tmp_path / "versions/000000000002.safetensors")
    assert sub.wait(timeout=0) is None


@pytest.mark.parametrize("wrong", ["delta", "anchor"])
def test_a_part_with_good_checksums_and_wrong_content_is_routed_around(tmp_path, caplog, wrong):
    pub, sub = published(tmp_path, 2), jr.Subscriber(tmp_path)
    with faulty_writer():
        pub.publish(STATES[2]) if wrong == "delta" else pub.anchor()
    if wrong == "delta":
        held = on_device(STATES[1])
        with pytest.raises(jr.CorruptError, match=r"delta of version 2 in .* is unusable"):
            sub.pull(held, donate=True)
        assert_same_bits(held, STATES[1])
        pub.anchor()
    pub.publish(STATES[3])
    held = on_device(STATES[0]) if wrong == "delta" else abstract(STATES[0])
    assert_same_bits(sub.pull(held, donate=True), STATES[3])
    assert f"is unusable. The {wrong} of version" in caplog.text
    assert sub.last_pull.anchor == (2 if wrong == "delta" else 0)


@pytest.mark.parametrize("is_same_model", [True, False])
def test_a_pull_that_has_written_a_step_still_moves_on_to_a_new_head(
    tmp_path, monkeypatch, is_same_model
):
    pub, sub = published(tmp_path, 2), jr.Subscriber(tmp_path)
    with faulty_writer():
        pub.publish(STATES[2])
    exclude, last = Fetcher.exclude, STATES[3] if is_same_model else {"other": STATES[3]}

    def take_over_and_exclude(*arguments, **options):
        jr.Publisher(tmp_path, keep=1).publish(last)
        exclude(*arguments, **options)

    monkeypatch.setattr(Fetcher, "exclude", take_over_and_exclude)
    if is_same_model:
        assert_same_bits(sub.pull(on_device(STATES[0]), donate=True), last)
        assert (sub.version, sub.last_pull.anchor) == (3, 3)
    else:
        with pytest.raises(jr.PartialWriteError, match="has other leaves") as caught:
            sub.pull(on_device(STATES[0]), donate=True)
        assert_same_bits(caught.value.weights, STATES[1])


def test_an_interrupted_publish_that_did_commit_is_not_built_upon(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    pub = published(tmp_path, 1)
    with before("overwrite", "mark", interrupt), pytest.raises(KeyboardInterrupt):
        pub.publish(STATES[1])
    with pytest.raises(jr.InputError, match="was interrupted"):
        pub.anchor()
    assert pub.publish(STATES[2]).kind == "anchor"
    assert_same_bits(jr.Subscriber(tmp_path).pull(STATES[1]), STATES[2])


@pytest.mark.parametrize("stalled", ["", "/parts/"], ids=["listing", "download"])
def test_serving_goes_on_while_the_store_stalls(s3, monkeypatch, stalled):
    monkeypatch.setattr("jaxrefit.store.watching.GRACE_SECONDS", 0.05)
    pub = published(s3.url(), 1, storage_options=s3.options)
    sub = jr.Subscriber(s3.url(), storage_options=s3.options)
    held = sub.pull(abstract(STATES[0]))
    pub.publish(STATES[1])
    arrived, released, answered = threading.Event(), threading.Event(), []

    def stall(method, key, serve):
        if stalled in key:
            arrived.set()
            answered.append(released.wait(60))
        return serve()

    s3.hook = stall
    while not arrived.wait(0.01):
        assert sub.ready() is None
    assert (sub.ready(), sub.wait(timeout=0.01)) == (None, 1 if stalled else None)
    assert not answered
    released.set()
    while (version := sub.ready()) is None:
        pass
    s3.requests.clear()
    assert_same_bits(sub.pull(held, version=version, donate=True), STATES[1])
    assert s3.requests == []
    assert sub.ready() is None  # This may begin a poll, so it comes second.


def test_wait_logs_an_outage_once_and_raises_a_refusal(s3, caplog):
    published(s3.url(), 1, storage_options=s3.options)
    s3.options["retry_config"]["max_retries"], answers = 0, [(503, b"", {})] * 3
    sub = jr.Subscriber(s3.url(), storage_options=s3.options)
    s3.hook = lambda method, key, serve: answers.pop() if answers else serve()
    assert sub.wait(timeout=60) == 0
    assert (answers, caplog.text.count("until the store is back")) == ([], 1)
    s3.hook = lambda method, key, serve: (403, b"", {})
    with pytest.raises(jr.StoreError, match="403"):
        sub.wait(timeout=60)


@pytest.mark.parametrize("receiver", [threading.main_thread, threading.current_thread])
@pytest.mark.parametrize("call", ["publish", "pull", "latest"])
def test_ctrl_c_ends_a_call_on_a_stalled_store(s3, call, receiver):
    pub = published(s3.url(), 1, storage_options=s3.options)
    sub = jr.Subscriber(s3.url(), storage_options=s3.options)
    released, answered, once = threading.Event(), [], threading.Lock()

    def stall(method, key, serve):
        if once.acquire(blocking=False):
            signal.pthread_kill(receiver().ident, signal.SIGUSR1)
        answered.append(released.wait(20))
        return serve()

    s3.hook, handler = stall, signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sub.latest() if call == "latest" else getattr(pub if call == "publish" else sub, call)(
                STATES[1]
            )
        assert not answered
    finally:
        signal.signal(signal.SIGUSR1, handler)
        released.set()


def test_a_signal_ends_a_command_on_a_stalled_store():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = [f"endpoint=http://127.0.0.1:{silent.getsockname()[1]}", "skip_signature=true"]
        options += ["region=us-east-1", "client_options.allow_http=true"]
        command = [sys.executable, "-m", "jaxrefit", "inspect", "s3://bucket/run"]
        with subprocess.Popen(
            [*command, *(f"-o{option}" for option in options)],
            stderr=subprocess.DEVNULL,
        ) as child:
            try:
                silent.settimeout(300)
                with silent.accept()[0]:
                    child.terminate()
                    assert child.wait(25) == 143  # A request times out after 30 seconds.
            finally:
                child.kill()

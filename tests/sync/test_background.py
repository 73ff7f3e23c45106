"""``publish_async``, ``prefetch``, and parts that travel several at a time."""

import copy
import pickle
import shutil
import subprocess
import sys
import threading
import time
import weakref
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.core.threads import Job, in_parallel
from jaxrefit.store import parts
from jaxrefit.wire import zstd
from tests.support import (
    abstract,
    assert_same_bits,
    count_changed,
    noise,
    on_device,
    sharding,
    step,
    trained,
)
from tests.sync.stores import STATES, before, failing, intercepted, requests

ROWS = sharding((4,), "x")


@pytest.mark.parametrize(
    ("baseline", "placement"), [("device", ROWS), ("host", ROWS), ("host", "numpy")]
)
def test_the_weights_are_free_before_anything_is_uploaded(tmp_path, baseline, placement):
    pub = jr.Publisher(tmp_path, baseline=baseline, anchor_every=3)
    mixed = {**step(STATES[1]), "layers": [step(STATES[1]["layers"][0], 1), STATES[2]["layers"][1]]}
    states = [STATES[0], STATES[1], mixed, step(mixed), step(mixed, 1)]
    for n, state in enumerate(states):
        weights = copy.deepcopy(state) if placement == "numpy" else on_device(state, placement)
        gate = threading.Event()
        with before("create", "", lambda gate=gate: gate.wait(60)):
            future = pub.publish_async(weights, metadata={"step": n})
            for leaf in jax.tree.leaves(weights):
                leaf.fill(0) if placement == "numpy" else leaf.delete()
            watched, weights = weakref.ref(weights["embed"]), None
            assert (future.done(), future.cancel(), watched()) == (False, False, None)
            gate.set()
            report = future.result()
        assert (report.version, report.anchor_bytes > 0) == (n, n % 3 == 0)
        assert report.changed == (count_changed(states[n - 1], state) if n else 4096)
        for held in (abstract(state), states[n - 1]):
            assert_same_bits(jr.Subscriber(tmp_path).pull(held), state)


@pytest.mark.parametrize("codec", ["fast", "compact"])
def test_publish_async_returns_before_the_changes_are_coded(tmp_path, monkeypatch, codec):
    old, new = trained((256, 256))
    pub, gate, coded = jr.Publisher(tmp_path, codec=codec), threading.Event(), []

    def compress_later(*arguments, compress=zstd.compress):
        coded.append(gate.wait(60))
        return compress(*arguments)

    pub.publish(on_device(old, ROWS))
    monkeypatch.setattr(zstd, "compress", compress_later)
    future = pub.publish_async(weights := on_device(new, ROWS))
    weights.delete()
    assert (coded, future.done()) == ([], False)
    gate.set()
    assert (future.result().changed, any(coded)) == (count_changed(old, new), True)
    assert_same_bits(jr.Subscriber(tmp_path).pull(old), new)


def test_calls_wait_for_the_upload_before_them(tmp_path):
    with jr.Publisher(tmp_path) as pub:
        futures = [pub.publish_async(state) for state in STATES[:3]]
        assert pub.anchor() > 0
        futures.append(pub.publish_async(STATES[3]))
    assert [future.result(0).version for future in futures] == [0, 1, 2, 3]
    assert_same_bits(jr.Subscriber(tmp_path).pull(STATES[0]), STATES[3])


@pytest.mark.parametrize("ask", ["result", "publish", "publish_async", "anchor", "close"])
def test_a_background_error_reaches_the_caller_once(tmp_path, ask, caplog):
    pub = jr.Publisher(tmp_path)
    pub.publish(STATES[0])
    with failing("versions"):
        future = pub.publish_async(step(STATES[0], 1))
        call = getattr(future if ask == "result" else pub, ask)
        with pytest.raises(jr.RefitError, match="timed out") as caught:
            call(*[STATES[1]] * ask.startswith("publish"))
    assert caught.value is future.exception()
    assert "publish_async failed" in caplog.text
    if ask != "close":
        report = pub.publish_async(STATES[2]).result()
        assert (report.version, report.changed) == (1, count_changed(STATES[0], STATES[2]))


def test_a_background_error_does_not_hide_the_callers(tmp_path):
    with failing("parts"), pytest.raises(ZeroDivisionError), jr.Publisher(tmp_path) as pub:
        pub.publish_async(STATES[0])
        raise ZeroDivisionError


def test_a_program_finishes_its_upload_before_it_exits(tmp_path):
    code = """
import sys, time, numpy as np, jaxrefit as jr
from jaxrefit.store.backends import Store
create = Store.create
Store.create = lambda *args: time.sleep(0.3) or create(*args)
jr.Publisher(sys.argv[1]).publish_async(np.arange(3))
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=300)
    assert jr.Subscriber(tmp_path).pull(np.zeros(3, int)).tolist() == [0, 1, 2]


def test_bad_input_is_refused_at_once_and_not_in_the_future(tmp_path):
    with pytest.raises(jr.RefitError, match="metadata"):
        jr.Publisher(tmp_path).publish_async(STATES[0], metadata={1: 2})
    with pytest.raises(jr.RefitError, match=r"version: .*found -1"):
        jr.Subscriber(tmp_path).prefetch(version=-1)


def test_a_commit_that_lands_late_is_followed_by_an_anchor_in_the_background(tmp_path):
    pub = jr.Publisher(tmp_path)
    pub.publish(STATES[0])
    with failing("versions") as lost:
        assert pub.publish_async(STATES[1]).exception()
    lost[0]()
    assert pub.publish_async(STATES[2]).result().kind == "anchor"
    assert_same_bits(jr.Subscriber(tmp_path).pull(STATES[1]), STATES[2])


def test_after_a_prefetch_a_pull_makes_no_request(tmp_path):
    pub, sub, held = jr.Publisher(tmp_path), jr.Subscriber(tmp_path), abstract(STATES[0])
    assert sub.prefetch().result() is None
    for version in (1, 3):
        for state in STATES[version - 1 : version + 1]:
            pub.publish(state)
        assert sub.prefetch().result() == version
        assert sub.version != version
        with requests() as seen:
            held = sub.pull(held, version=version, donate=True)
        assert not seen
        assert_same_bits(held, STATES[version])


def test_a_pull_waits_for_a_prefetch_and_fetches_only_the_rest(tmp_path):
    pub, sub, gate = jr.Publisher(tmp_path), jr.Subscriber(tmp_path), threading.Event()
    pub.publish(STATES[0])
    held = sub.pull(abstract(STATES[0]))
    for state in STATES[1:3]:
        pub.publish(state)
    with requests() as seen, before("read", "parts", lambda: gate.wait(60)):
        future = sub.prefetch(version=1)
        assert sub.prefetch(version=1) is future
        threading.Timer(0.05, gate.set).start()
        assert_same_bits(sub.pull(held, donate=True), STATES[2])
    assert [int(key[6:18]) for _, key in seen if key.startswith("parts/")] == [1, 2]


def test_a_prefetch_for_other_weights_does_no_harm(tmp_path):
    pub, sub = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)
    for state in STATES[:4]:
        pub.publish(state)
    for held in (STATES[0], abstract(STATES[0]), STATES[5]):
        sub.pull(STATES[0], version=2)
        assert_same_bits(sub.pull(held, version=sub.prefetch().result()), STATES[3])


def test_a_failed_prefetch_has_the_error_and_the_pull_tries_again(tmp_path):
    jr.Publisher(tmp_path).publish(STATES[0])
    sub = jr.Subscriber(tmp_path)
    with failing("parts", method="read"):
        with pytest.raises(jr.RefitError, match="timed out"):
            sub.prefetch().result()
        sub.prefetch()
        with pytest.raises(jr.RefitError, match="timed out"):
            sub.pull(STATES[1])
    assert_same_bits(sub.pull(STATES[1]), STATES[0])


@pytest.mark.parametrize("again", [False, True])
def test_a_prefetch_from_a_store_since_cleared_is_not_taken_for_the_new_run(tmp_path, again):
    jr.Publisher(tmp_path).publish(STATES[0])
    sub = jr.Subscriber(tmp_path)
    sub.prefetch().result()
    shutil.rmtree(tmp_path)
    jr.Publisher(tmp_path).publish(STATES[1])
    version = sub.prefetch(version=0).result() if again else None
    assert_same_bits(sub.pull(STATES[2], version=version), STATES[1])


def test_prefetches_that_fail_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_LARGEST_PART", 1024)
    jr.Publisher(tmp_path).publish(on_device(STATES[0], ROWS))
    max(tmp_path.glob("parts/*")).unlink()
    with jr.Subscriber(tmp_path) as sub:
        spooled = [sub.prefetch().exception() and sub._fetcher.traffic["store"] for _ in range(2)]
    assert spooled[0] == spooled[1] > 0


def test_a_prefetch_does_not_wait_for_the_one_before(tmp_path):
    pub, sub, gate = jr.Publisher(tmp_path), jr.Subscriber(tmp_path), threading.Event()
    for state in STATES[:2]:
        pub.publish(state)
    with before("read", "parts", lambda: gate.wait(60)):
        futures = [sub.prefetch(version=version) for version in (0, 1)]
        assert not futures[0].done()
        gate.set()
        assert_same_bits(sub.pull(STATES[2]), STATES[1])
    assert [future.result(0) for future in futures] == [0, 1]


def test_pulls_that_overlap_do_not_share_their_downloads(tmp_path):
    pub, sub = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)
    for state in STATES[:2]:
        pub.publish(state)
    with before("read", "parts/000000000000", lambda: sub.pull(STATES[0])):
        assert_same_bits(sub.pull(abstract(STATES[0])), STATES[1])


def test_new_ends_can_be_handed_to_another_process(tmp_path):
    pub, sub = pickle.loads(pickle.dumps([jr.Publisher(tmp_path), jr.Subscriber(tmp_path)]))
    pub.publish_async(STATES[0]).result()
    assert_same_bits(sub.pull(STATES[1], version=sub.prefetch().result()), STATES[0])


def test_a_job_runs_once_if_its_thread_cannot_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    runs = []
    with ThreadPoolExecutor(1) as worker:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            Job(lambda: runs.append(1), worker)
        Job(lambda: runs.append(2), worker)
    assert runs == [1, 2]


@pytest.mark.parametrize("method", ["create", "read", "read_range"])
def test_parts_travel_several_at_a_time(tmp_path, monkeypatch, method):
    monkeypatch.setattr(parts, "_LARGEST_PART", 1024)
    if method == "read_range":
        monkeypatch.setattr(parts, "MAX_READ_BYTES", 0)
    meeting, arrivals = threading.Barrier(2), [1, 2]

    def meet(store, method, key, send):
        if key.startswith("parts/") and arrivals and arrivals.pop():
            meeting.wait(60)
        return send()

    with intercepted(meet, [method]):
        jr.Publisher(tmp_path).publish(on_device(STATES[0], ROWS))
        assert_same_bits(jr.Subscriber(tmp_path).pull(abstract(STATES[0])), STATES[0])
    assert not arrivals


def test_only_so_many_bytes_are_under_way():
    taken = []
    tasks = (taken.append(n) or (10, lambda n=n: n) for n in range(20))
    for n, result in enumerate(in_parallel(tasks, 30)):
        assert (result, len(taken)) == (n, min(n + 4, 20))


@pytest.mark.large
def test_a_leaf_above_2_to_the_31_elements_in_a_part_above_2_gib(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrefit.store.parts.part_size", lambda nbytes: 2**32)
    weights = noise((2**31 + 2**20,), np.uint8)
    positions = [0, 2**31 - 1, 2**31, weights.size - 1]
    with jr.Publisher(tmp_path, baseline="mmap") as pub:
        pub.publish(weights)
        weights[positions] += 1
        assert pub.publish_async(weights).result().changed == 4
    assert max(file.stat().st_size for file in tmp_path.glob("parts/*")) > 2**31
    held = np.asarray(jr.Subscriber(tmp_path).pull(abstract(weights), donate=True))
    assert np.array_equal(held, weights)


def test_ready_keeps_the_sound_parts_of_a_damaged_anchor_and_rests_between_tries(
    tmp_path, monkeypatch
):
    publisher = jr.Publisher(tmp_path)
    weights = {"w": np.random.default_rng(0).integers(0, 2**32, 2**20, np.uint32)}
    publisher.publish(weights)
    *sound, damaged = sorted(tmp_path.glob("parts/*"))
    intact = damaged.read_bytes()
    damaged.write_bytes(intact[:-100] + bytes(100))
    skipped = [0.0]  # The follower's clock runs a second for each poll.
    clock = SimpleNamespace(monotonic=lambda: skipped[0], sleep=time.sleep)
    monkeypatch.setattr("jaxrefit.replica.follower.time", clock)

    def poll(subscriber):
        skipped[0] += 1
        time.sleep(0.005)
        version = subscriber.ready()
        futures.wait([subscriber._prefetch[1]] if subscriber._prefetch else [])
        return version

    with jr.HostSubscriber(tmp_path) as subscriber, requests() as seen:
        assert not any(poll(subscriber) is not None for _ in range(200))
        reads = [[key for _, key in seen].count(f"parts/{x.name}") for x in (*sound, damaged)]
        assert len(sound) > 1 and set(reads[:-1]) == {1} and 2 <= reads[-1] <= 16
        damaged.write_bytes(intact)
        while poll(subscriber) is None:
            pass
        assert_same_bits(subscriber.pull(0), weights)

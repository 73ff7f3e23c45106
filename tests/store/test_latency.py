"""How many requests wait for one another, how often a server polls, and what a pull reports."""

import time

import numpy as np
import pytest
from obstore.store import MemoryStore

import jaxrefit as jr
from tests.support import abstract, assert_same_bits, history, noise
from tests.sync.stores import STATES, published, requests, round_trips


@pytest.fixture(scope="module")
def long_run():
    url, states = MemoryStore(), history(49, density=0.001)
    with jr.Publisher(url) as pub:
        for state in states:
            pub.publish(state)
    return url, states


@pytest.mark.parametrize("start", ["abstract", "of no version", "version 3"])
def test_a_late_joiner_takes_six_round_trips(long_run, start):
    url, states = long_run
    other = {**states[0], "embed": noise((64, 32), seed=9)}
    held = {"abstract": abstract(other), "of no version": other, "version 3": states[3]}[start]
    with round_trips() as in_series:
        assert_same_bits(jr.Subscriber(url).pull(held), states[48])
        assert in_series() == 6


def test_a_steady_publish_takes_four_round_trips():
    pub = published(MemoryStore(), 2, keep=2)
    with round_trips() as in_series:
        pub.publish(STATES[2])
        assert in_series() == 4


@pytest.mark.parametrize("behind", [1, 3])
@pytest.mark.parametrize("names_it", [False, True])
def test_a_wait_with_its_pull_takes_three_round_trips(behind, names_it):
    pub, sub = published(url := MemoryStore(), 1), jr.Subscriber(url)
    held = sub.pull(abstract(STATES[0]))
    for state in STATES[1 : behind + 1]:
        pub.publish(state)
    with round_trips() as in_series:
        version = sub.wait(timeout=60)
        assert_same_bits(sub.pull(held, version=version if names_it else None), STATES[behind])
        assert in_series() == 3


def test_an_idle_server_polls_ever_less_often(monkeypatch):
    published(url := MemoryStore(), 1)
    sub, now, pauses = jr.Subscriber(url), [time.monotonic()], []

    def sleep(seconds):
        pauses.append(seconds)
        now[0] += seconds

    for module in ("replica.follower", "store.watching"):
        monkeypatch.setattr(f"jaxrefit.{module}.time", FakeTime(lambda: now[0], sleep))
    sub.pull(STATES[0])
    assert sub.wait(timeout=30) is None
    assert pauses[0] < 0.01 and pauses[:-1] == sorted(pauses[:-1])
    with requests() as seen:
        assert sub.wait(timeout=60) is None
    assert (max(pauses), len(seen)) == (2, pytest.approx(62, abs=2))


def test_a_loop_that_calls_ready_all_the_time_polls_no_more_often(monkeypatch):
    pub = published(url := MemoryStore(), 1)
    sub, now = jr.Subscriber(url), [time.monotonic()]
    for module in ("replica.follower", "store.watching"):
        monkeypatch.setattr(f"jaxrefit.{module}.time", FakeTime(lambda: now[0], None))
    sub.pull(STATES[0])

    def serve_a_batch():
        now[0] += 0.05
        time.sleep(0.001)
        return sub.ready()

    now[0] += 30
    with requests() as seen:
        assert not any(serve_a_batch() for _ in range(200))
    assert len(seen) <= 12  # Two requests every two seconds, for ten seconds.
    pub.publish(STATES[1])
    assert next(filter(None, (serve_a_batch() for _ in range(60_000)))) == 1
    assert_same_bits(sub.pull(STATES[0], version=1), STATES[1])


@pytest.mark.parametrize("timeout", [10**400, float("inf")], ids=["huge", "infinite"])
def test_a_timeout_beyond_any_clock_is_no_limit(tmp_path, timeout):
    published(tmp_path, 1)
    assert jr.Subscriber(tmp_path).wait(timeout) == 0


class FakeTime:
    def __init__(self, monotonic, sleep):
        self.monotonic, self.sleep, self.perf_counter = monotonic, sleep, time.perf_counter


def test_a_pull_reports_its_route_its_bytes_and_its_stages(tmp_path):
    pub, sub = published(tmp_path, 4, anchor_every=2), jr.Subscriber(tmp_path)
    assert sub.last_pull is None
    held, report = sub.pull(abstract(STATES[0])), sub.last_pull
    anchor = max(tmp_path.glob("parts/000000000002-*"), key=lambda file: file.stat().st_size)
    size = sum(file.stat().st_size for file in [anchor, *tmp_path.glob("parts/000000000003-*")])
    assert (report.version, report.anchor, report.deltas) == (3, 2, 1)
    assert (report.store_bytes, report.relay_bytes) == (size, 0)
    assert "anchor 2, then 1 delta" in str(report)

    pub.publish(STATES[4])
    sub.pull(held, version=sub.prefetch().result())
    metrics = sub.last_pull.metrics()
    assert (metrics["anchors"], metrics["deltas"], metrics["store_bytes"] > 0) == (0, 1, True)
    assert np.all(np.array(list(metrics.values()), float) >= 0)
    stages = [value for name, value in metrics.items() if name.endswith("_seconds")]
    assert (len(stages), sum(stages)) == (4, pytest.approx(metrics["seconds"]))

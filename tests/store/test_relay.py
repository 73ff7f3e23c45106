"""The relay and the fleet. Tests that are marked ``relay`` start a real Valkey or Redis server."""

import contextlib
import copy
import gc
import json
import logging
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

import jaxrefit as jr
from benchmarks import fleet
from benchmarks.pod import free_port
from benchmarks.services import relay_server
from jaxrefit.cli import main
from tests.support import abstract, assert_same_bits
from tests.sync.stores import (
    STATES,
    contents,
    faulty_writer,
    intercepted,
    published,
    restore,
    round_trips,
)

needs_server = pytest.mark.relay


class Ends(contextlib.ExitStack):
    """Makes publishers and subscribers of one store, and closes them."""

    def __init__(self, url, relay):
        super().__init__()
        self.url, self.relay, self.state = url, relay, 0

    def publisher(self, **options):
        return self.enter_context(jr.Publisher(self.url, **{"relay": self.relay, **options}))

    def server(self, **options):
        sub = self.enter_context(jr.Subscriber(self.url, **{"relay": self.relay, **options}))
        sub.pull(abstract(STATES[0]))
        return sub

    def refit(self, pub, sub):
        """One step of a run. Returns the report of the pull."""
        old, self.state = self.state, (self.state + 1) % len(STATES)
        version = pub.publish(STATES[self.state]).version
        assert sub.wait(timeout=60) == version
        assert_same_bits(sub.pull(STATES[old]), STATES[self.state])
        return sub.last_pull

    def start(self):
        pub = self.publisher()
        pub.publish(STATES[0])
        return pub, self.server()


@pytest.fixture
def ends(tmp_path, relay):
    with Ends(tmp_path / "store", f"{relay.url}?timeout=10&lease=60") as ends:
        yield ends


@pytest.fixture
def client(relay):
    with redis.Redis.from_url(relay.url) as client:
        yield client


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@needs_server
def test_in_steady_state_a_subscriber_asks_the_store_only_whether_it_has_a_version(s3, relay):
    with Ends(s3.url("trainer"), f"{relay.url}?timeout=10&lease=60") as ends:
        pub = ends.publisher(storage_options=s3.options, anchor_every=3, keep=1)
        pub.publish(STATES[0])
        ends.url = s3.url("server")
        sub = ends.server(storage_options=s3.options, name="a")
        ends.refit(pub, sub)
        for n in range(2, 6):
            s3.requests.clear()
            assert sub.wait(timeout=0.02) is sub.ready() is None
            assert not s3.requests
            pub.publish(STATES[n])
            with round_trips() as depth:
                assert_same_bits(sub.pull(STATES[n - 1], version=sub.wait()), STATES[n])
                assert depth() == 1
            assert (sub.last_pull.store_bytes, sub.last_pull.relay_bytes > 0) == (0, True)
            assert sum(request.client == "server" for request in s3.requests) == 2
        for state in STATES[6:9]:
            pub.publish(state)
        eventually(sub.ready)
        assert_same_bits(sub.pull(STATES[5], version=sub.ready()), STATES[8])


@needs_server
def test_the_fleet_benchmark_counts_the_requests_of_both_kinds_of_fleet(capsys):
    fleet.main(["--subscribers", "2", "--steps", "2", "--gap", "0.2", "--delay", "0"])
    without, with_relay = (line.split() for line in capsys.readouterr().out.splitlines()[1:3])
    assert (without[1], with_relay[1]) == ("no", "yes")
    assert int(without[5]) > int(with_relay[5]) >= 8


@needs_server
def test_a_blocked_subscriber_is_woken_by_the_announcement(ends, client, monkeypatch):
    monkeypatch.setattr("jaxrefit.store.watching._LONGEST_BLOCK", 1000)
    pub, sub = ends.start()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sub.wait, 100)
        eventually(lambda: client.info("clients")["blocked_clients"])
        pub.publish(STATES[1])
        assert waiting.result(15) == 1


@needs_server
@pytest.mark.parametrize("fault", ["down", "stalled", "flushed", "wrong part", "wrong news"])
def test_a_failing_relay_is_logged_once_and_used_again(ends, relay, client, caplog, fault):
    ends.relay = f"{relay.url}?timeout=1&lease=60"
    pub, sub = ends.start()
    assert ends.refit(pub, sub).relay_bytes > 0

    def spoil(store, method, key, send):  # Each publish writes its hint after its announcement.
        if fault == "flushed":
            client.flushall()
        for name in client.keys("jaxrefit:part:*") if fault == "wrong part" else ():
            client.setrange(name, 300, b"wrong")
        for name in client.keys("jaxrefit:next:*") if fault == "wrong news" else ():
            client.pipeline().delete(name).xadd(name, {"checksum": b"wrong"}).execute()
        return send()

    with contextlib.ExitStack() as stack:
        stack.enter_context(intercepted(spoil, ["overwrite"]))
        if fault == "stalled":
            stack.enter_context(relay.stopped())
        if fault == "down":
            relay.kill()
            stack.callback(relay.start)
        reports = [ends.refit(pub, sub) for _ in range(3)]
    assert all(report.store_bytes > 0 for report in reports) or fault == "wrong news"
    eventually(lambda: ends.refit(pub, sub).store_bytes == 0)
    ends_that_notice = {"down": 2, "stalled": 2, "wrong news": 0}.get(fault, 1)
    assert sum("The relay" in text for text in warnings(caplog)) == ends_that_notice


@needs_server
def test_a_version_that_a_restore_took_from_the_store_is_not_believed(ends):
    pub, sub = ends.start()
    ends.refit(pub, sub)
    snapshot = contents(ends.url)
    pub.publish(STATES[2])
    restore(ends.url, snapshot)
    assert sub.wait(timeout=0) is None
    assert_same_bits(sub.pull(STATES[1]), STATES[1])
    with pytest.raises(jr.InputError, match="at most 1"):
        sub.pull(STATES[1], version=2)


@needs_server
@pytest.mark.parametrize("has_relay", [True, False])
def test_a_copy_of_a_store_follows_its_own_trainer_alone(ends, relay, tmp_path, has_relay):
    pub, _ = ends.start()
    own = ends.server(name="a")
    shutil.copytree(ends.url, tmp_path / "copy")
    with Ends(tmp_path / "copy", f"{relay.url}?timeout=10&lease=1") as copy:
        sub = copy.server(name="a")
        ends.refit(pub, own)
        assert sub.wait(timeout=0.05) is sub.ready() is None
        assert_same_bits(sub.pull(STATES[0]), STATES[0])
        own.close()
        eventually(lambda: pub.servers() == {})

        other = copy.publisher(relay=copy.relay if has_relay else None)
        for version in (1, 2):
            other.publish(STATES[5 + version])
            pub.publish(STATES[1 + version])
            assert sub.wait(timeout=60) == version
            assert_same_bits(sub.pull(STATES[0]), STATES[5 + version])
        assert pub.servers() == {}
        assert not has_relay or other.wait_for_servers(1, timeout=60) == {"a": 2}


@needs_server
def test_the_idle_trainer_of_the_original_does_not_hide_a_copys_versions(ends, tmp_path):
    ends.start()
    shutil.copytree(ends.url, tmp_path / "copy")
    with Ends(tmp_path / "copy", ends.relay) as copy:
        assert copy.refit(copy.publisher(relay=None), copy.server()).version == 1


@needs_server
def test_a_pull_gives_the_newest_version_whatever_a_cut_off_replica_says(ends, relay):
    with relay_server("--replicaof", "127.0.0.1", str(relay.port)) as replica:
        pub, _ = ends.start()
        with redis.Redis.from_url(replica.url) as client:
            eventually(lambda: client.keys("jaxrefit:head:*"))
        sub = ends.server(relay=f"{replica.url}?timeout=10")
        ends.refit(pub, sub)
        relay.kill()
        pub.publish(STATES[2])
        assert_same_bits(sub.pull(STATES[1]), STATES[2])


@needs_server
def test_a_cluster_serves_from_whichever_node_the_url_names(tmp_path, caplog):
    with contextlib.ExitStack() as stack:
        buses = [str(free_port()) for _ in range(2)]
        options = ["--cluster-enabled", "yes", "--cluster-port"]
        nodes = [stack.enter_context(relay_server(*options, bus)) for bus in buses]
        clients = [stack.enter_context(redis.Redis.from_url(node.url)) for node in nodes]
        for client, slots in zip(clients, [(0, 8191), (8192, 16383)], strict=True):
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        clients[0].execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        eventually(lambda: all(x.cluster("INFO")["cluster_state"] == "ok" for x in clients))
        for n, (first, second) in enumerate([nodes, nodes[::-1]]):
            with Ends(tmp_path / str(n), f"{first.url}?timeout=10") as ends:
                pub, _ = ends.start()
                sub = ends.server(relay=f"{second.url}?timeout=10", name="{a}")
                assert ends.refit(pub, sub).store_bytes == 0
                assert pub.wait_for_servers(1, timeout=60) == {"{a}": 1}
    assert not warnings(caplog)


@needs_server
def test_a_user_who_may_not_ask_for_roles_reports_through_a_replica(tmp_path, caplog):
    user = ["--user", "app", "on", ">dummy", "~jaxrefit:*", "+@all", "-@dangerous"]
    with (
        relay_server(*user) as primary,
        relay_server(*user, "--replicaof", "127.0.0.1", str(primary.port)) as replica,
        redis.Redis.from_url(replica.url) as client,
        Ends(tmp_path, f"redis://app:dummy@127.0.0.1:{primary.port}?timeout=10") as ends,
    ):
        pub, _ = ends.start()
        eventually(lambda: client.keys("jaxrefit:head:*"))
        ends.server(relay=f"redis://app:dummy@127.0.0.1:{replica.port}?timeout=10", name="a")
        assert pub.wait_for_servers(1, timeout=60) == {"a": 0}
    assert not warnings(caplog)


@needs_server
@pytest.mark.parametrize("kind", [jr.Subscriber, jr.HostSubscriber])
def test_a_server_whose_pull_failed_half_way_leaves_the_fleet_until_repaired(ends, relay, kind):
    pub, _ = ends.start()
    sub = ends.enter_context(kind(ends.url, relay=f"{relay.url}?timeout=10&lease=1", name="a"))

    def pull(weights, **options):
        if kind is jr.HostSubscriber:
            return sub.pull(**options)
        return sub.pull(weights, donate=True, **options)

    held = pull(abstract(STATES[0]))
    pub.publish(STATES[1])
    with faulty_writer():
        pub.publish(STATES[1] | {"embed": STATES[2]["embed"]})
    with pytest.raises(jr.PartialWriteError) as caught:
        pull(held)
    assert sub.version is pub.wait_for_servers(1, version=0, timeout=0.5) is None
    pull(caught.value.weights, version=1)
    with redis.Redis.from_url(relay.url) as client:
        client.flushall()
    assert pub.wait_for_servers(1, version=1, timeout=60) == {"a": 1}


@needs_server
@pytest.mark.parametrize("old_one", ["closed", "idle", "dropped"])
def test_a_new_publisher_without_the_relay_is_found_in_the_store(ends, relay, old_one):
    old = jr.Publisher(ends.url, relay=f"{relay.url}?lease=0.3")
    old.publish(STATES[0])
    sub = ends.server()
    ends.callback(old._relay.close)
    if old_one == "closed":
        old.close()
    if old_one == "dropped":
        del old
        gc.collect()
    assert ends.refit(jr.Publisher(ends.url), sub).anchor == 1


@needs_server
def test_two_runs_share_a_relay(ends, tmp_path):
    with Ends(tmp_path / "other", ends.relay) as other:
        (pub, _), (other_pub, other_sub) = ends.start(), other.start()
        sub = ends.server(name="a")
        ends.refit(pub, sub)
        assert (other_sub.wait(timeout=0), other_pub.servers()) == (None, {})
        assert pub.servers() == {"a": 1}


@needs_server
def test_what_is_left_on_the_relay_is_bounded_in_bytes_and_age(ends, relay, client):
    pub = ends.publisher(relay=f"{relay.url}?max_bytes=3000&max_age=40&lease=30&timeout=10")
    pub.publish(STATES[0])
    sub = ends.server()
    for _ in range(8):
        assert ends.refit(pub, sub).store_bytes == 0
        size = sum(map(client.strlen, client.keys("jaxrefit:part:*")))
        assert 0 < size <= 3000
    assert all(0 < client.pttl(key) <= 40_000 for key in client.keys("*"))

    dense = {**STATES[8], "embed": -STATES[8]["embed"]}  # Its delta is above the bound.
    pub.publish(dense)
    assert_same_bits(sub.pull(STATES[8]), dense)
    assert sub.last_pull.relay_bytes == 0


@needs_server
def test_servers_follow_a_tree_of_replicas_and_report_to_its_root(ends, relay, caplog):
    with contextlib.ExitStack() as stack:
        leaf = relay
        for _ in range(2):
            leaf = stack.enter_context(relay_server("--replicaof", "127.0.0.1", str(leaf.port)))
        pub, _ = ends.start()
        client = stack.enter_context(redis.Redis.from_url(leaf.url))
        eventually(lambda: client.keys("jaxrefit:head:*"))
        with ends.server(relay=f"{leaf.url}?timeout=10", name="far") as sub:
            assert ends.refit(pub, sub).store_bytes == 0
            assert pub.servers() == {"far": 1}
    assert not warnings(caplog)


@needs_server
def test_a_trainer_waits_until_enough_servers_are_fresh(ends):
    pub = ends.publisher()
    assert pub.servers() == {}
    pub.publish(STATES[0])
    first, second = ends.server(name="a"), ends.server(name="host 2/é")
    pub.publish_async(STATES[1])
    assert pub.wait_for_servers(2, version=0) == pub.servers() == {"a": 0, "host 2/é": 0}
    assert pub.wait_for_servers(1, timeout=0.05) is None
    first.wait()
    first.pull(STATES[0])
    assert (pub.wait_for_servers(1), pub.wait_for_servers(2, timeout=0)) == ({"a": 1}, None)
    with ThreadPoolExecutor() as pool:
        pool.submit(second.pull, STATES[0])
        assert pub.wait_for_servers(2, timeout=60) == {"a": 1, "host 2/é": 1}
    first.close()
    assert pub.servers() == {"host 2/é": 1}


@needs_server
def test_a_live_server_outlasts_a_flush_and_a_dead_one_drops_out(ends, relay, client):
    pub, _ = ends.start()
    sub = jr.Subscriber(ends.url, relay=f"{relay.url}?lease=0.3", name="a")
    sub.pull(STATES[0])
    client.flushall()
    assert pub.wait_for_servers(1, timeout=60) == {"a": 0}
    ends.callback(sub._relay.close)
    del sub
    gc.collect()
    eventually(lambda: pub.servers() == {})


@needs_server
def test_a_server_with_a_number_from_before_a_restore_is_not_fresh(ends, relay, capsys):
    old, _ = ends.start()
    snapshot, _ = contents(ends.url), ends.server(name="behind")
    ends.refit(old, sub := ends.server(name="lost"))
    old.close()
    restore(ends.url, snapshot)
    pub = ends.publisher()
    assert pub.publish(STATES[5]).version == 1
    assert pub.wait_for_servers(1, timeout=0) is None

    assert main(["inspect", str(ends.url), "--relay", relay.url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["servers"] == [
        {"name": "behind", "version": 0, "lag": 1},
        {"name": "lost", "version": 1, "lag": None},
    ]
    assert sub.wait(timeout=60) == 1
    sub.pull(STATES[1])
    assert pub.wait_for_servers(1, timeout=60) == {"lost": 1}
    assert main(["inspect", str(ends.url), "--relay", relay.url]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert table == [["server", "version", "lag"], ["behind", "0", "1"], ["lost", "1", "0"]]


@needs_server
def test_a_password_is_used_and_a_wrong_one_is_not_shown(tmp_path, caplog):
    with relay_server("--requirepass", "a/secret") as server:
        address = f"127.0.0.1:{server.port}?timeout=10"
        with Ends(tmp_path, f"valkey://:a%2Fsecret@{address}") as ends:
            pub, sub = ends.start()
            assert ends.refit(pub, sub).store_bytes == 0
            sub = ends.server(relay=f"redis://:wrong-secret@{address}", name="a")
            assert ends.refit(pub, sub).relay_bytes == 0
            assert len(warnings(caplog)) == 1
            refused = ends.publisher(relay=f"redis://:wrong-secret@{address}")
            with pytest.raises(jr.StoreError, match="Could not ask the relay"):
                refused.wait_for_servers(1, version=0)
    assert "secret" not in caplog.text


def test_with_no_relay_at_the_url_a_run_goes_on_and_servers_raises(tmp_path, caplog):
    with Ends(tmp_path, f"redis://user:a-secret@127.0.0.1:{free_port()}") as ends:
        pub, sub = ends.start()
        for _ in range(2):
            assert ends.refit(pub, sub).relay_bytes == 0
        with pytest.raises(jr.StoreError, match=r"Could not ask the relay redis://127") as caught:
            pub.servers()
        assert pub.wait_for_servers(1, timeout=0.01) is None
    assert len(warnings(caplog)) == 2  # One from each end.
    assert "a-secret" not in caplog.text + str(caught.value)


def test_a_server_that_repeats_the_password_does_not_get_it_logged(tmp_path, caplog):
    def repeat(listener):
        with listener.accept()[0] as connection:
            request = connection.recv(4096).replace(b"\r\n", b" ")
            connection.sendall(b"-ERR unknown command " + request + b"\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=repeat, args=[listener]).start()
        url = f"redis://:a-secret@127.0.0.1:{listener.getsockname()[1]}?timeout=30"
        pub = published(tmp_path, 1, relay=url)
    pub.close()
    assert "unknown command" in caplog.text and "a-secret" not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "",
        6379,
        "127.0.0.1:6379",
        "http://:a-secret@127.0.0.1",
        "redis://:a-secret@",
        "redis://user:a-secret/x@127.0.0.1",
        "redis://127.0.0.1:1/a-secret@127.0.0.1",
        "redis://:1#a-secret@127.0.0.1",
        "redis://:a-secret@127.0.0.1?max_bytes=0",
        "redis://:a-secret@127.0.0.1?lease=soon",
        "redis://:a-secret@127.0.0.1?max_byte=1",
        "redis://127.0.0.1?password=a-secret&db=x",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(tmp_path, url):
    for end in (jr.Publisher, jr.Subscriber):
        with pytest.raises(jr.InputError, match="relay: ") as caught:
            end(tmp_path, relay=url)
        assert "a-secret" not in str(caught.value)
        assert caught.value.__suppress_context__ or caught.value.__context__ is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda url, _: jr.Subscriber(url, name="a"), "pass relay="),
        (lambda url, relay: jr.Subscriber(url, relay=relay, name=""), "name: expected"),
        (lambda url, relay: jr.Subscriber(url, relay=relay, name=3), "name: expected"),
        (lambda url, _: jr.Publisher(url).servers(), "Pass relay="),
        (lambda url, relay: jr.Publisher(url, relay=relay).wait_for_servers(0), "count: "),
        (lambda url, relay: jr.Publisher(url, relay=relay).wait_for_servers(1), "publish\\(\\)"),
        (lambda url, relay: jr.Publisher(url, relay=relay).wait_for_servers(1, -1), "version: "),
        (lambda url, relay: jr.Publisher(url, relay=relay).wait_for_servers(1, 0, -1), "timeout"),
    ],
)
def test_bad_calls_about_the_fleet_are_refused(tmp_path, call, message):
    with pytest.raises(jr.InputError, match=message):
        call(tmp_path, f"redis://127.0.0.1:{free_port()}")


def test_new_ends_with_a_relay_can_be_copied(tmp_path):
    relay = f"redis://127.0.0.1:{free_port()}"
    ends = [jr.Publisher(tmp_path, relay=relay), jr.Subscriber(tmp_path, relay=relay, name="a")]
    pub, sub = copy.deepcopy(ends)
    with pub, sub:
        pub.publish(STATES[0])
        assert_same_bits(sub.pull(STATES[1]), STATES[0])

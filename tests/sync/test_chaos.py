"""Seeded faults, at any request, against a publisher and subscribers that must stay right."""

import contextlib
import itertools
import logging
import random
import re
import threading
from collections import Counter

import numpy as np
import pytest
import redis
from obstore.store import MemoryStore

import jaxrefit as jr
from benchmarks.services import relay_server
from jaxrefit.core.errors import StoreError
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from jaxrefit.store.protocol import Retries
from jaxrefit.store.relay_client import key_of
from tests.platforms import on_platform
from tests.support import abstract, assert_same_bits, noise, on_device, step
from tests.sync.stores import contents, faulty_writer, intercepted, numbers, restore, unnamed_parts

WRITES, READS = ("create", "overwrite", "delete"), ("read", "keys", "sizes")


class Killed(BaseException):
    pass


class Server:
    def __init__(self, run):
        self.name = run.relay and f"server {next(run.names)}"
        self.sub = jr.Subscriber(run.url, verify_every=3, relay=run.relay_url, name=self.name)
        self.held, self.ledger = abstract(run.states[0]), None


class Run:
    """Each method named in FAULTS brings about one fault, and returns whether it struck."""

    def __init__(self, url, seed, relay):
        self.url, self.rng, self.chain = url, random.Random(seed), Chain(Store(url))
        # No lease runs out by itself here. That is left to expire_leases.
        self.relay, self.relay_url = relay, relay and f"{relay.url}?lease=1e5&timeout=0.1"
        self.redis = relay and redis.Redis.from_url(relay.url)
        self.publishers, self.names = [], itertools.count()
        self.states = [noise((32, 32))]
        self.ledger = {}  # Each version's state, as its number was first committed.
        self.wrong = set()  # The versions that a faulty writer made, which a later pull may meet.
        self.reported, self.late, self.dead = -1, [], set()
        self.trap, self.lock, self.is_damaged = None, threading.Lock(), False
        self.servers = [Server(self) for _ in range(2)]
        self.restart()

    def request(self, store, method, key, send):
        if store in self.dead:
            raise Killed

        def send_and_note():
            result = send()
            if method == "create" and key.startswith("versions/") and result:
                with contextlib.suppress(jr.CorruptError):  # A restore brings old damage back.
                    manifest = self.chain.manifest(int(key[9:21]))
                    self.ledger.setdefault(manifest.version, manifest.metadata["state"])
            return result

        with self.lock:
            trap = self.trap
            is_hit = trap and store is trap[0] and method in trap[1] and next(trap[2]) == 0
        return trap[3](send_and_note) if is_hit else send_and_note()

    def strike(self, end, methods, within, action, call):
        """Runs ``call`` with ``action`` in place of one of the first few requests of ``end``."""
        struck = []
        countdown = itertools.count(self.rng.randrange(within), -1)
        self.trap = end._chain.store, methods, countdown, lambda x: struck.append(1) or action(x)
        with contextlib.suppress(jr.RefitError, Killed):
            call()
        self.trap = None
        return bool(struck)

    def restart(self, keeps=(1, 2)):
        keep = self.rng.choice(keeps)
        self.pub = jr.Publisher(self.url, anchor_every=3, keep=keep, relay=self.relay_url)
        self.publishers.append(self.pub)

    def close_old_publishers(self):
        while len(self.publishers) > 1:
            self.publishers.pop(0).close()

    def publish(self, pub=None):
        pub, n = pub or self.pub, len(self.states)
        self.states.append(step(self.states[-1], self.rng.choice([0, 0.01, 0.01, 1]), seed=n))
        floor, arguments = self.reported, (on_device(self.states[n]),)
        if self.rng.random() < 0.5:
            report = pub.publish(*arguments, metadata={"state": n})
        else:
            report = pub.publish_async(*arguments, metadata={"state": n}).result()
        assert report.version > floor and self.ledger[report.version] == n, "a number was reused"
        self.reported = max(self.reported, report.version)

    def pull(self, server, version=None):
        try:
            if self.rng.random() < 0.3:
                server.sub.prefetch(version=version)
            server.held = server.sub.pull(server.held, version=version, donate=True)
            server.ledger = self.ledger
        except jr.PartialWriteError as error:  # A later step has wrong content and no way round.
            server.held, server.ledger = error.weights, None
            unusable = re.search(r"of version (\d+) in .* is unusable", str(error))
            assert int(unusable[1]) in self.wrong
            assert server.sub.version is None
            assert np.asarray(server.held).tobytes() in (state.tobytes() for state in self.states)
            raise
        finally:
            if server.ledger is not None:
                assert_same_bits(server.held, self.states[server.ledger[server.sub.version]])

    def reach_the_head(self, server):
        """As a server's loop does: it pulls only when ``wait`` tells it to."""
        self.expire_leases()
        if server.ledger is not self.ledger or server.sub.version != self.reported:
            assert server.sub.wait(timeout=60) == self.reported
            self.pull(server)
        assert server.sub.version == self.reported == max(self.ledger)

    def expire_leases(self):
        """Those of publishers that are gone, or that could not reach the relay to end them."""
        if self.redis:
            head = key_of("head", self.chain.manifest_checksum(self.reported)).encode()
            for key in {*self.redis.keys("jaxrefit:head:*")} - {head}:
                self.redis.delete(key)

    def killed(self):
        def die(send):
            if self.rng.random() < 0.5:
                send()
            self.dead.add(self.pub._chain.store)
            raise Killed

        struck = self.strike(self.pub, WRITES + READS, 24, die, self.publish)
        if struck:
            self.restart()
        return struck

    def interrupted(self):
        def interrupt(send):
            if self.rng.random() < 0.5:
                send()
            raise Killed

        return self.strike(self.pub, WRITES + READS, 12, interrupt, self.publish)

    def write_that_is_retried(self):
        """A lost connection before or after the write, or a conflict, which writes nothing."""
        self.recover()
        backend, published = self.pub._chain.store.backend, []
        action = self.rng.choice([time_out, lambda send: time_out(send()), lambda send: False])
        backend.retries = Retries(times=2, first_pause=0)
        struck = self.strike(
            self.pub, ["create"], 3, action, lambda: published.append(self.publish())
        )
        backend.retries = Retries(times=0)
        assert published, "one failed request failed a publish"
        return struck

    def full_disk(self):
        self.recover()
        first = self.reported + 1  # Earlier versions may be damaged.
        before, refused = unnamed_parts(self.url, first=first), []

        def refuse(store, method, key, send):
            if key.startswith("parts/") and self.rng.random() < 0.7:
                raise StoreError(refused.append(key) or "No space left on device")
            return send()

        with intercepted(refuse, ["create"]):
            for _ in range(3):
                with contextlib.suppress(StoreError):
                    self.publish()
        assert unnamed_parts(self.url, first=first) <= before
        return bool(refused)

    def wrong_content(self):
        self.recover()
        with faulty_writer() as written:
            self.publish()
        self.is_damaged = True
        self.wrong.add(self.reported)
        with contextlib.suppress(jr.RefitError):
            self.pull(self.rng.choice(self.servers))
        return bool(written)

    def restored_under_the_publisher(self):
        self.recover()
        snapshot, server = contents(self.url), self.rng.choice(self.servers)
        for _ in range(self.rng.randrange(1, 5)):
            self.publish()
        self.reach_the_head(server)
        restore(self.url, snapshot)
        self.publish()
        self.reach_the_head(server)
        return True

    def cleared_or_restored_for_a_new_publisher(self):
        """Numbers are used again, so from here they have a new ledger."""
        self.recover()
        snapshot, ledger, reported = contents(self.url), dict(self.ledger), self.reported
        if self.rng.random() < 0.5:
            snapshot, ledger, reported = {}, {}, -1
        for _ in range(self.rng.randrange(1, 3)):
            self.publish()
        for server in self.servers:
            self.reach_the_head(server)
        restore(self.url, snapshot)
        self.ledger, self.reported = ledger, reported
        self.restart()
        for _ in range(self.rng.randrange(1, 4)):
            self.publish()
        for server in self.servers:
            self.reach_the_head(server)
        return True

    def stalled_poll(self):
        self.recover()
        server, released, stalled = self.rng.choice(self.servers), threading.Event(), []

        if self.redis:
            self.redis.flushall()

        def stall(store, method, key, send):
            if store is server.sub._chain.store:
                stalled.append(released.wait(60))
            return send()

        with intercepted(stall):
            for _ in range(3):
                server.sub.ready()
            assert not stalled, "serving waited for the store"
            released.set()
        self.reach_the_head(server)
        return bool(stalled)

    def thinning_fails_or_is_killed(self):
        """With the default retention, every version stays in reach whatever befalls a deletion."""
        self.recover()
        self.restart(keeps=[None])
        self.publish()
        first, failures = self.reported, []

        def fail(store, method, key, send):
            failure = self.rng.choice([None, Killed(), StoreError("timed out"), refusal()])
            if failure is None or self.rng.random() < 0.3:
                send()
            if failure is not None:
                raise failures.append(failure) or failure

        with intercepted(fail, ["delete"]):
            for _ in range(16):
                with contextlib.suppress(Killed):
                    self.publish()
        for version in self.rng.sample(range(first, self.reported + 1), 4):
            self.pull(self.rng.choice(self.servers), version)
        self.restart()
        return bool(failures)

    def relay_shared_with_a_copy(self):
        """The trainer of a copy announces versions that follow this store's newest."""
        self.recover()
        for server in self.servers:
            self.reach_the_head(server)
        restore(copy := MemoryStore(), contents(self.url))
        with jr.Publisher(copy, relay=self.relay_url) as other:
            for n in range(self.rng.randrange(1, 4)):
                other.publish(step(self.states[0], 0.01, seed=n), metadata={"state": -1})
            for server in self.servers:
                assert server.sub.wait(timeout=0) is None
                self.pull(server)
                assert server.sub.version == self.reported
        return True

    def relay_lags(self):
        """As a replica that has lost its primary does, it vouches for an old version."""
        self.recover()
        for server in self.servers:
            self.reach_the_head(server)
        old = {key: self.redis.dump(key) for key in self.redis.keys("*")}
        self.publish()
        self.redis.flushall()
        for key, value in old.items():
            self.redis.restore(key, 0, value, replace=True)
        server = self.rng.choice(self.servers)
        self.pull(server)
        assert server.sub.version == self.reported
        return True

    def relay_hears_of_a_broken_server(self):
        self.recover()
        server = self.rng.choice(self.servers)
        self.reach_the_head(server)
        self.publish()
        with faulty_writer():
            self.publish()
        self.is_damaged = True
        self.wrong.add(self.reported)
        with contextlib.suppress(jr.RefitError):
            self.pull(server)
        if server.ledger is not None:
            return False
        # A server that counts the relay as down cannot take its report back, which then expires.
        with contextlib.suppress(StoreError):
            assert server.name not in self.pub.servers() or server.sub._relay._client._is_down
            return True
        return False

    def relay_flushed(self):
        return self.redis.flushall()

    def relay_down(self):
        self.relay.kill()
        self.go_on()
        self.relay.start()
        return True

    def relay_stalled(self):
        with self.relay.stopped():
            self.go_on()
        return True

    def relay_wrong(self):
        """A recent key gets junk, another key's value, or the wrong type."""
        self.recover()
        before = set(self.redis.keys())
        self.publish()
        keys = sorted(set(self.redis.keys()) - before)
        if not keys:
            return False
        key, versions = self.rng.choice(keys), numbers(self.url, "versions")
        other = self.chain.store.read(f"versions/{self.rng.choice(versions):012d}.safetensors")
        value = self.rng.choice([self.rng.randbytes(400), bytes(other or b"x")])
        if self.rng.random() < 0.7:
            self.redis.delete(key)
        if self.redis.type(key) == b"stream" or (
            not self.redis.exists(key) and self.rng.random() < 0.5
        ):
            self.redis.xadd(key, {"checksum": value})
        else:
            self.redis.set(key, value)
        for server in self.servers:
            self.reach_the_head(server)
        return True

    def failed_write(self):
        return self.strike(self.pub, WRITES, 7, time_out, self.publish)

    def write_that_landed(self):
        return self.strike(self.pub, WRITES, 7, lambda send: time_out(send()), self.publish)

    def write_that_lands_late(self):
        return self.strike(
            self.pub, WRITES, 7, lambda x: time_out(self.late.append(x)), self.publish
        )

    def failed_read_in_publish(self):
        return self.strike(self.pub, READS, 16, time_out, self.publish)

    def failed_read_in_pull(self):
        if self.redis:
            self.redis.flushall()
        server = self.rng.choice(self.servers)
        return self.strike(server.sub, READS, 8, time_out, lambda: self.pull(server))

    def damaged(self, change=None):
        store = self.chain.store
        folder = self.rng.choice(["versions", "parts", "parts", "anchors", "epochs", None])
        keys = sorted(store.keys(folder))[-4:] if folder else ["mark.safetensors"]
        # A version's number is recorded twice, and is lost if both records are.
        last, mark = max(self.ledger), self.chain.hint()
        if mark is None or mark.version < last:
            keys = [key for key in keys if key != f"versions/{last:012d}.safetensors"]
        if not keys or (folder is None and last not in self.chain.numbers("versions")):
            return False
        if not (data := bytes(store.read(key := self.rng.choice(keys)) or b"")):
            return False
        n, self.is_damaged = self.rng.randrange(len(data)), True
        flipped = data[:n] + bytes([data[n] ^ 4]) + data[n + 1 :]
        change(key) if change else store.overwrite(key, self.rng.choice([flipped, data[:n]]))
        return True

    def deleted(self):
        return self.damaged(lambda key: self.chain.store.delete([key]))

    def retention_races_a_reader(self):
        self.recover()
        self.publish()
        if self.redis:  # Or the reader would not go to the store.
            self.redis.flushall()
        server, pulled = self.rng.choice(self.servers), []

        def overtake(send):
            for _ in range(7):
                self.publish()
            return send()

        struck = self.strike(
            server.sub, READS, 5, overtake, lambda: pulled.append(self.pull(server))
        )
        assert pulled, "retention made a pull of the newest version fail"
        return struck

    def two_publishers(self, versions=1):
        self.recover()
        old = self.pub

        def take_over(send):
            self.restart()
            for _ in range(versions):
                self.publish()
            return send()

        if struck := self.strike(old, WRITES + READS, 16, take_over, lambda: self.publish(old)):
            with pytest.raises(jr.SupersededError):
                self.publish(old)
        return struck

    def stalled_past_retention(self):
        return self.two_publishers(versions=7)

    def recover(self):
        """With no more faults, a publish gets through. Only damage calls for an anchor as well."""
        while self.late:
            with contextlib.suppress(StoreError):
                self.late.pop()()
        try:
            self.publish()
        except jr.SupersededError:
            assert self.is_damaged
            self.restart()
            self.publish()
        if self.is_damaged:
            self.pub.anchor()
        self.is_damaged = False

    def go_on(self):
        """Ordinary work between faults, which may fail but must not go wrong."""
        for _ in range(self.rng.randrange(3)):
            with contextlib.suppress(jr.RefitError):
                self.publish()
        while self.late and self.rng.random() < 0.5:
            self.late.pop()()
        with contextlib.suppress(jr.RefitError):
            earlier = self.rng.choice([None, None, max(self.reported - self.rng.randrange(9), 0)])
            self.pull(self.rng.choice(self.servers), earlier)


def refusal():
    error = StoreError("access denied")
    error.__cause__ = PermissionError()
    return error


def time_out(_):
    raise StoreError("timed out")


FAULTS = [
    *[Run.killed, Run.damaged, Run.deleted] * 2,
    Run.failed_write,
    Run.write_that_landed,
    Run.write_that_lands_late,
    Run.failed_read_in_publish,
    Run.failed_read_in_pull,
    Run.retention_races_a_reader,
    Run.two_publishers,
    Run.stalled_past_retention,
    Run.interrupted,
    Run.write_that_is_retried,
    Run.full_disk,
    Run.wrong_content,
    Run.restored_under_the_publisher,
    Run.cleared_or_restored_for_a_new_publisher,
    Run.stalled_poll,
    Run.thinning_fails_or_is_killed,
]
RELAY_FAULTS = [
    Run.relay_flushed,
    Run.relay_down,
    Run.relay_stalled,
    *[Run.relay_wrong] * 2,
    Run.relay_shared_with_a_copy,
    Run.relay_lags,
    Run.relay_hears_of_a_broken_server,
]
LONG, RELAY = pytest.mark.large, pytest.mark.relay


@pytest.mark.parametrize(
    ("kind", "count", "seed"),
    [
        # A run with an odd seed takes the accelerators' path.
        ("memory", 50, 0),
        ("directory", 50, 0),
        ("directory", 50, 1),
        pytest.param("relay", 100, 0, marks=RELAY),
        pytest.param("relay", 100, 1, marks=RELAY),
        # These make 10,000 faults, in runs that are short enough to repeat when one fails.
        pytest.param("relay", 1000, 0, marks=[LONG, RELAY]),
        *(pytest.param("memory", 1000, seed, marks=LONG) for seed in range(2)),
        *(pytest.param("directory", 1000, seed, marks=LONG) for seed in range(7)),
    ],
)
def test_a_subscriber_always_holds_a_version_and_reaches_the_head(
    tmp_path, caplog, kind, count, seed
):
    caplog.set_level(logging.CRITICAL, "jaxrefit")
    url, struck = MemoryStore() if kind == "memory" else tmp_path, Counter()
    faults = FAULTS + RELAY_FAULTS * (kind == "relay")
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_platform("accelerator" if seed % 2 else "cpu"))
        relay = stack.enter_context(relay_server()) if kind == "relay" else None
        run = Run(url, f"{kind} {count} {seed}", relay)
        stack.enter_context(intercepted(run.request))
        run.publish()
        while struck.total() < count or len(struck) < len(set(faults)):
            unseen = [fault for fault in faults if fault.__name__ not in struck]
            for fault in run.rng.choices(faults if struck.total() < count else unseen, k=3):
                struck.update([fault.__name__] * fault(run))
                run.go_on()
            run.recover()
            newcomer = Server(run)
            for server in (*run.servers, newcomer):
                run.reach_the_head(server)
            newcomer.sub.close()
            run.close_old_publishers()
        for _ in range(7):
            run.publish()
        for end in (run.pub, *(server.sub for server in run.servers), run.redis):
            if end is not None:
                end.close()
    assert len(numbers(url, "versions")) <= 6
    assert not unnamed_parts(url)
    print(f"{struck.total()} faults over {len(run.states)} steps: {dict(struck)}")

"""Saves of one path that stall, are killed, and whose requests land late, in seeded orders."""

import collections
import functools
import hashlib
import io
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.checkpoint import commit, directory, manifest
from jaxrefit.files import buckets
from jaxrefit.files.access import resolve
from tests.buckets import moto, no_credentials  # noqa: F401
from tests.checkpoint.states import names_in

# ruff: noqa: F811

SAVES = 4


class Killed(BaseException):
    pass


class Saver(threading.Thread):
    """One save, which stops before each of its operations until it is told to go on.

    Attributes:
        claimed_at: The step at which it was seen to hold its claim. Its age counts from there.
    """

    def __init__(self, path, number):
        super().__init__(daemon=True)
        self.path, self.number = path, number
        self.outcome = self.claimed_at = None
        self.is_killed = self.has_claim = self.is_about_to_commit = False
        self.stalled_until = 0
        self.may_go, self.has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        self.may_go.acquire()
        try:
            jr.save_checkpoint(self.path, state_of(self.number), overwrite=True)
            self.outcome = "returned"
        except BaseException as error:
            self.outcome = error
        self.has_stopped.release()

    def advance(self):
        self.may_go.release()
        assert self.has_stopped.acquire(timeout=120)


def pause(target=None):
    """A killed save makes no more operations, not even to clean up."""
    saver = threading.current_thread()
    if isinstance(saver, Saver):
        saver.is_about_to_commit = str(target).endswith("/jaxrefit.json")
        if not saver.is_killed:
            saver.has_stopped.release()
            saver.may_go.acquire()
        if saver.is_killed:
            raise Killed


def pausing(operation):
    def paused(*arguments, **options):
        pause(arguments[-1] if arguments else None)
        return operation(*arguments, **options)

    return paused


def state_of(number):
    return {"n": number} | ({} if number == 3 else {"w": np.full(400, number).cumsum()})


class LaggingBucket:
    """A bucket in the working directory, whose versions are hashes, as S3's are.

    A change may fail and land later, or succeed and land a second time, as after a retry.
    """

    def __init__(self, rng):
        self.rng, self.late = rng, []

    def change(self, request, key=None):
        pause(key)
        is_a_save = isinstance(threading.current_thread(), Saver)
        if is_a_save and self.rng.random() < 0.15:
            self.late.append(request)
            if self.rng.random() < 0.3:
                raise jr.StoreError("timed out")
        return request()

    def keys(self, prefix, limit=None):
        pause()
        return sorted(str(file) for file in Path(prefix).rglob("*") if file.is_file())

    def children(self, prefix):
        return [prefix + key[len(prefix) :].partition("/")[0] for key in self.keys(prefix)]

    def stat(self, key):
        data = self.read(key)
        return buckets.ObjectInfo(len(data), hashlib.md5(data).hexdigest())

    def read(self, key):
        pause()
        if not Path(key).is_file():
            raise FileNotFoundError(key)
        return Path(key).read_bytes()

    def write(self, key, pieces, size):
        self.change(functools.partial(self.put, key, b"".join(pieces)), key)

    def write_if(self, key, data, version):
        def request():
            found = hashlib.md5(Path(key).read_bytes()).hexdigest() if Path(key).exists() else None
            return found == version and self.put(key, data)

        return self.change(request, key)

    def put(self, key, data):
        Path(key).parent.mkdir(parents=True, exist_ok=True)
        Path(key).write_bytes(data)
        return True

    def delete(self, keys):
        if keys:
            self.change(lambda: [Path(key).unlink() for key in keys if Path(key).is_file()])

    def tensorstore_spec(self):
        return {"driver": "file"}


@pytest.fixture
def in_steps(monkeypatch, tmp_path):
    """Keeps each save's operations on its own thread, and makes it wait for nothing."""
    begin = commit.Update.begin

    def begin_and_note(update):
        begin(update)
        threading.current_thread().has_claim = True

    def one_by_one(tasks, *arguments, **options):
        return [task() for _, task in tasks]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commit.Update, "begin", begin_and_note)
    monkeypatch.setattr(commit, "_LOCK_SECONDS", 0)
    monkeypatch.setattr(buckets, "_PAUSES", (0, 0))
    monkeypatch.setattr(directory, "in_parallel", one_by_one)
    monkeypatch.setattr("jaxrefit.files.access.in_parallel", one_by_one)


def held_at(path, known):
    """The number of the checkpoint at ``path``, which must be whole, or None if there is none."""
    if not directory.has_manifest(path):
        return None
    files = sorted(Path("c/state").glob("save-*/**/*"))
    fingerprint = (manifest.read_bytes(path), *files)
    if fingerprint not in known:
        state = jr.load_checkpoint(path)
        np.testing.assert_equal(state, state_of(state["n"]))
        known[fingerprint] = state["n"]
    return known[fingerprint]


def run_in_a_seeded_order(path, rng, late, counts):
    if rng.random() < 0.6:
        jr.save_checkpoint(path, state_of(0))
    known = {}
    history = [held_at(path, known)]
    waiting = list(range(1, SAVES + 1))
    savers, running = {}, []
    newest_returned = step = -1  # The step at which that save held its claim.
    while waiting or running or late:
        awake = [saver for saver in running if saver.stalled_until <= step]
        if waiting and (not awake or rng.random() < 0.1):
            number = waiting.pop(0)
            savers[number] = Saver(path, number)
            running.append(savers[number])
            awake.append(savers[number])
        if late and (not running or rng.random() < 0.1):
            late.pop(rng.randrange(len(late)))()
            counts["late"] += 1
        saver = rng.choice(awake or running) if running else None
        for _ in range(rng.choice([1, 2, 5, 10, 30]) if saver else 1):
            step += 1
            if saver is not None:
                saver.is_killed = rng.random() < 0.004
                saver.advance()
                if saver.has_claim and saver.claimed_at is None:
                    saver.claimed_at = step
            number = held_at(path, known)
            if number != history[-1]:
                assert number not in (None, *history)
                assert savers[number].claimed_at > newest_returned
                history.append(number)
            if saver is not None and saver.outcome is not None:
                running.remove(saver)
                if saver.outcome == "returned":
                    assert saver.number in history
                    newest_returned = max(newest_returned, saver.claimed_at)
                    counts["returned"] += 1
                else:
                    assert isinstance(saver.outcome, Killed | jr.RefitError), saver.outcome
                    counts["killed" if saver.is_killed else "refused"] += 1
                break
            if saver is not None and saver.is_about_to_commit and rng.random() < 0.5:
                saver.stalled_until = step + 200
                break


@pytest.mark.parametrize("seeds", [6, pytest.param(200, marks=pytest.mark.large)])
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_path_holds_a_whole_checkpoint_no_older_than_the_last_save_that_returned(
    place, seeds, in_steps, tmp_path, monkeypatch
):
    if place == "disk":
        for name in ("fsync", "listdir", "replace", "rmdir", "scandir", "unlink"):
            monkeypatch.setattr(os, name, pausing(getattr(os, name)))
    counts = collections.Counter()
    for seed in range(seeds):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        rng = random.Random(seed)
        bucket = LaggingBucket(rng)
        path = resolve("c") if place == "disk" else buckets.BucketPath("s3://box", ("c",), bucket)
        run_in_a_seeded_order(path, rng, bucket.late, counts)
        jr.save_checkpoint(path, {"n": 9}, overwrite=True)  # This clears all that the others left.
        assert names_in(path) == ["jaxrefit.json"], seed
    print(place, dict(counts))
    assert len(counts) == 3 + (place == "bucket")


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "overwrite"])
def test_a_commit_that_s3_applies_after_the_next_save_changes_nothing(is_first, moto):
    url, delayed = moto.place(), []

    def delay_one_commit(environ, respond, app):
        is_commit = environ["REQUEST_METHOD"] == "PUT" and "jaxrefit.json" in environ["PATH_INFO"]
        if delayed or not is_commit:
            return app(environ, respond)
        body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        request = {key: value for key, value in environ.items() if key != "werkzeug.request"}
        request["wsgi.input"] = io.BytesIO(body)
        delayed.append(lambda: b"".join(app(request, lambda *response: None)))
        respond("400 Bad Request", [])
        return [b"<Error><Code>RequestTimeout</Code></Error>"]

    if not is_first:
        jr.save_checkpoint(url, state_of(0))
    moto.filter = delay_one_commit
    for number in (1, 2):
        jr.save_checkpoint(url, state_of(number), overwrite=True)
    assert b"PreconditionFailed" in delayed[0]()
    np.testing.assert_equal(jr.load_checkpoint(url), state_of(2))

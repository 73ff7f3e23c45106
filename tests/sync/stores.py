"""Ways to watch a store, to look into it, and to make it fail."""

import contextlib
import threading

import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.core.errors import StoreError
from jaxrefit.core.threads import Job
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from jaxrefit.wire import fast, index, whole
from tests.support import history

STATES = history(12)
FOLDERS = ("epochs", "parts", "anchors", "versions")
METHODS = ("create", "overwrite", "read", "read_range", "keys", "sizes", "delete")


def published(url, count, **options):
    pub = jr.Publisher(url, **options)
    for state in STATES[:count]:
        pub.publish(state)
    return pub


@contextlib.contextmanager
def intercepted(hook, methods=METHODS):
    """Each request becomes ``hook(store, method, key, send)``. A deletion's key is empty."""

    def wrap(method, original):
        def request(store, key, *rest):
            name = key if isinstance(key, str) else ""
            return hook(store, method, name, lambda: original(store, key, *rest))

        return request

    with pytest.MonkeyPatch.context() as patch:
        for method in methods:
            patch.setattr(Store, method, wrap(method, getattr(Store, method)))
        yield


@contextlib.contextmanager
def requests():
    seen = []

    def note(store, method, key, send):
        seen.append((method, key))
        return send()

    with intercepted(note):
        yield seen


@contextlib.contextmanager
def failing(folder, *, lands=False, method="create"):
    """Requests in ``folder`` raise. Yields those that were lost."""
    lost = []

    def fail(store, method, key, send):
        if not key.startswith(folder):
            return send()
        if lands:
            send()
        else:
            lost.append(send)
        raise StoreError("timed out")

    with intercepted(fail, [method]):
        yield lost


@contextlib.contextmanager
def before(method, folder, action):
    """Runs ``action`` just before the first such request, of which there must be one."""
    actions = [action]

    def interrupt(store, method, key, send):
        if key.startswith(folder) and actions:
            actions.pop()()
        return send()

    with intercepted(interrupt, [method]):
        yield
    assert not actions


@contextlib.contextmanager
def round_trips():
    """Yields a function that tells how many requests have had to follow one another so far.

    It counts by what waited for what, so a busy machine does not change the answer.
    """
    local, start, result = threading.local(), Job.__init__, Job.result

    def depth():
        return getattr(local, "depth", 0)

    def start_at_this_depth(job, work, *arguments, **options):
        def run(inherited=depth()):  # noqa: B008
            local.depth = inherited
            try:
                return work()
            finally:
                job.depth = local.depth

        start(job, run, *arguments, **options)

    def wait_for(job, timeout=None):
        job.exception(timeout)
        local.depth = max(depth(), getattr(job, "depth", 0))
        return result(job)

    def count(store, method, key, send):
        try:
            return send()
        finally:
            local.depth = depth() + 1

    with pytest.MonkeyPatch.context() as patch, intercepted(count):
        patch.setattr(Job, "__init__", start_at_this_depth)
        patch.setattr(Job, "result", wait_for)
        yield depth


@contextlib.contextmanager
def faulty_writer():
    """Parts of 16-bit weights get wrong content, under checksums that hold. Yields their count."""
    written, tile_pieces, word = [], index.tile_pieces, np.dtype(np.uint16)

    def spoil(kind, fields, tiles):
        first, *others = tiles
        if first.is_whole:
            wrong = whole.encode(first.region, whole.decode(first, word) ^ 1)
        else:
            changes = fast.decode([first], word)
            (wrong,) = fast.encode(changes._replace(diffs=changes.diffs ^ 256))
        written.append(wrong)
        return tile_pieces(kind, fields, [wrong, *others])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "tile_pieces", spoil)
        yield written


def contents(url):
    """Every object of a store, by key."""
    store = Store(url)
    keys = [key for folder in FOLDERS for key in store.keys(folder)] + ["mark.safetensors"]
    found = {key: store.read(key) for key in keys}
    return {key: bytes(data) for key, data in found.items() if data is not None}


def restore(url, snapshot):
    """Takes a store back to what ``contents`` gave. An empty snapshot clears it."""
    store = Store(url)
    store.delete(list(contents(url)))
    for key, data in snapshot.items():
        store.create(key, [data])


def numbers(url, folder, options=None):
    return Chain(Store(url, options)).numbers(folder)


def unnamed_parts(url, options=None, *, first=0):
    """The objects under parts/ that no manifest or anchor names, from the version ``first`` on."""
    chain = Chain(Store(url, options))
    keys = {key for key in chain.store.sizes("parts") if not first or int(key[6:18]) >= first}
    for manifest in map(chain.manifest, chain.numbers("versions", first)):
        anchor = chain.anchor(manifest.version)
        keys -= {part.key for part in manifest.parts + (anchor.parts if anchor else ())}
    return keys

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxrefit as jr
from jaxrefit.wire import fast
from tests import spec_reader
from tests.support import (
    Tied,
    always_ranked,
    assert_same_bits,
    noise,
    on_device,
    sharding,
    step,
    trained,
)

GOLDEN = Path(__file__).parents[1] / "golden" / "store-1"


def publish(url, states, **options):
    with jr.Publisher(url, **options) as publisher:
        for weights in states:
            publisher.publish(weights)
    return url


def parts(url, version):
    return sorted((url / "parts").glob(f"{version:012d}-*"))


def copies(tensors):
    return {name: np.array(array) for name, array in tensors.items()}


FIRST = {"a": noise((24, 16)), "b": noise((24, 16), seed=1), "still": noise((5,), np.int8)}
STATES = [FIRST, *({**step(FIRST, 0.1, seed), "still": FIRST["still"]} for seed in (1, 2, 3))]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("store"), STATES)


@pytest.fixture
def store(published, tmp_path):
    return Path(shutil.copytree(published, tmp_path / "store"))


def in_ranks(count, work):
    """Runs ``work(rank, all_gather)`` on a thread for each rank, and returns the futures."""
    barrier, messages = threading.Barrier(count, timeout=60), [b""] * count

    def all_gather_of(rank):
        def all_gather(data):
            messages[rank] = data
            barrier.wait()
            everyone = list(messages)
            barrier.wait()
            return everyone

        return all_gather

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(work, rank, all_gather_of(rank)) for rank in range(count)]


def test_it_reaches_any_version_and_tells_what_changed(store):
    with jr.HostSubscriber(store) as subscriber:
        assert subscriber.wait(0) == subscriber.latest() == 3
        for version, changed in [(1, set(FIRST)), (2, {"a", "b"}), (2, set()), (0, {"a", "b"})]:
            tensors = subscriber.pull(version)
            assert_same_bits(tensors, STATES[version])
            assert (subscriber.version, subscriber.changed) == (version, changed)
        assert subscriber.prefetch().result() == 3
        shutil.rmtree(store)
        assert np.shares_memory(subscriber.pull(3)["a"], tensors["a"])
    assert_same_bits(tensors, STATES[3])
    with pytest.raises(ValueError, match="read-only"):
        tensors["a"][0] = 0


def test_every_kind_of_leaf_keeps_its_bits(tmp_path):
    first = {
        "bool": noise((9,), bool),
        "empty": noise((0, 3)),
        "int4": noise((4, 6), jnp.int4),
        "scalar": noise((), np.float32),
        "wide": noise((3, 2, 5), np.complex128),
    }
    states = [first, step(first, 0.2), step(first, 0.95)]  # The last sends its leaves whole.
    subscriber = jr.HostSubscriber(publish(tmp_path, states), verify_every=1)
    for version, weights in enumerate(states):
        assert_same_bits(subscriber.pull(version), weights)


def test_a_tied_leaf_stands_under_each_of_its_names(tmp_path):
    tensors = jr.HostSubscriber(publish(tmp_path, [Tied()])).pull()
    assert sorted(tensors) == ["embed", "head", "layers.0.bias", "layers.0.kernel"]
    assert np.shares_memory(tensors["embed"], tensors["head"])


def test_it_reads_the_golden_store_without_jax():
    script = (
        "import sys; sys.modules.update(jax=None, flax=None, optax=None, orbax=None)\n"
        "import jaxrefit as jr, jaxrefit.cli.follow, jaxrefit.integrations.vllm\n"
        "print(sorted((k, x.tobytes()) for k, x in jr.HostSubscriber(sys.argv[1]).pull().items()))"
    )
    done = subprocess.run([sys.executable, "-c", script, GOLDEN], capture_output=True, text=True)
    expected = jr.HostSubscriber(GOLDEN).pull()
    assert done.stdout.strip() == str(sorted((k, x.tobytes()) for k, x in expected.items()))


def test_initial_tensors_spare_the_anchor_only_if_they_are_a_version(store, caplog):
    for initial, anchor in [(STATES[1], None), (step(FIRST), 0), ({"a": FIRST["a"]}, 0)]:
        before = copies(initial)
        subscriber = jr.HostSubscriber(store, initial=iter(initial.items()))
        assert_same_bits(subscriber.pull(), STATES[3])
        assert subscriber.last_pull.anchor == anchor
        assert_same_bits(initial, before)
    assert "lack 2 of the store's, such as b as bfloat16[24, 16]" in caplog.text


@pytest.mark.parametrize("missing", [False, True])
def test_damage_is_refused_before_anything_is_written(store, missing):
    subscriber = jr.HostSubscriber(store)
    tensors, (file,) = subscriber.pull(1), parts(store, 3)
    data = file.read_bytes()
    file.unlink() if missing else file.write_bytes(data[:-20] + bytes([data[-20] ^ 1]) + data[-19:])
    with pytest.raises(jr.CorruptError, match=file.name):
        subscriber.pull()
    assert subscriber.version == 1
    assert_same_bits(tensors, STATES[1])
    file.write_bytes(data)
    assert_same_bits(subscriber.pull(), STATES[3])


def spoil_changes(monkeypatch, url, version):
    """As if a version's sender had a wrong baseline: its checksums hold, but not its digest."""
    data, changes = b"".join(file.read_bytes() for file in parts(url, version)), fast.decode

    def spoiled(tiles, word):
        found = changes(tiles, word)
        return found._replace(diffs=found.diffs + (tiles[0].data().tobytes() in data))

    monkeypatch.setattr(fast, "decode", spoiled)


@pytest.mark.parametrize(("start", "error"), [(2, jr.CorruptError), (1, jr.PartialWriteError)])
def test_a_delta_that_misses_its_digest_is_never_written(store, monkeypatch, start, error):
    subscriber = jr.HostSubscriber(store)
    tensors = subscriber.pull(start)
    spoil_changes(monkeypatch, store, 3)
    with pytest.raises(error, match="should give the digest"):
        subscriber.pull(3)
    assert subscriber.version == (2 if start == 2 else None)
    assert_same_bits(tensors, STATES[2])
    monkeypatch.undo()
    assert_same_bits(subscriber.pull(), STATES[3])


def test_a_write_by_someone_else_is_found_and_repaired(store):
    subscriber = jr.HostSubscriber(store, verify_every=1)
    still = subscriber.pull(0)["still"]
    still.flags.writeable = True
    still[0] ^= 1
    with pytest.raises(jr.RefitError, match="something else wrote to them"):
        subscriber.pull(1)
    assert_same_bits(subscriber.pull(1), STATES[1])


@pytest.fixture(scope="module", params=["fast", "compact"])
def sharded_run(request, tmp_path_factory):
    """Two versions from a mesh, in tiles that hold several leaves and part of their columns."""
    states = [
        {"a": a, "b": b, "c": c.astype(np.float32)}
        for a, b, c in zip(
            *(trained((4, 12, 40), rate=1e-5, seed=n) for n in range(3)), strict=True
        )
    ]
    url = tmp_path_factory.mktemp("sharded")
    with pytest.MonkeyPatch.context() as monkeypatch:
        always_ranked(monkeypatch)
        placed = [on_device(weights, sharding((2,), None, None, "x")) for weights in states]
        publish(url, placed, codec=request.param)
    codecs = {
        row[0]
        for x in parts(url, 1)
        for row in spec_reader.open_container(x.read_bytes(), "part")[0]["tiles"]
    }
    assert request.param in codecs
    return url, states


def spans(length):
    ends = st.lists(st.integers(0, length), min_size=2, max_size=2).map(sorted)
    return st.just(slice(None)) | ends.map(lambda pair: slice(*pair))


BOXES = st.dictionaries(
    st.sampled_from("abc"), st.lists(st.tuples(spans(4), spans(12), spans(40)), max_size=2)
)


@settings(max_examples=15, phases=[Phase.generate])
@given(st.lists(BOXES, min_size=1, max_size=3), st.booleans())
def test_ranks_hold_any_boxes_and_verify_them_together(sharded_run, boxes, has_initial):
    url, states = sharded_run

    def work(rank, all_gather):
        options = {"boxes": boxes[rank], "initial": states[0] if has_initial else None}
        subscriber = jr.HostSubscriber(url, all_gather=all_gather, verify_every=1, **options)
        for version in (0, 1, 0):
            expected = {x: [states[version][x][i] for i in own] for x, own in boxes[rank].items()}
            assert_same_bits(subscriber.pull(version), expected)

    for future in in_ranks(len(boxes), work):
        future.result()


def test_a_rank_downloads_only_its_own_tiles(sharded_run):
    url, states = sharded_run

    def work(rank, all_gather):
        index = np.s_[..., 20 * rank : 20 * rank + 20]
        subscriber = jr.HostSubscriber(url, boxes=lambda *_: index, all_gather=all_gather)
        assert_same_bits(subscriber.pull(), {name: x[index] for name, x in states[1].items()})
        return subscriber.last_pull.store_bytes

    stored = sum(file.stat().st_size for file in (url / "parts").iterdir())
    assert all(future.result() < 0.6 * stored for future in in_ranks(2, work))


def test_ranks_fail_together_and_go_on_together(store, monkeypatch):
    decode, errors = fast.decode, []

    def changes(tiles, word):
        """Fails once, and so in only one of the ranks."""
        try:
            error = errors.pop()
        except IndexError:
            return decode(tiles, word)
        raise error

    monkeypatch.setattr(fast, "decode", changes)

    def work(rank, all_gather):
        boxes = {"a": np.s_[12 * rank : 12 * rank + 12]}
        subscriber = jr.HostSubscriber(store, boxes=boxes, all_gather=all_gather)
        tensors = subscriber.pull(0)
        for error in (jr.CorruptError("bad tile"), MemoryError("no room")):
            errors.extend([error] * rank)
            with pytest.raises((jr.RefitError, MemoryError), match=str(error)):
                subscriber.pull(1)
            assert_same_bits(tensors["a"], STATES[0]["a"][boxes["a"]])
        with pytest.raises(jr.InputError, match="the same in every process"):
            subscriber.pull(rank)
        assert_same_bits(subscriber.pull(1)["a"], STATES[1]["a"][boxes["a"]])

    for future in in_ranks(2, work):
        future.result()


def test_ranks_whose_copies_of_a_box_differ_load_an_anchor(store):
    def work(rank, all_gather):
        initial = STATES[1] | ({} if rank else {"still": ~FIRST["still"]})
        subscriber = jr.HostSubscriber(store, initial=initial, all_gather=all_gather)
        assert_same_bits(subscriber.pull(), STATES[3])
        return subscriber.last_pull.anchor

    assert [future.result() for future in in_ranks(2, work)] == [0, 0]


ALONE = {"all_gather": lambda data: [data]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": {"a": ...}}, "all_gather: expected a function"),
        ({"all_gather": lambda data: data}, "a list of every process's bytes"),
        ({"boxes": ["a"], **ALONE}, "a mapping or a function"),
        ({"boxes": {"stil": ...}, **ALONE}, r"stil: no such tensor \(renamed to still"),
        ({"boxes": {"a": np.s_[::2]}, **ALONE}, "slices with no step"),
        ({"boxes": {"a": np.s_[:25]}, **ALONE}, r"within the shape \(24, 16\)"),
        ({"boxes": {"a": 3}, **ALONE}, "found 3"),
        ({"initial": "model"}, "tensors by name"),
        ({"initial": {"a": [1.0]}}, "names with NumPy arrays"),
        ({"verify_every": 0}, "at least 1"),
    ],
)
def test_a_wrong_option_is_refused(published, options, message):
    with pytest.raises(jr.RefitError, match=message):
        jr.HostSubscriber(published, **options).pull()

"""A publisher and its subscribers, when nothing goes wrong."""

import copy
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from obstore.store import LocalStore, MemoryStore

import jaxrefit as jr
from jaxrefit.delta.shards import ArrayShards
from jaxrefit.store.backends import Store
from jaxrefit.wire.index import schema_from_json
from tests.support import (
    BF16,
    Tied,
    abstract,
    assert_same_bits,
    compilations,
    count_changed,
    history,
    mesh,
    noise,
    on_device,
    sharding,
    shared_with_numpy,
    step,
)

STATES = history(7)
ROWS, COLUMNS = sharding((4,), "x"), sharding((2, 4), None, "y")


@pytest.fixture
def parts_read(monkeypatch):
    """The version of each part that is read."""
    versions, read = [], Store.read

    def spy(self, key):
        if key.startswith("parts/"):
            versions.append(int(key[6:18]))
        return read(self, key)

    monkeypatch.setattr(Store, "read", spy)
    return versions


@pytest.mark.parametrize("baseline", ["device", "host", "mmap"])
def test_a_subscriber_on_another_mesh_follows(tmp_path, baseline):
    old, held = None, abstract(STATES[0], COLUMNS)
    with jr.Publisher(tmp_path, baseline=baseline) as pub, jr.Subscriber(tmp_path) as sub:
        for version, density in enumerate([0, 0.01, 1, 0.3, 0, 0.01]):
            new = step(old or STATES[0], density, seed=version)
            before = sum(file.stat().st_size for file in tmp_path.glob("[pv]*/*"))
            report = pub.publish(on_device(new, ROWS), metadata={"step": jnp.int32(10 * version)})
            written = sum(file.stat().st_size for file in tmp_path.glob("[pv]*/*")) - before
            held = sub.pull(held, donate=True)
            assert_same_bits(held, new)
            assert {leaf.sharding for leaf in jax.tree.leaves(held)} == {COLUMNS}
            assert (report.version, sub.version, sub.metadata) == (
                version,
                version,
                {"step": 10 * version},
            )
            assert (report.total, report.dense_bytes) == (4096, 8192)
            expected = (
                ("delta", count_changed(old, new), written, 0)
                if old
                else ("anchor", 4096, 0, written)
            )
            assert (report.kind, report.changed, report.wire_bytes, report.anchor_bytes) == expected
            old = new
    assert f"{report.wire_bytes:,}" in str(report)
    assert "<td>5 (delta)</td>" in report._repr_html_()


@pytest.mark.parametrize("kind", ["path", "text", "home", "url", "local", "memory"])
def test_every_way_to_name_a_store(tmp_path, monkeypatch, kind):
    folder = tmp_path / "a run #1" / "é%20"
    monkeypatch.setenv("HOME", str(tmp_path))
    url = {
        "path": lambda: folder,
        "text": lambda: str(folder),
        "home": lambda: "~/a run #1/é%20",
        "url": folder.as_uri,
        "local": lambda: LocalStore(folder, mkdir=True),
        "memory": MemoryStore,
    }[kind]()
    sub = jr.Subscriber(url)
    assert (sub.latest(), sub.version, sub.metadata) == (None, None, None)
    jr.Publisher(url).publish(STATES[0])
    assert_same_bits(sub.pull(STATES[1]), STATES[0])
    assert (folder / "versions").is_dir() == (kind != "memory")


@pytest.mark.parametrize(
    ("start", "target", "parts"),
    [(None, 6, [4, 5, 6]), (None, 2, [0, 1, 2]), (2, 6, [3, 4, 5, 6]), (6, 6, []), (6, 5, [4, 5])],
)
def test_a_subscriber_takes_the_cheapest_way(tmp_path, parts_read, start, target, parts):
    pub = jr.Publisher(tmp_path, anchor_every=4)
    assert [pub.publish(state).anchor_bytes > 0 for state in STATES] == [1, 0, 0, 0, 1, 0, 0]
    held = abstract(STATES[0]) if start is None else on_device(STATES[start])
    sub = jr.Subscriber(tmp_path)
    assert_same_bits(sub.pull(held, version=target, donate=True), STATES[target])
    assert (sorted(parts_read), sub.version) == (parts, target)


def test_an_anchor_wins_when_the_deltas_are_larger(tmp_path, parts_read):
    states, pub = history(4, density=1), jr.Publisher(tmp_path)
    for state in states:
        pub.publish(state)
    assert (pub.anchor() > 0, pub.anchor()) == (True, 0)
    assert_same_bits(jr.Subscriber(tmp_path).pull(states[0]), states[3])
    assert parts_read == [3]


def test_weights_that_change_behind_a_subscriber_are_noticed(tmp_path):
    pub, sub = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)
    pub.publish(STATES[0])
    memory, embed = shared_with_numpy(STATES[0]["embed"])
    held = sub.pull({**copy.deepcopy(STATES[0]), "embed": embed})
    memory[...] = 0
    assert not np.asarray(held["embed"]).view(np.uint16).any()
    pub.publish(STATES[1])
    held = sub.pull(held)
    assert_same_bits(held, STATES[1])
    held["layers"][0]["w"][...] = 0
    held = sub.pull(held)
    assert_same_bits(held, STATES[1])
    assert_same_bits(sub.pull({**held, "embed": jnp.zeros_like(held["embed"])}), STATES[1])


def test_a_tied_head_travels_once_and_stays_tied(tmp_path):
    trainer, server = Tied(0), nnx.eval_shape(lambda: Tied(1))
    pub, sub = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)
    for n in range(3):
        trainer.embed[...] = jnp.asarray(step(np.asarray(trainer.embed[...]), seed=n))
        report = pub.publish(trainer)
        assert sub.pull(server, donate=True) is server
        assert report.total == 64 * 32 + 20
        assert server.head is server.embed
        assert_same_bits(nnx.state(server, nnx.Param), nnx.state(trainer, nnx.Param))

    layers = nnx.to_pure_dict(nnx.state(trainer.layers))
    for names in (["head"], ["embed", "head"]):
        expected = {"layers": layers, **dict.fromkeys(names, trainer.embed[...])}
        assert_same_bits(jr.Subscriber(tmp_path).pull(abstract(expected)), expected)


def test_abstract_leaves_may_be_empty_wide_or_on_the_current_mesh(tmp_path):
    weights = {"empty": noise((0, 4)), "wide": noise((3,), np.float64), "w": noise((8, 4))}
    jr.Publisher(tmp_path).publish(weights)
    on_names = jax.NamedSharding(mesh((4,)).abstract_mesh, jax.P("x"))
    held = {**abstract(weights), "w": abstract(weights["w"], on_names)}
    with pytest.raises(jr.RefitError, match=r"w: .*jax\.set_mesh"):
        jr.Subscriber(tmp_path).pull(held)
    with jax.set_mesh(mesh((4,))):
        held = jr.Subscriber(tmp_path).pull(held)
    assert_same_bits(held, weights)
    assert held["w"].sharding == ROWS


def test_a_step_too_small_for_bf16_is_an_empty_delta(tmp_path):
    pub, sub = jr.Publisher(tmp_path, dtype=jnp.bfloat16), jr.Subscriber(tmp_path)
    pub.publish({"w": jnp.ones((8, 8))})
    held = sub.pull({"w": jnp.zeros((8, 8), BF16)})
    report = pub.publish({"w": jnp.ones((8, 8)) + 1e-4})
    assert (report.version, report.kind, report.changed) == (1, "delta", 0)
    assert_same_bits(sub.pull(held, donate=True), {"w": np.ones((8, 8), BF16)})
    assert sub.version == 1


@pytest.mark.parametrize("baseline", ["device", "host", "mmap"])
@pytest.mark.parametrize("dtype", [BF16, np.uint16])
def test_the_train_step_may_donate_what_was_published(tmp_path, baseline, dtype):
    train = jax.jit(lambda w: w.at[0].add(1), donate_argnums=0)
    pub, sub = jr.Publisher(tmp_path, baseline=baseline), jr.Subscriber(tmp_path)
    params, held = jnp.zeros((64, 32), dtype), np.zeros((64, 32), dtype)
    for n in range(3):
        assert pub.publish(params).changed == (32 if n else 64 * 32)
        published, params = params, train(params)
        assert published.is_deleted()
        held = sub.pull(held, donate=True)
        assert held[:2, 0].tolist() == [n, 0]


@pytest.mark.parametrize("baseline", ["device", "host"])
def test_the_trainer_may_change_its_mesh_and_mutate_numpy(tmp_path, baseline):
    pub, sub = jr.Publisher(tmp_path, baseline=baseline), jr.Subscriber(tmp_path)
    held = abstract(STATES[0])
    for state, where in zip(STATES, ["numpy", ROWS, COLUMNS, None, "numpy"], strict=False):
        weights = copy.deepcopy(state) if where == "numpy" else on_device(state, where)
        report = pub.publish(weights)
        if where == "numpy":
            weights["embed"][...] = 0
        held = sub.pull(held, donate=True)
        assert_same_bits(held, state)
        assert report.version == 0 or report.changed < 100


@pytest.mark.parametrize("donate", [True, False])
def test_nothing_compiles_in_the_last_ten_of_twenty_steps(tmp_path, donate):
    rows = 72 if donate else 80  # Shapes of this test's own, so that the early steps do compile.
    state = {"w": [noise((rows, 128), seed=n) for n in range(3)], "late": noise((rows, 4))}
    pub, sub = jr.Publisher(tmp_path, anchor_every=15), jr.Subscriber(tmp_path, verify_every=13)
    held, counts = abstract(state, COLUMNS), []
    for n, density in enumerate(
        [0.001, 0.002] * 5 + [0.05, 0, 0.3, 1, 1e-4, 0.6, 0.1, 0.45, 1, 0.01]
    ):
        state = step(state, density, n) if n >= 10 else {**state, "w": step(state["w"], density, n)}
        weights = on_device(state, ROWS)
        with compilations() as seen:
            pub.publish(weights)
            held = sub.pull(held, donate=donate)
        counts.append(len(seen))
        assert_same_bits(held, state)
    assert sum(counts[:2]) > 0
    assert counts[2:] == [0] * 18


def test_other_trees_in_between_do_not_make_a_pull_read_its_weights_again(tmp_path, monkeypatch):
    pub, sub = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)
    pub.publish(STATES[0])
    held = sub.pull(abstract(STATES[0], COLUMNS))
    pub.publish(STATES[1])
    for size in range(1, 40):
        jr.encode_delta({"w": noise((size,))}, {"w": noise((size,))})

    read = []
    monkeypatch.setattr(ArrayShards, "_read_sums", lambda _, batches: read.extend(batches))
    assert_same_bits(sub.pull(held, donate=True), STATES[1])
    assert read == []


def test_wait_returns_a_newer_version_or_times_out(tmp_path):
    pub, sub = jr.Publisher(tmp_path / "later"), jr.Subscriber(tmp_path / "later")
    assert sub.wait(timeout=0.01) is None
    thread = threading.Timer(0.05, pub.publish, [STATES[0]])
    thread.start()
    assert sub.wait(timeout=60) == 0
    thread.join()
    sub.pull(STATES[0])
    assert sub.wait(timeout=0) is None
    pub.publish(STATES[1])
    assert sub.wait() == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda url: jr.Publisher("ftp://localhost/x"), "url: expected a path"),
        (lambda url: jr.Publisher(""), "url: expected a path"),
        (lambda url: jr.Publisher(url, storage_options={"region": "x"}), "storage_options apply"),
        (lambda url: jr.Publisher(url, baseline="disk"), "baseline: expected one of"),
        (lambda url: jr.Publisher(url, anchor_every=0), "anchor_every: .*found 0"),
        (lambda url: jr.Publisher(url).anchor(), "no published version"),
        (lambda url: jr.Publisher(url).publish({}), "at least one array"),
        (lambda url: jr.Publisher(url).publish(STATES[0], metadata={1: 2}), "not a string"),
        (lambda url: jr.Publisher(url).publish(STATES[0], metadata={"a": np.nan}), "metadata"),
        (lambda url: jr.Publisher(url).publish(STATES[0], metadata={"a": "x" * 2**16}), "at most"),
        (lambda url: jr.Subscriber(url).pull(STATES[0]), "Nothing has been published"),
        (lambda url: jr.Subscriber(url).pull(STATES[0], version=-1), "version: .*found -1"),
        (lambda url: jr.Subscriber(url).wait(timeout=-1), "timeout"),
    ],
)
def test_bad_calls_are_refused_and_write_nothing(tmp_path, call, message):
    with pytest.raises(jr.RefitError, match=message):
        call(tmp_path)
    assert not list(tmp_path.iterdir())


def test_closed_ends_are_refused(tmp_path):
    with jr.Publisher(tmp_path) as pub, jr.Subscriber(tmp_path) as sub:
        pub.publish(STATES[0])
    for call in (pub.publish, sub.pull):
        with pytest.raises(jr.RefitError, match="is closed"):
            call(STATES[0])


def test_a_module_may_hold_bare_arrays_in_tuples_and_share_them(tmp_path):
    class Rotary(nnx.Module):
        def __init__(self, seed):
            table = on_device(noise((8, 4), seed=0) if seed == 0 else step(noise((8, 4)), 0.2))
            self.a = self.b = table
            self.c = self.d = nnx.data((table, nnx.Param(table), {"x": -table}))

    pub, server = jr.Publisher(tmp_path), Rotary(0)
    for seed in (0, 1):
        pub.publish(Rotary(seed))
        jr.Subscriber(tmp_path).pull(server, donate=True)
    assert_same_bits(nnx.state(server), nnx.state(Rotary(1)))
    assert jr.digest(server) == jr.digest(nnx.state(server))


def test_a_later_donation_spares_the_numpy_weights_first_given(tmp_path):
    pub, sub = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)
    reference = copy.deepcopy(STATES[0])
    pub.publish(STATES[0])
    held = sub.pull(reference)
    pub.publish(STATES[1])
    assert_same_bits([sub.pull(held, donate=True), reference], [STATES[1], STATES[0]])


def test_a_leaf_has_at_most_63_axes(tmp_path):
    old = np.arange(8, dtype=np.int32).reshape(2, *[1] * 61, 4)
    new, pub = old + (old == 5), jr.Publisher(tmp_path)
    with pytest.raises(jr.RefitError, match="w: expected at most 63 axes, found 64"):
        pub.publish({"w": old[None]})
    with pytest.raises(ValueError, match="over 63 axes"):
        schema_from_json([[[["w"]], [1] * 64, "int32"]])
    for state in (old, new):
        pub.publish(on_device(state, sharding((2,), "x")))
    for held in (old, abstract(old, sharding((2,), "x"))):
        assert np.array_equal(jr.Subscriber(tmp_path).pull(held), new)

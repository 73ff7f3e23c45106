"""The compact codec: exact for every float and mesh, small on real changes, and never larger."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from obstore.store import MemoryStore

import jaxrefit as jr
from jaxrefit.arrays.sharding import jax_holds
from jaxrefit.core.dtypes import DTYPES, FLOATS
from jaxrefit.replica import segments
from jaxrefit.replica.partition import Grid
from jaxrefit.wire import index
from jaxrefit.wire.compact.base import Order
from jaxrefit.wire.compact.ranks import Ranked
from jaxrefit.wire.tiles import Region, Tile
from tests import spec_reader, support
from tests.support import (
    BF16,
    assert_same_bits,
    compilations,
    count_changed,
    noise,
    on_device,
    sharding,
    step,
    tiles_in,
    trained,
    with_tiles,
)

OLD, NEW = trained((256, 192), rate=2e-5)


@pytest.fixture(scope="module")
def data():
    return jr.encode_delta(OLD, NEW, codec="compact")


@pytest.fixture
def always_ranked(monkeypatch):
    support.always_ranked(monkeypatch)


@pytest.mark.usefixtures("always_ranked")
@pytest.mark.parametrize("name", [name for name in DTYPES if DTYPES[name] in FLOATS])
def test_every_float_dtype_from_rows_to_columns_and_in_the_documented_reader(name):
    old = noise((16, 24), DTYPES[name])
    new = step(old, 0.3)
    with jax.enable_x64(not jax_holds(DTYPES[name])):
        before, after = (on_device(x, sharding((2,), "x")) for x in (old, new))
        held = on_device(old, sharding((3,), None, "x"))
    data = jr.encode_delta(before, after, codec="compact")
    assert all(Ranked.from_tile(tile, old.dtype).counts[:-1].any() for tile in tiles_in(data))
    assert_same_bits(jr.apply_delta(held, data, donate=True), new)
    spec_reader.apply_tiles(*spec_reader.open_container(data, "delta"), [old])
    assert_same_bits(old, new)


@pytest.mark.usefixtures("always_ranked")
@pytest.mark.parametrize(
    ("shape", "sender", "receiver"),
    [
        ((), None, None),
        ((1031,), None, None),
        ((96,), ((4,), "x"), ((3,), "x")),
        ((24, 40), ((2, 4), "x", "y"), ((4, 2), None, ("y", "x"))),
        ((4, 6, 32), ((2, 2), None, "x", "y"), ((2, 3), "x", "y")),
    ],
)
def test_any_shape_between_any_meshes(shape, sender, receiver):
    old = [noise(shape, seed=n) for n in range(3)] if shape else [noise((), BF16)]
    new = [step(old[0], 0.4 if shape else 1), *old[1:2], *step(old[2:], 0.1)]
    there, here = (spec and sharding(*spec) for spec in (sender, receiver))
    data = jr.encode_delta(on_device(old, there), on_device(new, there), codec="compact")
    assert not shape or {tile.codec for tile in tiles_in(data)} == {"compact"}
    assert_same_bits(jr.apply_delta(on_device(old, here), data), new)


def test_a_leaf_of_several_tiles_and_chunks_from_columns_to_rows():
    old, new = trained((2, 2200, 4096), rate=2e-6)
    there = sharding((2,), None, None, "x")
    data = jr.encode_delta(on_device(old, there), on_device(new, there), codec="compact")
    assert len(tiles_in(data)) > 8 and {tile.codec for tile in tiles_in(data)} == {"compact"}
    held = on_device(old, sharding((4,), None, "x"))
    assert_same_bits(jr.apply_delta(held, data, donate=True), new)


@pytest.mark.parametrize(("scale", "rate"), [(0.02, 1e-6), (0.02, 3e-5), (4000, 1), (1e-12, 1e-16)])
def test_it_learns_each_deltas_own_statistics(scale, rate):
    """The oracle is the entropy of positions and steps, given the base's exponents."""
    old, new = trained((1024, 768), scale=scale, rate=rate)
    before, steps = old.view(np.uint16), new.view(np.uint16) - old.view(np.uint16)
    pairs = np.unique((before >> 7 & 255).astype(int) << 16 | steps, return_counts=True)
    totals = np.bincount(pairs[0] >> 16, pairs[1])[pairs[0] >> 16]
    entropy = (pairs[1] * np.log2(totals / pairs[1])).sum() / 8
    compact, fast = (tiles_in(jr.encode_delta(old, new, codec=x)) for x in ("compact", "fast"))
    assert sum(tile.size for tile in compact) < 1.2 * entropy + 100
    assert sum(tile.size for tile in compact) < 0.8 * sum(tile.size for tile in fast)


def test_more_changes_than_memory_allows_at_once_are_ranked_before_any_is_written():
    old, new = trained((1024, 1024), rate=3e-5)
    data = jr.encode_delta(old, new, codec="compact")
    assert sum(tile.words for tile in tiles_in(data) if tile.codec == "compact") > 2**18
    assert_same_bits(jr.apply_delta(on_device(old), data, donate=True), new)


def test_integers_and_whatever_would_be_larger_go_as_fast_tiles():
    stripes = OLD.copy()
    stripes.view(np.uint16).reshape(-1)[::3] += 1
    stripes.view(np.uint16).reshape(-1)[::6] += 76
    counts = noise((40, 9), np.int32)
    old = {"counts": counts, "stripes": OLD.reshape(-1), "weights": OLD}
    new = {"counts": step(counts, 0.1), "stripes": stripes.reshape(-1), "weights": NEW}
    data = jr.encode_delta(old, new, codec="compact")
    found = {(*tile.region.leaves, tile.codec) for tile in tiles_in(data)}
    assert found == {(0, "fast"), (1, "fast"), (2, "compact")}
    assert_same_bits(jr.apply_delta(old, data), new)


@pytest.mark.parametrize("density", [0, 1e-4, 0.01, 0.45, 1])
def test_changes_that_ignore_the_exponent_cost_no_more_than_fast(density):
    new = step(OLD, density)
    compact, fast = (jr.encode_delta(OLD, new, codec=x) for x in ("compact", "fast"))
    assert len(compact) <= len(fast)
    assert_same_bits(jr.apply_delta(OLD, compact), new)


def test_copies_of_a_tied_leaf_on_different_meshes_all_move():
    def tied(x):
        model = nnx.Dict(a=nnx.Param(on_device(x)))
        model.b = model.a
        return model

    data = jr.encode_delta(tied(OLD), tied(NEW), codec="compact")
    held = {"a": on_device(OLD, sharding((2,), "x")), "b": OLD.copy()}
    assert_same_bits(jr.apply_delta(held, data, donate=True), {"a": NEW, "b": NEW})


@pytest.mark.parametrize("baseline", ["device", "host"])
def test_a_run_compiles_nothing_after_its_first_delta_though_a_leaf_thaws(baseline):
    frozen, thawed = trained((200, 128), rate=2e-5)
    run = [{"a": OLD, "b": frozen}, {"a": NEW, "b": frozen}, {"a": OLD, "b": thawed}]
    store = MemoryStore()
    pub, sub = jr.Publisher(store, codec="compact", baseline=baseline), jr.Subscriber(store)
    held = on_device(run[0])
    for n, state in enumerate(run):
        with compilations() as seen:
            report = pub.publish_async(on_device(state)).result()
            held = sub.pull(held, donate=True)
        assert_same_bits(held, state)
        assert n == 0 or report.wire_bytes < 1000 + report.changed
    assert (report.changed, seen) == (count_changed(*run[1:]), [])


@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_the_segments_of_a_box_say_who_holds_each_place(rng):
    cell = [rng.choice([1, 2, 3, 8]) for _ in range(rng.randint(1, 3))]
    grid = np.random.default_rng(rng.getrandbits(32)).integers(
        3, size=[rng.randint(1, 4) for _ in cell]
    )
    owners = np.kron(grid, np.ones(cell, int))
    start = [rng.randrange(n) for n in owners.shape]
    shape = [rng.randint(1, n - a) for a, n in zip(start, owners.shape, strict=True)]
    order = Order(tuple(start), tuple(shape))
    edges = tuple(tuple(range(0, n + 1, size)) for n, size in zip(owners.shape, cell, strict=True))
    starts, holders = segments.cut_order(order, Grid(edges, tuple(zip(grid.flat))), 1)
    found = np.ravel(holders)
    box = owners[tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))]
    expected = np.concatenate([x.ravel() for x in np.split(box, order.strips, axis=-1)])
    assert np.repeat(found, np.diff(starts, append=box.size)).tolist() == expected.tolist()
    assert (np.diff(found) != 0).all()


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_a_damaged_tile_with_a_good_checksum_never_gives_wrong_bits(data, rng):
    (tile,) = tiles_in(data)
    body = bytearray(tile.data())
    at = rng.randrange(rng.choice([4, 70, len(body)]))
    body[at : rng.choice([at, at + 1, None])] = rng.randbytes(rng.choice([0, 1, 1, 5]))
    held = OLD.copy()
    try:
        damaged = with_tiles(data, [Tile.of_bytes("compact", tile.region, tile.words, bytes(body))])
        result = jr.apply_delta(held, damaged, donate=True)
    except jr.RefitError:
        assert_same_bits(held, OLD)
    else:
        assert_same_bits(result, NEW)


def test_a_rank_past_its_class_is_refused(data):
    (tile,) = tiles_in(data)
    ranked = Ranked.from_tile(tile, BF16)
    wrong = dataclasses.replace(ranked, ranks=ranked.ranks + 5000).to_tile(tile.region)
    with pytest.raises(jr.RefitError, match="ranks do not fit the exponents"):
        jr.apply_delta(OLD, with_tiles(data, [wrong]))


@pytest.mark.parametrize(
    ("leaf", "box", "message"),
    [
        (np.zeros(8, np.int8), Region((0,), (0,), (8,)), "other than whole floats"),
        (np.zeros(8, np.float64), Region((0,), (1,), (8,)), "other than whole floats"),
        (np.zeros(2**22 + 1, BF16), Region((0,), (0,), (2**22 + 1,)), "the limit is 4194304"),
    ],
)
def test_a_box_that_cannot_be_compact_is_refused(leaf, box, message):
    leaves = [[[[]], leaf.shape, leaf.dtype.name]]
    fields = {"base": "", "digest": "", "leaves": leaves}
    data = index.write_tiles("delta", fields, [Tile.of_bytes("compact", box, 2, bytes(9))])
    with pytest.raises(jr.RefitError, match=message):
        jr.apply_delta(leaf, data)

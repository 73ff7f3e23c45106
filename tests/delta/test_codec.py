"""What ``apply_delta`` refuses, and what it does with ties and donation."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zstandard
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrefit as jr
from jaxrefit.delta import cpu
from jaxrefit.wire import container, whole
from jaxrefit.wire.tiles import Region, Tile
from tests.support import (
    Tied,
    assert_same_bits,
    fast_tile,
    history,
    noise,
    on_device,
    sharding,
    shared_with_numpy,
    step,
    with_tiles,
)

OLD, NEW, NEWER = history(3)


@pytest.fixture(scope="module")
def data():
    return jr.encode_delta(OLD, NEW)


def assert_refused(weights, data, match=None):
    held = on_device(weights)
    with pytest.raises(jr.RefitError, match=match):
        jr.apply_delta(held, data, donate=True)
    assert_same_bits(held, weights)


def test_a_delta_applied_twice_is_refused(data):
    assert_refused(NEW, data, "already have this delta")


def test_a_wrong_base_is_refused(data):
    assert_refused(NEWER, data, "applies to weights with the digest")
    one_bit_off = copy.deepcopy(OLD)
    one_bit_off["embed"].view(np.uint16)[5, 5] ^= 1
    assert_refused(one_bit_off, data, "applies to weights with the digest")


def test_every_cut_and_every_changed_byte_is_refused(data):
    for n in range(len(data)):
        assert_refused(OLD, data[:n], "damaged")
        assert_refused(OLD, data[:n] + bytes([data[n] ^ 1 << n % 8]) + data[n + 1 :], "damaged")
    assert_refused(OLD, data + b"\0", "damaged")


MISMATCHES = {
    r"embed: in .*renamed to embeds": {"embeds": OLD["embed"], "layers": OLD["layers"]},
    r"layers\.1\.w: in the (delta|new weights), but not": {**OLD, "layers": OLD["layers"][:1]},
    r"bias: in the given weights": {**OLD, "bias": noise((0,))},
    r"embed: expected bfloat16\[64, 32\], found bfloat16\[32, 64\]": {
        **OLD,
        "embed": OLD["embed"].T,
    },
    r"embed: expected bfloat16.*found float16": {**OLD, "embed": OLD["embed"].view(np.float16)},
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_leaf_that_differs_is_named(data, message):
    assert_refused(MISMATCHES[message], data, message)
    with pytest.raises(jr.RefitError, match=message):
        jr.encode_delta(MISMATCHES[message], NEW)


def test_bad_arguments_are_refused():
    with pytest.raises(jr.RefitError, match=r"codec: expected one of .*found 'zip'"):
        jr.encode_delta(OLD, NEW, codec="zip")
    assert_refused(OLD, "delta.bin", "found str")


def test_a_newer_format_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 2)
        data = jr.encode_delta(OLD, NEW)
    assert_refused(OLD, data, "delta/2.*upgrade")


def test_sound_tiles_with_the_wrong_result_write_nothing(data):
    tile = fast_tile(Region((0,), (0, 0), (64, 32)), np.array([7]), np.ones(1, np.uint16))
    assert_refused(OLD, with_tiles(data, [tile]), "would give")
    tile = whole.encode(Region((0,), (0, 0), (64, 32)), np.ones((64, 32), np.uint16))
    assert_refused(OLD, with_tiles(data, [tile]), "would give")


def test_a_tile_cannot_reach_past_its_box_or_its_declared_size(data):
    box = Region((0,), (0, 0), (64, 32))
    beyond = fast_tile(box, np.array([64 * 32]), np.ones(1, np.uint16))
    assert_refused(OLD, with_tiles(data, [beyond]), "position past")
    bomb = Tile.of_bytes("fast", box, 1, zstandard.compress(bytes(2**24)))
    assert_refused(OLD, with_tiles(data, [bomb]), "declares 16777216 bytes")


@settings(max_examples=300)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from([None, -1, 0, 1, 2**70, 1.5, "x", [], [[]], {}]),
)
def test_a_malformed_index_with_a_good_checksum_never_gives_wrong_bits(data, rng, junk):
    file = container.read("delta", data, "")
    node, key = file.index, rng.choice(list(file.index))
    while isinstance(node[key], list) and node[key] and rng.random() < 0.85:
        node, key = node[key], rng.randrange(len(node[key]))
    node[key] = junk
    held = copy.deepcopy(OLD)
    try:
        result = jr.apply_delta(
            held, container.write("delta", file.index, [file.data]), donate=True
        )
    except jr.RefitError:
        assert_same_bits(held, OLD)
    else:
        assert_same_bits(result, NEW)


def test_donation_reuses_memory(data):
    held = on_device(OLD)
    jr.apply_delta(held, data, donate=True)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(held))
    held = copy.deepcopy(OLD)
    assert np.shares_memory(jr.apply_delta(held, data, donate=True)["embed"], held["embed"])


@pytest.mark.parametrize("density", [0.01, 1])
@pytest.mark.parametrize("kind", ["one array", "one buffer", "numpy", "read-only"])
def test_one_array_at_two_paths_is_two_leaves(kind, density):
    x = noise((64, 32))
    new = step({"a": x, "b": x}, density)
    data = jr.encode_delta({"a": x, "b": x}, new)
    if kind in ("one array", "one buffer"):
        a = on_device(x, jax.devices()[0])
        b = a if kind == "one array" else jax.device_put(a, sharding((1,)))
    else:
        a, b = (x.copy(),) * 2 if kind == "numpy" else (x.copy(), x.copy())
        a.flags.writeable = kind == "numpy"
    assert_same_bits(jr.apply_delta({"a": a, "b": b}, data, donate=True), new)
    assert_same_bits(a, x)


def test_a_module_is_left_alone_unless_donated():
    old, new = Tied(0), Tied(1)
    data, before = jr.encode_delta(old, new), jr.digest(old)
    result = jr.apply_delta(old, data)
    assert result.head is result.embed
    assert (jr.digest(result), jr.digest(old)) == (jr.digest(new), before)
    state = jr.apply_delta(nnx.state(old), data)
    assert (jr.digest(state), jr.digest(old)) == (jr.digest(new), before)
    assert jr.apply_delta(old, data, donate=True) is old
    assert_same_bits(old.head[...], new.embed[...])
    assert old.cache[...].tolist() == [0, 0, 0]


def test_a_tied_receiver_refuses_leaves_that_are_separate():
    model = nnx.Dict(a=nnx.Param(jnp.zeros(2)))
    model.b = model.a
    data = jr.encode_delta(*({"a": jnp.zeros(2), "b": jnp.full(2, n, "f")} for n in (0, 1)))
    with pytest.raises(jr.RefitError, match="a and b: tied in the given weights"):
        jr.apply_delta(model, data)
    with pytest.raises(jr.RefitError, match="a and b: tied in the new weights"):
        jr.encode_delta({"a": jnp.zeros(2), "b": jnp.ones(2)}, model)


def test_a_device_failure_without_donation_loses_nothing(data, monkeypatch):
    monkeypatch.setattr(cpu, "set_words", lambda *arguments: 1 / 0)
    held = on_device(OLD)
    with pytest.raises(ZeroDivisionError):
        jr.apply_delta(held, data)
    assert_same_bits(held, OLD)


def test_a_jax_leaf_in_a_numpy_leafs_memory_is_not_written_through():
    x = noise((64, 32))
    old, new = dict(zip("ab", shared_with_numpy(x), strict=True)), {"a": step(x), "b": x}
    assert_same_bits(jr.apply_delta(old, jr.encode_delta(old, new), donate=True), new)


def test_donation_spares_a_cache_that_shares_a_weights_array():
    x = noise((64, 32))
    array = on_device(x)
    model = nnx.Dict(w=nnx.Param(array), cache=nnx.Cache(array))
    jr.apply_delta(model, jr.encode_delta({"w": x}, {"w": step(x)}), donate=True)
    assert_same_bits([model.w[...], model.cache[...]], [step(x), x])

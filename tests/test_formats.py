"""Stored formats: the golden files still open, and docs/format.md is enough to read them.

The files in golden/ were written from ``state(0)``, ``state(1)`` and ``state(2)`` on a 2 x 2 mesh,
mark-1 by ``continue_store``, and delta-1-compact by ``compact_delta``.
Every release must open them, so they are never written again.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xxhash

import jaxrefit as jr
from tests import spec_reader
from tests.support import BF16, abstract, assert_same_bits, on_device, sharding

GOLDEN = Path(__file__).parent / "golden"


def state(n):
    index = np.arange(32 * 48).reshape(32, 48)
    bits = index * 40503 % 2**16 + (index % 301 == 7) * n - (index % 97 == 0) * 300 * n
    return {
        "a.b": np.array([1.5, -0.0, 1e300 * n]),
        "empty": np.zeros((0, 2), np.float32),
        "flags": np.arange(400) % 2 == n % 2,
        "layers": [bits.astype(np.uint16).view(BF16), (bits * 3).astype(np.uint16).view(BF16)],
        "step": np.array(n, np.int32),
    }


def sharded(n):
    return {**state(n), "layers": on_device(state(n)["layers"], sharding((2, 2), "x", "y"))}


def write(folder):
    pub = jr.Publisher(folder / "store-1", anchor_every=2)
    for n in range(3):
        pub.publish(sharded(n), metadata={"step": n})
    (folder / "delta-1.safetensors").write_bytes(jr.encode_delta(sharded(0), sharded(1)))


@pytest.fixture(params=["golden", "fresh"])
def folder(request, tmp_path):
    if request.param == "golden":
        return GOLDEN
    write(tmp_path)
    return tmp_path


def test_the_golden_delta_applies():
    assert_same_bits(
        jr.apply_delta(state(0), (GOLDEN / "delta-1.safetensors").read_bytes()), state(1)
    )


@pytest.mark.parametrize("version", [0, 1, 2])
def test_the_golden_store_gives_every_version(version):
    sub = jr.Subscriber(GOLDEN / "store-1")
    for held in (abstract(state(0)), state(max(version - 1, 0))):
        assert_same_bits(sub.pull(held, version=version), state(version))
        assert sub.metadata == {"step": version}


def floats(n):
    """Of five exponents, the two lowest change often: by steps of all sizes, and across zero."""
    index = np.arange(64 * 80, dtype=np.int64).reshape(64, 80)
    mixed = index * index * 2654435761 % 2**31 >> 7
    exponent = np.minimum(mixed % 9, 4)
    moves = (mixed // 9 % 8 < 7 - 5 * exponent) | (index % 1009 == 0)
    steps = n * moves * np.where(index % 13 == 0, mixed % 61 - 30, index % 2 * 2 - 1)
    signs = (index + n * moves * (index % 37 == 0)) % 2

    def leaf(dtype, fraction_bits):
        bits = ((exponent + 9) << fraction_bits) + mixed % 128 + steps
        word = np.dtype(f"u{np.dtype(dtype).itemsize}")
        return (bits.astype(word) | signs.astype(word) << 8 * word.itemsize - 1).view(dtype)

    return {"half": [leaf(BF16, 7), leaf(BF16, 7)[::-1].copy()], "wide": leaf(np.float64, 52)}


def compact_delta():
    old, new = (
        {**x, "half": on_device(x["half"], sharding((2,), None, "x"))} for x in map(floats, (0, 1))
    )
    return jr.encode_delta(old, new, codec="compact")


@pytest.mark.parametrize(
    "load", [(GOLDEN / "delta-1-compact.safetensors").read_bytes, compact_delta]
)
def test_a_compact_delta_applies_and_reads_as_documented(load):
    file = load()
    assert_same_bits(jr.apply_delta(floats(0), file), floats(1))
    index, data = spec_reader.open_container(file, "delta")
    assert [tile[0] for tile in index["tiles"]] == ["compact"] * 3
    arrays = jax.tree.leaves(floats(0))
    spec_reader.apply_tiles(index, data, arrays)
    assert_same_bits(arrays, jax.tree.leaves(floats(1)))


def continue_store(folder):
    shutil.copytree(GOLDEN / "store-1", folder)
    pub = jr.Publisher(folder, keep=2)
    return [pub.publish(state(n)).version for n in (3, 4)]


def test_the_golden_store_is_continued_and_trimmed(tmp_path):
    store = tmp_path / "store"
    assert continue_store(store) == [3, 4]
    assert {int(file.name[:12]) for file in store.glob("[apv]*/*")} == {2, 3, 4}
    for version in (2, 3, 4):
        assert_same_bits(jr.Subscriber(store).pull(state(0), version=version), state(version))
    for file in (store / "mark.safetensors", GOLDEN / "mark-1.safetensors"):
        index, _ = spec_reader.open_container(file.read_bytes(), "mark")
        assert index == {"version": 4, "oldest": 2}
    shutil.copy(GOLDEN / "mark-1.safetensors", store / "mark.safetensors")
    with pytest.raises(jr.RefitError, match="at least 2, the oldest"):
        jr.Subscriber(store).pull(state(0), version=1)


def test_a_delta_reads_as_documented(folder):
    index, data = spec_reader.open_container((folder / "delta-1.safetensors").read_bytes(), "delta")
    assert {tile[0] for tile in index["tiles"]} == {"fast", "planes", "raw"}
    arrays = jax.tree.leaves(state(0))
    assert spec_reader.digest(index["leaves"], arrays) == index["base"]
    spec_reader.apply_tiles(index, data, arrays)
    assert_same_bits(arrays, jax.tree.leaves(state(1)))
    assert spec_reader.digest(index["leaves"], arrays) == index["digest"]


def test_a_store_reads_as_documented(folder):
    store = folder / "store-1"

    def apply_parts(parts, arrays):
        for name, size, checksum, head_size, head_checksum in parts:
            file = (store / "parts" / name).read_bytes()
            index, data = spec_reader.open_container(file, "part")
            assert (len(file), file[-16:].hex(), file[head_size:-16]) == (size, checksum, data)
            assert xxhash.xxh3_64_hexdigest(file[:head_size]) == head_checksum
            spec_reader.apply_tiles(index, data, arrays)
        return arrays

    parent = arrays = None
    for n in range(3):
        file = (store / f"versions/{n:012d}.safetensors").read_bytes()
        index, _ = spec_reader.open_container(file, "version")
        assert (index["version"], index["epoch"], index["parent"]) == (n, 0, parent)
        arrays = apply_parts(
            index["parts"], arrays if index["base"] else spec_reader.blank(index["leaves"])
        )
        assert_same_bits(arrays, jax.tree.leaves(state(n)))
        assert spec_reader.digest(index["leaves"], arrays) == index["digest"]
        parent = file[-16:].hex()

    anchor, _ = spec_reader.open_container(
        (store / f"anchors/{2:012d}.safetensors").read_bytes(), "anchor"
    )
    assert anchor["manifest"] == parent
    assert_same_bits(apply_parts(anchor["parts"], spec_reader.blank(index["leaves"])), arrays)

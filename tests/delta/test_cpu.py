"""Leaves in host memory: how they are searched, and the program that writes."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.delta import cpu
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from jaxrefit.store.parts import Download
from tests.support import BF16, assert_same_bits, count_changed, noise, on_device, sharding, step


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "float64", "complex128"])
def test_changes_are_found_at_the_edges_of_masks_and_pieces(dtype, monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "_PIECE_WORDS", 64)
    old = {f"{size}": noise((size,), dtype, size) for size in (1, 7, 33, 203)}
    old["strided"] = noise((90,), dtype)[::2]
    publisher, subscriber = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)
    publisher.publish(old)
    held = subscriber.pull(jax.tree.map(np.zeros_like, old))
    for seed, density in enumerate([0.02, 0.2, 0.45, 0.55, 1, 0, 0.01]):
        new = step(old, density, seed)
        assert publisher.publish(new).changed == count_changed(old, new)
        held, old = subscriber.pull(held, donate=True), new
        assert_same_bits(held, new)


@pytest.mark.parametrize(
    ("wide", "served"),
    [
        ("float32", "bfloat16"),
        ("float32", "float16"),
        ("float32", "float8_e4m3fn"),
        ("bfloat16", "float4_e2m1fn"),
        ("float64", "bfloat16"),
        ("float64", "float32"),
    ],
)
def test_masters_are_served_with_the_bits_of_astype(wide, served, monkeypatch, tmp_path):
    """Random bits have NaNs and denormals. One leaf needs no cast, and one is full of ties."""
    monkeypatch.setattr(cpu, "_PIECE_WORDS", 1024)
    ties = (np.arange(0x100, 0x7F80, 7, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    masters = {"a": noise((40, 203), wide), "b": noise((40, 203), served), "c": noise((5,), wide)}
    publisher, subscriber = jr.Publisher(tmp_path, dtype=served), jr.Subscriber(tmp_path)
    with jax.enable_x64(wide == "float64"):
        old = None
        for seed, density in enumerate([0, 0.02, 0.3, 1, 0.01]):
            masters = step(masters, density, seed)
            moved = np.where(np.arange(ties.size) % 9 == seed, ties, 0).astype(wide)
            weights = {name: on_device(x) for name, x in (masters | {"ties": moved}).items()}
            weights["a"], weights["b"] = (on_device(masters[x], sharding((4,), "x")) for x in "ab")
            new = jax.device_get({name: x.astype(served) for name, x in weights.items()})
            report = publisher.publish(weights)
            assert old is None or report.changed == count_changed(old, new)
            assert_same_bits(subscriber.pull(jax.tree.map(np.zeros_like, new)), old := new)


def test_masters_that_all_became_nan_go_whole(tmp_path):
    publisher = jr.Publisher(tmp_path, dtype=BF16)
    for value in (1, np.nan):
        report = publisher.publish(on_device(np.full((64, 64), value, np.float32)))
    chain = Chain(Store(tmp_path))
    delta = chain.manifest(1)
    tiles = Download(chain.store, delta.schema, 2**20).read(delta.parts)
    assert (report.changed, [tile.is_whole for tile in tiles]) == (64 * 64, [True])


def test_a_job_whose_table_fills_up_leaves_the_rest_to_others(monkeypatch):
    monkeypatch.setattr(cpu, "_PIECE_WORDS", 256)
    monkeypatch.setattr(cpu, "_CHANGES_OF_A_TABLE", 100)
    old = [noise((64, 256), seed=n) for n in range(3)]
    new = [step(old[0], 0.001), step(old[1], 0.3), step(old[2], 0.02)]
    data = jr.encode_delta(old, new)
    monkeypatch.undo()
    assert data == jr.encode_delta(old, new)
    assert_same_bits(jr.apply_delta(old, data), new)


def test_a_leaf_with_one_dense_end_still_goes_as_changes(monkeypatch):
    monkeypatch.setattr(cpu, "_PIECE_WORDS", 1024)
    old = noise((64, 256))
    new = np.concatenate([step(old[:8], 1), step(old[8:], 0.01)])
    data = jr.encode_delta(old, new)
    assert len(data) < old.nbytes / 4
    assert_same_bits(jr.apply_delta(old, data), new)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_the_write_program_copies_no_shard(axis_type):
    spec = ShardedSpec((2048, 1024), BF16, sharding((4, 2), "y", "x", axis_type=axis_type))
    program, shape = cpu.set_program(spec), (spec.shards, 1, cpu.set_slots(spec))
    tables = tuple(
        jax.ShapeDtypeStruct(shape, dtype, sharding=program.table_sharding)
        for dtype in (np.uint32, np.uint16)
    )
    plan = program.jitted.lower([spec.abstract()], tables).compile().memory_analysis()
    assert plan.alias_size_in_bytes == spec.nbytes / spec.shards
    assert plan.temp_size_in_bytes < spec.nbytes / spec.shards / 4


@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_common_floats_are_written_in_place(name):
    assert cpu._scatters_exactly(np.dtype(name))


def test_a_scatter_that_rewrites_nans_is_found_out_and_not_used(monkeypatch):
    def with_one_nan(leaf, positions, words):
        values = exact(leaf, positions, words)
        return jax.numpy.where(values != values, np.nan, values)

    exact = cpu._set
    monkeypatch.setattr(cpu, "_set", with_one_nan)
    monkeypatch.setattr(cpu, "_scatters_exactly", cpu._scatters_exactly.__wrapped__)
    assert not cpu._scatters_exactly(BF16)
    old = noise((100, 77))
    new = step(old, 0.2)
    assert_same_bits(jr.apply_delta(on_device(old), jr.encode_delta(old, new), donate=True), new)

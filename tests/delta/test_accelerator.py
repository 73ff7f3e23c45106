"""The accelerators' kernels, run on CPU devices, agree with the CPU's kernels bit for bit."""

import contextlib
import math
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import jaxrefit as jr
from benchmarks import accelerator as benchmark
from benchmarks.decoders import Decoder
from benchmarks.pod import launch
from jaxrefit.arrays.programs import fetch_shards
from jaxrefit.arrays.sharding import ShardedSpec, jax_holds
from jaxrefit.arrays.transfers import from_shards
from jaxrefit.core.dtypes import DTYPES
from jaxrefit.delta import programs
from jaxrefit.wire import fast
from jaxrefit.wire.tiles import Region
from tests.platforms import on_platform
from tests.support import (
    BF16,
    abstract,
    always_ranked,
    assert_same_bits,
    compilations,
    count_changed,
    fast_tile,
    noise,
    on_device,
    sharding,
    step,
    tiles_in,
    trained,
    with_tiles,
)

ROWS, COLUMNS = sharding((2,), "x"), sharding((3,), None, "x", reverse=True)
SHAPE = (96, 120)  # Most tests share it, and with it their programs.


def accelerator():
    return on_platform("accelerator")


def three_leaves():
    return [noise(SHAPE, seed=n) for n in range(3)]


def assert_each_reads_both(old, new, trainer=ROWS, server=COLUMNS, codec="fast"):
    """Returns the accelerators' tiles. The CPU's kernels take NumPy, so they compile little."""
    with accelerator():
        with jax.enable_x64(not all(jax_holds(x.dtype) for x in jax.tree.leaves(old))):
            sides = on_device(old, trainer), on_device(new, trainer)
            servers = on_device(old, server), on_device(old, server)
        data, from_the_cpu = (jr.encode_delta(*x, codec=codec) for x in (sides, (old, new)))
        for delta, held in zip((data, from_the_cpu), servers, strict=True):
            assert_same_bits(jr.apply_delta(held, delta, donate=True), new)
    assert_same_bits(jr.apply_delta(old, data), new)
    return tiles_in(data)


@pytest.mark.parametrize(
    "densities", [(0, 0, 0), (0, 0.0002, 0), (0.01, 0.01, 0.01), (0.45, 0, 0.02), (0.03, 1, 0.6)]
)
def test_a_batch_whose_leaves_change_by_different_amounts(densities):
    old = three_leaves()
    new = [
        step(x, density, seed) for seed, (x, density) in enumerate(zip(old, densities, strict=True))
    ]
    sent_whole = {
        n for x in assert_each_reads_both(old, new) if x.is_whole for n in x.region.leaves
    }
    assert sent_whole == {n for n, density in enumerate(densities) if density > 0.5}


def test_changes_that_fill_a_round_exactly_or_lie_at_the_ends_of_a_shard():
    old = three_leaves()
    new, slots = step(old, 0), programs.select_slots(ShardedSpec(SHAPE, BF16, ROWS))
    words = [x.view(np.uint16).reshape(2, -1) for x in new]
    words[0][0, :slots] += 1
    words[1][1, -slots - 1 :] -= 1
    words[2][:, [0, -1]] ^= 0x8000
    assert_each_reads_both(old, new)


def test_the_compact_codec(monkeypatch):
    always_ranked(monkeypatch)
    old, new = zip(*(trained(SHAPE, rate=2e-5, seed=n) for n in range(3)), strict=True)
    found = assert_each_reads_both(old, new, codec="compact")
    assert {tile.codec for tile in found} == {"compact"}


_ONE_OF_EACH_KIND = ["int4", "float32", "complex128"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in _ONE_OF_EACH_KIND else pytest.mark.large) for x in DTYPES],
)
def test_a_dtype(name):
    old = noise((8, 45), DTYPES[name])
    assert_each_reads_both(old, step(old, 0.2))


@pytest.mark.large
@pytest.mark.parametrize(
    "shape", [(), (1,), (1031,), (500, 1), (3, 1, 5, 7), (2**21 + 77,)], ids=str
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_shape_on_no_mesh(shape, dtype):
    old = [noise(shape, dtype, seed) for seed in (0, 1)]
    assert_each_reads_both(old, [step(old[0], 0.02), step(old[1], 1)], None, None)


def test_large_leaves_with_uneven_cells_from_sparse_to_dense(monkeypatch):
    old = [noise((10, 462, 462), np.uint8, seed) for seed in (0, 1)]
    trainer, server = sharding((2,), None, "x"), sharding((3,), None, None, "x")
    sparse, middling = (
        assert_each_reads_both(old, step(old, x), trainer, server) for x in (2e-5, 0.02)
    )
    assert len(sparse) < len(middling)  # Cells are joined until they are worth a tile.

    new = step(old, 0)
    new[1][3] += 1
    monkeypatch.setattr(fast, "MAX_TILE_WORDS", 1000)
    assert max(tile.words for tile in assert_each_reads_both(old, new, trainer, server)) == 1000


@pytest.mark.parametrize("position", [math.prod(SHAPE), 2**32 + 5])
def test_a_position_past_its_region_is_refused(position):
    old = noise(SHAPE)
    tile = fast_tile(Region((0,), (0, 0), SHAPE), [position], np.ones(1, np.uint16))
    data = with_tiles(jr.encode_delta(old, step(old)), [tile])
    with accelerator(), pytest.raises(jr.CorruptError, match="past the end of its region"):
        jr.apply_delta(on_device(old, COLUMNS), data)


@pytest.mark.parametrize("baseline", ["device", "host", "mmap"])
def test_a_run_from_float32_masters_compiles_nothing_after_its_first_delta(tmp_path, baseline):
    publisher = jr.Publisher(tmp_path, dtype=BF16, baseline=baseline)
    subscriber, masters = jr.Subscriber(tmp_path), np.random.default_rng(0).normal(size=(3, *SHAPE))
    state, held = None, abstract(three_leaves(), COLUMNS)
    with accelerator(), contextlib.ExitStack() as stack:
        for version, rate in enumerate([0, 1e-6, 0, 1e-3, 1, 1e-4, 1e-4]):
            if version == 2:
                compiled = stack.enter_context(compilations())
            masters = (masters + rate * masters[::-1, ::-1]).astype(np.float32)
            weights, last, state = on_device(list(masters), ROWS), state, list(masters.astype(BF16))
            publish = publisher.publish_async if version % 2 else publisher.publish
            report = publish(weights)
            jax.tree.map(lambda x: x.delete(), weights)
            report = report.result() if version % 2 else report
            assert not version or report.changed == count_changed(last, state)
            held = subscriber.pull(held, donate=True)
            assert_same_bits(held, state)
        assert publisher.anchor() > 0  # That checks the baseline's own words.
    assert compiled == []


def test_a_tied_leaf_reaches_each_of_a_servers_copies():
    def model(first, second):
        tied = nnx.Param(first)
        return nnx.Dict(a=tied, b=nnx.Param(second), c=tied)

    old = three_leaves()[:2]
    new = step(old, 0.1)
    data = jr.encode_delta(model(*old), model(*new))
    held = on_device({"a": old[0], "b": old[1], "c": old[0]}, COLUMNS)
    with accelerator():
        assert_same_bits(jr.apply_delta(held, data), {"a": new[0], "b": new[1], "c": new[0]})
    assert_same_bits(held["a"], old[0])


@pytest.mark.parametrize("density", [0.01, 0.3, 1])
def test_a_host_baseline_crosses_once_to_the_devices_and_at_most_once_back(tmp_path, density):
    def up(shards, spec):
        moved["up"] += sum(x.nbytes for x in shards)
        return from_shards(shards, spec)

    def down(arrays, spec):
        moved["down"] += sum(x.nbytes for x in arrays)
        return fetch_shards(arrays, spec)

    old, moved = three_leaves(), {"up": 0, "down": 0}
    nbytes = sum(x.nbytes for x in old)
    with accelerator(), jr.Publisher(tmp_path, baseline="host") as publisher:
        publisher.publish(on_device(old, ROWS))
        with (
            mock.patch("jaxrefit.delta.baseline.from_shards", up),
            mock.patch("jaxrefit.arrays.host_views.fetch_shards", down),
        ):
            publisher.publish(on_device(step(old, density), ROWS))
        assert publisher.anchor() > 0  # That checks the baseline's own words.
    # Whole leaves come down once as the delta, and once for the baseline. Changes do for both.
    assert moved == {"up": nbytes, "down": 2 * nbytes if density == 1 else 0}


@pytest.mark.large
def test_a_pull_reaches_positions_above_2_to_the_31():
    old, new = np.zeros((2, 2**31 + 2**20 + 1), np.int8)
    positions = [0, 2**31 - 1, 2**31, old.size - 1]
    old[positions], new[positions] = [5, 6, 7, 8], [1, -2, 3, -4]
    data = jr.encode_delta(old, new)
    with accelerator():
        result = np.asarray(jr.apply_delta(jax.device_put(old), data, donate=True))
    assert np.flatnonzero(result).tolist() == positions
    assert result[positions].tolist() == [1, -2, 3, -4]


@pytest.mark.large
def test_the_benchmark_writes_its_table_and_names_the_hardware(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("Before.\n<!-- accelerator -->\nStale.\n<!-- end -->\nAfter.\n<!-- end -->\n")
    monkeypatch.setattr(benchmark, "SMALL", Decoder(1, 256, 256, 256, 0))
    monkeypatch.setattr("sys.argv", ["bench", "--repeats", "1", "--page", str(page)])
    with accelerator():
        benchmark.main()
    before, _, caption, _, _, _, *rows, _, _, after, _ = page.read_text().splitlines()
    assert (before, after) == ("Before.", "After.")
    assert "8 x cpu" in caption
    assert "not a GPU or TPU" in caption
    assert [row.split()[1] for row in rows] == ["0.1%", "1.0%", "3.0%"]


def test_two_processes(tmp_path):
    with launch("tests.delta.accelerator_worker", 2, 2, str(tmp_path)) as results:
        assert results() == [2, 2]

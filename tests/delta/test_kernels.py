"""The compiled programs: no communication, no copy of a leaf, and a lowering for accelerators."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxrefit.core.batches import Batch
from jaxrefit.core.digest import sums_program
from jaxrefit.core.sharding import Layout
from jaxrefit.delta import kernels
from tests.support import BF16, assert_same_bits, noise, on_device, sharding, step

COLLECTIVES = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
PROGRAMS = ["mask", "compact", "read", "add", "add words", "words", "values", "sums"]


def program_and_arguments(name, layout):
    """A program, and abstract arguments for a batch of one leaf."""
    rows = kernels.read_program(layout).table_sharding

    def table(*shape, dtype=np.uint32):
        return jax.ShapeDtypeStruct((layout.shards, *shape), dtype, sharding=rows)

    leaves = [layout.abstract()]
    words = [jax.ShapeDtypeStruct(layout.shape, np.uint16, sharding=layout.sharding)]
    masters = [jax.ShapeDtypeStruct(layout.shape, np.float32, sharding=layout.sharding)]
    blocks, slots = layout.shard_size // 512, kernels.write_capacity(layout, layout.dtype)
    add = kernels.add_program(Batch(layout, (0,), layout.nbytes // 8))
    patch = table(1, slots), table(1, slots, dtype=np.uint16), table()
    found = table(1, blocks, 16), table(1, blocks), table(), table()
    return {
        "mask": (kernels.mask_program(layout), (words, masters), ()),
        "compact": (kernels.compact_program(layout), (words, masters), found),
        "read": (
            kernels.read_program(layout),
            leaves,
            (table(1, kernels.read_capacity(layout)), table()),
        ),
        "add": (add, leaves, patch),
        "add words": (add, words, patch),
        "words": (kernels.words_program(layout), masters, ()),
        "values": (kernels.values_program(layout), leaves, ()),
        "sums": (sums_program(layout), leaves, (table(2),)),
    }[name]


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gathers_nothing_and_copies_no_shard(name, axis_type):
    layout = Layout((2048, 1024), BF16, sharding((4, 2), "y", "x", axis_type=axis_type))
    program, *arguments = program_and_arguments(name, layout)
    compiled = program.jitted.lower(*arguments).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < layout.nbytes / 8 / 4


def test_the_search_for_collectives_finds_one():
    x = jax.ShapeDtypeStruct((8,), np.float32, sharding=sharding((8,), "x"))
    assert COLLECTIVES.search(jax.jit(lambda x: x.sum()).lower(x).compile().as_text())


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_lowers_for_accelerators(name, platform):
    layout = Layout((2048, 1024), BF16, sharding((4, 2), "y", "x"))
    program, *arguments = program_and_arguments(name, layout)
    exported = jax.export.export(program.jitted, platforms=[platform])(*arguments)
    assert (exported.platforms, exported.nr_devices) == ((platform,), 8)


def test_the_accelerators_way_to_add_is_exact():
    old = noise((16, 24))
    new = step(old, 0.2)
    steps = (new.view(np.uint16) - old.view(np.uint16)).ravel()
    positions = np.append(np.flatnonzero(steps), old.size).astype(np.uint32)
    add = jax.jit(kernels.add_by_scatter, static_argnames="layout")
    steps = np.append(steps, steps.max())[positions]
    result = add([on_device(old)], positions[None], steps[None], layout=Layout(old.shape, BF16))
    assert_same_bits(result, [new])

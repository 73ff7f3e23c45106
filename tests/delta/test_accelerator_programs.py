"""What the accelerators' programs ask of a device, as read from their StableHLO."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxrefit.arrays.programs import per_shard
from jaxrefit.arrays.sharding import MAX_SHARD_WORDS, ShardedSpec
from jaxrefit.delta import programs
from tests.delta.device_programs import COLLECTIVES, NAMES, trace
from tests.support import BF16, sharding

SPECS = {
    "matrix": ShardedSpec((4096, 14336), BF16, sharding((4, 2), "y", "x")),
    "scanned": ShardedSpec(
        (80, 8192, 28672), BF16, sharding((8,), None, "x", axis_type=AxisType.Auto)
    ),
    "largest vector": ShardedSpec((2 * MAX_SHARD_WORDS,), BF16, sharding((2,), "x")),
}
LEAVES = 2

# These move a shard's words to other places. A reshape to the same shape is never emitted.
RELAYOUTS = {"reshape", "transpose", "pad", "concatenate", "slice", "dynamic_slice", "reverse"}

each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@functools.cache
def lowered(name, spec, platform="tpu"):
    return trace(name, spec, LEAVES, masters=np.float32).lower(lowering_platforms=(platform,))


def operations(program):
    """Each operation, as often as its function is called, with the shapes of its operands."""
    functions = {x.name.value: x for x in program.compiler_ir().body if hasattr(x, "entry_block")}

    def walk(parent):
        for operation in (x for region in parent.regions for block in region for x in block):
            name = operation.operation.name.split(".")[-1]
            if name == "call":
                yield from walk(functions[operation.callee.value])
            else:
                yield name, [tuple(x.type.shape) for x in operation.operands], operation
                yield from walk(operation)

    return walk(functions["main"])


def relayouts(program, spec):
    return [
        name
        for name, shapes, _ in operations(program)
        if name in RELAYOUTS and any(math.prod(x) >= spec.shard_size for x in shapes)
    ]


def scalar_accesses(program):
    """The single elements that a program gathers or scatters. A gather of whole rows is not one."""
    count = 0
    for name, shapes, operation in operations(program):
        assert name not in ("while", "sort"), "This would hide accesses from the count."
        if name == "scatter":
            count += math.prod(shapes[-1])
        elif name == "gather" and math.prod(operation.slice_sizes) == 1:
            count += math.prod(operation.result.type.shape)
    return count


def control(function, spec):
    traced = per_shard(function, spec).jitted.trace(spec.abstract(), ())
    return traced.lower(lowering_platforms=("tpu",))


@each_spec
def test_no_program_has_a_collective_or_relays_out_a_shard(spec):
    for name in NAMES:
        program = lowered(name, spec)
        assert not COLLECTIVES.search(program.as_text()), name
        assert relayouts(program, spec) == [], name


@each_spec
def test_a_change_takes_at_most_4_scalar_accesses_to_publish_and_3_to_pull(spec):
    def per_slot(name):
        slots = programs.select_slots if name in ("mark", "select") else programs.add_slots
        return scalar_accesses(lowered(name, spec)) / (LEAVES * slots(spec))

    assert 3 <= sum(map(per_slot, ["mark", "select", "add to baseline"])) <= 4
    assert 2 <= sum(map(per_slot, ["check", "add"])) <= 3


def test_every_program_lowers_for_cuda_too():
    for name in NAMES:
        assert "mhlo.num_partitions = 8" in lowered(name, SPECS["matrix"], "cuda").as_text()


def test_the_checks_find_a_collective_a_flattening_and_a_search_by_gathers():
    spec = SPECS["matrix"]
    assert COLLECTIVES.search(control(lambda x: jax.lax.psum(x[0, 0], "x"), spec).as_text())
    assert relayouts(control(jax.jit(lambda x: x.reshape(-1).max()), spec), spec) == ["reshape"]

    def search(shard):
        at, hop = jnp.arange(100), jax.jit(lambda at: shard[at, at].astype(np.int32))
        return hop(hop(hop(hop(hop(at)))))

    assert scalar_accesses(control(search, spec)) == 500

"""Every program of a refit on an accelerator, with abstract arguments to lower it for."""

import math
import re

import jax
import numpy as np

from jaxrefit.arrays.digest import sums_program
from jaxrefit.arrays.programs import values_program, words_program
from jaxrefit.delta import programs
from jaxrefit.delta.rounds import round_rows

NAMES = ["mark", "select", "check", "add", "add to baseline", "copy", "words", "values", "sums"]
READ_MASTERS = ["mark", "select"]

# As XLA prints them, and as StableHLO does.
COLLECTIVES = re.compile(
    "all[-_](gather|reduce|to[-_]all)|collective[-_](permute|broadcast)|reduce[-_]scatter"
)


def trace(name, spec, num_leaves, masters=None):
    """One of ``NAMES``, traced for a batch. The trainer's leaves may be ``masters``, a dtype."""

    def table(shape, dtype=np.uint32):
        sharding = sums_program(spec).table_sharding
        return jax.ShapeDtypeStruct((spec.shards, *shape), dtype, sharding=sharding)

    served, words = [spec.abstract()] * num_leaves, [spec.of_words.abstract()] * num_leaves
    trained = [leaf.update(dtype=masters or spec.dtype) for leaf in served]
    changes = [table(*row) for row in round_rows(spec, num_leaves, programs.add_slots(spec))]
    *leading, columns = spec.shard_shape
    rank = len(spec.shard_shape)
    blocks = (
        num_leaves,
        math.ceil(math.prod(leading) * math.ceil(columns / 32) / programs.BLOCK_MASKS),
    )
    cursor = table([rank + 1 + 3 * num_leaves])
    marks = [table((*blocks, programs.BLOCK_MASKS)), table(blocks), cursor]
    program, leaves, tables = {
        "mark": (programs.mark_program, (words, trained), [cursor]),
        "select": (programs.select_program, (words, trained), marks),
        "check": (programs.check_program, served, [*changes, table([rank])]),
        "add": (programs.add_program, served, changes),
        "add to baseline": (programs.add_program, words, changes),
        "copy": (programs.copy_program, words, trained),
        "words": (words_program, trained, []),
        "values": (values_program, served, []),
        "sums": (sums_program, trained, [table([rank])]),
    }[name]
    return program(spec).jitted.trace(leaves, tuple(tables))

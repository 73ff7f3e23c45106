"""The words of leaves' shards in host memory. On CPU they are read where they lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrefit.arrays.jax_compat import are_row_major
from jaxrefit.arrays.programs import fetch_shards, shard_arrays, words_program
from jaxrefit.arrays.sharding import Array, ShardedSpec
from jaxrefit.core.boxes import address_of
from jaxrefit.core.dtypes import DTYPES, host_words, itemsize_bits

LeafShards = Sequence[np.ndarray]  # The words of each shard of one leaf, C-contiguous.

_FLOAT32 = DTYPES["float32"]


class Located(NamedTuple):
    """Where the shards of some leaves lie in host memory, leaf after leaf. They are only read.

    Attributes:
        addresses: int64 ``[shards]``.
        are_masters: bool ``[shards]``, true for float32 that is still to be cast to bfloat16.
        owner: What keeps the memory alive.
    """

    addresses: np.ndarray
    are_masters: np.ndarray
    owner: object

    @classmethod
    def of(cls, leaves: Sequence[LeafShards]) -> "Located":
        addresses = np.array([address_of(shard) for leaf in leaves for shard in leaf], np.int64)
        return cls(addresses, np.zeros(addresses.size, bool), leaves)


def host_shards(
    leaves: Sequence[Array], spec: ShardedSpec, members: Sequence[int] | None = None
) -> list[LeafShards]:
    """The words of a batch's leaves, or of some of its members. Wider floats are cast first."""
    members = range(len(leaves)) if members is None else members
    shards: list[list[np.ndarray]]
    with jax.transfer_guard("allow"):
        if spec.on_host:
            shards = [[np.asarray(leaves[n]).astype(spec.dtype, copy=False)] for n in members]
        else:
            arrays: list[Any] = list(leaves)
            if any(array.dtype not in (spec.dtype, spec.word_dtype) for array in arrays):
                arrays = words_program(spec)(arrays)
            shards = fetch_shards([arrays[n] for n in members], spec)
    return [[host_words(x).reshape(spec.shard_shape) for x in leaf] for leaf in shards]


def locate(leaves: Sequence[Array], spec: ShardedSpec, *, keeps_masters: bool = False) -> Located:
    """``host_shards`` by address, which for a JAX array on CPU takes a tenth of the time.

    With ``keeps_masters``, float32 leaves that are served as bfloat16 may be left uncast.
    """
    holds_words = itemsize_bits(spec.dtype) >= 8 and spec.dtype != np.bool_
    if spec.on_host or spec.home.platform != "cpu" or not holds_words:
        return Located.of(host_shards(leaves, spec))

    arrays: list[Any] = list(leaves)
    dtypes = [array.dtype for array in arrays]
    wider = set(dtypes) - {spec.dtype, spec.word_dtype}
    are_masters = np.zeros(len(arrays) * spec.shards, bool)
    if keeps_masters and wider == {_FLOAT32} and spec.dtype == DTYPES["bfloat16"]:
        are_masters = np.repeat([dtype == _FLOAT32 for dtype in dtypes], spec.shards)
    elif wider:
        arrays = words_program(spec)(arrays)
    if not are_row_major(arrays):
        return Located.of(host_shards(arrays, spec))

    if spec.sharding is not None and spec.sharding.num_devices > 1:
        arrays = [shard for array in arrays for shard in shard_arrays(array, spec)]
    addresses = [shard.unsafe_buffer_pointer() for shard in jax.block_until_ready(arrays)]
    return Located(np.array(addresses, np.int64), are_masters, arrays)

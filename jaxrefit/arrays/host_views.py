"""The words of leaves' shards in host memory. On CPU they are read where they lie."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrefit.arrays.jax_compat import is_row_major
from jaxrefit.arrays.programs import fetch_shards, shard_arrays, words_program
from jaxrefit.arrays.sharding import Array, ShardedSpec
from jaxrefit.arrays.transfers import to_device
from jaxrefit.core.boxes import address_of
from jaxrefit.core.dtypes import DTYPES, host_words, itemsize_bits

LeafShards = Sequence[np.ndarray]  # The words of each shard of one leaf, C-contiguous.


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
    with jax.transfer_guard("allow"):
        if spec.on_host:
            shards = [[np.asarray(leaves[n]).astype(spec.dtype, copy=False)] for n in members]
        else:
            arrays = to_device(leaves, spec)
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

    arrays = to_device(leaves, spec)
    are_masters = [array.dtype not in (spec.dtype, spec.word_dtype) for array in arrays]
    if any(are_masters):
        dtypes = {array.dtype for array in arrays} - {spec.dtype}
        can_keep = spec.dtype == DTYPES["bfloat16"] and dtypes == {DTYPES["float32"]}
        if not (keeps_masters and can_keep):
            arrays = words_program(spec)(arrays)
            are_masters = [False] * len(arrays)
    if not all(map(is_row_major, arrays)):
        return Located.of(host_shards(arrays, spec))

    jax.block_until_ready(arrays)
    shards = [shard for array in arrays for shard in shard_arrays(array, spec)]
    addresses = np.array([shard.unsafe_buffer_pointer() for shard in shards], np.int64)
    return Located(addresses, np.repeat(are_masters, spec.shards), shards)

"""One delta between two trees, as bytes."""

from collections.abc import Sequence

from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.sharding import Array
from jaxrefit.arrays.transfers import to_device
from jaxrefit.arrays.tree import Batch, Tree
from jaxrefit.arrays.weights import clone_modules, flatten
from jaxrefit.core.errors import InputError, MismatchError, check_choice, check_flag
from jaxrefit.delta.diff import Diff
from jaxrefit.delta.reading import leaf_sums
from jaxrefit.delta.shards import ArrayShards
from jaxrefit.replica.replica import Replica
from jaxrefit.wire import container, index
from jaxrefit.wire.codecs import SPARSE_CODECS
from jaxrefit.wire.digest import combine


class _Moved(Tree):
    """Leaves that lie anywhere. Each batch is moved to where its spec says as it is read."""

    def fetch(self, batch: Batch) -> Sequence[Array]:
        leaves = super().fetch(batch)
        return leaves if batch.spec.on_host else to_device(leaves, batch.spec)


def encode_delta(old: PyTree, new: PyTree, *, codec: str = "fast") -> bytes:
    """The bits that changed from ``old`` to ``new``, for ``apply_delta``.

    Args:
        old: A pytree of JAX or NumPy arrays, an ``nnx.State`` or an ``nnx.Module``.
        new: Weights with the same paths, shapes and dtypes, of any of those kinds and on any mesh.
        codec: ``"fast"``, or ``"compact"`` for as little as a third of the bytes, in more time.

    >>> import jax.numpy as jnp
    >>> old = {"w": jnp.zeros((512, 512), jnp.bfloat16)}
    >>> data = encode_delta(old, {"w": old["w"].at[3, 7].set(1)})
    >>> len(data) < 600
    True
    >>> float(apply_delta(old, data)["w"][3, 7])
    1.0
    """
    check_choice("codec", codec, SPARSE_CODECS)
    after = Tree.of(flatten(new))
    before = Tree.of(flatten(old)).aligned(after.schema, "the new weights")
    before = _Moved(after.paths, after.specs, before.leaves)
    sums = leaf_sums(before, before)
    with Diff(before, sums, after, codec) as diff:
        diff.settle(diff.counts, reads_in_full=True, detach=False)
        fields = {
            "base": combine(after.schema, sums),
            "digest": combine(after.schema, diff.sums),
            "leaves": index.schema_to_json(after.schema),
        }
        return index.write_tiles("delta", fields, list(diff.tiles()))


def apply_delta(old: PyTree, data: bytes, *, donate: bool = False) -> PyTree:
    """The weights that ``data`` was encoded from, given the ones it was encoded against.

    Everything is verified before anything is written, so an error leaves ``old`` as it was.

    Args:
        old: The base, of any kind and on any mesh. It may hold a tied leaf under any of its paths.
        data: What ``encode_delta`` returned.
        donate: Whether to reuse the memory of ``old``, whose arrays must then not be used again.

    Returns:
        Weights of the same kind as ``old``, each leaf with its own sharding. A module is cloned
        unless it is donated. The result may share unchanged arrays with ``old``.

    Raises:
        RefitError: If ``data`` is damaged, or ``old`` is not its base.
    """
    donate = check_flag("donate", donate)
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"data: expected the bytes of a delta, found {type(data).__name__}.")
    file = container.read("delta", bytes(data), "The delta")
    with index.parsing("The delta"):
        base = index.typed(file.index["base"], str)
        digest = index.typed(file.index["digest"], str)
        schema = index.schema_from_json(file.index["leaves"])
        tiles = index.read_tiles(file, schema)
    shards = ArrayShards(old if donate else clone_modules(old), schema, "the delta", donate=donate)
    replica = Replica(shards)
    if replica.digest != base:
        if replica.digest == digest:
            raise MismatchError(f"These weights ({digest}) already have this delta. Apply it once.")
        raise MismatchError(
            f"The delta applies to weights with the digest {base}, but these have "
            f"{replica.digest}. Apply the deltas before it first, or start again from whole "
            "weights."
        )
    with shards.guard():
        replica.apply(tiles, digest)
        weights, _ = shards.result()
        return weights

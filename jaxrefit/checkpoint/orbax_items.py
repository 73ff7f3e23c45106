"""Has Orbax restore the tree of a plain Orbax checkpoint. Importing this module imports Orbax.

Its arrays stay unread until they are asked for, a box at a time, as jaxrefit's own are. Orbax's
handler for arrays could not do that, nor reach S3.
"""

import dataclasses
import tempfile
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]

from jaxrefit.checkpoint import orbax_compat, storage
from jaxrefit.checkpoint.manifest import Entry
from jaxrefit.checkpoint.orbax_compat import TREE_FILE, StoredArray
from jaxrefit.checkpoint.storage import ArrayStore, ZarrArray
from jaxrefit.core.errors import CorruptError, RefitError
from jaxrefit.files.access import MAX_JSON_BYTES, read_limited
from jaxrefit.files.buckets import Location


@dataclasses.dataclass
class _Unread:
    """A leaf. ``kind`` is Orbax's name for its type, and ``info`` is its ``ParamInfo``."""

    kind: str
    info: Any


class _Deferring(ocp.type_handlers.ArrayHandler):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind

    async def deserialize(self, infos: Any, args: Any = None) -> list[_Unread]:
        return [_Unread(self._kind, info) for info in infos]


class _Handlers(dict[Any, Any]):
    """Orbax's ``TypeHandlerRegistry``, with a handler for whichever kind of leaf it meets."""

    def get(self, kind: Any, default: Any = None) -> Any:
        if kind not in self:
            self[kind] = ocp.type_handlers.StringHandler() if kind == "string" else _Deferring(kind)
        return self[kind]


def read_tree(directory: Location) -> Any:
    """An item's tree, with a ``StoredArray`` for each array."""
    leaves, structure = jax.tree.flatten(_restore(directory))
    unread = {leaf.info.name: leaf for leaf in leaves if isinstance(leaf, _Unread)}
    if len(unread) < sum(isinstance(leaf, _Unread) for leaf in leaves):
        raise CorruptError(
            f"{directory}: two of its leaves have one dotted path, so Orbax stored only one."
        )
    values = _open(directory, unread) if unread else {}
    found = [values[leaf.info.name] if isinstance(leaf, _Unread) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, found)


def _restore(directory: Location) -> Any:
    """Orbax is given local copies of the small files, so that one client reads a bucket's."""
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=_Handlers())
    with tempfile.TemporaryDirectory() as scratch:
        copy = epath.Path(scratch)
        for name in (TREE_FILE, "_strings.json", storage.INDEX_FILE):
            if (directory / name).is_file():
                (copy / name).write_bytes(read_limited(directory / name, MAX_JSON_BYTES))
        try:
            return handler.restore(copy)
        except RefitError:
            raise
        except Exception as error:  # Orbax does not check these files, so it may raise anything.
            reason = repr(error).replace(scratch, str(directory))
            raise CorruptError(
                f"{directory} is damaged, or from a release of Orbax that jaxrefit does not know: "
                f"{reason:.300}. If Orbax can restore it, do so and save it again."
            ) from error


def _open(directory: Location, unread: dict[str, _Unread]) -> dict[str, Any]:
    """The value of each scalar, and the ``StoredArray`` of each array."""
    info = next(iter(unread.values())).info
    store = ArrayStore(
        directory,
        use_ocdbt=info.is_ocdbt_checkpoint,
        use_zarr3=info.use_zarr3,
        is_sparse=not info.raise_array_data_missing_error,
    )
    with storage.reading(directory):
        opening = {name: store.open(name) for name in unread}
    prngs = orbax_compat.prng_names(directory)
    values = {}
    for name, leaf in unread.items():
        with storage.reading(directory, name):
            array = opening[name].result()
            if leaf.kind == "scalar":
                values[name] = array.read().result().item()
            else:
                entry = _entry(array, prngs.get(name), is_numpy=leaf.kind == "np.ndarray")
                values[name] = StoredArray(ZarrArray(store, name), entry)
    return values


def _entry(array: Any, prng: str | None, *, is_numpy: bool) -> Entry:
    shape = tuple(array.shape)
    dtype = array.dtype.numpy_dtype
    if prng is None:
        return Entry(shape, dtype.name, digest="", numpy=is_numpy)
    data = jax.ShapeDtypeStruct(shape, dtype)
    keys = jax.eval_shape(lambda data: jax.random.wrap_key_data(data, impl=prng), data)
    return Entry(keys.shape, str(keys.dtype), digest="", prng=prng, key_shape=shape[keys.ndim :])

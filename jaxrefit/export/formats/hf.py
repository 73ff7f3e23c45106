"""Any version of a store as a Hugging Face directory."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrefit.arrays.tree import Tree
from jaxrefit.core.errors import InputError, check_count, check_flag
from jaxrefit.core.patterns import Patterns
from jaxrefit.core.schema import Schema
from jaxrefit.export.formats.model import Model, check_distinct, host_leaves
from jaxrefit.export.mapping import Transform
from jaxrefit.export.names import nested
from jaxrefit.files.access import Location, reporting, resolve
from jaxrefit.hf import directory as hf_directory
from jaxrefit.hf.ties import is_head
from jaxrefit.replica.host_subscriber import HostSubscriber
from jaxrefit.store.backends import StoreLocation
from jaxrefit.sync.exporter import Exporter
from jaxrefit.sync.narrowing import ServedDTypes


class TreeSubscriber(HostSubscriber):
    """Gives a store's weights as the tree that was published, for an ``export`` to map."""

    def pull_tree(self, version: int | None = None) -> tuple[dict[str, Any], Schema]:
        """Nested dicts, with a tied leaf under each of its paths. The next call writes to them."""
        arrays = self.pull(version)
        assert self._manifest is not None
        schema = self._manifest.schema
        leaves = enumerate(schema.leaves)
        return nested({path: arrays[str(n)] for n, leaf in leaves for path in leaf.paths}), schema

    def _leaves_by_name(self, schema: Schema, where: str) -> dict[str, int]:
        return {str(number): number for number in range(len(schema.leaves))}


def save_version(
    url: StoreLocation,
    directory: str | os.PathLike[str],
    *,
    version: int | None = None,
    like: str | os.PathLike[str] | None = None,
    export: Transform | None = None,
    dtype: ServedDTypes = None,
    frozen: Patterns | None = None,
    max_shard_bytes: int = hf_directory.MAX_SHARD_BYTES,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Writes a version of a store as a Hugging Face directory, and returns its number.

    A tensor is named by its leaf's dotted path. The version must fit in host memory.

    Args:
        url: A ``Publisher``'s store.
        directory: Where to write: a path, or a ``gs://`` or ``s3://`` URL. It is made if need be.
        version: None is the newest.
        like: The directory of the model that was trained. The weights must have its names, shapes
            and dtypes, and its config and tokenizer are copied. None writes the weights alone.
        export: Maps the store's weights, as nested dicts, to the ones to write.
        dtype: As for a ``Publisher``.
        frozen: Patterns for tensors to take from ``like``, and not from the store.
        max_shard_bytes: Above this size the weights are split over several files, with an index.
        overwrite: Whether to replace what is in the directory under the same names.
        storage_options: As for a ``Subscriber``.

    >>> import tempfile
    >>> import jaxrefit as jr
    >>> with tempfile.TemporaryDirectory() as root:
    ...     report = jr.Publisher(f"{root}/store").publish({"proj": {"weight": np.ones(2, "f")}})
    ...     version = save_version(f"{root}/store", f"{root}/model")
    ...     names = list(jr.checkpoint.list_hf(f"{root}/model"))
    >>> version, names
    (0, ['proj.weight'])
    """
    target, serve = resolve(directory), Exporter(export, dtype)
    check_count("max_shard_bytes", max_shard_bytes, 1)
    overwrite = check_flag("overwrite", overwrite)
    if like is None and frozen is not None:
        raise InputError("frozen: expected like= as well, to take those tensors from.")
    model = None if like is None else Model(like, frozen)
    with reporting(target):
        extras = [] if model is None else model.side_files()
        _check_free(target, model, extras, overwrite)
    with TreeSubscriber(url, storage_options) as source, contextlib.ExitStack() as stack:
        weights, schema = source.pull_tree(version)
        tree, fetch = serve(weights), None
        tensors: dict[str, Any]
        if model is None:
            tensors = _named(tree, schema if export is None else None)
        else:
            tensors, arrays = model.tensors, dict(model.arrays(tree))
            reader = stack.enter_context(hf_directory.Reader(model.directory))

            def fetch(name: str) -> np.ndarray:
                return arrays[name] if name in arrays else reader.view(name)

        hf_directory.write(
            target,
            tensors,
            fetch,
            copies=extras,
            max_shard_bytes=max_shard_bytes,
            overwrite=overwrite,
        )
    assert source.version is not None
    return source.version


def _named(tree: Tree, schema: Schema | None) -> dict[str, np.ndarray]:
    """A leaf that is tied in ``schema`` is written once, and not as the head."""
    check_distinct(tree)
    spare = set()
    for leaf in () if schema is None else schema.leaves:
        spare.update(sorted(leaf.paths, key=lambda path: is_head(".".join(path)))[1:])
    arrays = dict(host_leaves(tree))
    return {
        ".".join(paths[0]): arrays[index]
        for index, paths in enumerate(tree.paths)
        if paths[0] not in spare
    }


def _check_free(
    target: Location, model: Model | None, extras: list[Location], overwrite: bool
) -> None:
    if model is not None and model.directory == target:
        raise InputError(f"{target}: expected another directory than that of like=.")
    names = [hf_directory.SINGLE, hf_directory.INDEX, *(file.name for file in extras)]
    taken = [] if overwrite else [name for name in names if (target / name).exists()]
    if taken:
        raise InputError(
            f"{target} already holds {taken[0]}. Pass overwrite=True (or --overwrite), or choose "
            "another directory."
        )

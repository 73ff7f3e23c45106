"""The layout of a Hugging Face model directory: one safetensors file, or shards and an index."""

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxrefit.core.boxes import Box
from jaxrefit.core.errors import CorruptError, InputError, RefitError, StoreError, check_count
from jaxrefit.core.progress import progress
from jaxrefit.files import safetensors_io
from jaxrefit.files.access import (
    Staging,
    clear_if_abandoned,
    flush,
    link_or_copy,
    move,
    read_json,
    reporting,
    write_durably,
)
from jaxrefit.files.buckets import BucketPath, Location, PathLike
from jaxrefit.files.safetensors_io import TensorInfo
from jaxrefit.hf.quantized import check_against_config, check_scale_format

SINGLE, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
MAX_SHARD_BYTES = 5 * 10**9
_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}\.safetensors")
_STAGING = re.compile(r"\.saving-[0-9a-f]{12}")

_Shards = dict[str, dict[str, TensorInfo]]  # The tensors of each file.


class Reader:
    """The open files of a directory. ``tensors`` has the shape and dtype of each name."""

    def __init__(self, directory: PathLike) -> None:
        self.directory = directory if isinstance(directory, BucketPath) else Path(directory)
        self.tensors: dict[str, TensorInfo] = {}
        self._files: dict[str, safetensors_io.Reader] = {}
        single = _exists(self.directory / SINGLE)  # It wins over an index, as in transformers.
        listed = {} if single else _weight_map(self.directory)
        with contextlib.ExitStack() as stack:
            for name in [SINGLE] if single else sorted(set(listed.values())):
                if not _exists(self.directory / name):
                    raise CorruptError(
                        f"{self.directory / name} is missing, though the index lists it. "
                        "Copy or download it again."
                    )
                file = stack.enter_context(safetensors_io.Reader(self.directory / name))
                if twice := file.tensors.keys() & self.tensors.keys():
                    raise CorruptError(f"{file.path}: {min(twice)}: an earlier shard holds it too.")
                self.tensors |= file.tensors
                self._files |= dict.fromkeys(file.tensors, file)
            if absent := listed.keys() - self.tensors.keys():
                raise CorruptError(
                    f"{self.directory / INDEX}: {min(absent)}: expected it in "
                    f"{listed[min(absent)]}, found it in no shard. Copy or download it again."
                )
            self._stack = stack.pop_all()

    def view(self, name: str) -> np.ndarray:
        """A read-only map of a tensor. Copy it before giving it to JAX."""
        return self._files[name].view(name)

    def view_box(self, name: str, box: Box) -> np.ndarray:
        """``view`` of a part of a tensor."""
        return self._files[name].view_box(name, box)

    def read(self, name: str) -> np.ndarray:
        """A tensor, in memory of its own."""
        return self._files[name].read(name)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def read_config(directory: Location) -> dict[str, Any] | None:
    """The content of ``config.json``, or None if there is none."""
    file = directory / CONFIG
    return read_json(file) if file.exists() else None


def write(
    directory: PathLike,
    tensors: Mapping[str, Any],
    fetch: Callable[[str], Any] | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    copies: Sequence[Location] = (),
    max_shard_bytes: int = MAX_SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Writes a model's weights, its ``config.json`` if given, and ``copies`` of other files.

    ``tensors`` and ``fetch`` are as in ``safetensors_io.chunks``. Wherever a write fails or is
    killed, a reader finds all the earlier weights or all the new ones. Other files are left alone.
    Tensors that contradict the ``quantization_config`` that they would lie beside are refused.
    """
    directory = directory if isinstance(directory, BucketPath) else Path(directory)
    infos = {name: safetensors_io.checked_info(name, tensor) for name, tensor in tensors.items()}
    shards = _shards(infos, check_count("max_shard_bytes", max_shard_bytes, 1))
    others = {} if config is None else {CONFIG: _config_bytes(config)}
    with reporting(directory):
        others |= {file.name: file.read_bytes() for file in copies}
        copied = [file.parent for file in copies if file.name == CONFIG]
        beside = read_config(copied[0] if copied else directory) if config is None else config
        if not copied:  # A copy of a model has that model's own names, shapes and dtypes.
            check_against_config(beside, infos, str(directory))

        def checked(name: str) -> Any:
            tensor = tensors[name] if fetch is None else fetch(name)
            check_scale_format(beside, name, tensor)
            return tensor

        directory.mkdir(parents=True, exist_ok=True)
        old = _weight_files(directory)
        if not overwrite:
            _check_free(directory, old, others)
        _sweep(directory)
        staging = Staging(directory / f".saving-{uuid.uuid4().hex[:12]}")
        try:
            _write_shards(staging.directory, shards, checked)
            for file, data in others.items():
                write_durably(staging.directory / file, data)
            _move_weights(staging.directory, shards, collides=not old.isdisjoint(shards))
            for file in others:
                move(staging.directory / file, directory / file)
            flush(directory)
            for file in old.difference(shards, [] if SINGLE in shards else [INDEX]):
                (directory / file).unlink(missing_ok=True)
            flush(directory)
        finally:
            staging.release()
            if staging.directory.name not in _listed(directory):
                staging.discard()
        _sweep(directory)


def _check_free(directory: Location, weights: Collection[str], others: Mapping[str, bytes]) -> None:
    if weights:
        raise InputError(
            f"{directory} already holds weights ({min(weights)}). "
            "Pass overwrite=True to replace them."
        )
    for name, data in others.items():
        if (file := directory / name).exists() and file.read_bytes() != data:
            raise InputError(
                f"{file} exists, with other content. Pass overwrite=True to replace it."
            )


def _write_shards(directory: Location, shards: _Shards, fetch: Callable[[str], Any]) -> None:
    """With one bar for all the files, which moves as each tensor is fetched."""
    steps = (None for _ in progress(range(sum(map(len, shards.values()))), "saving"))

    def counted(name: str) -> Any:
        next(steps)
        return fetch(name)

    with contextlib.closing(steps):
        for file, shard in shards.items():
            safetensors_io.write(directory / file, shard, {"format": "pt"}, counted)


def _move_weights(staging: Location, shards: _Shards, *, collides: bool) -> None:
    """Shards are replaced one by one, so meanwhile the index leads to those in ``staging``."""
    directory, spare = staging.parent, staging / "next"
    if SINGLE in shards:
        move(staging / SINGLE, directory / SINGLE)
        return

    def set_index(prefix: str) -> None:
        weight_map = {name: prefix + file for file, shard in shards.items() for name in shard}
        total = sum(info.nbytes for shard in shards.values() for info in shard.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_durably(spare, f"{json.dumps(index, indent=2, sort_keys=True)}\n".encode())
        flush(staging)
        flush(directory)
        move(spare, directory / INDEX)
        flush(directory)

    if collides:
        set_index(f"{staging.name}/")
    for file in shards:
        if collides:
            link_or_copy(staging / file, spare)
        move(spare if collides else staging / file, directory / file)
    set_index("")


def _sweep(directory: Location) -> None:
    listed = _listed(directory)
    for name in [entry.name for entry in directory.iterdir()]:
        if _STAGING.fullmatch(name) and name not in listed:
            clear_if_abandoned(directory / name)


def _listed(directory: Location) -> set[str]:
    """The directory's entries that its index leads to, if it has a sound one."""
    try:
        return {file.partition("/")[0] for file in _weight_map(directory).values()}
    except (CorruptError, InputError):
        return set()


def _weight_files(directory: Location) -> set[str]:
    """Some models name their shards in a way of their own, which only the index tells."""
    listed = {name for name in _listed(directory) if name.endswith(".safetensors")}
    known = {SINGLE, INDEX, *listed}
    names = (entry.name for entry in directory.iterdir())
    return {name for name in names if name in known or _SHARD.fullmatch(name)}


def _exists(file: Location) -> bool:
    try:
        return file.is_file() if isinstance(file, BucketPath) else file.exists()
    except RefitError:
        raise
    except OSError as error:
        raise StoreError(f"{file}: cannot read it: {error.strerror}.") from error


def _weight_map(directory: Location) -> dict[str, str]:
    index = directory / INDEX
    if not _exists(index):
        found = "neither" if directory.is_dir() else "no such directory"
        raise InputError(f"{directory}: expected {SINGLE} or {INDEX}, found {found}.")
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict):
        raise CorruptError(f"{index}: weight_map: expected a mapping, found {listed!r}.")
    for name, file in listed.items():
        inside = isinstance(file, str) and file.isprintable() and not Path(file).is_absolute()
        if not inside or ".." in Path(file).parts:
            raise CorruptError(f"{index}: {name}: expected a file in {directory}, found {file!r}.")
    return listed


def _shards(infos: dict[str, TensorInfo], limit: int) -> _Shards:
    """Fills files in order. A tensor above the limit gets one to itself."""
    shards: list[dict[str, TensorInfo]] = [{}]
    size = 0
    for name, info in infos.items():
        if shards[-1] and size + info.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = info
        size += info.nbytes
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{i:05d}-of-{len(shards):05d}.safetensors": s for i, s in enumerate(shards, 1)}


def _config_bytes(config: Mapping[str, Any]) -> bytes:
    try:
        return f"{json.dumps({**config}, indent=2)}\n".encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"config: expected a mapping that JSON can hold, but {error}.") from None

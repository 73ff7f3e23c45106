"""The layout of a Hugging Face model directory: one safetensors file, or shards and an index."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxrefit.core import safetensors_io
from jaxrefit.core.errors import CorruptError, InputError, RefitError, StoreError, check_count
from jaxrefit.core.safetensors_io import TensorInfo

SINGLE, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
MAX_SHARD_BYTES = 5 * 10**9
_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}\.safetensors")


class Reader:
    """The open files of a directory. ``tensors`` has the shape and dtype of each name."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self.tensors: dict[str, TensorInfo] = {}
        self._files: dict[str, safetensors_io.Reader] = {}
        single = (self.directory / SINGLE).exists()  # It wins over an index, as in transformers.
        listed = {} if single else _weight_map(self.directory)
        with contextlib.ExitStack() as stack:
            for name in [SINGLE] if single else sorted(set(listed.values())):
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

    def read(self, name: str) -> np.ndarray:
        """A tensor, in memory of its own."""
        return self._files[name].read(name)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise CorruptError(f"{file}: cannot read it as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise CorruptError(f"{file}: expected a JSON object, found {type(content).__name__}.")
    return content


def write(
    directory: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    fetch: Callable[[str], Any] | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Writes a model's weights, and its ``config.json`` if given. Other files are left alone.

    ``tensors`` and ``fetch`` are as in ``safetensors_io.chunks``. Every file is complete before any
    is moved into place, so a failed write leaves earlier weights as they were.
    """
    directory = Path(directory)
    infos = {name: safetensors_io.checked_info(name, tensor) for name, tensor in tensors.items()}
    shards = _shards(infos, check_count("max_shard_bytes", max_shard_bytes, 1))
    texts = {} if config is None else {CONFIG: _config_text(config)}
    if SINGLE not in shards:
        weight_map = {name: file for file, shard in shards.items() for name in shard}
        total = sum(info.nbytes for info in infos.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        texts[INDEX] = json.dumps(index, indent=2, sort_keys=True)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        old = {file.name for file in directory.iterdir() if _holds_weights(file.name)}
        if old and not overwrite:
            raise InputError(
                f"{directory} already holds weights ({min(old)}). "
                "Pass overwrite=True to replace them."
            )
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=directory) as staging:
            for file, shard in shards.items():
                source = fetch or tensors.__getitem__
                safetensors_io.write(Path(staging, file), shard, {"format": "pt"}, source)
            for file, text in texts.items():
                write_durably(Path(staging, file), f"{text}\n".encode())
            # Shards are replaced one by one, and a reader must never find a mix of old and new.
            if SINGLE not in shards:
                (directory / INDEX).unlink(missing_ok=True)
            for file in [*shards, *texts]:
                Path(staging, file).replace(directory / file)
        for file in old.difference(shards, texts):
            (directory / file).unlink(missing_ok=True)
        flush(directory)
    except RefitError:
        raise
    except OSError as error:
        raise StoreError(f"{directory}: cannot write there: {error}.") from error


def write_durably(file: Path, data: bytes) -> None:
    file.write_bytes(data)
    flush(file)


def flush(path: Path) -> None:
    """Makes a file's data, or a directory's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _holds_weights(file: str) -> bool:
    return file in (SINGLE, INDEX) or bool(_SHARD.fullmatch(file))


def _weight_map(directory: Path) -> dict[str, str]:
    index = directory / INDEX
    if not index.exists():
        found = "neither" if directory.is_dir() else "no such directory"
        raise InputError(f"{directory}: expected {SINGLE} or {INDEX}, found {found}.")
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict):
        raise CorruptError(f"{index}: weight_map: expected a mapping, found {listed!r}.")
    for name, file in listed.items():
        inside = isinstance(file, str) and not Path(file).is_absolute() and "\0" not in file
        if not inside or ".." in Path(file).parts:
            raise CorruptError(f"{index}: {name}: expected a file in {directory}, found {file!r}.")
    return listed


def _shards(infos: dict[str, TensorInfo], limit: int) -> dict[str, dict[str, TensorInfo]]:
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


def _config_text(config: Mapping[str, Any]) -> str:
    try:
        return json.dumps({**config}, indent=2)
    except (TypeError, ValueError) as error:
        raise InputError(f"config: expected a mapping that JSON can hold, but {error}.") from None

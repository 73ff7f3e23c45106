"""The copy of the weights that one rank keeps for its host, under the checkpoint's names."""

import dataclasses
import logging
from collections.abc import Collection, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo

from jaxrefit.core.boxes import address_of
from jaxrefit.core.dtypes import DTYPES, is_float
from jaxrefit.core.errors import MismatchError
from jaxrefit.core.patterns import chosen, patterns_of
from jaxrefit.core.schema import Schema
from jaxrefit.files.safetensors_io import TensorInfo
from jaxrefit.hf.adapters import are_adapters
from jaxrefit.hf.quantized import check_scale_format, quantization_config
from jaxrefit.hf.ties import leaves_for_files, served_ties, tie_error, twins_of
from jaxrefit.integrations.vllm.digest import host_digest
from jaxrefit.integrations.vllm.loader import ModelLoader
from jaxrefit.integrations.vllm.sharing import Entry, Host, Offer, SharedFile, Span, Table
from jaxrefit.integrations.vllm.versions import SoundVersions, Target
from jaxrefit.replica.host import Buffer, HostShards
from jaxrefit.replica.host_subscriber import HostSubscriber, Index
from jaxrefit.replica.partition import Partition
from jaxrefit.store.records import Manifest

logger = logging.getLogger(__name__)

_ADVICE = (
    "The store must hold the tensors of the server's checkpoint. A Publisher's export= and dtype= "
    "can convert the weights, and frozen names the checkpoint's tensors that the store lacks."
)
_QUANTIZED_ADVICE = (
    "The checkpoint is quantized, so end the Publisher's export= with "
    "jaxrefit.export.quantize_like(checkpoint). frozen names the tensors that the store lacks."
)
_ADAPTER_ADVICE = "The store holds adapters alone. Give `jaxrefit follow` the option --adapter."
_THREADS = 8  # For the passes over the copy, which memory bounds.


@dataclasses.dataclass
class InitInfo(WeightTransferInitInfo):
    """The store to pull from. ``frozen`` is as for a ``Feed``, and the rest as for a subscriber."""

    url: str
    storage_options: dict[str, Any] | None = None
    frozen: str | list[str] | None = None
    relay: str | None = None
    name: str | None = None


class Staged(NamedTuple):
    """A verified version in the host's copy. ``run`` identifies its store to the relay."""

    manifest: Manifest
    run: str
    offer: Offer


class HostCopy(HostSubscriber):
    """Pulls the boxes that the ranks on one host load, into memory that they share."""

    def __init__(self, info: InitInfo, loader: ModelLoader, host: Host) -> None:
        self._loader = loader
        self._host_boxes = host.boxes
        self._frozen = frozen_names(info.frozen, loader.tensors)
        super().__init__(
            info.url, info.storage_options, all_gather=host.all_gather, relay=info.relay
        )
        self._ties: dict[str, str] = {}
        self._sources: dict[str, list[int]] = {}
        self._file = SharedFile()
        self._address = 0  # Of that file's first byte.
        self._digests: dict[Buffer, int] = {}

    def newest_sound(self, most_non_finite: int) -> int | None:
        """The newest version with at most so many NaN or infinite weights, for all the keepers."""

        def choose(_: list[Any]) -> int | None:
            newest = self.latest()
            if newest is None:
                logger.warning(
                    "%s is empty, so this server serves its checkpoint.", self._chain.name
                )
                return None
            head = Target.of(self._chain.manifest(newest))
            found = SoundVersions(self._chain).newest(head, most_non_finite)
            if found != head:
                logger.warning("Version %d is held back for its NaN or infinite weights.", newest)
            return None if found is None else found.version

        with self._group.reporting():
            return self._group.run_on_leader("newest", None, choose)

    def stage(self, version: int | None) -> Staged:
        self.pull(version)
        held = self._held
        assert held is not None and self._manifest is not None
        sums = held.leaf_sums
        for name, (first, *others) in self._sources.items():
            if any((sums[leaf] != sums[first]).any() for leaf in others):
                raise tie_error(name, self._ties, "The server's checkpoint")
        for name, buffers in held.buffers.items():
            for buffer in buffers:
                check_scale_format(self._loader.config, name, buffer.values)
        run = self._chain.run_id()
        return Staged(self._manifest, run, self._offer(Target.of(self._manifest), held.buffers))

    def usage(self) -> dict[str, Any]:
        """The size of the copy, and the report of its last pull."""
        report = self.last_pull
        return {
            "host_bytes": 0 if self._held is None else self._held.shards.nbytes,
            "last_pull": None if report is None else report.metrics(),
        }

    def note_loaded(self) -> None:
        """The ranks are about to have the copy's words, so the next patch starts from these."""
        assert self._held is not None
        self._held.shards.record_writes()

    def _offer(self, target: Target, buffers: dict[str, list[Buffer]]) -> Offer:
        """Does all the work that can be done before the pause: digests, patches and the table."""
        distinct = list(dict.fromkeys(x for some in buffers.values() for x in some))
        changed = [x for x in distinct if x.written != [] or x not in self._digests]
        with futures.ThreadPoolExecutor(_THREADS) as pool:
            self._digests.update(zip(changed, pool.map(_digest, changed), strict=True))

        patches = SharedFile()
        spans = {}
        with open(patches.descriptor, "wb", closefd=False) as file:

            def append(array: np.ndarray) -> Span:
                file.write(bytes(8 - file.tell() % 8))  # This aligns it.
                span = Span(file.tell(), array.nbytes, array.dtype.name)
                file.write(array.data)
                return span

            file.write(bytes(1))  # An empty file cannot be mapped.
            for buffer in distinct:
                if buffer.written is not None:
                    indices, words = _patch(buffer, buffer.written)
                    spans[buffer] = (append(indices), append(words))

        entries: dict[str, list[Entry]] = {}
        for name, some in buffers.items():
            entries[name] = []
            for box, buffer in zip(self._host_boxes[name], some, strict=True):
                offset = address_of(buffer.words) - self._address
                values = Span(offset, buffer.words.nbytes, buffer.values.dtype.name)
                entries[name].append(Entry(box, values, self._digests[buffer], spans.get(buffer)))
        encoded = msgspec.msgpack.encode(Table(target, entries))
        table = SharedFile()
        table.allocate(len(encoded))[:] = np.frombuffer(encoded, np.uint8)
        return Offer(self._file, patches, table)

    def _make_shards(self, partition: Partition) -> HostShards:
        def allocate(nbytes: int) -> np.ndarray:
            file = SharedFile()
            data = file.allocate(nbytes)
            self._file = file
            self._address = address_of(data)
            return data

        # The old copy goes first, so that a failure from here on cannot leave it with the new file.
        self._held = None
        self._digests = {}
        return HostShards(partition, allocate)

    def _leaves_by_name(self, schema: Schema, where: str) -> dict[str, int]:
        leaves = super()._leaves_by_name(schema, where)
        loader = self._loader
        ties = served_ties(loader.config, leaves, loader.tensors, loader.same_bits)
        twins = twins_of(ties)
        stored = {name: TensorInfo(*schema.leaves[leaf][1:]) for name, leaf in leaves.items()}
        unused = {name: info for name, info in stored.items() if loader.is_unused(name)}
        served_dtype = _numpy_dtype(loader.dtype)
        files = dict(unused)
        for name, meta in loader.tensors.items():
            dtype = _numpy_dtype(meta.dtype)
            found = stored.get(name, stored.get(twins.get(name, "")))
            # vLLM converts a checkpoint to its --dtype, so the store may have that dtype instead.
            if is_float(dtype) and dtype.itemsize > 1 and found and found.dtype == served_dtype:
                dtype = served_dtype
            files[name] = TensorInfo(meta.shape, dtype)
        frozen = {*self._frozen, *unused}
        advice = _QUANTIZED_ADVICE if quantization_config(loader.config) else _ADVICE
        if are_adapters(leaves):
            advice = _ADAPTER_ADVICE
        try:
            sources = leaves_for_files(schema, files, ties, frozen, "the checkpoint", advice)
        except MismatchError as error:
            raise MismatchError(f"This server cannot load {where}. {error}") from None
        self._ties = ties
        self._sources = sources
        return {name: found[0] for name, found in sources.items()} | leaves

    def _indices(self, schema: Schema, leaves: dict[str, int], where: str) -> dict[str, Index]:
        return {
            name: [tuple(slice(*axis) for axis in box) for box in self._host_boxes[name]]
            for name in self._sources
        }

    def _initial_tensors(
        self, schema: Schema, leaves: dict[str, int]
    ) -> Iterator[tuple[str, np.ndarray]]:
        twins = twins_of(self._ties)
        for stored, tensor in self._loader.checkpoint():
            for name in {stored, twins.get(stored, stored)} & leaves.keys():
                is_same = schema.leaves[leaves[name]].dtype == _numpy_dtype(tensor.dtype)
                yield name, _to_numpy(tensor if is_same else tensor.to(self._loader.dtype))


def frozen_names(patterns: str | list[str] | None, names: Collection[str]) -> set[str]:
    return set(chosen(patterns_of(patterns, "frozen"), names)) if patterns else set()


def _digest(buffer: Buffer) -> int:
    return host_digest(buffer.words.reshape(-1).view(np.uint8))


def _patch(buffer: Buffer, written: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices of the words that were written, and those words as signed integers."""
    index_dtype = np.int32 if buffer.words.size < 2**31 else np.int64
    indices: np.ndarray = np.concatenate([np.zeros(0, int), *written], dtype=index_dtype)
    words = buffer.words.reshape(-1).take(indices)
    return indices, words.view(f"i{words.itemsize}")


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """A packed type that NumPy lacks counts as its bytes."""
    return DTYPES.get(str(dtype).removeprefix("torch."), DTYPES["uint8"])


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return data.view(_numpy_dtype(tensor.dtype)).reshape(tensor.shape)

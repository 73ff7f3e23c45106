"""The weight-transfer engine, which stages a version on the host while the server goes on serving.

Each rank holds only the boxes that it loads, and the ranks of one engine verify them together.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.v1.worker.worker_base import WorkerBase

from jaxrefit.core.dtypes import DTYPES, is_float
from jaxrefit.core.errors import InputError, MismatchError, RefitError, check_count
from jaxrefit.core.gathering import AllGather
from jaxrefit.core.schema import Schema
from jaxrefit.core.threads import Job
from jaxrefit.files.safetensors_io import TensorInfo
from jaxrefit.hf.ties import leaves_for_files, served_ties, tie_error, twins_of
from jaxrefit.integrations.vllm.loader import ModelLoader, Part
from jaxrefit.replica.host import Buffer
from jaxrefit.replica.host_subscriber import HostSubscriber, Index
from jaxrefit.store.records import Manifest

_ADVICE = (
    "The store must hold the tensors of the server's checkpoint. A Publisher's export= and dtype= "
    "can convert the weights, and frozen names the checkpoint's tensors that the store lacks."
)


@dataclasses.dataclass
class InitInfo(WeightTransferInitInfo):
    """The store to pull from. ``frozen`` is as for a ``Feed``, and the rest as for a subscriber."""

    url: str
    storage_options: dict[str, Any] | None = None
    frozen: str | list[str] | None = None
    relay: str | None = None
    name: str | None = None


@dataclasses.dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    """The version to load. None is the one that was staged for this update, or else the newest."""

    version: int | None = None


class Staged(NamedTuple):
    """A verified version in host memory, by the names of the checkpoint."""

    manifest: Manifest
    parts: dict[str, list[Part]]


class StoreEngine(WeightTransferEngine[InitInfo, UpdateInfo]):
    """What ``{"backend": "jaxrefit"}`` makes in each worker."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(
        self,
        config: WeightTransferConfig,
        vllm_config: VllmConfig,
        device: torch.device,
        model: torch.nn.Module,
    ) -> None:
        super().__init__(config, vllm_config, device, model)
        _add_worker_calls()
        self._loader = ModelLoader(model, vllm_config, device)
        self._all_gather = _gloo_all_gather(self.parallel_config.world_size)
        self._source: tuple[InitInfo, _RankSubscriber] | None = None
        self._job: Job[Staged] | None = None  # The staging that no update has used yet.
        self._loaded: Manifest | None = None  # What this update has loaded, until it is finished.
        self._served: Manifest | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Names the store. Naming the same one again changes nothing."""
        if self._source is None or self._source[0] != init_info:
            futures.wait([self._job] if self._job else [])  # It is using the all-gather.
            subscriber = _RankSubscriber(init_info, self._loader, self._all_gather)
            self.shutdown()
            self._source, self._job = (init_info, subscriber), None

    def stage(self, version: int | None = None) -> None:
        """Starts to download and verify a version in the background. The model is not touched."""
        if self._source is None:
            raise InputError("No store is named yet. Call init_weight_transfer_engine first.")
        version = None if version is None else check_count("version", version, 0)
        subscriber, earlier = self._source[1], self._job

        def stage() -> Staged:
            futures.wait([earlier] if earlier else [])
            return subscriber.stage(version)

        self._job = Job(stage, daemon=True)

    def status(self) -> dict[str, Any]:
        """What is served and what is staged. It never waits."""
        job = self._job
        is_done = job is not None and job.done()
        error = job.exception() if job and is_done else None
        staged = job.result().manifest if job and is_done and not error else None
        served = self._served if self._loader.is_whole else None
        return {
            "connected": self._source is not None,
            "version": served and served.version,
            "checksum": served and served.checksum,
            "whole": self._loader.is_whole,
            "staging": job is not None and not is_done,
            "staged": staged and staged.version,
            "staged_checksum": staged and staged.checksum,
            **(self._source[1].usage() if self._source else {}),
            "error": error and (str(error) if isinstance(error, RefitError) else repr(error)),
        }

    def start_weight_update(self) -> None:
        """The model is left alone until ``receive_weights`` has a verified version for it."""
        self._loaded = None

    def receive_weights(self, update_info: UpdateInfo) -> None:
        staged = self._staged(update_info.version)
        self._job = self._loaded = None
        self._loader.load(staged.parts)
        assert self._source is not None
        self._source[1].note_loaded()
        self._loaded = staged.manifest

    def finish_weight_update(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None and self._source is not None:
            self._loader.finish()
            self._served = loaded
            self._source[1].note_served()
        elif not self._loader.is_whole:
            raise RefitError(
                "An earlier update stopped half-way, so the weights are not whole. Keep the server "
                "paused, and update it again."
            )

    def shutdown(self) -> None:
        """Frees the host's copy. The model keeps its weights."""
        if self._source is not None:
            self._source[1].close()
        self._source = self._served = None
        if self._job is not None and self._job.done():
            self._job = None

    def _staged(self, version: int | None) -> Staged:
        """Waits for the version that was staged, or stages it now if that is not the one."""
        if self._source is not None and self._job is not None and self._job.exception() is None:
            staged = self._job.result()
            if version is None or check_count("version", version, 0) == staged.manifest.version:
                return staged
        self.stage(version)
        assert self._job is not None
        return self._job.result()


class _RankSubscriber(HostSubscriber):
    """Pulls the boxes that one rank loads, under the names of the server's checkpoint."""

    def __init__(self, info: InitInfo, loader: ModelLoader, all_gather: AllGather | None) -> None:
        self._loader = loader
        self._frozen = _frozen_names(info.frozen, loader.tensors)
        super().__init__(
            info.url, info.storage_options, all_gather=all_gather, relay=info.relay, name=info.name
        )
        self._ties: dict[str, str] = {}
        self._sources: dict[str, list[int]] = {}

    def stage(self, version: int | None) -> Staged:
        self.pull(version)
        held = self._held
        assert held is not None and self._manifest is not None
        sums = held.leaf_sums
        for name, (first, *others) in self._sources.items():
            if any((sums[leaf] != sums[first]).any() for leaf in others):
                raise tie_error(name, self._ties, "The server's checkpoint")
        parts = {
            name: [Part(_to_torch(x.values), _patch(x)) for x in buffers]
            for name, buffers in held.buffers.items()
        }
        return Staged(self._manifest, parts)

    def usage(self) -> dict[str, Any]:
        """The size of this rank's copy, and the report of its last pull."""
        report = self.last_pull
        return {
            "host_bytes": 0 if self._held is None else self._held.shards.nbytes,
            "last_pull": None if report is None else report.metrics(),
        }

    def note_loaded(self) -> None:
        """The model now has the host's words, so the next patch starts from these."""
        assert self._held is not None
        self._held.shards.record_writes()

    def note_served(self) -> None:
        self._report_serving()

    def _after_pull(self) -> None:
        """A version that is only staged is not reported to the fleet."""

    def _leaves_by_name(self, schema: Schema, where: str) -> dict[str, int]:
        leaves, loader = super()._leaves_by_name(schema, where), self._loader
        ties = served_ties(loader.config, leaves, loader.tensors, loader.same_bits)
        stored = {name: TensorInfo(*schema.leaves[leaf][1:]) for name, leaf in leaves.items()}
        unused = {name: info for name, info in stored.items() if loader.is_unused(name)}
        files, twins, served_dtype = dict(unused), twins_of(ties), _numpy_dtype(loader.dtype)
        for name, meta in loader.tensors.items():
            dtype = _numpy_dtype(meta.dtype)
            found = stored.get(name, stored.get(twins.get(name, "")))
            # vLLM converts a checkpoint to its --dtype, so the store may have that dtype instead.
            if is_float(dtype) and dtype.itemsize > 1 and found and found.dtype == served_dtype:
                dtype = served_dtype
            files[name] = TensorInfo(meta.shape, dtype)
        frozen = {*self._frozen, *unused}
        try:
            sources = leaves_for_files(schema, files, ties, frozen, "the checkpoint", _ADVICE)
        except MismatchError as error:
            raise MismatchError(f"This server cannot load {where}. {error}") from None
        self._ties, self._sources = ties, sources
        return {name: found[0] for name, found in sources.items()} | leaves

    def _indices(self, schema: Schema, leaves: dict[str, int], where: str) -> dict[str, Index]:
        return {
            name: [tuple(slice(*axis) for axis in box) for box in self._loader.boxes(name)]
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


def _frozen_names(patterns: str | list[str] | None, names: Collection[str]) -> set[str]:
    """The names that the patterns match. A pattern is a whole name, with ``*`` for any text."""
    frozen: set[str] = set()
    for pattern in patterns if isinstance(patterns, list) else [patterns] if patterns else []:
        expression = re.compile(".*".join(map(re.escape, str(pattern).split("*"))))
        found = set(filter(expression.fullmatch, names))
        if not found:
            raise InputError(
                f"frozen: {pattern!r} matches none of the checkpoint's names, such as "
                f"{sorted(names)[:3]}. A pattern is a whole name, with * for any text."
            )
        frozen |= found
    return frozen


def _patch(buffer: Buffer) -> tuple[torch.Tensor, torch.Tensor] | None:
    if buffer.written is None:
        return None
    index_dtype = np.int32 if buffer.words.size < 2**31 else np.int64
    indices: np.ndarray = np.concatenate([np.zeros(0, int), *buffer.written], dtype=index_dtype)
    words = buffer.words.reshape(-1).take(indices)
    return torch.from_numpy(indices), torch.from_numpy(words.view(f"i{words.itemsize}"))


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """A packed type that NumPy lacks counts as its bytes."""
    return DTYPES.get(str(dtype).removeprefix("torch."), DTYPES["uint8"])


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return data.view(_numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def _to_torch(array: np.ndarray) -> torch.Tensor:
    """A tensor in the array's memory."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).view(array.shape)


def _gloo_all_gather(num_ranks: int) -> AllGather | None:
    """Joins the ranks of one engine in a group of their own, so it can run beside the model's."""
    if num_ranks == 1:
        return None
    group, _ = dist.new_subgroups(num_ranks, backend="gloo")

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(own) for _ in range(num_ranks)]
        dist.all_gather(everyone, own, group=group)
        return everyone

    def all_gather(data: bytes) -> list[bytes]:
        sizes = [int(size) for size in gather(torch.tensor([len(data)], device="cpu"))]
        padded = gather(torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8))
        return [x[:size].numpy().tobytes() for x, size in zip(padded, sizes, strict=True)]

    return all_gather


def _add_worker_calls() -> None:
    """Offers ``jaxrefit_stage`` and ``jaxrefit_status`` to ``collective_rpc``.

    vLLM's own calls to an engine return nothing, so they cannot tell when staging has ended. This
    adds two methods as ``--worker-extension-cls`` would, and leaves that option free.
    """

    def jaxrefit_stage(worker: Any, version: int | None = None) -> None:
        worker.weight_transfer_engine.stage(version)

    def jaxrefit_status(worker: Any) -> dict[str, Any]:
        return worker.weight_transfer_engine.status()

    WorkerBase.jaxrefit_stage = jaxrefit_stage
    WorkerBase.jaxrefit_status = jaxrefit_status

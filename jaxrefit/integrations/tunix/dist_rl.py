"""Weight sync through a store, for the trainer and rollout workers of Tunix's ``dist_rl``.

This module imports Tunix.
"""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx
from tunix.dist_rl.rollout.vanilla_sampler import VanillaSampler
from tunix.dist_rl.train.peft_trainer_v2 import PeftTrainer
from tunix.dist_rl.weight_sync.weight_sync import (
    TransferResult,
    WeightSyncHandler,
    WorkUnitId,
    WorkUnitMetadata,
)
from tunix.dist_rl.weight_sync.weight_sync_coordinator import WorkerRoundTracker
from tunix.sft.utils import is_lora_enabled

import jaxrefit as jr

__all__ = ["StoreHandler", "StoreSampler", "StoreTrainer"]

_MODE = "jaxrefit"
_WEIGHTS = "weights"  # Tunix pairs the two sides by this name. A pull compares their leaves.


class StoreTrainer(PeftTrainer):
    """Tunix's ``PeftTrainer``, which publishes its parameters, or its adapters, in each round.

    Args:
        publisher: Its ``dtype`` must be the samplers'.
        arguments: Those of ``PeftTrainer``, as are ``keywords``.

    Attributes:
        report: The ``PublishReport`` of the last round.
    """

    def __init__(self, *arguments: Any, publisher: jr.Publisher, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.report: jr.PublishReport | None = None
        self._publisher = publisher

    def prepare_weight_sync(self, *, sync_request: Any = None) -> list[WorkUnitMetadata]:
        """The samplers go on serving meanwhile."""
        nonce = secrets.randbits(52)  # Another store may have a version of the same number.
        metadata = {
            "step": self.train_steps,
            "policy_version": sync_request.policy_version,
            "nonce": nonce,
        }
        self.report = self._publisher.publish(_synced(self.model), metadata=metadata)
        unit = WorkUnitId("trainer", data_name=_WEIGHTS)
        checksums = {"version": self.report.version, "nonce": nonce}
        return [WorkUnitMetadata(unit, transport_mode=_MODE, checksums=checksums)]


class StoreSampler(VanillaSampler):
    """Tunix's ``VanillaSampler``, which pulls each round's version.

    It serves the new weights only once every sampler has them, so a round can be aborted.

    Args:
        subscriber: Of the trainer's store.
        arguments: Those of ``VanillaSampler``, as are ``keywords``.
    """

    def __init__(self, *arguments: Any, subscriber: jr.Subscriber, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._subscriber = subscriber
        self._tracker = WorkerRoundTracker()
        self._phase_lock = asyncio.Lock()  # An abort may arrive while a pull is still running.
        self._staged: nnx.State | None = None

    async def bind_weight_sync(self, sync_request: Any = None, **_: Any) -> bool:
        return True

    async def get_weight_sync_metadata(self, **_: Any) -> list[WorkUnitMetadata]:
        unit = WorkUnitId("rollout", self.server_id, _WEIGHTS)
        return [WorkUnitMetadata(unit, transport_mode=_MODE)]

    async def pre_weight_sync(self, sync_request: Any = None, **_: Any) -> bool:
        """Its worker has stopped the requests already, and this sampler keeps no cache."""
        async with self._phase_lock:
            if self._tracker.admit(sync_request, "prepared"):
                self._staged = None
                self._tracker.complete(sync_request, "prepared")
        return True

    async def weight_sync(self, sync_request: Any = None, **_: Any) -> int:
        async with self._phase_lock:
            if self._tracker.admit(sync_request, "h2d_done"):
                self._staged = await asyncio.to_thread(self._pull, sync_request)
                self._tracker.complete(sync_request, "h2d_done")
        return sync_request.policy_version

    async def post_weight_sync(self, sync_request: Any = None, **_: Any) -> bool:
        async with self._phase_lock:
            if self._tracker.admit(sync_request, "committed"):
                if self._staged is None:
                    raise jr.InputError("post_weight_sync: expected a weight_sync before it.")
                nnx.update(self.transformer, self._staged)
                self.refresh_state_leaves()
                self._staged = None
                self._tracker.complete(sync_request, "committed")
        return True

    async def abort_weight_sync(self, sync_request: Any = None, **_: Any) -> bool:
        async with self._phase_lock:
            is_aborted = self._tracker.admit(sync_request, "aborted")
            if is_aborted:
                self._staged = None
                self._tracker.complete(sync_request, "aborted")
        return is_aborted

    async def get_weight_sync_status(self) -> Mapping[str, Any]:
        return self._tracker.report()

    def _pull(self, sync_request: Any) -> nnx.State:
        (source,) = sync_request.source_metadata
        version = source.checksums["version"]
        weights = self._subscriber.pull(_synced(self.transformer), version=version)
        metadata = self._subscriber.metadata or {}
        if metadata.get("nonce") != source.checksums["nonce"]:
            raise jr.MismatchError(
                f"{self.server_id}: version {version} of its store is not the one that the trainer "
                "has just published. Give the subscriber the publisher's URL."
            )
        return weights


class StoreHandler(WeightSyncHandler):
    """The ``weight_sync_handler`` of a ``ClusterOrchestrator``.

    The workers reach the store themselves, so this only checks that all of them use one.
    """

    def register_work_unit(self, metadata: WorkUnitMetadata) -> None:
        if metadata.transport_mode != _MODE:
            raise jr.InputError(
                f"{metadata.unit.job_name}: expected a StoreTrainer or a StoreSampler, found a "
                f"worker whose transport is {metadata.transport_mode!r}."
            )

    def transfer(
        self,
        src_units: Sequence[WorkUnitId],
        dst_units: Sequence[WorkUnitId],
        req_id: str | None = None,
        generation: int | None = None,
    ) -> TransferResult:
        if len(src_units) != 1:
            message = f"expected one trainer, since a store has one, found {len(src_units)}."
            return TransferResult(req_id or "", success=False, message=message)
        return TransferResult(req_id or "", success=True)


def _synced(model: nnx.Module) -> nnx.State:
    return nnx.state(model, nnx.LoRAParam if is_lora_enabled(model) else nnx.Param)

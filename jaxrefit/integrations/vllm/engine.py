"""The weight-transfer engine, which stages a version on the host while the server serves."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferUpdateInfo
from vllm.utils.import_utils import resolve_obj_by_qualname

from jaxrefit.core.errors import InputError, RefitError, check_count
from jaxrefit.core.threads import Job
from jaxrefit.integrations.vllm import hooks
from jaxrefit.integrations.vllm.fleet import FleetMember
from jaxrefit.integrations.vllm.host_copy import HostCopy, InitInfo, Staged, frozen_names
from jaxrefit.integrations.vllm.loader import ModelLoader
from jaxrefit.integrations.vllm.sharing import Host, describe, gather_from_ranks
from jaxrefit.integrations.vllm.versions import Target
from jaxrefit.store.records import Manifest


@dataclasses.dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    """The version to load. None is the one that was staged for this update, or else the newest."""

    version: int | None = None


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
        _check_supported(vllm_config)
        first_source = _first_source(vllm_config)
        hooks.extend_worker(resolve_obj_by_qualname(self.parallel_config.worker_cls), StoreEngine)
        self._loader = ModelLoader(model, vllm_config, device)
        self._non_finite = sum(gather_from_ranks(self._loader.count_non_finite()))
        boxes = {name: self._loader.boxes(name) for name in self._loader.tensors}
        instance = vllm_config.instance_id.partition("_dp")[0]  # Ray adds each engine's number.
        self._host = Host(instance, boxes)

        self._source: InitInfo | None = None
        self._loaded: Target | None = None  # What the model holds, if the loader is whole.
        self._is_updating = False
        self._is_held = False
        self._asleep: set[str] = set()  # vLLM's tags for the memory that is unmapped.
        self._sleeps = 0
        self._has_slept = False  # Since the weights were last read.

        # Only the keeper of a host has these.
        self._copy: HostCopy | None = None
        self._job: Job[Staged] | None = None  # The staging that no update has used yet.
        self._offered: tuple[str, Manifest] | None = None  # With the run that it is of.
        self._fleet = FleetMember({})

        if first_source is not None:
            with set_current_vllm_config(vllm_config):
                self._load_newest(first_source)

    # vLLM's calls

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Names the store. Naming the same one again changes nothing."""
        old = self._source
        if old == init_info:
            return
        frozen = frozen_names(init_info.frozen, self._loader.tensors)
        member = FleetMember(vars(init_info) if self._host.is_keeper else {})

        has_same_weights = (
            old is not None
            and old.url == init_info.url
            and frozen_names(old.frozen, self._loader.tensors) == frozen
        )
        if not (has_same_weights and old is not None and _same_access(old, init_info)):
            if self._job is not None:
                self._job.wait()  # It is using the all-gather.
            copy = HostCopy(init_info, self._loader, self._host) if self._host.is_keeper else None
            self._free_copy()
            self._copy = copy
        if not has_same_weights:
            self._loaded = self._offered = None
        self._fleet.close()
        self._fleet = member
        self._source = init_info

    def start_weight_update(self) -> None:
        """The model is left alone until ``receive_weights`` has a verified version for it."""
        self._check_awake()
        self._is_updating = True
        self._host.expect_offer()

    def receive_weights(self, update_info: UpdateInfo) -> None:
        version = update_info.version
        try:
            if version is not None:
                version = check_count("version", version, 0)
            self._check_connected()
            self._check_awake()
            if self._host.is_keeper:
                self._offer(version)
        except Exception as error:
            self._host.withdraw(error)  # The other ranks are waiting for the keeper's offer.
            raise
        self._load_offer(version)

    def finish_weight_update(self) -> None:
        self._is_updating = False
        self._host.withdraw(RefitError("The update has ended."))
        if not self._loader.is_whole:
            raise RefitError(
                "An earlier update stopped half-way, so the weights are not whole. Keep the server "
                "paused, and update it again."
            )
        if not self._is_held:
            self._report_to_fleet()

    def shutdown(self) -> None:
        """Frees the host's copy. The model keeps its weights."""
        self._fleet.close()
        self._free_copy()
        self._source = self._loaded = self._offered = None

    # The calls that `collective_rpc` reaches, with the prefix `jaxrefit_`

    def stage(self, version: int | None = None) -> None:
        """Starts to download and verify a version in the background. The model is not touched."""
        self._check_connected()
        if version is not None:
            version = check_count("version", version, 0)
        copy = self._copy
        earlier = self._job
        if copy is None:
            return

        def stage() -> Staged:
            if earlier is not None:
                earlier.wait()
            return copy.stage(version)

        self._job = Job(stage, daemon=True)

    def status(self, verify: bool = False) -> dict[str, Any]:
        """What is served and staged. With ``verify``, or after a sleep, it reads the weights."""
        is_asleep = "weights" in self._asleep
        if (verify or self._has_slept) and not is_asleep:
            self._loader.verify()
            self._has_slept = False
        served = self._loaded if self._loader.is_whole else None

        job = self._job
        is_done = job is not None and job.done()
        error = job.exception() if job and is_done else None
        staged = job.result().manifest if job and is_done and not error else None
        return {
            "connected": self._source is not None,
            "version": served and served.version,
            "checksum": served and served.checksum,
            "whole": self._loader.is_whole,
            "instance": self.vllm_config.instance_id,
            "written_bytes": self._loader.written_bytes,
            "non_finite": self._non_finite,
            "asleep": sorted(self._asleep),
            "sleeps": self._sleeps,
            "updating": self._is_updating or self._is_held,
            "sees_all_engines": not self.parallel_config.local_engines_only,
            "keeper": self._host.is_keeper,
            "staging": job is not None and not is_done,
            "staged": staged and staged.version,
            "staged_checksum": staged and staged.checksum,
            "error": error and describe(error),
            **(self._copy.usage() if self._copy else {"host_bytes": 0, "last_pull": None}),
        }

    def hold(self, serving: bool = True) -> None:
        """Marks a pause as an update's, which a later update may then end.

        Without ``serving``, the pause will last, and so the server leaves the fleet.
        """
        self._is_held = True
        if not serving:
            self._fleet.leave()

    def release(self, serving: bool) -> None:
        """Ends a ``hold``. ``serving`` says whether all ranks hold their version and serve it.

        No rank can see that for itself, so the fleet hears of the version only now.
        """
        self._is_held = self._is_updating = False
        if serving:
            self._report_to_fleet()
        else:
            self._fleet.leave()

    def unknown_tensors(self, names: Sequence[str]) -> list[str]:
        """Those of the names that are not the checkpoint's."""
        return [name for name in names if name not in self._loader.tensors]

    def model_settings(self) -> dict[str, Any]:
        """What changes the logits, and shows in no tensor's shape. None is a missing setting."""
        config = self.vllm_config.model_config.hf_text_config
        rope = getattr(config, "rope_parameters", None) or {}
        return {
            "rope_theta": rope.get("rope_theta"),
            "rms_norm_eps": getattr(config, "rms_norm_eps", None),
            "num_attention_heads": getattr(config, "num_attention_heads", None),
            "num_experts_per_tok": getattr(config, "num_experts_per_tok", None),
        }

    # What the worker tells

    def note_sleep(self) -> None:
        self._asleep = {"weights", "kv_cache"}
        self._sleeps += 1
        self._has_slept = True
        self._fleet.leave()

    def note_wake_up(self, tags: list[str] | None) -> None:
        self._asleep -= self._asleep if not tags else set(tags)

    def _load_newest(self, source: InitInfo) -> None:
        """Loads a version while the server starts, so that no request meets its checkpoint."""
        try:
            self.init_transfer_engine(source)
            if self._copy is not None:
                version = self._copy.newest_sound(self._non_finite)
                if version is None:
                    self._host.offer(None)
                else:
                    self._offer(version)
        except Exception as error:
            self._host.withdraw(error)
            raise
        self._load_offer(None)

    def _offer(self, version: int | None) -> None:
        """Offers the version that was staged, or stages it now if that is not the one."""
        job = self._job
        if job is None or job.exception() or version not in (None, job.result().manifest.version):
            self.stage(version)
        assert self._job is not None and self._copy is not None
        staged = self._job.result()
        self._job = None
        self._copy.note_loaded()
        self._host.offer(staged.offer)
        self._offered = (staged.run, staged.manifest)

    def _load_offer(self, version: int | None) -> None:
        fetched = self._host.fetch()
        if fetched is None:
            return
        target, parts = fetched
        if version not in (None, target.version):
            raise RefitError(
                f"This update has version {target.version}, and not {version}. Finish it, and "
                "start another."
            )
        self._loader.load(parts)
        self._loaded = target
        self._has_slept = False
        if target.non_finite is not None:
            self._non_finite = target.non_finite

    def _report_to_fleet(self) -> None:
        if self._offered is not None and not self._asleep:
            run, manifest = self._offered
            if self._loaded == Target.of(manifest):
                self._fleet.serve(run, manifest)

    def _free_copy(self) -> None:
        if self._copy is not None:
            self._copy.close()
        self._copy = self._job = None
        self._host.unmap()

    def _check_connected(self) -> None:
        if self._source is None:
            raise InputError("No store is named yet. Call init_weight_transfer_engine first.")

    def _check_awake(self) -> None:
        if "weights" in self._asleep:
            raise RefitError("The weights are asleep, so they cannot be written. Wake them first.")


def _check_supported(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if parallel.enable_eplb:
        raise InputError(
            "The jaxrefit backend cannot be used with --enable-eplb, which moves experts while "
            "vLLM's loaders go on filling their first places. Leave that option out."
        )
    if parallel.data_parallel_size > 1 and parallel.local_engines_only:
        raise InputError(
            "The engines of a mixture of experts must pause together, so the jaxrefit backend "
            "needs one server for all of them. Leave out the external or hybrid load balancer."
        )


def _first_source(config: VllmConfig) -> InitInfo | None:
    """The store in ``--additional-config``, if the server is to start from its newest version."""
    extra = config.additional_config
    if not isinstance(extra, dict) or "jaxrefit" not in extra:
        return None
    try:
        return InitInfo(**msgspec.convert(extra["jaxrefit"], dict[str, Any]))
    except (TypeError, msgspec.ValidationError) as error:
        raise InputError(
            """--additional-config: expected {"jaxrefit": {"url": ...}}, with perhaps """
            f"storage_options, frozen, relay and name, but: {error}."
        ) from None


def _same_access(one: InitInfo, other: InitInfo) -> bool:
    same_options = (one.storage_options or {}) == (other.storage_options or {})
    return same_options and one.relay == other.relay

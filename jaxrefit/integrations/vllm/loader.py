"""Writes tensors into one rank's part of a vLLM model, and checks what the device then holds.

vLLM reloads a model between ``start_reload`` and ``finish_reload``, and expects every tensor again,
because finishing may repack it. A tensor that vLLM keeps just as it was loaded is *patchable*: it
needs only the words that changed, whether it holds floats or quantized codes.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.direct import loadable_tensors, mark_loaded

from jaxrefit.core.errors import InputError, MismatchError
from jaxrefit.integrations.vllm.digest import digests

logger = logging.getLogger(__name__)

Box = tuple[tuple[int, int], ...]  # A start and a stop for each axis of a checkpoint's tensor.

_CHUNK_ELEMENTS = 2**24


class Part(NamedTuple):
    """One box of a tensor in host memory.

    Attributes:
        digest: That of its values.
        patch: The flat indices of the words that differ from the last load, and those words. It is
            None if any word may differ.
    """

    values: torch.Tensor
    digest: int
    patch: tuple[torch.Tensor, torch.Tensor] | None


class ModelLoader:
    """One rank's model. Making a loader reloads the checkpoint, to learn where each tensor goes.

    Attributes:
        tensors: The shape and dtype of each tensor of the checkpoint that the server started from.
        dtype: What vLLM converts their floats to.
        config: The checkpoint's ``config.json``, with its model's defaults.
        is_whole: Whether the model holds the last load. It is False from the start of a load until
            that has been checked, and after ``verify`` has found other weights.
        written_bytes: How much of the host's copy the last load sent to the model.

    Raises:
        MismatchError: If that reload does not leave every parameter's bits as they were.
    """

    def __init__(self, model: torch.nn.Module, config: VllmConfig, device: torch.device) -> None:
        self._model = model
        self._config = config
        self._device = device
        self._files = get_model_loader(config.load_config)
        load_format = config.load_config.load_format
        is_collective = load_format in ("fastsafetensors", "instanttensor")
        if not isinstance(self._files, DefaultModelLoader) or is_collective:
            raise InputError(
                "The jaxrefit backend reads the checkpoint's files on the host, and cannot with "
                f"--load-format {load_format}. Leave that option out."
            )
        self.tensors = {
            name: ParamMeta(name, tensor.dtype, tuple(tensor.shape))
            for name, tensor in self.checkpoint()
        }
        self.dtype: torch.dtype = config.model_config.dtype
        self.config = config.model_config.hf_config.to_dict()
        if config.model_config.word_embeddings_untied_by_checkpoint:
            self.config["tie_word_embeddings"] = True  # vLLM cleared it to compare a stored head.

        self.written_bytes = 0
        self._plan: reload.LoadPlan | None = None
        self._patchable: set[str] = set()
        # For each tensor that is copied straight to the device, the digests of its destinations.
        self._at_start: dict[str, list[int]] = {}
        self._expected: dict[str, list[int]] = {}
        # Those of the other parameters, as vLLM left them after the last load.
        self._processed: dict[str, int] = {}
        with set_current_vllm_config(config), torch.no_grad():
            self._rehearse()
        self.is_whole = True

    def checkpoint(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors of the files that the server started from."""
        return self._files.get_all_weights(self._config.model_config, self._model)

    def same_bits(self, first: str, second: str) -> bool:
        """Whether two tensors of the checkpoint are equal."""
        one, other = (tensor for name, tensor in self.checkpoint() if name in (first, second))
        return one.dtype == other.dtype and torch.equal(one, other)

    def is_unused(self, name: str) -> bool:
        """Whether the model knows a tensor and leaves it out, as it does a draft model's layers."""
        is_unused = getattr(self._model, "is_unused_checkpoint_weight", None)
        return is_unused is not None and is_unused(name)

    def boxes(self, name: str) -> list[Box]:
        """The parts of a tensor that this rank loads."""
        if self._plan is None:
            return [tuple((0, length) for length in self.tensors[name].shape)]
        return list(self._plan.get_boxes(name) or ())

    def count_non_finite(self) -> int:
        """How many elements of this rank's parameters are NaN or infinite."""
        count = 0
        for parameter in self._parameters().values():
            if parameter.is_floating_point() and parameter.dtype != torch.float4_e2m1fn_x2:
                for chunk in parameter.reshape(-1).split(_CHUNK_ELEMENTS):
                    count += int(chunk.float().isfinite().logical_not().sum())
        return count

    @torch.no_grad()
    def load(self, parts: Mapping[str, Sequence[Part]]) -> None:
        """Loads the ``boxes`` of some tensors. The others keep the checkpoint's values.

        Raises:
            MismatchError: If the device does not hold those values afterwards.
        """
        patched = self._patchable if self.is_whole else set()
        self.is_whole = False
        self.written_bytes = 0
        wrong = self._reload(parts, patched)
        if wrong and patched:
            logger.warning("Loading whole tensors, since patches did not give %s.", _some(wrong))
            wrong = self._reload(parts, patched=set())
        # These were right until vLLM processed them, so it does not keep them as they are.
        self._patchable -= wrong
        self._processed = self._digest_processed()
        self.is_whole = True

    def verify(self) -> None:
        """Reads all the weights, to notice if something else has discarded or replaced them."""
        if not self.is_whole:
            return
        wrong = self._differing(self._patchable)
        now = self._digest_processed()
        wrong |= {name for name, _ in now.items() ^ self._processed.items()}
        if wrong:
            logger.warning("Something other than an update has changed %s.", _some(wrong))
            self.is_whole = False

    def _reload(self, parts: Mapping[str, Sequence[Part]], patched: set[str]) -> set[str]:
        """Returns the patchable tensors that are not right at the end. It checks all the others."""
        reload.start_reload(self._model)
        self._expected = dict(self._at_start)
        left_to_vllm = []
        for name, own in parts.items():
            if self._plan is None or self._plan.get_dest(name) is None:
                left_to_vllm.append(name)
                continue
            by_box = dict(zip(self.boxes(name), own, strict=True))
            self._expected[name] = [
                self._write(destination, by_box[box], may_patch=name in patched)
                for box, destination in self._destinations(name)
            ]
            self._mark_loaded(self._parameters_of(name))
        frozen = self.tensors.keys() - parts.keys()
        for name in frozen & patched:
            self._mark_loaded(self._parameters_of(name))
        self._load_from_checkpoint(frozen - patched)
        if left_to_vllm:  # These are cloned, since a model's loader may write to what it is given.
            tensors = ((name, parts[name][0].values.clone()) for name in left_to_vllm)
            self._mark_loaded(self._model.load_weights(tensors) or ())
            self.written_bytes += sum(parts[x][0].values.nbytes for x in left_to_vllm)

        # What vLLM is about to repack can be compared with the version only now.
        wrong = self._differing(self._expected.keys() - patched)
        self._finish()
        if wrong:
            raise MismatchError(
                f"After a load, the device holds other values than were written to {_some(wrong)}."
            )
        return self._differing(self._patchable)

    def _write(self, destination: torch.Tensor, part: Part, *, may_patch: bool) -> int:
        """Returns the digest that the destination should now have."""
        needs_converting = part.values.dtype != destination.dtype
        if needs_converting or not may_patch or part.patch is None:
            values = part.values.to(destination.dtype)
            destination.copy_(values.view(destination.shape))
            self.written_bytes += values.nbytes
            return digests([values])[0] if needs_converting else part.digest
        indices, words = part.patch
        if indices.numel():
            device = destination.device
            destination.view(-1).view(words.dtype)[indices.to(device)] = words.to(device)
            self.written_bytes += words.nbytes
        return part.digest

    def _finish(self) -> None:
        """Lets vLLM repack what was loaded. Only then may the model run."""
        reload.finish_reload(self._model, self._config.model_config, self._device)
        # vLLM runs this step, in which CPU kernels repack their experts, only on a first load.
        for module in self._model.modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, UnquantizedFusedMoEMethod) and method.moe_kernel is not None:
                method.moe_kernel.fused_experts.process_weights_after_loading(module)

    def _rehearse(self) -> None:
        """Reloads the checkpoint as an update would, and compares the parameters with before."""
        before = self._digest_parameters(self._parameters())
        changed = self._reload_checkpoint(before, with_plan=True)
        if self._plan is not None and (changed or not self._plan_is_live()):
            logger.warning("vLLM's own loaders will load whole tensors, since its plan is wrong.")
            changed = self._reload_checkpoint(before, with_plan=False)
        if changed:
            raise MismatchError(
                f"The jaxrefit backend cannot update this model. Reloading its own checkpoint "
                f"gave other bits in {_some(changed)}, so an update would too. Try another "
                "VLLM_RELOAD_MODE, or other kernels for those layers."
            )
        self._processed = self._digest_processed()

    def _reload_checkpoint(self, before: dict[str, int], *, with_plan: bool) -> set[str]:
        """Returns the parameters that no longer have the digests ``before``."""
        # A matrix that a reload passes over would look right, so each gets a wrong first element.
        for parameter in self._model.parameters():
            if hasattr(parameter, "weight_loader") and parameter.ndim > 1 and parameter.numel():
                first = parameter.data.as_strided((1,), (1,))
                first.view(torch.uint8).bitwise_not_()

        reload.start_reload(self._model)
        self._plan = None
        if with_plan:
            try:
                self._plan = reload.plan_loads(self._model, self.tensors.values())
            except RuntimeError as error:
                logger.warning("vLLM's own loaders will load whole tensors, because: %s", error)
        self._load_from_checkpoint(self.tensors)
        self._at_start = self._digest_destinations(filter(self._destinations, self.tensors))
        self._expected = dict(self._at_start)
        self._finish()

        plain = set(filter(self._is_plain, self._at_start))
        self._patchable = plain - self._differing(plain)
        after = self._digest_parameters(self._parameters())
        return {name for name, _ in before.items() ^ after.items()}

    def _plan_is_live(self) -> bool:
        """False if finishing moved a parameter out of the memory that the plan writes to."""
        live = {x.untyped_storage().data_ptr() for _, x in loadable_tensors(self._model)}
        for name in self.tensors:
            for _, destination in self._destinations(name):
                if destination.untyped_storage().data_ptr() not in live:
                    return False
        return True

    def _is_plain(self, name: str) -> bool:
        """Whether a tensor goes into contiguous memory that a reload does not clear."""
        for path in self._parameters_of(name):
            module, _, attribute = path.rpartition(".")
            tensor = getattr(self._model.get_submodule(module), attribute, None)
            if tensor is None or getattr(tensor, "fill_on_reload", False):
                return False
        return all(x.is_contiguous() for _, x in self._destinations(name))

    def _destinations(self, name: str) -> list[tuple[Box, torch.Tensor]]:
        return (self._plan and self._plan.get_dest(name)) or []

    def _parameters_of(self, name: str) -> list[str]:
        """The parameters that a tensor is copied straight into."""
        writes = (self._plan and self._plan.entries[name].writes) or ()
        return [f"{write.module}.{write.tensor}".removeprefix(".") for write in writes]

    def _mark_loaded(self, parameters: Iterable[str]) -> None:
        """vLLM expects the names that the parameters had before LoRA wrapped their layers."""
        for path in parameters:
            mark_loaded(self._model, path.replace(".base_layer.", "."))

    def _load_from_checkpoint(self, names: Collection[str]) -> None:
        names = {name for name in names if self.boxes(name)}
        if not names:
            return
        tensors = (pair for pair in self.checkpoint() if pair[0] in names)
        if self._plan is None:
            self._mark_loaded(self._model.load_weights(tensors) or ())
            return
        reload.load_planned(self._model, self._plan, tensors)
        for name in names:
            self._mark_loaded(self._parameters_of(name))

    def _parameters(self) -> dict[str, torch.Tensor]:
        return {name: parameter.data for name, parameter in self._model.named_parameters()}

    def _differing(self, names: Iterable[str]) -> set[str]:
        """Those of the tensors whose destinations do not hold what was last written to them."""
        found = self._digest_destinations(names)
        return {name for name in found if found[name] != self._expected[name]}

    def _digest_destinations(self, names: Iterable[str]) -> dict[str, list[int]]:
        destinations = {name: self._destinations(name) for name in names}
        found = iter(digests([x for some in destinations.values() for _, x in some]))
        return {name: [next(found) for _ in some] for name, some in destinations.items()}

    def _digest_processed(self) -> dict[str, int]:
        """The digests of the parameters that patchable tensors do not account for."""
        accounted_for: set[str] = set()
        for name in self._patchable:
            accounted_for.update(self._parameters_of(name))
        for name in self.tensors.keys() - self._patchable:
            accounted_for.difference_update(self._parameters_of(name))
        parameters = self._parameters()
        return self._digest_parameters(
            {x: parameters[x] for x in parameters.keys() - accounted_for}
        )

    @staticmethod
    def _digest_parameters(parameters: dict[str, torch.Tensor]) -> dict[str, int]:
        return dict(zip(parameters, digests(list(parameters.values())), strict=True))


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"

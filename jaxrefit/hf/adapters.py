"""A version that holds adapters alone, as the directory that PEFT and vLLM load."""

import collections
import json
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxrefit.core.errors import InputError, MismatchError
from jaxrefit.files import safetensors_io
from jaxrefit.files.access import Location, move, write_atomically

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."

# A factor's name is its module's, and then PEFT's suffix or jaxrefit's.
_FACTOR = re.compile(r"(.+?)\.(?:lora_([AB])\.weight|lora\.lora_([ab]))")
_ANY_ADAPTER = re.compile(r"(^|[._])lora[._]")
_ADVICE = "jr.save_peft_adapter writes any adapter from the model itself."


class PeftAdapter(NamedTuple):
    """The contents of a PEFT directory, and the names of the modules that it adapts."""

    tensors: dict[str, np.ndarray]
    config: dict[str, object]
    modules: list[str]


def are_adapters(names: Iterable[str]) -> bool:
    """Whether these are the dotted names of adapters, and of nothing else."""
    return all(_ANY_ADAPTER.search(name) for name in names)


def from_version(
    tensors: Mapping[str, np.ndarray], scales: Mapping[str, float], lora_alpha: float | None
) -> PeftAdapter:
    """Converts the adapters of linear layers.

    Args:
        tensors: For each module, ``lora_A.weight`` and ``lora_B.weight`` as PEFT has them, or
            ``lora.lora_a`` and ``lora.lora_b`` as jaxrefit has them, which are their transposes.
        scales: Those that the version records: the usual one under ``"*"``, and any other under
            the path of its ``lora_b``.
        lora_alpha: For a version that records none. The scale is then ``lora_alpha / rank``.
    """
    factors = _factors(tensors)
    ranks = {module: len(pair["A"]) for module, pair in factors.items()}
    alphas = _alphas(ranks, scales, lora_alpha)
    rank, rank_pattern = _usual_and_others(ranks)
    alpha, alpha_pattern = _usual_and_others(alphas)
    config: dict[str, object] = {
        "peft_type": "LORA",
        "base_model_name_or_path": None,
        "bias": "none",
        "target_modules": sorted(factors),
        "r": rank,
        "rank_pattern": rank_pattern,
        "lora_alpha": alpha,
        "alpha_pattern": alpha_pattern,
    }
    named = {}
    for module, pair in factors.items():
        for letter, factor in pair.items():
            named[f"{PREFIX}{module}.lora_{letter}.weight"] = np.ascontiguousarray(factor)
    return PeftAdapter(named, config, sorted(factors))


def write(directory: Location, adapter: PeftAdapter) -> None:
    """Each file appears whole, and the config last."""
    directory.mkdir(parents=True, exist_ok=True)
    draft = directory / f".{uuid.uuid4().hex}.{WEIGHTS}"
    try:
        safetensors_io.write(draft, adapter.tensors, {"format": "pt"})
        move(draft, directory / WEIGHTS)
    finally:
        draft.unlink(missing_ok=True)
    write_atomically(directory / CONFIG, (json.dumps(adapter.config, indent=2) + "\n").encode())


def _factors(tensors: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    """Each module's ``A`` of ``[rank, inputs]`` and ``B`` of ``[outputs, rank]``."""
    factors: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        match = _FACTOR.fullmatch(name.removeprefix(PREFIX))
        if match is None:
            raise MismatchError(
                f"{name}: expected only names that end in lora_A.weight and lora_B.weight, or in "
                f"lora.lora_a and lora.lora_b, as export.adapters() gives for LoRA. {_ADVICE}"
            )
        module, pefts_letter, our_letter = match.groups()
        if tensor.ndim != 2:
            raise MismatchError(
                f"{name}: expected a matrix, found the shape {tensor.shape}. Give each layer a "
                "matrix of its own with export.unstack and export.reshape."
            )
        if "embed" in module.rpartition(".")[2]:
            raise MismatchError(
                f"{name}: a store does not say whether a tied head shares an embedding's adapter, "
                f"which PEFT must know. {_ADVICE}"
            )
        if pefts_letter:
            factors[module][pefts_letter] = tensor
        else:
            factors[module][our_letter.upper()] = tensor.T
    for module, pair in factors.items():
        if len(pair) < 2 or pair["A"].shape[0] != pair["B"].shape[1]:
            shapes = {letter: factor.shape for letter, factor in pair.items()}
            raise MismatchError(
                f"{module}: expected an A of [rank, inputs] and a B of [outputs, rank], found "
                f"{shapes}. Transpose the factors that have PEFT's names, and no others."
            )
    return factors


def _alphas(
    ranks: dict[str, int], scales: Mapping[str, float], lora_alpha: float | None
) -> dict[str, float]:
    if not scales:
        if lora_alpha is None:
            raise InputError(
                "The store does not record its adapters' scale, since they were published as "
                "plain arrays. Give the trainer's alpha with --lora-alpha."
            )
        return dict.fromkeys(ranks, lora_alpha)
    if lora_alpha is not None:
        raise InputError("--lora-alpha: the store records its adapters' scale. Leave it out.")
    alphas = {module: scales["*"] * rank for module, rank in ranks.items()}
    for path, scale in scales.items():
        module = path.removesuffix(".lora.lora_b")
        if module in ranks:
            alphas[module] = scale * ranks[module]
        elif path != "*":
            raise MismatchError(
                f"{path} has a scale of its own, and was renamed, so its tensors cannot be found. "
                f"Give all the adapters one scale. {_ADVICE}"
            )
    return alphas


def _usual_and_others(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """The commonest value, and PEFT's patterns for the modules that have another."""
    ((usual, _),) = collections.Counter(values.values()).most_common(1)
    return usual, {f"^{re.escape(name)}": x for name, x in values.items() if x != usual}

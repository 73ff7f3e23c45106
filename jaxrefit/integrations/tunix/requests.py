"""Turns Tunix's ``RolloutConfig`` into a request to vLLM, and refuses what would be lost."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import jaxrefit as jr

# The fields of a request that a user may set. vLLM ignores one that it does not know.
_EXTRA_FIELDS = (
    "allowed_token_ids",
    "bad_words",
    "frequency_penalty",
    "include_stop_str_in_output",
    "logit_bias",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "repetition_penalty",
    "skip_special_tokens",
    "stop",
    "stop_token_ids",
)


def request_for(config: Any, eos_id: int, extra: Mapping[str, Any]) -> dict[str, Any]:
    """A request without its prompt and seed. ``extra`` has the keywords of ``generate``."""
    _refuse_unsupported(config)
    extra = {**config.rollout_vllm_sampling_kwargs, **extra}
    for name in extra:
        if name not in _EXTRA_FIELDS:
            raise jr.InputError(
                f"rollout_vllm_sampling_kwargs: expected some of {list(_EXTRA_FIELDS)}, found "
                f"{name!r}. Set the length, temperature, top_p, top_k and seed in RolloutConfig."
            )
    try:
        json.dumps(extra, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise jr.InputError(f"rollout_vllm_sampling_kwargs: expected JSON, but: {error}.") from None

    stop_tokens = {eos_id, *(config.eos_tokens or []), *(extra.get("stop_token_ids") or [])}
    return {
        # vLLM would fill in what is missing from the checkpoint's generation_config.json.
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        **extra,
        "max_tokens": int(config.max_tokens_to_generate),
        "temperature": float(config.temperature),
        "top_p": float(config.top_p or 1),
        "top_k": max(int(config.top_k or 0), 0),
        "ignore_eos": True,  # The trainer's tokenizer decides what ends a sample.
        "stop_token_ids": sorted(int(token) for token in stop_tokens),
        "logprobs": 0 if config.return_logprobs else None,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }


def seed_of_sample(seed: int | jax.Array, step: int, number: int) -> int:
    """With one seed for all, a prompt's samples would be equal, and GRPO would learn nothing."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    words = [int(word) % 2**64 for word in np.ravel(seed)]
    return int(np.random.default_rng([*words, step, number]).integers(2**63))


def _refuse_unsupported(config: Any) -> None:
    if config.beam_size is not None:
        raise jr.InputError(
            "beam_size: expected None, since vLLM's beam search does not say which weights it used."
        )
    if config.return_logits:
        raise jr.InputError(
            "return_logits: expected False, since a vLLM server returns none. Set return_logprobs."
        )
    if config.num_logprobs > 1:
        raise jr.InputError(
            f"num_logprobs: expected 1, found {config.num_logprobs}. Tunix's RLCluster.generate "
            "drops the log-probabilities of the other tokens."
        )

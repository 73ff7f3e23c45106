"""Checks that a vLLM server would sample what a trainer asks for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

import jaxrefit as jr
from jaxrefit.integrations.tunix.sampling import complete
from jaxrefit.integrations.vllm.routes import Routes

_TRIAL_TOKENS = 16

# Some settings of a Hugging Face config, with their names in Tunix's.
_SETTINGS = {
    "rope_theta": "rope_theta",
    "rms_norm_eps": "norm_eps",
    "num_attention_heads": "num_heads",
    "num_experts_per_tok": "num_experts_per_tok",
}


class _ModelConfig(msgspec.Struct):
    max_model_len: int
    logprobs_mode: str
    skip_tokenizer_init: bool


class _VllmConfig(msgspec.Struct):
    model_config: _ModelConfig


class _Info(msgspec.Struct):
    vllm_config: _VllmConfig


def check_server(
    routes: Routes,
    is_paused: bool,
    *,
    model_config: Any,
    tokenizer: Any,
    requests: Sequence[tuple[int, Mapping[str, Any]]],
) -> None:
    """Raises ``InputError`` or ``MismatchError`` if it would not. Its first update checks the rest.

    Args:
        is_paused: A trainer that was killed may have left it so, and then it answers no request.
        model_config: The actor's.
        requests: For each mode, the longest prompt, and the request without a prompt.
    """
    try:
        info = msgspec.convert(routes.call("/server_info?config_format=json"), _Info)
    except msgspec.ValidationError as error:
        raise jr.InputError(f"{routes.address} is not vLLM 0.36 or later: {error}.") from None
    server = info.vllm_config.model_config

    _check_settings(routes, model_config)
    vocabulary = getattr(model_config, "vocab_size", None) or getattr(model_config, "num_embed", 0)
    if vocabulary and not server.skip_tokenizer_init:
        _check_tokenizer(routes, tokenizer, vocabulary)
    for longest_prompt, request in requests:
        length = longest_prompt + request["max_tokens"]
        if length > server.max_model_len:
            raise jr.InputError(
                f"{routes.address}: expected room for {length} tokens, which is max_prompt_length "
                f"plus max_tokens_to_generate, found {server.max_model_len}. Start it with "
                f"--max-model-len {length}."
            )
        if request["logprobs"] is not None and server.logprobs_mode != "processed_logprobs":
            raise jr.InputError(
                f"{routes.address}: expected the log-probabilities that it samples from, after the "
                f"temperature, found {server.logprobs_mode}. Start it with --logprobs-mode "
                "processed_logprobs."
            )
        if not is_paused:  # vLLM judges the other options itself.
            shortest = max(request.get("min_tokens", 0), 1)
            complete(routes, {**request, "prompt": [0], "max_tokens": shortest, "logprobs": None})


def _check_settings(routes: Routes, model_config: Any) -> None:
    """Two models may have tensors of the same shapes, and compute other logits from them."""
    theirs = routes.tell_ranks("model_settings")["results"][0]
    for name, tunix_name in _SETTINGS.items():
        expected = getattr(model_config, tunix_name, None)
        found = theirs[name]
        if expected is not None and found is not None and not math.isclose(expected, found):
            raise jr.MismatchError(
                f"{routes.address} has another model: expected the actor's {name} of {expected}, "
                f"found {found}. Start it from the actor's checkpoint, or correct the actor's "
                "ModelConfig."
            )


def _check_tokenizer(routes: Routes, tokenizer: Any, vocabulary: int) -> None:
    # Both ends of a vocabulary hold bytes, special tokens and padding.
    trial = np.linspace(vocabulary // 4, vocabulary * 3 // 4, _TRIAL_TOKENS, dtype=int)
    text = tokenizer.decode(trial.tolist())
    added = (tokenizer.bos_id(), tokenizer.eos_id())
    answer = routes.call("/tokenize", {"prompt": text})
    ours = [token for token in tokenizer.encode(text) if token not in added]
    theirs = [token for token in answer["tokens"] if token not in added]
    if ours != theirs:
        raise jr.MismatchError(
            f"{routes.address} has another tokenizer: for {text!r:.80}, expected the tokens "
            f"{ours[:8]}, found {theirs[:8]}. Start it from the actor's checkpoint."
        )

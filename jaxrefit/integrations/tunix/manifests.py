"""The Hugging Face names of Gemma 4 and Qwen3.5, from the manifests that Tunix loads them by."""

import functools
import importlib
import re
from collections.abc import Mapping
from typing import Any

import jax
from flax import traverse_util

import jaxrefit as jr
from jaxrefit.integrations.hf_names import check_leaves

_LOADERS = {"gemma4": "params_safetensors", "qwen3p5": "params"}

# The axes of the decoder's matrices, as in a `Row`. A manifest does not say which are inputs.
_AXES = {
    r"layers\.\d+\.(mlp\.\w+|linear_attn\.\w*proj\w*)\.kernel": "io",
    r"layers\.\d+\.attn\.[qkv]_proj\.w": "ioo",
    r"layers\.\d+\.attn\.(o_proj|attn_vec_einsum)\.w": "iio",
    r"layers\.\d+\.attn\.[qk]_einsum\.w": "oio",
    r"layers\.\d+\.attn\.kv_einsum\.w": "ooio",
    r"(layers\.\d+\.per_layer_\w+|embedder\.per_layer_model_projection|lm_head)\.w": "io",
}


class Manifest:
    """Renames the weights of one model.

    Attributes:
        axes: For each leaf that an adapter may be added into, which axes are inputs and outputs.
    """

    def __init__(self, config: Any, family: str, variant: Any) -> None:
        loader = importlib.import_module(f"tunix.models.{family}.{_LOADERS[family]}")
        if variant is None:
            towers = [getattr(config, name, None) for name in ("vision_encoder", "audio_encoder")]
            variant = loader.HfVariant["CONDITIONAL_GENERATION" if any(towers) else "CAUSAL_LM"]
        try:
            self._manifest = loader.build_to_hf_manifest(config, variant)
        except (ValueError, NotImplementedError) as error:
            raise jr.InputError(f"to_hf: Tunix has no names for this {family}. {error}") from None
        self._rename = functools.partial(loader.to_hf_impl, self._manifest)
        self._leaves = [name for rule in self._manifest["rules"] for name in rule["source_keys"]]
        self.axes = {}
        for name in [*self._leaves, *self._manifest["dropped_keys"]]:
            for pattern, axes in _AXES.items():
                if re.fullmatch(pattern, name):
                    self.axes[name] = axes

    def to_tensors(self, leaves: Mapping[str, Any], model: str) -> dict[str, Any]:
        """Nested dicts of the tensors. ``model`` says which model this is, for errors."""
        # A layer that shares another's keys and values still has weights for them, and uses none.
        unused = self._manifest["dropped_keys"]
        used = {name: leaf for name, leaf in leaves.items() if name not in unused}
        check_leaves(used, self._leaves, model)
        is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in used.values())
        try:
            tensors = jax.eval_shape(self._rename, used) if is_abstract else self._rename(used)
        except ValueError as error:
            raise jr.MismatchError(f"to_hf: the shapes are not those of {model}. {error}") from None
        return traverse_util.unflatten_dict(tensors, sep=".")

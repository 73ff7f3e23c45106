"""From a trainer's weights to a server's: transforms for ``export=``, and outside formats."""

from jaxrefit.export.formats.feed import Feed, FeedReport
from jaxrefit.export.formats.hf import save_version
from jaxrefit.export.mapping import apply, cast, chain, conform, rename, tie
from jaxrefit.export.quantized import fp8_blocks, quantize_like
from jaxrefit.export.shapes import fuse, pad, repeat, reshape, split, stack, transpose, unstack
from jaxrefit.export.surgeries import adapters, dequantize, fold_lora, quantize

__all__ = [
    "Feed",
    "FeedReport",
    "adapters",
    "apply",
    "cast",
    "chain",
    "conform",
    "dequantize",
    "fold_lora",
    "fp8_blocks",
    "fuse",
    "pad",
    "quantize",
    "quantize_like",
    "rename",
    "repeat",
    "reshape",
    "save_version",
    "split",
    "stack",
    "tie",
    "transpose",
    "unstack",
]

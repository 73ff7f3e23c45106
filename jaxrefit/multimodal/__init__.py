"""Image and video prompts for rollouts, with the public names of NeMo RL's generation helpers."""

from jaxrefit.multimodal.batch import (
    PackedTensor,
    concat_batches,
    pack_batch,
    sample_vision_tensors,
    slice_batch,
)
from jaxrefit.multimodal.config import ImageProcessingConfig, VideoProcessingConfig
from jaxrefit.multimodal.grids import patch_grid
from jaxrefit.multimodal.nemo_helpers import (
    log_device_memory,
    log_gpu_memory,
    resolve_dtype,
    resolve_torch_dtype,
)
from jaxrefit.multimodal.patches import Patches, patchify, preprocess_images, preprocess_videos
from jaxrefit.multimodal.pixels import Pixels, prepare_images, prepare_videos
from jaxrefit.multimodal.processors import (
    build_image_preprocessing_config,
    build_video_preprocessing_config,
)
from jaxrefit.multimodal.prompts import (
    PlaceholderError,
    build_prompt_and_multimodal_data,
    check_placeholders,
    expand_placeholders,
)

__all__ = [
    "ImageProcessingConfig",
    "PackedTensor",
    "Patches",
    "Pixels",
    "PlaceholderError",
    "VideoProcessingConfig",
    "build_image_preprocessing_config",
    "build_prompt_and_multimodal_data",
    "build_video_preprocessing_config",
    "check_placeholders",
    "concat_batches",
    "expand_placeholders",
    "log_device_memory",
    "log_gpu_memory",
    "pack_batch",
    "patch_grid",
    "patchify",
    "prepare_images",
    "prepare_videos",
    "preprocess_images",
    "preprocess_videos",
    "resolve_dtype",
    "resolve_torch_dtype",
    "sample_vision_tensors",
    "slice_batch",
]

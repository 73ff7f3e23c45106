"""Images, videos, processor settings and a slow reference that the multimodal tests share."""

import io
import json

import av
import numpy as np
from PIL import Image

from jaxrefit import multimodal as mm

GRID = mm.ImageProcessingConfig(
    4, dynamic_resolution=True, spatial_merge_size=2, pixel_mean=0.5, pixel_std=0.25
)
VIDEO = mm.VideoProcessingConfig(GRID, num_frames=4, temporal_patch_size=2)
RAW = mm.ImageProcessingConfig(1, dynamic_resolution=True, dynamic_resolution_max_patches=4096)
QWEN = {"image_processor_type": "Qwen2VLImageProcessor"}
QWEN3 = QWEN | {
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
}
QWEN3_VIDEO = {
    "video_processor_type": "Qwen3VLVideoProcessor",
    "size": {"shortest_edge": 4096, "longest_edge": 25165824},
}
GEMMA4 = {"image_processor_type": "Gemma4ImageProcessor", "image_seq_length": 280}
SMOLVLM = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 2048},
    "max_image_size": {"longest_edge": 512},
}
SMOLVLM_MODEL = {"scale_factor": 4, "vision_config": {"patch_size": 16}}


def saved(directory, **files):
    """A model's directory, with a JSON file for each keyword."""
    for name, settings in files.items():
        (directory / f"{name}.json").write_text(json.dumps(settings))
    return directory


def rgb(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, format, **options
    )
    return file.getvalue()


def decoded(source, config=RAW, **options):
    """``[H, W, 3]`` uint8. With patches of one pixel, nothing is resized."""
    return (
        mm.prepare_images(source, config, normalize=False, **options)
        .pixel_values[0]
        .transpose(1, 2, 0)
    )


def movie(frames, format="mp4", size=(24, 32), rotation=0, **options):
    """Frame i is grey level 2i, with a white top left corner."""
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=options) as container:
        stream = container.add_stream("png" if format == "mov" else "mpeg4", rate=25)
        codec = stream.codec_context
        codec.height, codec.width = size
        codec.pix_fmt = "rgb24" if format == "mov" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(frames):
            pixels = np.full((*size, 3), 2 * index, np.uint8)
            pixels[:8, :8] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def reference_patches(pixels, patch):
    """``[3, H, W]`` as row-major patches, one slice at a time."""
    rows, cols = pixels.shape[1] // patch, pixels.shape[2] // patch
    corners = [(row * patch, col * patch) for row in range(rows) for col in range(cols)]
    return np.array([pixels[:, y : y + patch, x : x + patch].ravel() for y, x in corners])

"""A video takes the size that the model's video processor gives it, or is refused."""

import numpy as np
import pytest
from PIL import Image

import jaxrefit as jr
from jaxrefit import multimodal as mm
from jaxrefit.multimodal.resize import plan_frames
from tests.multimodal.media import GEMMA4, QWEN, QWEN3, QWEN3_VIDEO, movie, rgb, saved

build = mm.build_image_preprocessing_config
QWEN2_VIDEO = {"video_processor_type": "Qwen2VLVideoProcessor"}
GEMMA4_VIDEO = {"video_processor_type": "Gemma4VideoProcessor"}
CAPPED = {"cap_pixels_per_frame": True}


def video_config(image_config, frames=4, **generation):
    generation["video_num_frames"] = frames
    return mm.build_video_preprocessing_config(image_config, generation)


def size_of_720p(image_config, frames, **generation):
    config = video_config(image_config, frames, **generation)
    return plan_frames(720, 1280, frames, config).steps[0]


@pytest.mark.parametrize(
    ("image", "video", "frames", "size"),
    [
        (QWEN3, QWEN3_VIDEO, 4, (704, 1280)),
        (QWEN3, QWEN3_VIDEO, 64, (448, 832)),
        (QWEN3, QWEN3_VIDEO | CAPPED, 4, (640, 1152)),
        (QWEN, QWEN2_VIDEO, 4, (560, 1008)),
        (QWEN, QWEN2_VIDEO | CAPPED, 768, (336, 644)),
        (GEMMA4, GEMMA4_VIDEO, 4, (288, 528)),
    ],
)
def test_frames_follow_the_video_settings_in_either_file(tmp_path, image, video, frames, size):
    saved(tmp_path, preprocessor_config=image, video_preprocessor_config=video)
    assert size_of_720p(build(tmp_path), frames) == size
    assert size_of_720p(build(tmp_path / "preprocessor_config.json"), frames) == size
    whole = {"image_processor": image, "video_processor": video}
    saved(tmp_path, processor_config=whole, video_preprocessor_config={})
    assert size_of_720p(build(tmp_path), frames) == size


def test_a_frame_is_resized_across_and_then_down_as_torchvision_does():
    frame = rgb(201, 274)  # Pillow would shrink its height first.
    found = mm.prepare_videos([[frame] * 2], video_config(build(QWEN)), normalize=False)
    expected = Image.fromarray(frame).resize((280, 201)).resize((280, 196))
    np.testing.assert_array_equal(found.pixel_values[0].transpose(1, 2, 0), expected)


def test_an_omni_model_has_its_own_budget_whatever_the_files_state():
    settings = QWEN | {"max_pixels": 12845056, "processor_class": "Qwen2_5OmniProcessor"}
    assert size_of_720p(build(settings), 4) == (560, 1008)


def test_a_target_replaces_the_budget_and_a_limit_on_images_only_lowers_it():
    whole = {"image_processor": QWEN3, "video_processor": QWEN3_VIDEO}
    assert size_of_720p(build(whole), 64, video_target_num_patches=4000) == (704, 1280)
    assert size_of_720p(build(whole, dynamic_resolution_max_patches=4000), 64) == (448, 832)
    assert size_of_720p(build(whole, dynamic_resolution_max_patches=64), 64) == (96, 160)


@pytest.mark.parametrize("format", ["mp4", "matroska"])  # The second states no frame count.
def test_the_budget_goes_by_the_frames_that_a_file_really_has(format):
    video = QWEN3_VIDEO | {"size": {"shortest_edge": 4096, "longest_edge": 6 * 64 * 96}}
    config = video_config(build({"image_processor": QWEN3, "video_processor": video}), 64)
    pixels = mm.prepare_videos(movie(6, format, size=(128, 192)), config)
    assert (pixels.imgs_sizes.tolist(), pixels.num_tokens) == ([[64, 96]] * 6, (18,))
    assert mm.prepare_images(rgb(256, 384), config).imgs_sizes.tolist() == [[256, 384]]


@pytest.mark.parametrize(
    ("image", "video", "message"),
    [
        (QWEN3, None, "the video processor's settings"),
        (QWEN | {"processor_class": "Qwen3VLProcessor"}, None, "the video processor's settings"),
        (GEMMA4, None, "the video processor's settings"),
        (QWEN, {"video_processor_type": "Glm4vVideoProcessor"}, "found Glm4vVideoProcessor"),
        (QWEN, GEMMA4_VIDEO, "found Gemma4VideoProcessor beside the family 'qwen2_vl'"),
        (QWEN3, QWEN3_VIDEO | {"do_resize": False}, "do_resize"),
        (QWEN3, QWEN3_VIDEO | {"patch_size": 14}, "patch_size: expected the image processor's 16"),
        (QWEN3, QWEN3_VIDEO | {"image_mean": 0.4}, "image_mean"),
        (QWEN3, QWEN3_VIDEO | {"resample": 2}, "resample"),
        (QWEN3, QWEN3_VIDEO | {"size": {"height": 64, "width": 64}}, "size"),
    ],
)
def test_video_settings_that_cannot_be_followed_stop_only_videos(image, video, message):
    config = video_config(build({"image_processor": image, "video_processor": video}))
    assert mm.prepare_images(rgb(40, 60), config).num_tokens[0] > 0
    with pytest.raises(jr.RefitError, match=f"cannot size videos: .*{message}"):
        mm.prepare_videos(np.zeros((4, 40, 60, 3), np.uint8), config)


def test_a_video_processor_alone_gives_a_config_for_videos():
    video = QWEN3 | QWEN3_VIDEO | {"image_mean": 0.4}
    config = build(video, family="qwen2_vl")
    assert (size_of_720p(config, 64), config.pixel_mean) == ((448, 832), (0.4,) * 3)

"""Against transformers' own processors. Only configs and tokenizers are downloaded."""

import dataclasses
import io

import numpy as np
import pytest
from PIL import Image

from jaxrefit import multimodal as mm
from tests.multimodal.media import (
    GEMMA4,
    GRID,
    QWEN,
    QWEN3,
    QWEN3_VIDEO,
    encoded,
    reference_patches,
    rgb,
    saved,
)

pytestmark = pytest.mark.oracle

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS = ["google/vit-base-patch16-224", "facebook/dinov2-small", SMOLVLM]
SIZES = [(100, 150), (1, 1), (640, 427), (224, 224), (16, 4096), (1203, 2500)]
FUZZ = [(1, 1), (2, 190), *np.random.default_rng(0).integers(2, 300, (80, 2)).tolist()]


def from_hub(model, backend="pil"):
    """The processor, and the config that its files and the objects themselves both give."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoConfig
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(model, backend=backend)
    config = mm.build_image_preprocessing_config(
        hf_hub_download(model, "preprocessor_config.json"),
        model_config=hf_hub_download(model, "config.json"),
    )
    model_config = AutoConfig.from_pretrained(model)
    assert mm.build_image_preprocessing_config(processor, model_config=model_config) == config
    return processor, config


def pixel_values(processor, image):
    values = np.asarray(processor(image, return_tensors="np")["pixel_values"])
    return values[0] if values.ndim == 5 else values


def assert_same_pixels(processor, config, image):
    expected = pixel_values(processor, image)
    patches = mm.preprocess_images(image, config)
    if expected.ndim == 4:
        found = mm.prepare_images(image, config).pixel_values
        np.testing.assert_array_equal(found, expected, strict=True)
        expected = np.concatenate([reference_patches(tile, config.patch_dim) for tile in expected])
    np.testing.assert_array_equal(patches.imgs[0], expected, strict=True)
    assert patches.num_tokens == (len(expected) // config.spatial_merge_size**2,)


@pytest.mark.parametrize("model", MODELS)
def test_pixels_of_published_processors_are_exact(model):
    processor, config = from_hub(model)
    for size in SIZES:
        assert_same_pixels(processor, config, Image.fromarray(rgb(*size)))


@pytest.mark.parametrize("model", MODELS)
def test_the_torchvision_backend_is_within_two_grey_levels(model):
    pytest.importorskip("torchvision")
    processor, config = from_hub(model, "torchvision")
    for size in SIZES:
        image = Image.fromarray(rgb(*size))
        error = mm.prepare_images(image, config).pixel_values - pixel_values(processor, image)
        levels = np.abs(error) * 255 * np.reshape(config.pixel_std, (3, 1, 1))
        assert levels.max() < 2.01


@pytest.mark.parametrize("model", MODELS[:2])
def test_an_encoder_sees_as_many_patches(model):
    import torch
    from transformers import AutoConfig, AutoModel

    _, config = from_hub(model)
    encoder = AutoModel.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    embed, image = encoder.embeddings.patch_embeddings, rgb(100, 150)
    with torch.no_grad():
        expected = embed(torch.from_numpy(mm.prepare_images(image, config).pixel_values)).numpy()
    weight, bias = (p.detach().numpy() for p in embed.projection.parameters())
    patches = mm.preprocess_images(image, config)
    assert patches.num_tokens == expected.shape[1:2]
    np.testing.assert_allclose(
        patches.imgs @ weight.reshape(len(bias), -1).T + bias, expected, atol=1e-4
    )


def test_smolvlms_own_prompts_have_our_counts():
    from transformers import AutoTokenizer, Idefics3Processor

    images, config = from_hub(SMOLVLM)
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(SMOLVLM), image_seq_len=64)
    check = {"image_token_id": processor.image_token_id, "config": config}
    for sizes, total in [([(100, 150)], 832), ([(640, 100), (300, 300)], 320 + 1088)]:
        sources = [Image.fromarray(rgb(*size)) for size in sizes]
        (ids,) = processor(text="<image>" * len(sizes) + "What?", images=sources)["input_ids"]
        pixels = mm.prepare_images(sources, config, normalize=False)
        assert sum(pixels.num_tokens) == list(ids).count(49190) == total
        mm.check_placeholders(mm.pack_batch([ids], [pixels]), **check)
        with pytest.raises(mm.PlaceholderError, match="Truncation"):
            mm.check_placeholders(mm.pack_batch([ids[:500]], [pixels]), **check)


TILES = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 48}, "do_normalize": False}),
        ("ViT", {"size": 32, "do_rescale": False, "resample": 0}),
        ("Siglip", {"size": {"height": 38, "width": 38}, "rescale_factor": 1 / 127.5}),
        ("Gemma3", {"size": {"height": 128, "width": 128}}),
        ("CLIP", {"size": 40, "crop_size": 32}),
        ("CLIP", {"size": {"height": 32, "width": 32}, "crop_size": 32}),
        ("CLIP", {"size": 32, "crop_size": 32, "default_to_square": True}),
        ("Bit", {"size": 25, "crop_size": {"height": 32, "width": 40}}),
        ("Idefics3", TILES),
        ("Idefics3", {**TILES, "size": {"longest_edge": 31}}),
        ("SmolVLM", {**TILES, "do_image_splitting": False}),
        ("Qwen2VL", {}),
        ("Qwen2VL", {"min_pixels": 5000, "max_pixels": 20_000, "patch_size": 8, "merge_size": 3}),
    ],
)
def test_each_family_is_exact_at_many_sizes(name, settings):
    import transformers

    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    model = {"patch_size": 8, "scale_factor": 2}
    config = mm.build_image_preprocessing_config(processor, model_config=model)
    for source in (
        processor.to_dict(),
        {"image_processor_type": f"{name}ImageProcessor", **settings},
    ):
        assert mm.build_image_preprocessing_config(source, model_config=model) == config
    for size in FUZZ:
        assert_same_pixels(processor, config, Image.fromarray(rgb(*size)))


@pytest.mark.parametrize(
    "name", ["ViT", "Siglip", "CLIP", "Bit", "Idefics3", "SmolVLM", "Qwen2VL", "Gemma4"]
)
def test_defaults_are_those_of_transformers(name):
    import transformers

    model = {"patch_size": 14, "scale_factor": 2}
    processor = getattr(transformers, f"{name}ImageProcessorPil")()
    sources = processor, {"image_processor_type": f"{name}ImageProcessorFast"}
    assert len({mm.build_image_preprocessing_config(s, model_config=model) for s in sources}) == 1


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "CMYK", "1"])
def test_image_modes_convert_as_in_transformers(mode):
    processor, config = from_hub(MODELS[1])
    image = Image.fromarray(np.dstack([rgb(40, 60), rgb(40, 60, 1)[..., 0]])).convert(mode)
    with Image.open(io.BytesIO(encoded(image, "TIFF" if mode == "CMYK" else "PNG"))) as image:
        assert_same_pixels(processor, config, image)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_soft_tokens": 70, "patch_size": 4, "pooling_kernel_size": 2, "resample": 2},
        {"max_soft_tokens": 140, "patch_size": 2, "do_normalize": True, "image_mean": [0, 1, 2]},
    ],
)
def test_gemma4_is_exact_at_many_sizes(settings):
    from transformers import Gemma4ImageProcessorPil

    processor = Gemma4ImageProcessorPil(**settings)
    config = mm.build_image_preprocessing_config(GEMMA4 | settings)
    for size in [*SIZES, (900, 2), *FUZZ]:
        image = Image.fromarray(rgb(*size))
        expected = processor(image, return_tensors="np")
        found = mm.preprocess_images(image, config)
        positions = expected["image_position_ids"][0]
        is_real = positions[:, 0] >= 0
        patches = expected["pixel_values"][0][is_real]
        np.testing.assert_array_equal(found.imgs[0], patches, strict=True)
        assert found.num_tokens == tuple(expected["num_soft_tokens_per_image"])
        rows, cols = found.imgs_sizes[0] // config.patch_dim
        assert positions[is_real].tolist() == [[x, y] for y in range(rows) for x in range(cols)]


SMALL_CLIP = {"size": {"shortest_edge": 16_000, "longest_edge": 150_000}}
QWEN2_VIDEO = {"video_processor_type": "Qwen2VLVideoProcessor"}
CAPPED = {"cap_pixels_per_frame": True}


@pytest.mark.parametrize(
    ("image", "video"),
    [
        (QWEN3, QWEN3_VIDEO),
        (QWEN3, {"video_processor_type": "Qwen3VLVideoProcessor", "max_pixels": 140_000}),
        (QWEN3, QWEN3_VIDEO | SMALL_CLIP),
        (QWEN3, QWEN3_VIDEO | SMALL_CLIP | CAPPED | {"max_video_tokens": 20}),
        (QWEN, None),
        (QWEN, QWEN2_VIDEO | {"min_pixels": 3136, "max_pixels": 20_000}),
        (QWEN, QWEN2_VIDEO | SMALL_CLIP | CAPPED | {"max_video_tokens": 100}),
        (GEMMA4, {"video_processor_type": "Gemma4VideoProcessor"}),
    ],
)
def test_a_directorys_videos_have_the_sizes_and_pixels_of_its_processor(tmp_path, image, video):
    pytest.importorskip("torchvision")
    from transformers import AutoVideoProcessor

    saved(tmp_path, preprocessor_config=image)
    if video is not None:
        saved(tmp_path, video_preprocessor_config=video)
    processor = AutoVideoProcessor.from_pretrained(tmp_path)
    config = mm.build_image_preprocessing_config(tmp_path)
    whole = {"image_processor": image, "video_processor": processor}
    assert mm.build_image_preprocessing_config(whole) == config
    for index, size in enumerate([(20, 45), (31, 29), *FUZZ[2:30]]):
        count = 2 + index % 6 * 2
        frames = np.stack([rgb(*size, seed) for seed in range(count)])
        expected = processor(
            frames, do_sample_frames=False, input_data_format="channels_last", return_tensors="pt"
        )
        patches = expected["pixel_values_videos"].flatten(end_dim=-2).numpy()
        found = mm.preprocess_videos(
            frames, mm.build_video_preprocessing_config(config, {"video_num_frames": count})
        )
        if "video_position_ids" in expected:
            patches = patches[expected["video_position_ids"][..., 0].flatten().numpy() >= 0]
        else:
            grid = expected["video_grid_thw"][0].tolist()
            assert grid == [count // 2, *found.imgs_sizes[0] // config.patch_dim]
        assert found.num_tokens == (len(patches) // config.spatial_merge_size**2,)
        assert found.imgs[0].shape == patches.shape
        assert np.abs(found.imgs[0] - patches).max() < 2.01 / 255 / min(config.pixel_std)


def test_a_whole_processor_gives_our_counts_after_it_is_saved(tmp_path):
    pytest.importorskip("torchvision")
    import transformers

    tokens = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        SMOLVLM, min_pixels=4096, max_pixels=20_000
    )
    tokenizer.add_tokens(tokens, special_tokens=True)
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**QWEN3),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**SMALL_CLIP),
    ).save_pretrained(tmp_path)
    processor = transformers.Qwen3VLProcessor.from_pretrained(tmp_path)
    config = mm.build_image_preprocessing_config(tmp_path)
    assert mm.build_image_preprocessing_config(processor) == config

    frames = np.stack([rgb(200, 300)] * 20)
    with pytest.warns(FutureWarning, match="max_pixels"):
        (ids,) = processor(
            text="<|image_pad|><|vision_start|><|video_pad|><|vision_end|>",
            images=frames[0],
            videos=frames,
            videos_kwargs={"num_frames": 6, "fps": None},
        )["input_ids"]
    video = mm.build_video_preprocessing_config(config, {"video_num_frames": 6})
    assert mm.prepare_images(frames[0], video).num_tokens == (ids.count(processor.image_token_id),)
    assert mm.prepare_videos(frames, video).num_tokens == (ids.count(processor.video_token_id),)


def test_nemotron_omni_is_the_grid_with_two_keywords():
    pytest.importorskip("torchvision")
    from transformers import NemotronH_Omni_Reasoning_V3ImageProcessor

    processor = NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=16, max_num_patches=128)
    config = mm.build_image_preprocessing_config(
        processor,
        dynamic_resolution_rounding_mode="round_plus_half",
        dynamic_resolution_resize_mode="torch_bicubic_antialias",
    )
    for size in [(48, 112), (100, 150), (640, 427)]:
        image = Image.fromarray(rgb(*size))
        expected = processor(image, return_tensors="np")["pixel_values"]
        found = mm.preprocess_images(image, config).imgs[0]
        np.testing.assert_allclose(found, expected.reshape(-1, 768), atol=1e-3)


def test_qwens_video_patches():
    pytest.importorskip("torchvision")
    from transformers import Qwen2VLVideoProcessor

    processor = Qwen2VLVideoProcessor(min_pixels=3136, cap_pixels_per_frame=False)
    image = mm.build_image_preprocessing_config(processor, family="qwen2_vl")
    frames = np.stack([rgb(100, 150, seed) for seed in range(4)])
    found = mm.preprocess_videos(
        frames, mm.build_video_preprocessing_config(image, {"video_num_frames": 4})
    )
    expected = processor(frames, return_tensors="np")["pixel_values_videos"]
    np.testing.assert_allclose(found.imgs[0], expected, atol=2.01 / 255 / min(image.pixel_std))


@pytest.mark.parametrize("size", [(30, 50), (200, 333)])
def test_float_resizing_is_torchs(size):
    import torch

    config = dataclasses.replace(GRID, dynamic_resolution_resize_mode="torch_bicubic_antialias")
    found = mm.prepare_images(rgb(*size), config).pixel_values
    pixels = torch.from_numpy(rgb(*size)).permute(2, 0, 1)[None].float()
    pixels = torch.nn.functional.interpolate(
        pixels, found.shape[2:], mode="bicubic", antialias=True
    )
    np.testing.assert_allclose((found * 0.25 + 0.5) * 255, pixels.numpy(), atol=0.01)
    assert mm.resolve_dtype(torch.bfloat16) == mm.resolve_dtype("bfloat16")


def test_idefics_caps_the_long_side():
    from transformers import Idefics3ImageProcessorPil

    processor = Idefics3ImageProcessorPil(size={"longest_edge": 4200})
    config = mm.build_image_preprocessing_config(processor, patch_dim=14, spatial_merge_size=2)
    for size in [(7, 100), (100, 9)]:
        assert_same_pixels(processor, config, Image.fromarray(rgb(*size)))

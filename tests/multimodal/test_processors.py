import json
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image

import jaxrefit as jr
from jaxrefit import multimodal as mm
from tests.multimodal.media import GEMMA4, GRID, QWEN, SMOLVLM, SMOLVLM_MODEL, decoded, rgb, saved

build = mm.build_image_preprocessing_config
build_video = mm.build_video_preprocessing_config

STATS = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
DYNAMIC = {"patch_size": 16, "min_num_patches": 4, "max_num_patches": 64, **STATS}
VIT = {"size": 224, **STATS}  # Old files name no class.
DINO = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 256},
    "crop_size": 224,
}
GEMMA = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}}


def resized(pixels, *sizes, resample):
    image = Image.fromarray(pixels)
    for size in sizes:
        image = image.resize(size[::-1], resample)
    return np.asarray(image)


def test_an_object_a_dict_a_file_and_a_directory_agree(tmp_path):
    model, path = {"patch_size": 14}, tmp_path / "preprocessor_config.json"
    expected = build(DINO, model_config=model)
    (tmp_path / "config.json").write_text(json.dumps(model))
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(json.dumps({**DINO, "crop_size": 224.0}), encoding=encoding)
        assert (
            build(str(path), model_config=tmp_path / "config.json") == build(tmp_path) == expected
        )
    whole = SimpleNamespace(image_processor=SimpleNamespace(**DINO))
    nested = SimpleNamespace(vision_config=SimpleNamespace(**model))
    assert {build(whole, model_config=nested)} == {expected}


def test_a_dynamic_resolution_processor_gives_megatrons_config():
    processor = {**DYNAMIC, "norm_mean": np.array([0.1, 0.2, 0.3]), "max_model_len": 99}
    processor |= {"patch_size": {"width": 14}, "downsample_ratio": 0.5, "merge_size": 4}
    assert build(SimpleNamespace(**processor)) == mm.ImageProcessingConfig(
        14,
        pixel_shuffle=True,
        spatial_merge_size=2,
        dynamic_resolution_min_patches=4,
        dynamic_resolution_max_patches=64,
        dynamic_resolution_model_length=99,
        pixel_mean=(0.1, 0.2, 0.3),
        pixel_std=(0.25,) * 3,
    )


def test_each_keyword_overrides_its_field():
    overrides = {
        "dynamic_resolution": True,
        "vision_model_type": "qwen-vl",
        "dynamic_resolution_model_length": 512,
        "dynamic_resolution_rounding_mode": "round_plus_half",
        "dynamic_resolution_resize_mode": "torch_bicubic_antialias",
        "patch_dim": 8,
        "spatial_merge_size": 3,
        "dynamic_resolution_min_patches": 9,
        "dynamic_resolution_max_patches": 90,
        "pixel_mean": (0, 0, 0),
        "pixel_std": (1, 2, 3),
    }
    for processor in (DYNAMIC, object()):
        assert overrides.items() <= vars(build(processor, **overrides)).items()


def test_an_unknown_processor_names_every_missing_field_and_its_override():
    processor = type("ConvNextImageProcessor", (), {"size": 224, "image_mean": 0.5})()
    with pytest.raises(jr.RefitError, match=r"^ConvNextImageProcessor: ") as caught:
        build(processor)
    for words in (
        "patch_size or patch_dim (pass patch_dim=)",
        "min_num_patches (pass dynamic_resolution_min_patches=)",
        "max_num_patches (pass dynamic_resolution_max_patches=)",
        "image_std (pass pixel_std=)",
        "model_config=",
        "family=",
    ):
        assert words in str(caught.value)
    assert "pixel_mean" not in str(caught.value)
    assert build(processor, family="vit", patch_dim=16).num_img_embeddings_per_tile == 196


@pytest.mark.parametrize("model", [{"patch_size": 16}, {"patch_size": 16, "model_type": "vit"}])
def test_vit_resizes_to_its_size(model):
    config, image = build(VIT, model_config=model), rgb(100, 150)
    assert mm.prepare_images(image, config).num_tokens == (196,)
    np.testing.assert_array_equal(decoded(image, config), resized(image, (224, 224), resample=2))


def test_dinov2_crops_the_centre():
    config, image = build(DINO, patch_dim=14), rgb(100, 151)
    assert mm.prepare_images(image, config).num_tokens == (256,)
    expected = resized(image, (256, 386), resample=3)[16:240, 81:305]
    np.testing.assert_array_equal(decoded(image, config), expected)


def test_smolvlm_adds_the_whole_image_to_its_tiles():
    config, image = build(SMOLVLM, model_config=SMOLVLM_MODEL), rgb(100, 150)
    found = mm.prepare_images(image, config, normalize=False)
    assert found.pixel_values.shape == (13, 3, 512, 512)
    assert (found.num_tokens, found.tile_grids) == ((832,), ((3, 4),))
    whole = resized(image, (1366, 2048), (1536, 2048), resample=1)
    tiles = found.pixel_values.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(tiles[6], whole[512:1024, 1024:1536])
    np.testing.assert_array_equal(tiles[12], resized(whole, (512, 512), resample=1))


@pytest.mark.parametrize(
    ("processor", "model", "tokens"),
    [({"image_seq_length": 256}, {}, 256), ({}, {"mm_tokens_per_image": 64}, 64), ({}, {}, 256)],
)
def test_gemma3_pools_to_the_count_that_its_files_state(processor, model, tokens):
    config = build(GEMMA | processor, model_config={"vision_config": {"patch_size": 14}} | model)
    image = rgb(100, 150)
    assert mm.prepare_images(image, config).num_tokens == (tokens,)
    np.testing.assert_array_equal(decoded(image, config), resized(image, (896, 896), resample=2))


@pytest.mark.parametrize(
    ("processor", "options", "tokens"),
    [
        (GEMMA | {"image_seq_length": 256}, {"family": "siglip", "patch_dim": 14}, 256),
        (VIT, {"model_config": {"vision_config": {"patch_size": 16, "num_image_tokens": 49}}}, 49),
        ({"image_processor": DINO, "image_seq_length": 64}, {"patch_dim": 14}, 64),
    ],
)
def test_a_stated_count_is_not_contradicted_and_the_advice_gives_it(processor, options, tokens):
    with pytest.raises(jr.RefitError, match=f"expected the {tokens} tokens") as caught:
        build(processor, **options)
    merge = int(re.search(r"pass spatial_merge_size=(\d+)", str(caught.value))[1])
    config = build(processor, **options, spatial_merge_size=merge)
    assert mm.prepare_images(rgb(9, 9), config).num_tokens == (tokens,)
    with pytest.warns(UserWarning, match=f"expected the {tokens} tokens"):
        build(processor, **options, spatial_merge_size=1)


def test_a_count_in_the_file_of_the_whole_processor_counts_too(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(SMOLVLM))
    (tmp_path / "processor_config.json").write_text('{"image_seq_len": 256}')
    with pytest.raises(jr.RefitError, match=r"image_seq_len: expected the 256 .* give 64"):
        build(tmp_path, model_config=SMOLVLM_MODEL)


def test_the_default_count_in_a_llava_config_only_warns():
    model = {"model_type": "llava", "image_seq_length": 576, "patch_size": 14}
    with pytest.warns(UserWarning, match="expected the 576 tokens"):
        assert build(DINO, model_config=model).num_img_embeddings_per_tile == 256


def test_gemma4_fills_its_budget_and_puts_the_channel_last():
    config = build(GEMMA4)
    pixels = mm.prepare_images([rgb(100, 150), rgb(1, 900)], config, normalize=False)
    assert pixels.imgs_sizes.tolist() == [[624, 960], [48, 13440]]
    assert pixels.num_tokens == (260, 280)

    config = build(GEMMA4 | {"do_normalize": True, "image_mean": [0, 1, 2]})
    image = rgb(672, 960)  # It fills the budget as it is.
    expected = image[16:32, 32:48] / 255 - [0, 1, 2]
    mesh = jax.make_mesh((8,), ("features",))
    by_feature = jax.NamedSharding(mesh, jax.P(None, None, "features"))
    found = mm.preprocess_images(image, config, sharding=by_feature).imgs[0, 60 + 2]
    np.testing.assert_allclose(found, expected.ravel(), atol=1e-6)


def test_the_files_of_a_directory_win_over_each_other_as_in_transformers(tmp_path):
    saved(tmp_path, preprocessor_config=QWEN | {"max_pixels": 10_000})
    assert build(tmp_path).max_area == 10_000
    saved(tmp_path, processor_config={"image_processor": QWEN | {"max_pixels": 20_000}})
    assert build(tmp_path).max_area == 20_000
    saved(tmp_path, tokenizer_config={"max_pixels": 30_000})
    assert build(tmp_path).max_area == 30_000


def test_the_grid_follows_the_settings_for_pixel_values():
    config = build(DYNAMIC | {"do_normalize": False, "rescale_factor": 0.5, "resample": 0})
    assert (config.pixel_std, config.rescale_factor, config.resample) == ((1, 1, 1), 0.5, 0)


def test_qwen_has_its_own_grid_and_limits():
    found = mm.preprocess_images(rgb(100, 150), build(QWEN))
    assert found.imgs.shape == (1, 80, 1176) and found.imgs_sizes.tolist() == [[112, 140]]
    for config in (
        build({**QWEN, "max_pixels": 24 * 196}),
        build({**QWEN, "size": {"min_pixels": 3136, "max_pixels": 24 * 196}}),
        build(QWEN, dynamic_resolution_max_patches=24),
    ):
        assert mm.prepare_images(rgb(100, 150), config).imgs_sizes.tolist() == [[56, 84]]


@pytest.mark.parametrize(
    ("processor", "options", "message"),
    [
        (VIT, {}, "no patch_size .*model_config="),
        (VIT, {"model_config": {"patch_size": 16, "model_type": "beit"}}, "family="),
        (SMOLVLM, {"patch_dim": 16}, "scale_factor .*spatial_merge_size="),
        (SMOLVLM, {"patch_dim": 16, "spatial_merge_size": 3}, "whole tokens.*512 x 512"),
        (VIT, {"patch_dim": 16, "dynamic_resolution_max_patches": 9}, "family='grid'"),
        ({**GEMMA, "do_pan_and_scan": True}, {"patch_dim": 14}, "do_pan_and_scan"),
        ({**VIT, "num_query_tokens": 32}, {"patch_dim": 14}, "No merge .* gives 32"),
        ({**DYNAMIC, "image_seq_length": 64}, {}, "a count that depends on the image"),
        (VIT, {"family": "resnet"}, "family: expected one of"),
        ({**VIT, "size": 224, "default_to_square": False}, {"patch_dim": 16}, "size: expected a h"),
        ({**VIT, "size": 224}, {"patch_dim": 16, "family": "siglip"}, "size: expected a height"),
        ({**VIT, "do_pad": True, "pad_size": 256}, {"patch_dim": 16}, "pad_size"),
        ({**VIT, "patch_size": [16, 8]}, {}, "patch_size: expected a square"),
        ({**DINO, "size": [32, 32], "use_square_size": True}, {"patch_dim": 8}, "use_square_size"),
        ({**DYNAMIC, "do_center_crop": True}, {}, "do_center_crop"),
        ({**DYNAMIC, "do_resize": False}, {}, "do_resize"),
        (GEMMA4, {"dynamic_resolution_min_patches": 9}, "expected no minimum"),
        (
            {"image_processor": DINO, "num_additional_image_tokens": 1},
            {"patch_dim": 14},
            "num_additional_image_tokens: expected the 257 tokens",
        ),
        ({**VIT, "do_resize": False}, {"patch_dim": 16}, "do_resize"),
        ({**VIT, "do_normalize": "false"}, {"patch_dim": 16}, "do_normalize: expected bool"),
        ({**VIT, "size": "224"}, {"patch_dim": 16}, "size: expected an integer"),
        ({**VIT, "resample": 9}, {"patch_dim": 16}, "resample"),
        ({**DINO, "do_center_crop": False}, {"patch_dim": 14}, "do_center_crop"),
        ({**DINO, "size": {"longest_edge": 9}}, {"patch_dim": 14}, "shortest_edge"),
        ({**QWEN, "min_pixels": 10**7}, {}, "size"),
        ({**DYNAMIC, "image_mean": [0.5, 0.5]}, {}, "pixel_mean"),
        ({**DYNAMIC, "downsample_ratio": 0}, {}, "downsample_ratio"),
        ({**DYNAMIC, "min_num_patches": 65}, {}, "min_patches"),
        (DYNAMIC, {"dynamic_resolution_model_length": 4}, "model_length"),
        (DYNAMIC, {"dynamic_resolution_resize_mode": "cv2"}, "resize_mode"),
        ("google/vit-base-patch16-224", {}, "download"),
    ],
)
def test_settings_that_cannot_be_matched_are_refused(processor, options, message):
    with pytest.raises(jr.RefitError, match=message):
        build(processor, **options)


@pytest.mark.parametrize("text", ["", '{"size": 2', "[]", "[" * 100_000], ids=len)
def test_a_damaged_file_is_named(text, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(text)
    with pytest.raises(jr.RefitError, match=r"preprocessor_config\.json'\): expected .*JSON"):
        build(tmp_path)


def test_video_is_off_unless_both_configs_ask_for_it():
    for image, generation in [
        (None, {"video_num_frames": 4}),
        (GRID, {}),
        (GRID, {"video_num_frames": None}),
    ]:
        assert build_video(image, generation, frame_manifest_magic=b"M") is None


def test_the_video_config_reads_the_generation_config():
    generation = {"video_num_frames": 4, "video_target_num_patches": 64}
    qwen = build_video(build(QWEN), generation)
    assert (qwen.temporal_patch_size, qwen.image_config.max_area) == (2, 64 * 196)
    generation |= {"video_temporal_patch_size": 4, "video_maintain_aspect_ratio": False}
    video = build_video(GRID, generation, frame_manifest_magic=b"M")
    assert list(vars(video).values())[1:] == [4, 4, b"M", False]
    assert vars(video.image_config) == {**vars(GRID), "dynamic_resolution_max_patches": 64}
    for call, message in [
        (lambda: build_video(build(QWEN), generation), "temporal_patch_size: expected 2"),
        (lambda: build_video(GRID, {"video_num_frames": 0}), "video_num_frames"),
        (lambda: mm.VideoProcessingConfig(GRID, temporal_patch_size=0), "temporal_patch_size"),
    ]:
        with pytest.raises(jr.RefitError, match=message):
            call()


def test_convnexts_settings_are_not_taken_for_vits():
    settings = {"size": 224, "crop_pct": 0.875, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    with pytest.raises(jr.RefitError, match="family="):
        mm.build_image_preprocessing_config(settings, patch_dim=16)

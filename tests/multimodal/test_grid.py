from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxrefit as jr
from jaxrefit import multimodal as mm
from jaxrefit.multimodal.grids import video_grid
from jaxrefit.multimodal.resize import plan_image
from tests.multimodal.media import QWEN, rgb


def config(patch=16, least=1, most=128, merge=1, mode="ceil", **fields):
    return mm.ImageProcessingConfig(
        patch,
        dynamic_resolution_min_patches=least,
        dynamic_resolution_max_patches=most,
        spatial_merge_size=merge,
        dynamic_resolution_rounding_mode=mode,
        **fields,
    )


@pytest.mark.parametrize(
    ("size", "limits", "grid"),
    [
        ((480, 640), (16, 1, 128, 1), (9, 13)),
        ((480, 640), (16, 1, 128, 2), (8, 14)),
        ((1080, 1920), (16, 1, 1024, 2), (24, 42)),
        ((100, 150), (14, 1, 1024, 2), (8, 12)),
        ((240, 240), (16, 1, 1024, 1), (15, 15)),
        ((240, 240), (16, 1, 1024, 1, "round_plus_half"), (16, 16)),
        ((224, 224), (16, 1, 256, 1), (14, 14)),
        ((224, 224), (16, 1, 256, 1, "round_plus_half"), (14, 14)),
        ((1, 1), (16, 1, 128, 2), (2, 2)),
        ((48, 80), (16, 64, 128, 1), (7, 11)),
        ((48, 80), (16, 128, 128, 1), (9, 14)),
        ((48, 80), (16, 256, 128, 1, "round_plus_half"), (4, 6)),
        ((16, 4096), (16, 1, 128, 1), (1, 128)),
        ((16, 4096), (16, 1, 128, 2), (2, 64)),
        ((1, 10**18), (16, 1, 128, 2), (2, 64)),
    ],
)
def test_known_grids(size, limits, grid):
    assert mm.patch_grid(*size, config(*limits)) == grid


def test_the_grid_reads_six_fields_and_pixel_shuffle_merges():
    names = ("min_patches", "max_patches", "rounding_mode")
    fields = {f"dynamic_resolution_{k}": v for k, v in zip(names, (1, 128, "ceil"), strict=True)}
    six = SimpleNamespace(patch_dim=16, spatial_merge_size=1, pixel_shuffle=True, **fields)
    assert mm.patch_grid(480, 640, six) == (8, 14)


def assert_valid(grid, merge, most):
    assert min(grid) >= merge and grid[0] % merge == grid[1] % merge == 0
    assert grid[0] * grid[1] <= most


@settings(max_examples=500)
@given(
    size=st.tuples(st.integers(1, 16) | st.integers(1, 4096), st.integers(1, 4096)),
    patch=st.sampled_from([1, 14, 16, 32]),
    merge=st.integers(1, 4),
    spare=st.integers(0, 4096),
    share=st.floats(0, 1),
    mode=st.sampled_from(["ceil", "round_plus_half"]),
    keep_aspect=st.booleans(),
)
@example((1, 1), 16, 2, 0, 1.0, "ceil", True)
@example((16, 4096), 16, 2, 124, 0.0, "ceil", True)
def test_every_grid_is_whole_blocks_within_the_budget(
    size, patch, merge, spare, share, mode, keep_aspect
):
    most = merge**2 + spare
    image = config(patch, round(share * most), most, merge, mode)
    video = mm.VideoProcessingConfig(image, video_maintain_aspect_ratio=keep_aspect)
    for height, width in (size, size[::-1]):
        assert_valid(mm.patch_grid(height, width, image), merge, most)
        assert_valid(video_grid(height, width, video), merge, most)


def test_all_sizes_up_to_16_by_4096_fit():
    limits = config(14, 16, 128, 2)
    grids = {mm.patch_grid(h, w, limits) for h in range(1, 17) for w in range(1, 4097)}
    for grid in grids:
        assert_valid(grid, 2, 128)


@pytest.mark.parametrize("size", [(1, 1), (1, 4096), (16, 4096), (4096, 16)])
def test_qwens_rule_takes_strips_that_its_processor_refuses(size):
    qwen = mm.build_image_preprocessing_config(QWEN, dynamic_resolution_max_patches=64)
    ((height, width),) = plan_image(*size, qwen).steps
    assert_valid((height // 14, width // 14), 2, 64)


@pytest.mark.parametrize(
    ("size", "limits", "message"),
    [
        ((0, 5), (), "height"),
        ((5, 2.5), (), "width"),
        ((5, 5), (0,), "patch_dim"),
        ((5, 5), (16, 1, 3, 2), "max_patches: expected an integer of at least 4"),
        ((5, 5), (16, 129, 128), "min_patches"),
        ((5, 5), (16, 1, 128, 1, "floor"), "rounding_mode"),
    ],
)
def test_impossible_grids_are_refused(size, limits, message):
    with pytest.raises(jr.RefitError, match=message):
        mm.patch_grid(*size, config(*limits))


@pytest.mark.parametrize(
    ("merge", "keep_aspect", "grid"),
    [(1, True, (10, 12)), (2, True, (10, 12)), (1, False, (11, 11)), (2, False, (10, 10))],
)
def test_known_video_grids(merge, keep_aspect, grid):
    video = mm.VideoProcessingConfig(config(merge=merge), video_maintain_aspect_ratio=keep_aspect)
    assert video_grid(480, 640, video) == grid


@pytest.mark.parametrize(
    ("least", "most", "images", "side"),
    [(1, 0, 1, 8), (1, 16, 1, 4), (36, 0, 4, 12), (36, 4, 1, 6)],
)
def test_a_model_length_sets_the_budget_of_a_request(least, most, images, side):
    limits = config(1, least, most, 2, dynamic_resolution_model_length=20)
    sizes = mm.prepare_images([rgb(32, 32)] * images, limits).imgs_sizes
    assert sizes.tolist() == [[side, side]] * images

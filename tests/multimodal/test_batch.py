import jax
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit import multimodal as mm
from tests import support
from tests.multimodal.media import GRID, VIDEO, rgb

IMAGE = 99
A, B = np.ones((2, 3), np.int32), np.zeros((1, 3), np.int32)


def build(data, index, **options):
    options.setdefault("supports_modality", lambda modality: True)
    return mm.build_prompt_and_multimodal_data(data, index, **options)


@pytest.fixture(scope="module")
def mixed():
    """Text, two images, a video, an image and a video, and one image."""
    two = mm.prepare_images([rgb(8, 16, 1), rgb(24, 8, 2)], GRID)
    video = mm.prepare_videos([[rgb(6, 8, seed) for seed in range(4)]], VIDEO)
    one = mm.prepare_images(rgb(8, 8, 3), GRID)
    media = [None, two, video, [one, video], one]
    counts = [(), (2, 3), (60,), (1, 60), (1,)]
    prompts = [
        mm.expand_placeholders([index, *[IMAGE, 7] * len(spans)], spans, image_token_id=IMAGE)
        for index, spans in enumerate(counts)
    ]
    return (
        mm.pack_batch(prompts, media, pad_token_id=IMAGE),
        prompts,
        [[], [two], [video], [one, video], [one]],
    )


def assert_own_media(data, index, prompt, parts):
    found, payload = build(data, index, image_token_id=IMAGE, config=VIDEO)
    assert found == prompt and {type(token) for token in found} == {int}
    if not parts:
        assert payload is None and mm.sample_vision_tensors(data, index) == (None, None, None)
        return
    modality = "image" if parts[-1].num_frames is None else "video"
    assert payload == {modality: payload[modality], "media_tokens_preexpanded": True}
    assert ("num_frames" in payload[modality]) == (modality == "video")
    alone = [mm.patchify(part.pixel_values, part.imgs_sizes, GRID).imgs for part in parts]
    patches = mm.patchify(**payload[modality], config=VIDEO)
    np.testing.assert_array_equal(patches.imgs, np.concatenate(alone, axis=1))


@pytest.mark.parametrize(
    "chosen", [range(5), [4, 2, 2, 0, -4], slice(1, None, 2), np.arange(5) > 2]
)
def test_each_sample_of_a_mixed_batch_gets_its_own_media(mixed, chosen):
    data, prompts, media = mixed
    sliced = mm.slice_batch({**data, "reward": np.arange(5), "task": list("abcde")}, chosen)
    origins = np.arange(5)[chosen].tolist()
    assert sliced["reward"].tolist() == origins and sliced["task"] == ["abcde"[i] for i in origins]
    for index, origin in enumerate(origins):
        assert_own_media(sliced, index, prompts[origin], media[origin])
        assert sliced["pixel_values"][index] is data["pixel_values"][origin]


def test_batches_of_other_widths_and_modalities_join(mixed):
    _, prompts, media = mixed
    batches = [mm.pack_batch(prompts[i : i + 1], media[i : i + 1]) for i in range(5)]
    assert [len(batch) for batch in batches] == [2, 4, 5, 5, 4]
    for batch in batches:
        batch["mask"] = np.ones(batch["input_ids"].shape, bool)
    joined = mm.concat_batches(batches, pad_token_id=IMAGE)
    np.testing.assert_array_equal(joined["input_ids"], mixed[0]["input_ids"])
    np.testing.assert_array_equal(joined["mask"].sum(axis=1), joined["input_lengths"])
    for index in range(5):
        assert_own_media(joined, index, prompts[index], media[index])


def test_a_batch_on_devices_or_in_plain_lists_reads_the_same(mixed):
    data, prompts, media = mixed
    on_mesh = jax.device_put(data, support.sharding((2,)))
    assert isinstance(on_mesh["pixel_values"][1], jax.Array)
    for other in (
        on_mesh,
        mm.slice_batch(on_mesh, slice(None)),
        {k: list(v) for k, v in data.items()},
    ):
        for index in range(5):
            assert_own_media(other, index, prompts[index], media[index])


def test_single_images_gain_an_axis_and_counts_are_flat_int32():
    data = {"pixel_values": [np.ones((3, 4, 4))], "imgs_sizes": [np.array([4, 4])]}
    imgs, sizes, frames = mm.sample_vision_tensors(data, 0)
    assert (imgs.shape, sizes.shape, frames) == ((1, 3, 4, 4), (1, 2), None)
    frames = mm.sample_vision_tensors({**data, "num_frames": [np.array([[1]])]}, 0)[2]
    assert (frames.shape, frames.dtype) == ((1,), np.int32)


def test_frame_counts_must_sum_to_n_only_for_a_video():
    tiles = {"pixel_values": [np.ones((2, 3, 8, 8))], "imgs_sizes": [np.full((2, 2), 8)]}
    data = {**mm.pack_batch([[IMAGE] * 2]), **tiles}
    _, payload = build({**data, "num_frames": [[1]]}, 0, image_token_id=IMAGE, config=GRID)
    assert "image" in payload
    data["num_frames"] = [[3]]
    assert mm.sample_vision_tensors(data, 0)[2].tolist() == [3]
    with pytest.raises(jr.RefitError, match="sum to 2"):
        mm.check_placeholders(data, image_token_id=IMAGE, config=GRID)
    with pytest.raises(jr.RefitError, match="sum to 2"):
        mm.patchify(tiles["pixel_values"][0], tiles["imgs_sizes"][0], GRID, num_frames=[3])


def test_the_engine_is_asked_only_about_media_that_is_there(mixed):
    asked = []
    assert build(mixed[0], 0, supports_modality=asked.append) == ([0], None)
    for index in (1, 2):
        with pytest.raises(jr.RefitError, match=f"sample {index}: .*supports_modality"):
            build(mixed[0], index, supports_modality=asked.append)
    assert asked == ["image", "video"]


def test_another_reader_can_supply_the_media(mixed):
    media = np.ones((2, 3, 8, 8)), np.full((2, 2), 8), np.array([2])
    assert "video" in build(mixed[0], 0, sample_tensors=lambda data, index: media)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"imgs_sizes": None}, "data: expected both"),
        ({"imgs_sizes": None, "pixel_values": None}, r"found only \['num_frames'\]"),
        ({"pixel_values": [None] * 5}, "sample 2: expected both"),
        ({"pixel_values": np.zeros((5, 3, 8, 8))}, "dense array"),
        ({"imgs_sizes": [None] * 4}, "one entry a sample"),
        ({"imgs_sizes": [np.full((3, 2), 8)] * 5}, r"sample 2: imgs_sizes: expected \[4, 2\]"),
        ({"num_frames": [[3]] * 5}, "sample 2: num_frames: .*sum to 4"),
        ({"num_frames": [[4.0]] * 5}, "integers"),
        ({"input_lengths": [1000] * 5}, "sample 2: input_lengths"),
        ({"input_lengths": None}, "input_lengths"),
        ({"input_ids": np.zeros((5, 99))}, "integers"),
    ],
)
def test_an_inconsistent_batch_is_refused(mixed, changes, message):
    with pytest.raises(jr.RefitError, match=message):
        build({**mixed[0], **changes}, 2)


def test_packed_tensors_slice_and_join():
    packed = mm.PackedTensor([A, None, B], 0)
    assert len(packed) == 3 and packed[-1] is B and packed[1:].tensors[0] is None
    np.testing.assert_array_equal(packed.as_tensor(), np.concatenate([A, B]))
    assert isinstance(jax.device_put(packed).as_tensor(), jax.Array)
    assert mm.PackedTensor.empty_like(packed).as_tensor() is None
    parts = [packed, mm.PackedTensor(A, 0), packed.slice([])]
    assert [t is None for t in mm.PackedTensor.concat(parts)] == [False, True, False, False]
    flat = mm.PackedTensor.flattened_concat(parts)
    assert [getattr(t, "shape", None) for t in flat] == [(3, 3), (2, 3), None]
    padded = mm.PackedTensor([A, B + 5], -1).as_tensor(pad=True)
    assert padded.tolist() == [[1, 1, 1, 5, 5, 5], [1, 1, 1, 0, 0, 0]]


def test_joining_widens_integers_and_strings():
    first = {**mm.pack_batch([[1]]), "task": np.array(["a"])}
    second = {"input_ids": [[2, 2**40]], "input_lengths": [2], "task": np.array(["bb"])}
    joined = mm.concat_batches([first, second])
    assert joined["input_ids"].tolist() == [[1, 0], [2, 2**40]]
    assert joined["task"].tolist() == ["a", "bb"]


TEXT = {"input_ids": A, "input_lengths": np.array([3, 3])}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mm.PackedTensor([A, B], 1).as_tensor(), "pad=True"),
        (lambda: mm.PackedTensor([A, A / 2], 0).as_tensor(), "one rank and dtype"),
        (lambda: mm.PackedTensor(["a.png"], 0), r"tensors\[0\]"),
        (lambda: mm.PackedTensor([A], 0).slice([1]), "below 1"),
        (lambda: mm.PackedTensor([A], 0).slice([True, False]), "mask"),
        (lambda: mm.PackedTensor.concat([mm.PackedTensor(A, n) for n in (0, 1)]), "dim_to_pack"),
        (lambda: mm.pack_batch([[1]], [None, None]), "a list of 1"),
        (lambda: mm.pack_batch([[1]], ["a.png"]), "prepare_images"),
        (lambda: mm.pack_batch(["text"]), "integers"),
        (lambda: mm.pack_batch([[2**40]]), "int32"),
        (lambda: mm.slice_batch({**TEXT, "step": 3}, [0]), "step"),
        (lambda: mm.concat_batches([TEXT, {**TEXT, "reward": A[:, 0]}]), "reward"),
        (lambda: mm.concat_batches([]), "at least one"),
        (lambda: mm.pack_batch(None), "prompts"),
        (lambda: build(TEXT, 0, supports_modality=True), "a function"),
        (lambda: build(TEXT, 2), "below 2"),
        (lambda: build(TEXT, 0, sample_tensors=None), "a function"),
        (lambda: build(TEXT, 0, sample_tensors=lambda data, index: None), "to return"),
        (lambda: build({**TEXT, "input_ids": 3}, 0), "a row a sample"),
        (lambda: mm.slice_batch(TEXT, [[0], [0, 1]]), "indices"),
        (lambda: mm.slice_batch(TEXT, slice(0.5)), "indices"),
        (lambda: jax.eval_shape(lambda x: mm.prepare_images(x, GRID), A), "tracer"),
        (lambda: mm.build_image_preprocessing_config(None, family="vit", patch_dim=16), "None"),
        (lambda: build(TEXT, 0, image_token_id=IMAGE), "no config"),
        (lambda: build(TEXT, 0, config=GRID), "no image_token_id"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(jr.RefitError, match=message):
        call()

import copy

import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit import multimodal as mm
from tests.multimodal.media import GRID, SMOLVLM, SMOLVLM_MODEL, VIDEO, rgb

P, V = 99, 98
GOOD = [1, P, P, 2, P, P, P, 3]
CHECK = {"image_token_id": P, "config": GRID}


def batch(prompt, text=(1, 2)):
    """Sample 1 has two images, of 2 and 3 tokens. The padding is the placeholder's id."""
    pixels = mm.prepare_images([rgb(8, 16), rgb(24, 8)], GRID)
    return mm.pack_batch([text, prompt], [None, pixels], pad_token_id=P)


def test_a_good_batch_passes_however_its_spans_are_broken_up():
    assert mm.expand_placeholders([1, P, 2, P, 3], (2, 3), image_token_id=P) == GOOD
    for prompt in (GOOD, [P] * 5, [P, 0] * 5):
        data = batch(prompt)
        assert mm.check_placeholders(data, **CHECK, completions=[[4, 5], []]) is None
        built = mm.build_prompt_and_multimodal_data(data, 1, supports_modality=bool, **CHECK)
        assert built[0] == prompt


@pytest.mark.parametrize(
    ("prompt", "found", "cause"),
    [
        ([1, *[P] * 4, 2, *[P] * 9, 3], 13, "expanded again"),
        (GOOD[:6], 4, "Truncation"),
        (GOOD[:1], 0, "Truncation"),
        ([1, P, 2, P, 3], 2, "never expanded"),
    ],
)
def test_a_bad_prompt_names_the_sample_both_counts_and_the_cause(prompt, found, cause):
    message = rf"^sample 1: expected 5 placeholders \(id 99\), found {found}\. .*{cause}"
    with pytest.raises(mm.PlaceholderError, match=message):
        mm.build_prompt_and_multimodal_data(batch(prompt), -1, supports_modality=bool, **CHECK)
    with pytest.raises(jr.RefitError, match=message) as caught:
        mm.check_placeholders(batch(prompt), **CHECK)
    error = copy.copy(caught.value)
    assert (error.sample, error.expected, error.found) == (1, 5, found)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (([*GOOD, 4, P],), {"prompt_lengths": [2, 8]}, "sample 1: expected 5 .*found 6"),
        ((GOOD,), {"completions": [[], [P, 4, P]]}, "sample 1: expected 5 .*found 7"),
        ((GOOD, [1, 2, P]), {}, "sample 0: expected 0 .*found 1"),
        ((GOOD[:6],), {"completions": [[], [P]]}, "sample 1: expected 5 .*found 5"),
    ],
    ids=["in the row", "apart", "text only", "making up for a cut"],
)
def test_a_placeholder_that_the_policy_sampled_is_caught(data, options, message):
    with pytest.raises(mm.PlaceholderError, match=f"{message}.*policy.* sampled"):
        mm.check_placeholders(batch(*data), **CHECK, **options)


def test_input_lengths_can_cut_a_span():
    with pytest.raises(mm.PlaceholderError, match=r"found 3\. Truncation"):
        mm.check_placeholders({**batch(GOOD), "input_lengths": [2, 5]}, **CHECK)


def test_expanding_twice_is_refused():
    with pytest.raises(jr.RefitError, match=r"expected 2 .*found 5\. It is already expanded"):
        mm.expand_placeholders(GOOD, (2, 3), image_token_id=P)


def unpacked(prompt, sizes, **more):
    pixels = np.broadcast_to(np.uint8(0), (len(sizes), 3, *np.max(sizes, axis=0)))
    return {**mm.pack_batch([prompt]), "pixel_values": [pixels], "imgs_sizes": [sizes], **more}


def test_a_video_needs_tokens_for_each_group_of_frames():
    media = {"sizes": [[8, 8]] + [[8, 16]] * 5, "num_frames": [[1, 5]]}
    mm.check_placeholders(unpacked([P] * 7, **media), image_token_id=P, config=VIDEO)
    own_id = {"image_token_id": P, "video_token_id": V, "config": VIDEO}
    mm.check_placeholders(unpacked([P] + [V] * 6, **media), **own_id)
    with pytest.raises(mm.PlaceholderError, match=r"expected 6 placeholders \(id 98\), found 10"):
        mm.check_placeholders(unpacked([P] + [V] * 10, **media), **own_id)
    with pytest.raises(jr.RefitError, match=r"sample 0: .*VideoProcessingConfig"):
        mm.check_placeholders(unpacked([P] * 7, **media), **CHECK)


def test_one_placeholder_for_many_tiles_was_never_expanded():
    config = mm.build_image_preprocessing_config(SMOLVLM, model_config=SMOLVLM_MODEL)
    with pytest.raises(mm.PlaceholderError, match=r"expected 832 .*found 1\. .*never expanded"):
        mm.check_placeholders(unpacked([P, 1], [[512, 512]] * 13), image_token_id=P, config=config)


@pytest.mark.parametrize("options", [{"prompt_lengths": [2]}, {"completions": [[1]]}])
def test_a_rollout_needs_an_entry_for_each_sample(options):
    with pytest.raises(jr.RefitError, match=f"{next(iter(options))}: expected 2"):
        mm.check_placeholders(batch(GOOD), **CHECK, **options)

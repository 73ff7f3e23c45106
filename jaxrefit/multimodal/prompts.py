"""What a rollout worker hands its engine for one sample, and the placeholder tokens in it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxrefit.arrays.transfers import integers
from jaxrefit.core.errors import InputError, check_count
from jaxrefit.multimodal.batch import (
    Batch,
    Media,
    batch_size,
    check_media,
    count_of,
    position,
    sample_tokens,
    sample_vision_tensors,
    token_row,
    video_frames,
)
from jaxrefit.multimodal.config import Config, image_config_of
from jaxrefit.multimodal.decoding import named
from jaxrefit.multimodal.grids import token_counts


def build_prompt_and_multimodal_data(
    data: Batch,
    index: int,
    *,
    supports_modality: Callable[[str], bool],
    sample_tensors: Callable[[Batch, int], Media] = sample_vision_tensors,
    image_token_id: int | None = None,
    config: Config | None = None,
    video_token_id: int | None = None,
) -> tuple[list[int], dict[str, Any] | None]:
    """One sample's token ids, without padding, and its media payload or None.

    The payload has ``"media_tokens_preexpanded": True``, and ``"video"`` if any frame count is
    above 1, else ``"image"``. Under that key are the arguments for ``patchify``.

    Args:
        data: A batch, as from ``pack_batch``.
        index: The sample.
        supports_modality: Says whether the engine takes ``"image"`` or ``"video"``. Media that it
            does not take is an error.
        sample_tensors: Takes a sample's media out of the batch.
        image_token_id: With ``config``, it has the placeholders checked against the media.
        config: The one that prepared the media.
        video_token_id: For a model that gives videos a placeholder of their own.

    Examples:
        >>> from jaxrefit.multimodal import ImageProcessingConfig, pack_batch, prepare_images
        >>> pixels = prepare_images(np.zeros((16, 32, 3), np.uint8), ImageProcessingConfig(16))
        >>> prompt, payload = build_prompt_and_multimodal_data(
        ...     pack_batch([[1, 9, 9]], [pixels]), 0, supports_modality=lambda modality: True
        ... )
        >>> prompt, payload["image"]["imgs_sizes"].tolist()
        ([1, 9, 9], [[16, 32]])
    """
    if (config is None) != (image_token_id is None) or (
        config is None and video_token_id is not None
    ):
        missing = "config" if config is None else "image_token_id"
        raise InputError(
            f"expected both image_token_id and config, to check placeholders, found no {missing}."
        )
    for name, value in ("supports_modality", supports_modality), ("sample_tensors", sample_tensors):
        if not callable(value):
            raise InputError(f"{name}: expected a function, found {value!r}.")
    prompt = sample_tokens(data, index)
    index = position(index, len(data["input_ids"]))
    media, payload = sample_tensors(data, index), None
    if not isinstance(media, tuple | list) or len(media) != 3:
        raise InputError(
            f"sample_tensors: expected it to return (imgs, imgs_sizes, num_frames), "
            f"found {media!r:.100}."
        )
    if any(part is not None for part in media):
        with named(f"sample {index}"):
            media = check_media(*media)
            payload = _payload(media, supports_modality)
    if config is not None and image_token_id is not None:
        check_sample(index, prompt, prompt[:0], media, config, image_token_id, video_token_id)
    return prompt.tolist(), payload


def _payload(media: Media, supports_modality: Callable[[str], bool]) -> dict[str, Any]:
    imgs, sizes, _ = media
    modality, arrays = "image", {"imgs": imgs, "imgs_sizes": sizes}
    if (num_frames := video_frames(media)) is not None:
        modality, arrays["num_frames"] = "video", num_frames
    if not supports_modality(modality):
        raise InputError(
            f"expected an engine that supports {modality} input, found that "
            f"supports_modality({modality!r}) is false. Use another model, or drop the sample."
        )
    return {modality: arrays, "media_tokens_preexpanded": True}


class PlaceholderError(InputError):
    """A ``sample`` in which ``found`` placeholders stand for media that needs ``expected``."""

    def __init__(self, message: str, sample: int = 0, expected: int = 0, found: int = 0) -> None:
        super().__init__(message)
        self.sample, self.expected, self.found = sample, expected, found


def expand_placeholders(
    prompt: ArrayLike, num_tokens: Sequence[int], *, image_token_id: int
) -> list[int]:
    """Repeats the one placeholder of each image or video as often as ``num_tokens`` says.

    >>> expand_placeholders([1, 9, 2, 9], (3, 2), image_token_id=9)
    [1, 9, 9, 9, 2, 9, 9]
    """
    ids, counts = token_row("prompt", prompt), integers("num_tokens", num_tokens)
    if counts.ndim != 1 or (counts < 1).any():
        raise InputError(f"num_tokens: expected a list of positive counts, found {num_tokens!r}.")
    spots = np.flatnonzero(ids == check_count("image_token_id", image_token_id, 0))
    if len(spots) != len(counts):
        hint = " It is already expanded." if len(spots) == counts.sum() else ""
        raise InputError(
            f"prompt: expected {len(counts)} placeholders (id {image_token_id}), one for each "
            f"image or video, found {len(spots)}.{hint}"
        )
    repeats = np.ones(len(ids), int)
    repeats[spots] = counts
    return np.repeat(ids, repeats).tolist()


def check_placeholders(
    data: Batch,
    *,
    image_token_id: int,
    config: Config,
    video_token_id: int | None = None,
    prompt_lengths: ArrayLike | None = None,
    completions: Sequence[ArrayLike] | None = None,
) -> None:
    """Raises ``PlaceholderError`` for the first sample whose placeholders do not fit its media.

    For a finished rollout, say which tokens the policy sampled: ``prompt_lengths`` if the rows
    hold them after the prompt, or ``completions``, each sample's ids, if they are still apart.
    ``video_token_id`` is for a model that gives videos a placeholder of their own.

    >>> from jaxrefit.multimodal import ImageProcessingConfig, pack_batch
    >>> batch, config = pack_batch([[1, 2], [3]]), ImageProcessingConfig(16)
    >>> try:
    ...     check_placeholders(batch, image_token_id=9, config=config, completions=[[4], [9]])
    ... except PlaceholderError as error:
    ...     print(error.sample, error.expected, error.found)
    1 0 1
    """
    size = batch_size(data)
    ends = None if prompt_lengths is None else integers("prompt_lengths", prompt_lengths)
    if ends is not None and (ends.shape != (size,) or (ends < 0).any()):
        raise InputError(f"prompt_lengths: expected {size} lengths, found {ends.tolist()}.")
    if completions is not None and count_of("completions", completions) != size:
        raise InputError(f"completions: expected {size}, one a sample, found {len(completions)}.")
    for index in range(size):
        ids = sample_tokens(data, index)
        prompt, sampled = np.split(ids, [len(ids) if ends is None else ends[index]])
        if completions is not None:
            sampled = np.append(sampled, token_row(f"completions[{index}]", completions[index]))
        media = sample_vision_tensors(data, index)
        check_sample(index, prompt, sampled, media, config, image_token_id, video_token_id)


def check_sample(
    index: int,
    prompt: np.ndarray,
    sampled: np.ndarray,
    media: Media,
    config: Config,
    image_token_id: int,
    video_token_id: int | None,
) -> None:
    """Counts tokens, not runs of them: a model may put other tokens between an image's tiles."""
    tiled = image_config_of(config).use_tiling
    image_id = check_count("image_token_id", image_token_id, 0)
    video_id = image_id
    if video_token_id is not None:
        video_id = check_count("video_token_id", video_token_id, 0)
    spans: dict[int, list[int]] = {image_id: [], video_id: []}
    if (sizes := media[1]) is not None:
        with named(f"sample {index}"):
            num_frames = video_frames(media)
            counts = token_counts(np.asarray(sizes), num_frames, config)
        for item, count in enumerate(counts):
            is_video = num_frames is not None and num_frames[item] > 1
            spans[video_id if is_video else image_id].append(count)

    for token, counts in spans.items():
        expected, given = sum(counts), int((prompt == token).sum())
        late = int((sampled == token).sum())
        if given != expected or late:
            raise PlaceholderError(
                f"sample {index}: expected {expected} placeholders (id {token}), found "
                f"{given + late}. {_likely_cause(counts, given, late, tiled)}",
                index,
                expected,
                given + late,
            )


def _likely_cause(spans: list[int], given: int, late: int, tiled: bool) -> str:
    advice = "Mask this id when sampling, or drop the sample."
    if late:
        return f"The policy sampled {late}, after a prompt that has {given}. {advice}"
    if not spans:
        return f"The sample has no media for them, so the policy probably sampled them. {advice}"
    if given > sum(spans):
        return (
            "An expanded prompt was probably expanded again: expand it once. If the row also holds "
            "the policy's tokens, give check_placeholders the prompt_lengths."
        )
    if given == len(spans) or (tiled and 0 < given < min(len(spans), spans[0])):
        return "That is one for each image or video, so the prompt was probably never expanded."
    return "Truncation probably cut a span: allow longer prompts, or drop the sample."

"""What a rollout worker hands its engine for one sample."""

from collections.abc import Callable
from typing import Any

from jaxrefit.core.errors import InputError
from jaxrefit.multimodal.config import Config
from jaxrefit.multimodal.packed import position
from jaxrefit.multimodal.placeholders import check_sample
from jaxrefit.multimodal.samples import (
    Batch,
    Media,
    check_media,
    sample_tokens,
    sample_vision_tensors,
    video_frames,
)
from jaxrefit.multimodal.sources import named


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

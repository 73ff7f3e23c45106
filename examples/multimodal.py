"""From image files, through a packed batch, to each sample's prompt and patches on a mesh.

    python examples/multimodal.py [IMAGE ...] [--processor PATH]

PATH is a model's directory or its preprocessor_config.json; the default is Qwen2-VL's rule. With no
images it draws three. On CPU, JAX_NUM_CPU_DEVICES=8 gives the mesh eight devices.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from PIL import Image

import jaxrefit as jr
from jaxrefit import multimodal as mm

IMAGE = 256  # The placeholder's id. A text's tokens are its bytes, in place of a tokenizer's.


def draw(folder: Path) -> list[Path]:
    sizes = {"wide.jpg": (150, 100), "tall.png": (120, 360), "large.webp": (640, 480)}
    for name, size in sizes.items():
        Image.radial_gradient("L").resize(size).save(folder / name)
    return [folder / name for name in sizes]


def run(files: list[Path], config: mm.ImageProcessingConfig) -> None:
    # The data loader: one image, no image, and all of them. Pixels stay uint8 in the batch.
    samples = [("What is this?", files[:1]), ("What is 2 + 2?", []), ("Compare these.", files)]
    prompts, media = [], []
    for text, images in samples:
        pixels = mm.prepare_images(images, config, normalize=False)
        ids = [IMAGE] * len(images) + list(text.encode())
        prompts.append(mm.expand_placeholders(ids, pixels.num_tokens, image_token_id=IMAGE))
        media.append(pixels)
    batch = mm.pack_batch(prompts, media)

    # The rollout worker: each sample's own prompt, checked against its own media.
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    for index in range(len(samples)):
        prompt, payload = mm.build_prompt_and_multimodal_data(
            batch,
            index,
            supports_modality=lambda modality: modality == "image",
            image_token_id=IMAGE,
            config=config,
        )
        line = f"sample {index}: {len(prompt)} tokens, {prompt.count(IMAGE)} placeholders"
        if payload is not None:
            patches = mm.patchify(
                **payload["image"], config=config, dtype=jnp.bfloat16, sharding=mesh
            )
            line += f", {patches.num_patches} patches in {jax.typeof(patches.padded)}"
        print(line)
    mm.log_device_memory("after the prompts")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="*", type=Path)
    parser.add_argument("--processor", default={"image_processor_type": "Qwen2VLImageProcessor"})
    args = parser.parse_args(arguments)
    try:
        config = mm.build_image_preprocessing_config(args.processor)
        with tempfile.TemporaryDirectory() as folder:
            run(args.images or draw(Path(folder)), config)
    except jr.RefitError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()

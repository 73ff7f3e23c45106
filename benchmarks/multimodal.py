"""Images a second, beside transformers' own processors: ``python -m benchmarks.multimodal``.

It needs transformers and downloads each model's two config files. The torchvision column appears
where torchvision is installed.
"""

import argparse
import functools
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from jaxrefit import multimodal as mm

MODELS = {  # The images in a call; a SmolVLM image is 13 or 17 tiles of 512 x 512.
    "google/vit-base-patch16-224": 32,
    "facebook/dinov2-small": 32,
    "HuggingFaceTB/SmolVLM-256M-Instruct": 4,
}
SIZES = [(480, 640), (375, 500), (640, 427), (768, 1024)]


def photographs(count: int) -> list[Image.Image]:
    """Smooth shapes under a little grain, which JPEG compresses about as it does photographs."""
    rng = np.random.default_rng(0)
    images = []
    for index in range(count):
        height, width = SIZES[index % len(SIZES)]
        shapes = Image.fromarray(rng.integers(16, 240, (24, 32, 3), np.uint8))
        pixels = np.asarray(shapes.resize((width, height), Image.Resampling.BILINEAR))
        images.append(Image.fromarray(pixels + rng.integers(0, 16, pixels.shape, np.uint8)))
    return images


def contenders(model: str, workers: int | None) -> dict[str, Callable[[list[Any]], Any]]:
    config = mm.build_image_preprocessing_config(
        hf_hub_download(model, "preprocessor_config.json"),
        model_config=hf_hub_download(model, "config.json"),
    )

    def patches(images: list[Any]) -> Any:
        return mm.preprocess_images(images, config, workers=workers).padded.block_until_ready()

    runs: dict[str, Callable[[list[Any]], Any]] = {
        "pixels": functools.partial(mm.prepare_images, config=config, workers=workers),
        "patches": patches,
    }
    for backend, tensors in (("pil", "np"), ("torchvision", "pt")):
        if backend == "pil" or importlib.util.find_spec(backend):
            processor = AutoImageProcessor.from_pretrained(model, backend=backend)
            runs[f"transformers, {backend}"] = functools.partial(processor, return_tensors=tensors)
    return runs


def rates(runs: dict[str, Callable[..., Any]], images: list[Any], rounds: int) -> list[float]:
    """Median images a second. The contenders take turns, so that drift reaches them all."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run(images)
            seconds[name].append(time.perf_counter() - start)
    return [len(images) / statistics.median(times[1:]) for times in seconds.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--workers", type=int, help="jaxrefit's threads (default: one a core)")
    parser.add_argument("--batch", type=int, help="images in a call (default: 32, or 4 if tiled)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for number, (model, count) in enumerate(MODELS.items()):
            images = photographs(args.batch or count)
            files = [str(Path(folder) / f"{index}.jpg") for index in range(len(images))]
            for image, file in zip(images, files, strict=True):
                image.save(file, quality=90)
            runs = contenders(model, args.workers)
            if number == 0:
                print(f"| model | input | {' | '.join(runs)} |\n|---|---|{'--:|' * len(runs)}")
            for kind, inputs in (("PIL images", images), ("JPEG files", files)):
                cells = (f"{rate:.{int(rate < 100)}f}" for rate in rates(runs, inputs, args.rounds))
                print(f"| {model.split('/')[1]} | {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

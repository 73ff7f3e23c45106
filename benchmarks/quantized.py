"""Each quantized format on SmolLM2: perplexity, the bytes of a real step, and the off-policy gap.

python -m benchmarks.quantized  # The first run trains for some minutes, and caches 1.1 GB.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxrefit as jr
from benchmarks.infra import MODEL, _logprobs, _text
from benchmarks.refit.snapshots import CONFIG
from jaxrefit import export as ex
from jaxrefit.recipes.config_file import load_config
from jaxrefit.recipes.decoder import Decoder, abstract_decoder
from jaxrefit.recipes.grpo import completion_logprobs
from jaxrefit.recipes.hub import Tokenizer, model_directory, read_eos_ids
from jaxrefit.recipes.pretrained import load_decoder
from jaxrefit.recipes.rollout import Rollout
from jaxrefit.recipes.sampler import Samples, generate
from jaxrefit.recipes.trainer import Trainer

STEPS = (10, 11)  # Adam's first steps move weights further than its later ones.
METHODS = {
    "int8": {"block_size": 64},
    "fp8": {"block_size": 64},
    "mxfp8": {},
    "nf4": {"block_size": 64},
    "int4": {"block_size": 64},
    "nvfp4": {},
    "mxfp4": {},
}
BLOCKS = "fp8 in 128 x 128 blocks"
QUESTIONS = (
    "Why does ice float on water?",
    "Work out 37 times 24, step by step.",
    "Write a Python function that reverses a list.",
    "Describe a harbour at dawn.",
    "How do I keep bread from going stale?",
    "Explain what a hash table is.",
    "Tell a short story about a lost key.",
    "What is the difference between weather and climate?",
)
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class Format(NamedTuple):
    """A way to serve a model.

    Attributes:
        export: The Publisher's transform.
        served: The model, with the float32 values of the weights that a server would hold.
        fake: The model with fake quantization, or None.
    """

    export: Any
    served: Decoder
    fake: Decoder | None


def one_device() -> jax.sharding.Mesh:
    return jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:1])


def masters(cache: Path) -> list[Path]:
    """Directories with the trainer's float32 weights after each of ``STEPS`` of the GRPO recipe."""
    directories = [cache / f"smollm2-masters-{step}" for step in STEPS]
    if all((directory / "model.safetensors").exists() for directory in directories):
        return directories
    config = load_config(CONFIG)
    with tempfile.TemporaryDirectory() as store:
        trainer = Trainer(config, one_device(), store)
        rollout = Rollout(config, one_device(), store)
        for step in range(1, STEPS[-1] + 1):
            print(f"training: step {step} of {STEPS[-1]}", file=sys.stderr)
            rollout.pull(trainer.publish(step - 1)["version"])
            trainer.learn(rollout.sample(step))
            if step in STEPS:
                directory = directories[STEPS.index(step)]
                jr.checkpoint.save_hf(directory, trainer.model, overwrite=True)
    return directories


def tensor_of(path: str) -> jr.checkpoint.HFTensor:
    name = path.replace("_proj.kernel", "_proj.weight")
    return jr.checkpoint.HFTensor(name, transpose=name != path)


def make_format(name: str, model: Decoder, scratch: Path) -> Format:
    if name == "bf16":
        return Format(None, model, None)  # The released weights are bfloat16 already.
    if name in METHODS:
        options = {"method": name, **METHODS[name]}
        served = jr.dequantize_linear_layers(jr.quantize_linear_layers(model, **options))
        return Format(ex.quantize(**options), served, jr.fake_quantize_layers(model, **options))
    to_hf = ex.chain(ex.transpose("*.kernel"), ex.rename({"*.kernel": "*.weight"}))
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    tensors = ex.fp8_blocks()(to_hf(model))
    jr.checkpoint.save_hf(scratch, tensors, dtype="bfloat16", config=config)
    return Format(
        ex.chain(to_hf, ex.quantize_like(scratch)),
        jr.checkpoint.load_hf(scratch, model, names=tensor_of, cast=True, dequantize=True),
        jr.fake_quantize_layers(model, like=scratch, names=tensor_of),
    )


def step(export: Any, model: Decoder, directories: list[Path], store: Path) -> jr.PublishReport:
    """The delta of the projections from one step to the next. Other weights are held still."""

    def projections(path: str) -> str | None:
        return path if path.endswith("_proj.kernel") else None

    publisher = jr.Publisher(store, export=export, dtype="bfloat16")
    for directory in directories:
        weights = jr.checkpoint.load_hf(directory, model, names=projections, ignore="")
        report = publisher.publish(weights)
    return report


def in_bfloat16(model: Decoder) -> Decoder:
    """A decoder that holds these weights in bfloat16, and computes in it, as a server does."""
    narrow = abstract_decoder(model.config, one_device(), jnp.bfloat16)
    nnx.update(narrow, jax.tree.map(lambda x: x.astype(jnp.bfloat16), nnx.state(model)))
    return narrow


def gap(trainer: Decoder, samples: Samples) -> float:
    """The mean distance of a sampled token's log-probability from the rollout's."""
    logprobs = completion_logprobs(trainer, samples, temperature=1.0)  # One program for each shape.
    counted = samples.mask[:, -samples.logprobs.shape[1] :]
    return float(np.abs(logprobs - samples.logprobs)[counted].mean())


def main() -> None:
    names = ["bf16", *METHODS, BLOCKS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="*", choices=names, default=names)
    parser.add_argument("--cache", type=Path, default=Path(".cache/bench"))
    arguments = parser.parse_args()

    directories = masters(arguments.cache)
    model = load_decoder(MODEL, one_device())
    tokenizer = Tokenizer(model_directory(MODEL))
    prompts = [tokenizer.encode(TURN.format(question)) for question in QUESTIONS]
    text = _text(8)
    print("| format | perplexity | changes | bytes of a step | gap | with fake quantization |")
    print("|---|---|---|---|---|---|")
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as scratch:
            export, served, fake = make_format(name, model, Path(scratch, "model"))
            report = step(export, model, directories, Path(scratch, "store"))
        perplexity = np.exp(-_logprobs(served, text).mean())
        samples = generate(
            in_bfloat16(served),
            prompts,
            jax.random.key(0),
            mesh=one_device(),
            max_new_tokens=32,
            eos_ids=read_eos_ids(model_directory(MODEL)),
        )
        with_fake = "" if fake is None else f"{gap(fake, samples):.3f}"
        cells = [name, f"{perplexity:.2f}", f"{report.changed:,}", f"{report.wire_bytes:,}"]
        cells += [f"{gap(model, samples):.3f}", with_fake]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

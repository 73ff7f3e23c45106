"""The settings of a run. `docs/config.md` describes every key."""

import decimal
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.fields import FieldInfo

import jaxrefit as jr

from .architecture import DecoderConfig, read_architecture
from .hub import model_directory

BUILT_IN_REWARDS = ("exact", "numeric", "math")
_PROJECTIONS = "_proj$"  # Attention, MLPs and experts, but neither a router nor the head.
_BLOCK_SIZES = {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16}  # As their specifications have them.
_MOST_SIMULATED_DEVICES = 1024  # Each has threads of its own.
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "fp16": "float16",
    "f32": "float32",
    "fp32": "float32",
}


def _choice(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    return _DTYPE_ALIASES.get(_choice(value), _choice(value)) if isinstance(value, str) else value


def _exponent(value: Any) -> Any:
    """Spells out `1e4`, which pydantic takes for no integer."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)?[eE]\+?[0-9]{1,2}", value):
        return f"{decimal.Decimal(value):f}"
    return value


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError(f"expected text without a NUL character, found {text!r}")
    return text


def _expand_home(text: str) -> str:
    try:
        return str(Path(text).expanduser()) if text.startswith("~") else text
    except RuntimeError:
        raise ValueError(f"expected the home directory of a known user, found {text!r}") from None


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"expected a regular expression, found {text!r}: {error}") from None


def _reward(text: str) -> str:
    if _choice(text) in BUILT_IN_REWARDS:
        return _choice(text)
    source, _, function = text.strip().rpartition(":")
    if not (source and function.isidentifier()):
        raise ValueError(
            "expected 'exact', 'numeric', 'math', 'file.py:function' or 'module:function', "
            f"found {text!r}"
        )
    return f"{_expand_home(_no_nul(source))}:{function}"


def _not_a_switch(path: str) -> str:
    if _choice(path) in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(f"expected a path, found {path!r}. To write nothing, leave the key out")
    return path


def _local(path: str) -> str:
    if "://" in path:
        raise ValueError(f"expected a path on a local or mounted file system, found {path!r}")
    return path


Exponent = BeforeValidator(_exponent)
Count = Annotated[int, Field(ge=1), Exponent]
Positive = Annotated[float, Field(gt=0)]
Location = Annotated[
    str, Field(min_length=1), AfterValidator(_no_nul), AfterValidator(_expand_home)
]
LocalPath = Annotated[Location, AfterValidator(_local)]
OutputPath = Annotated[LocalPath, AfterValidator(_not_a_switch)]
Text = Annotated[str, Field(min_length=1)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_pattern)]
AnyCase = BeforeValidator(_choice)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class RandomModel(Section):
    vocab_size: Annotated[int, Field(ge=2), Exponent]
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    tie_word_embeddings: bool = False
    num_local_experts: Annotated[int, Field(ge=0), Exponent] = 0
    num_experts_per_tok: Annotated[int, Field(ge=0), Exponent] = 0

    def architecture(self) -> DecoderConfig:
        return DecoderConfig(**self.model_dump())

    @pydantic.model_validator(mode="after")
    def _can_be_built(self) -> Self:
        try:
            self.architecture()
        except jr.RefitError as error:
            raise ValueError(str(error)) from None
        return self


class Model(Section):
    name: Location | None = None
    random: RandomModel | None = None

    def architecture(self) -> DecoderConfig:
        if self.random is not None:
            return self.random.architecture()
        return read_architecture(model_directory(str(self.name)))

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name is None) == (self.random is None):
            found = "neither" if self.name is None else "both"
            raise ValueError(f"expected either 'name' or 'random', found {found}")
        return self


class Task(Section):
    name: Annotated[Literal["addition", "counting"], AnyCase] | None = None
    prompt: str | None = None
    largest: Annotated[int, Field(ge=1, le=10**12), Exponent] | None = None

    file: LocalPath | None = None
    prompt_column: Text = "prompt"
    answer_column: Text = "answer"
    reward: Annotated[str, AfterValidator(_reward)] = "exact"
    chat_template: bool = True
    system: Text | None = None
    enable_thinking: bool | None = None
    max_prompt_tokens: Count = 512

    @pydantic.model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        if (self.name is None) == (self.file is None):
            found = "neither" if self.name is None else "both"
            raise ValueError(f"expected either 'name' or 'file', found {found}")
        fields = type(self).model_fields
        given = [key for key in fields if getattr(self, key) != fields[key].default]
        for key in ("prompt", "largest"):
            if self.name == "addition" and key not in given:
                raise ValueError(f"expected '{key}' for the addition task, found none")
            if self.name != "addition" and key in given:
                advice = "Did you mean prompt_column?" if self.file else "Remove it."
                raise ValueError(f"'{key}' belongs to the addition task. {advice}")
        for key in given:
            if self.file is None and key not in ("name", "prompt", "largest"):
                raise ValueError(f"'{key}' belongs to a task with a 'file'. Remove it.")
            if not self.chat_template and key in ("system", "enable_thinking"):
                raise ValueError(f"'{key}' needs the chat template, and chat_template is false")
        if self.prompt is not None and set(re.findall(r"{\w+}", self.prompt)) != {"{a}", "{b}"}:
            raise ValueError(
                f"expected a prompt with the fields {{a}} and {{b}} alone, found {self.prompt!r}"
            )
        return self


class Evaluation(Section):
    file: LocalPath | None = None
    prompts: Count | None = None
    every: Count = 10

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.file is None) == (self.prompts is None):
            found = "neither" if self.file is None else "both"
            raise ValueError(f"expected either 'file' or 'prompts', found {found}")
        return self


class Sampling(Section):
    prompts: Count = 4
    group_size: Annotated[int, Field(ge=2), Exponent] = 8
    max_new_tokens: Count = 16
    temperature: Positive = 1.0


class Training(Section):
    learning_rate: Positive = 1e-6
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    max_grad_norm: Positive = 1.0
    clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    kl: Annotated[float, Field(ge=0)] = 0.0


class Refit(Section):
    store: Location | None = None
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], BeforeValidator(_dtype)] = (
        "bfloat16"
    )
    codec: Annotated[Literal["fast", "compact"], AnyCase] = "fast"
    anchor_every: Count = 50


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=2**16), Exponent]
    alpha: Positive | None = None
    pattern: Pattern = _PROJECTIONS
    send: Annotated[Literal["adapters", "folded"], AnyCase] = "adapters"


class Quantize(Section):
    method: Annotated[Literal["int8", "int4", "nf4", "fp8", "mxfp4", "mxfp8", "nvfp4"], AnyCase]
    block_size: Count = 64
    pattern: Pattern = _PROJECTIONS
    fake: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _own_block_size(cls, keys: Any) -> Any:
        method = str(_choice(keys.get("method"))) if isinstance(keys, dict) else None
        if method in _BLOCK_SIZES and keys.get("block_size") is None:
            return keys | {"block_size": _BLOCK_SIZES[method]}
        return keys


class Checkpoint(Section):
    directory: Location
    every: Count = 10
    keep: Count = 2


class Metrics(Section):
    file: OutputPath | None = None
    tensorboard: OutputPath | None = None


class Routing(Section):
    replay: bool = True
    trace: OutputPath | None = None
    trace_steps: Count | None = None

    @pydantic.model_validator(mode="after")
    def _steps_have_a_trace(self) -> Self:
        if self.trace_steps is not None and self.trace is None:
            raise ValueError("expected 'trace', the directory for 'trace_steps', found none")
        return self


class Process(Section):
    mesh: Annotated[dict[str, Count], Field(min_length=1)]
    axis_type: Annotated[Literal["explicit", "auto"], AnyCase] = "explicit"
    platform: Annotated[Literal["cpu", "cuda", "rocm", "tpu"], AnyCase] = "cpu"
    env: dict[str, Annotated[str, AfterValidator(_no_nul)]] = {}

    @property
    def device_count(self) -> int:
        return math.prod(self.mesh.values())

    @pydantic.field_validator("mesh")
    @classmethod
    def _known_axes(cls, mesh: dict[str, int]) -> dict[str, int]:
        for axis in mesh.keys() - {"data", "model"}:
            raise ValueError(f"expected the axes 'data' and 'model', found {axis!r}")
        return mesh

    @pydantic.field_validator("env")
    @classmethod
    def _variable_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not re.fullmatch(r"[^=\0]+", name):
                raise ValueError("expected entries as NAME: value, with no '=' in a name")
        return env

    @pydantic.model_validator(mode="after")
    def _can_be_simulated(self) -> Self:
        if self.platform == "cpu" and self.device_count > _MOST_SIMULATED_DEVICES:
            raise ValueError(
                f"expected a mesh of at most {_MOST_SIMULATED_DEVICES} simulated devices, "
                f"found {self.device_count}"
            )
        return self


class RunConfig(Section):
    model: Model
    task: Task
    steps: Count
    seed: Annotated[int, Field(ge=0, lt=2**31), Exponent] = 0
    lag: Annotated[int, Field(ge=0, le=1)] = 0
    sampling: Sampling = Sampling()
    training: Training = Training()
    refit: Refit = Refit()
    evaluation: Evaluation | None = None
    metrics: Metrics = Metrics()
    lora: Lora | None = None
    quantize: Quantize | None = None
    checkpoint: Checkpoint | None = None
    routing: Routing | None = None
    trainer: Process = Process(mesh={"data": 2})
    rollout: Process = Process(mesh={"model": 2})

    @property
    def sends_adapters(self) -> bool:
        return self.lora is not None and self.lora.send == "adapters"

    @pydantic.model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.task.name != "counting" and self.model.name is None:
            task = "task.name: addition" if self.task.name else "task.file: a file of prompts"
            raise ValueError(
                f"{task} needs a tokenizer, and a random model has none. "
                "Use the counting task, or set model.name."
            )
        if self.evaluation is not None and self.evaluation.file and self.task.file is None:
            raise ValueError(
                "evaluation.file: it needs task.file, whose columns and reward it shares. "
                "For a built-in task, set evaluation.prompts instead."
            )
        if self.quantize is not None and self.quantize.fake and self.sends_adapters:
            raise ValueError(
                "quantize.fake: adapters that are sent alone already train on the quantized base. "
                "Remove it, or set lora.send: folded."
            )
        trainer, rollout = self.trainer, self.rollout
        if trainer.platform == rollout.platform != "cpu" and trainer.env == rollout.env:
            raise ValueError(
                f"trainer.env, rollout.env: both processes would claim every {trainer.platform} "
                f"device. Give each its own, as in env: {{CUDA_VISIBLE_DEVICES: '0,1'}}."
            )
        return self


def config_keys(section: type[Section] = RunConfig) -> dict[tuple[str, ...], FieldInfo]:
    """Every key and section, by its path."""
    keys: dict[tuple[str, ...], FieldInfo] = {}
    for name, field in section.model_fields.items():
        keys[name,] = field
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys |= {(name, *key): inner for key, inner in config_keys(kind).items()}
    return keys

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

_PROJECTIONS = "_proj$"  # Attention, MLPs and experts, but neither a router nor the head.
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


Exponent = BeforeValidator(_exponent)
Count = Annotated[int, Field(ge=1), Exponent]
Positive = Annotated[float, Field(gt=0)]
Location = Annotated[
    str, Field(min_length=1), AfterValidator(_no_nul), AfterValidator(_expand_home)
]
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
    name: Annotated[Literal["addition", "counting"], AnyCase]
    prompt: str | None = None
    largest: Annotated[int, Field(ge=1, le=10**12), Exponent] | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        for key, value in (("prompt", self.prompt), ("largest", self.largest)):
            if self.name == "addition" and value is None:
                raise ValueError(f"expected '{key}' for the addition task, found none")
            if self.name != "addition" and value is not None:
                raise ValueError(f"'{key}' belongs to the addition task; remove it")
        if self.prompt is not None and set(re.findall(r"{\w+}", self.prompt)) != {"{a}", "{b}"}:
            raise ValueError(
                f"expected a prompt with the fields {{a}} and {{b}} alone, found {self.prompt!r}"
            )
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
    method: Annotated[Literal["int8", "int4", "nf4", "fp8"], AnyCase]
    block_size: Count = 64
    pattern: Pattern = _PROJECTIONS


class Checkpoint(Section):
    directory: Location
    every: Count = 10
    keep: Count = 2


class Routing(Section):
    replay: bool = True
    trace: Location | None = None
    trace_steps: Count | None = None

    @pydantic.field_validator("trace")
    @classmethod
    def _is_no_switch(cls, trace: str | None) -> str | None:
        if _choice(trace) in ("true", "false", "yes", "no", "on", "off"):
            raise ValueError(
                f"expected a directory, found {trace!r}. For no trace, leave the key out"
            )
        return trace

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
    sampling: Sampling = Sampling()
    training: Training = Training()
    refit: Refit = Refit()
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
        if self.task.name == "addition" and self.model.name is None:
            raise ValueError(
                "task.name: addition needs a tokenizer, and a random model has none. "
                "Use the counting task, or set model.name."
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

"""Writes the API reference, `docs/api/`, from the signatures and docstrings."""

import enum
import fnmatch
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tools import public
from tools.public import Name

FOLDER = public.ROOT / "docs" / "api"

_WIDTH = 100
_NOTICE = "<!-- Written by `make reference`. To change it, edit the docstrings. -->"


class Task(NamedTuple):
    """One page of the reference.

    Attributes:
        guides: The pages of the manual that explain the task.
        names: Its names in order, without ``jaxrefit.``. A pattern with ``*`` takes the names that
            have no place yet, functions first.
    """

    file: str
    title: str
    guides: str
    names: str


TASKS = (
    Task(
        "refit",
        "Send weights to servers",
        "sync production vllm",
        "Publisher Subscriber HostSubscriber copy_weights PublishReport PullReport "
        "encode_delta apply_delta digest estimate_memory MemoryEstimate",
    ),
    Task(
        "export",
        "Map weights to a server's layout",
        "export",
        "export.chain export.rename export.conform export.Feed export.save_version export.*",
    ),
    Task(
        "integrations",
        "Plug into Tunix, MaxText and sglang-jax",
        "tunix maxtext sglang-jax",
        "integrations.tunix.rollout_engine integrations.tunix.* integrations.maxtext.* "
        "integrations.sglang_jax.follow integrations.sglang_jax.*",
    ),
    Task(
        "lora",
        "Train with LoRA",
        "lora surgery",
        "apply_lora_to_layers fold_lora split_lora_params merge_lora_params save_peft_adapter "
        "load_peft_adapter register_layer",
    ),
    Task(
        "compression",
        "Quantize and prune",
        "quantization sparsity",
        "quantize_linear_layers dequantize_linear_layers fake_quantize_layers QuantizationMethod "
        "get_dot_general_by_bits apply_quantized_dot_general apply_fp8_dot_general "
        "overwrite_with_gradient OverWriteWithGradient sparsify_layers densify_layers "
        "apply_sparsity_to_params storage_report StorageReport",
    ),
    Task(
        "remat",
        "Rematerialize, and count flops and memory",
        "remat",
        "remat_layers auto_remat RematPolicy get_gradient_checkpoint_policy "
        "compare_remat_policies RematComparison trace TraceResult layer_costs LayerCost*",
    ),
    Task(
        "checkpoint",
        "Save and load checkpoints",
        "checkpoint",
        "Checkpointer save_checkpoint load_checkpoint checkpoint.*_hf checkpoint.HFTensor "
        "checkpoint.*",
    ),
    Task(
        "routing",
        "Replay the routes of a mixture of experts",
        "routing",
        "routing.TopK routing.record_routes routing.replay_routes routing.*",
    ),
    Task(
        "multimodal",
        "Build image and video prompts",
        "multimodal",
        "multimodal.prepare_images multimodal.prepare_videos multimodal.build_* multimodal.*",
    ),
    Task(
        "tracker",
        "Use NeMo RL's sparse payloads",
        "tracker",
        "delta.DeltaCompressionTracker delta.*",
    ),
    Task(
        "helpers",
        "Port code from EasyDeL",
        "names",
        "extract_static_parameters control_mlp_sharding PartitionAxis canonicalize_dtype "
        "is_flatten add_start_docstrings ModuleCaches",
    ),
    Task("errors", "Handle errors", "errors", "RefitError *Error"),
)


def pages() -> dict[str, str]:
    """The text of each file."""
    placed = _names_by_task()
    blocks = {"README.md": _index(placed)}
    blocks |= {f"{task.file}.md": _page(task, names) for task, names in placed.items()}
    return {file: "\n\n".join([_NOTICE, *parts]) + "\n" for file, parts in blocks.items()}


def _names_by_task() -> dict[Task, list[Name]]:
    names = [name for namespace in public.namespaces() for name in public.names_in(namespace)]
    left = {name.path: name for name in names}
    placed: dict[Task, list[Name]] = {task: [] for task in TASKS}
    for task in TASKS:
        for pattern in task.names.split():
            paths = fnmatch.filter(left, f"jaxrefit.{pattern}")
            if not paths:
                raise ValueError(f"TASKS in {__file__} has {pattern}, which matches no name.")
            placed[task] += sorted(map(left.pop, paths), key=lambda x: not x.source.is_function)
    if left:
        raise ValueError(f"Add these names to TASKS in {__file__}: {', '.join(left)}.")
    return placed


def _index(placed: dict[Task, list[Name]]) -> Iterator[str]:
    yield "# API reference"
    yield (
        "These are all the public names, by task. Anything that is not listed here may change. "
        "`jr` stands for `import jaxrefit as jr`."
    )
    for task, names in placed.items():
        yield f"## [{task.title}]({task.file}.md)"
        yield ", ".join(f"[`{_title(x)}`]({task.file}.md#{_anchor(x, names)})" for x in names)


def _page(task: Task, names: list[Name]) -> Iterator[str]:
    yield f"# {task.title}"
    guides = ", ".join(f"[{x}.md](../{x}.md)" for x in task.guides.split())
    yield f"This page is part of the [API reference](README.md). For a guide, see {guides}."
    modules = {x.path.split(".")[2]: None for x in names if ".integrations." in x.path}
    if modules:
        yield _code(f"from jaxrefit.integrations import {', '.join(sorted(modules))}")
    rows = [f"| [`{_title(x)}`](#{_anchor(x, names)}) | {_summary(x)} |" for x in names]
    yield "\n".join(["| name | summary |", "|---|---|", *rows])
    for name in names:
        yield f"## `{_title(name)}`"
        first = next(x for x in names if x.source is name.source)
        if first is not name:
            yield f"This is another name for [`{_title(first)}`](#{_anchor(first, names)})."
        elif name.source.is_attribute:
            yield _code(f"{name.name} = {public.spell_type(name.source.value)}")
            yield from _docstring(name)
        elif name.source.is_class:
            yield from _class(name)
        else:
            yield _signature(name)
            yield from _docstring(name)


def _title(name: Name) -> str:
    """The name as a program writes it."""
    return name.path.removeprefix("jaxrefit.integrations.").replace("jaxrefit.", "jr.")


def _anchor(name: Name, names: list[Name]) -> str:
    """Anchors have no case, so a later heading that differs only in that gets a number."""
    twins = [x.path for x in names if x.path.lower() == name.path.lower()]
    slug = _title(name).lower().replace(".", "")
    return slug + (f"-{n}" if (n := twins.index(name.path)) else "")


def _class(cls: Name) -> Iterator[str]:
    if public.parameters_of(cls) is not None:
        yield _signature(cls)
    yield from _docstring(cls)
    members = public.members_of(cls)
    bases = " and ".join(f"`{base}`" for base in public.bases_of(cls.source))
    facts = [f"It is a subclass of {bases}."] if bases else []
    if any(member.name == "__enter__" for member in members):
        facts.append("It is a context manager.")
    if facts:
        yield " ".join(facts)

    described = {x.name: x.description for s in _sections(cls, "attributes") for x in s.value}
    rows = []
    for member in (x for x in members if x.source.is_attribute):
        label, source = member.name, member.source
        if isinstance(member.live, enum.Enum):
            label += f" = {public.spell_value(member.live)}"
        elif source.annotation:
            label += f": {public.spell_type(source.annotation)}"
        text = described.pop(member.name, source.docstring.value if source.docstring else "")
        rows.append(_item(label, text))
    rows += [_item(label, text) for label, text in described.items()]
    if rows:
        yield "**Members**" if issubclass(cls.live, enum.Enum) else "**Attributes**"
        yield "\n".join(rows)
    for member in members:
        if member.source.is_function and (member.source.docstring or member.name[0] != "_"):
            yield f"### `{cls.name}.{member.name}`"
            yield _signature(member)
            yield from _docstring(member)


def _signature(name: Name) -> str:
    parameters = public.parameters_of(name, annotated=True) or []
    returns = name.source.is_function and name.source.returns
    end = f") -> {public.spell_type(returns)}" if returns else ")"
    if any(x.callable_path == "contextlib.contextmanager" for x in name.source.decorators):
        end = end.replace("Iterator[", "ContextManager[", 1)
    text = f"{name.name}({', '.join(parameters)}{end}"
    if len(text) > _WIDTH:
        text = "\n".join([f"{name.name}(", *(f"    {x}," for x in parameters), end])
    return _code(text)


def _sections(name: Name, kind: str | None = None) -> list[Any]:
    sections = name.source.docstring.parse(warnings=False) if name.source.docstring else []
    return [section for section in sections if kind in (None, section.kind.value)]


def _docstring(name: Name) -> Iterator[str]:
    for section in _sections(name):
        match section.kind.value:
            case "text":
                yield from map(_paragraph, section.value.split("\n\n"))
            case "examples":
                for _, text in section.value:
                    yield from map(_paragraph, text.split("\n\n"))
            case "parameters":
                yield "**Arguments**"
                yield "\n".join(_item(x.name, x.description) for x in section.value)
            case "raises":
                yield "**Raises**"
                yield "\n".join(_item(str(x.annotation), x.description) for x in section.value)
            case "returns" | "yields" as kind:
                # griffe makes an item of each line, and takes what precedes a colon for a name.
                lines = [f"{x.name}: " * bool(x.name) + x.description for x in section.value]
                yield f"**{kind.title()}.** {_prose(' '.join(lines))}"
            case "attributes":
                pass  # _class lists them, with their types.
            case kind:
                raise ValueError(f"{name.path}: {__file__} cannot show a section of {kind}.")


def _summary(name: Name) -> str:
    if name.source.docstring is None:
        return "A type alias." if name.source.is_attribute else ""
    return _prose(" ".join(name.source.docstring.value.split("\n\n")[0].split())).replace(
        "|", r"\|"
    )


def _item(label: str, text: str) -> str:
    return f"- `{label}`" + (f": {_prose(' '.join(text.split()))}" if text else "")


def _paragraph(text: str) -> str:
    if text.startswith(">>>"):
        return _code(text, "pycon")
    return text if text.startswith("    ") else _prose(text)


def _prose(text: str) -> str:
    """Docstrings mark code with double backticks. Outside it, HTML and emphasis are not meant."""
    pieces = re.split(r"``?(.+?)``?", text, flags=re.DOTALL)
    return "".join(
        f"`{piece}`" if number % 2 else re.sub(r"<(?=\S)|\*\*", r"\\\g<0>", piece)
        for number, piece in enumerate(pieces)
    )


def _code(text: str, language: str = "py") -> str:
    return f"```{language}\n{text}\n```"


if __name__ == "__main__":
    written = pages()
    for stale in {file.name for file in FOLDER.glob("*.md")} - set(written):
        (FOLDER / stale).unlink()
    for file, text in written.items():
        (FOLDER / file).write_text(text, encoding="utf-8")

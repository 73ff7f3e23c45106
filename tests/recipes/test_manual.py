"""Holds `docs/recipe.md` and `docs/config.md` to the settings."""

import re
import shlex
import sys
from pathlib import Path

import pydantic
import yaml

from jaxrefit.recipes import shipped_configs
from jaxrefit.recipes.config import RunConfig, config_keys
from jaxrefit.recipes.config_file import load_config
from jaxrefit.recipes.data import read_rows
from jaxrefit.recipes.rewards import Reward

DOCS = Path(__file__).parents[2] / "docs"
GUIDE, PAGE = ((DOCS / name).read_text("utf-8") for name in ("recipe.md", "config.md"))
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def type_of(field):
    schema = pydantic.TypeAdapter(field.rebuild_annotation()).json_schema()
    schema = schema.get("anyOf", [schema])[0]
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    name = {"string": "text", "object": "mapping"}.get(schema["type"], schema["type"])
    bounds = ", ".join(
        f"{sign} {schema[key]:.15g}" for key, sign in BOUNDS.items() if key in schema
    )
    return "count" if (name, bounds) == ("integer", "≥ 1") else f"{name} {bounds}".strip()


def test_every_key_is_listed_with_its_type_and_default():
    rows = re.findall(
        r"^\| `(\S+)` \| (.+?) \| (.+?) \| .+ \|$",
        PAGE.partition("## Keys")[2],
        re.M,
    )
    keys = config_keys()
    sections = {key[:-1] for key in keys}
    fields = {".".join(k): x for k, x in keys.items() if k not in sections and k[0] != "rollout"}
    assert sorted(key for key, _, _ in rows) == sorted(fields)
    for key, kind, default in rows:
        field = fields[key]
        assert kind == type_of(field), key
        if field.is_required() or field.default is None:
            assert default == ("required" if field.is_required() else "none"), key
        else:
            adapter = pydantic.TypeAdapter(field.annotation)
            assert adapter.validate_python(yaml.safe_load(default.strip("`"))) == field.default, key


def test_the_required_sections_and_the_default_meshes_are_as_stated():
    fields = RunConfig.model_fields
    assert [name for name in fields if fields[name].is_required()] == ["model", "task", "steps"]
    assert fields["rollout"].annotation is fields["trainer"].annotation
    meshes = re.search(r"trainer has the mesh `(.+)`,\s+and the rollout `(.+)`", PAGE).groups()
    assert [*map(yaml.safe_load, meshes)] == [
        fields[x].default.mesh for x in ("trainer", "rollout")
    ]


def test_the_example_job_and_the_example_overrides_load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert set(re.findall(r"\(\.\./configs/([\w-]+)\.yaml\)", PAGE)) == set(shipped_configs())
    for name, language in [("job.yaml", "yaml"), ("questions.csv", "csv"), ("reward.py", "py")]:
        (tmp_path / name).write_text(re.search(rf"```{language}\n(.*?)```", GUIDE, re.S)[1])
    task = load_config(tmp_path / "job.yaml").task
    row, *_ = read_rows(Path(task.file), task.prompt_column, task.answer_column, needs_answer=True)
    assert Reward(task.reward)(row, "It is Lima.") == 1
    commands = [shlex.split(line) for line in re.findall(r"^jaxrefit run (.+=.+)", PAGE, re.M)]
    assert commands
    for name, *overrides in commands:
        assert load_config(name, overrides) != load_config(name)

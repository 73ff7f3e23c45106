"""The manual's code runs, its links resolve, and its tables agree with the source."""

import csv
import functools
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import jax
import nbformat
import numpy as np
import pytest
from flax import nnx
from markdown_it import MarkdownIt

import jaxrefit as jr
from jaxrefit.store.records import Part
from jaxrefit.wire.container import FORMAT_VERSION
from tests.sync import servers
from tools import public, reference, surface

ROOT = Path(__file__).parents[1]
MANUAL = [
    str(page.relative_to(ROOT))
    for pattern in ("README.md", "docs/**/*.md", "notebooks/README.md")
    for page in sorted(ROOT.glob(pattern))
]
TUTORIAL = "docs/tutorial.md"


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)


@pytest.fixture
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if python_blocks(page) and page not in ("README.md", TUTORIAL)]
)
def test_a_pages_code_runs_and_its_assertions_hold(page, empty_directory):
    code = "\n".join(python_blocks(page))
    assert "assert " in code
    exec(compile(code, page, "exec"), {})


def test_the_readmes_five_lines_refit_a_model(empty_directory):
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    served = nnx.Linear(8, 8, param_dtype="bfloat16", rngs=nnx.Rngs(1))
    (code,) = python_blocks("README.md")
    exec(code, {"jr": jr, "model": model, "served": served})
    assert (served.kernel[...] == model.kernel[...].astype("bfloat16")).all()


def test_the_tutorials_two_processes_end_with_the_same_bits_through_s3(empty_directory):
    for code in python_blocks(TUTORIAL):
        Path(re.match(r"# (\w+\.py)", code)[1]).write_text(code)
    exports = " ".join(re.findall(r"^export (.*)", read(TUTORIAL), re.M))
    environment = os.environ | dict(pair.split("=") for pair in exports.split())
    with servers.moto() as s3:
        assert environment["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
        environment["AWS_ENDPOINT_URL"], url = s3.options["endpoint"], s3.place()
        options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "server.py", url], **options) as server:
            try:
                command = [sys.executable, "trainer.py", url]
                trained = subprocess.run(command, check=True, timeout=600, **options).stdout
                served = server.communicate(timeout=600)[0]
            finally:
                server.kill()

    assert server.returncode == 0 and served.split()[-1] == trained.split()[-1]
    anchor, *deltas = (int(x.replace(",", "")) for x in re.findall(r"([\d,]+) bytes", trained))
    assert len(deltas) == 9 and max(deltas) < anchor / 20


def test_the_api_reference_is_current():
    stored = {file.name: read(file) for file in reference.FOLDER.glob("*.md")}
    fresh = reference.pages()
    stale = sorted(name for name in {*stored, *fresh} if stored.get(name) != fresh.get(name))
    assert not stale, "docs/api/ is behind the source. Run `make reference`."


def test_the_first_name_of_each_task_and_each_class_of_the_refit_has_an_example():
    names = {x.path: x for space in public.namespaces() for x in public.names_in(space)}
    main = [task.names.split()[0] for task in reference.TASKS]
    main += ["Subscriber", "HostSubscriber", "copy_weights", "encode_delta", "export.Feed"]
    main = [x for x in main if not x.startswith("integrations.") and not x.endswith("Error")]
    assert [x for x in main if ">>>" not in names[f"jaxrefit.{x}"].source.docstring.value] == []


@functools.cache
def tokens(file):
    text = read(file)
    if file.suffix == ".ipynb":
        cells = nbformat.reads(text, 4).cells
        text = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return MarkdownIt("commonmark").enable("table").parse(text)


def anchors(file):
    """The anchors that GitHub gives to the headings."""
    titles = [
        "".join(child.content for child in inline.children)
        for opening, inline in zip(tokens(file), tokens(file)[1:], strict=False)
        if opening.type == "heading_open"
    ]
    slugs = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def links(file):
    children = [child for token in tokens(file) for child in token.children or ()]
    return filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in children))


def dead_links(file):
    for link in links(file):
        url = urlsplit(link)
        target = (file.parent / unquote(url.path)).resolve() if url.path else file
        if not url.scheme and not (
            target.exists()
            and (not url.fragment or (target.suffix == ".md" and url.fragment in anchors(target)))
        ):
            yield link


def test_every_relative_link_and_anchor_resolves():
    files = [*(ROOT / page for page in MANUAL), *ROOT.glob("notebooks/*.ipynb")]
    assert [(file.name, link) for file in files for link in dead_links(file)] == []


def test_the_readme_links_to_every_page():
    linked = {urlsplit(link).path for link in links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - linked == set()


def test_a_dead_link_is_noticed(tmp_path):
    (tmp_path / "b.md").write_text("# The `x.y_z` rule\n## Twin\n## twin\n```sh\n# Comment\n```")
    (tmp_path / "a.md").write_text(
        "# Top\n[1](b.md#the-xy_z-rule) [2](b.md#twin-1) [3](#top) [4](https://example.org/c.md)\n"
        "`[5](code.md)` [6](b.md#comment) [7](#twin)\n\n| a |\n|---|\n| ![8](gone.png) |"
    )
    assert list(dead_links(tmp_path / "a.md")) == ["b.md#comment", "#twin", "gone.png"]


def test_the_manual_names_every_make_target_and_no_other():
    text = "\n".join(map(read, MANUAL))
    named = set(re.findall(r"(?:^|`)make ([a-z][\w-]*)", text, re.M))
    for cell, _ in rows("docs/contributing.md", "target"):
        named |= set(re.findall(r"`([\w-]+)`", cell))
    assert named == set(re.findall(r"^([a-z][\w-]*):", read("Makefile"), re.M))


def test_the_page_of_commands_has_every_command_with_its_flags():
    introduction, *sections = re.split(r"^## ", read("docs/cli.md"), flags=re.M)
    flags = functools.partial(re.findall, r"(?<![\w-])--[a-z][a-z-]+")
    shared = {"--help", "--json", "--storage-option"}
    assert shared <= set(flags(introduction))
    expected = {}
    for command, flag in re.findall(
        r"^\$ jaxrefit (\w\S*) (--\S+)", "\n".join(surface.current()), re.M
    ):
        expected.setdefault(command, set()).update({flag} - shared)
    assert {text.split()[0]: set(flags(text)) - shared for text in sections} == expected


def rows(page, first_heading):
    """The cells of every table on the page whose first column has that heading."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", read(page), re.M)
    lines = "".join(tables).splitlines()
    assert lines
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_the_table_of_errors_has_each_class_with_its_ways_to_catch_it():
    expected = {}
    for file in (ROOT / "jaxrefit").rglob("*.py"):
        for name in re.findall(r"^class (\w+Error)\(", read(file), re.M):
            module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
            kind = getattr(importlib.import_module(module), name)
            assert issubclass(kind, jr.RefitError)
            expected[name] = {x.__name__ for x in kind.__mro__[:-3] if x.__module__ == "builtins"}
            expected[name] -= {"LookupError"}
    found = {
        re.search(r"\w+Error", name)[0]: set(re.findall(r"\w+Error", also))
        for name, also, *_ in rows("docs/errors.md", "error")
    }
    assert found == expected


def test_each_stored_format_is_listed_with_golden_files_that_have_its_label():
    label, golden = r"jaxrefit\.[a-z]+/\d+", ROOT / "tests" / "golden"
    source = "".join(read(file) for file in (ROOT / "jaxrefit").rglob("*.py"))
    kinds = [cells[0].strip("`") for cells in rows("docs/format.md", "kind")]
    written = {*re.findall(label, source), *(f"jaxrefit.{x}/{FORMAT_VERSION}" for x in kinds)}
    unlisted = set(golden.iterdir())
    for formats, names in rows("docs/format.md", "format"):
        paths = [golden / name for name in names.split("`")[1::2]]
        assert set(paths) <= unlisted
        unlisted -= set(paths)
        files = [file for path in paths for file in [path, *path.rglob("*")] if file.is_file()]
        for listed in re.findall(label, formats):
            assert any(listed.encode() in file.read_bytes() for file in files), listed
            written.discard(listed)
    assert not written and not unlisted


def integer_product(terms):
    dot = jr.get_dot_general_by_bits(8, "serve")["dot_general"]
    x = jax.ShapeDtypeStruct((terms,), "float32")
    jax.eval_shape(lambda x: dot(x, x, (((0,), (0,)), ((), ()))), x)


def sparse_matrix(elements):
    jr.apply_sparsity_to_params({"w": np.broadcast_to(np.float32(0), (elements, 1))})


def subscribe(name_length, lease):
    """The relay is a socket that does not exist, and nothing is sent to it before a pull."""
    relay = f"unix://{Path.cwd()}/no-relay.sock?lease={lease}"
    jr.Subscriber("unused", relay=relay, name="a" * name_length).close()


# Each row of the table: the constant that holds its limit, or a call that takes a size.
LIMITS = {
    "axes of a leaf": "core.schema:MAX_AXES",
    "words in one shard of a leaf": "arrays.sharding:MAX_SHARD_WORDS",
    "`metadata`, as JSON": "store.records:MAX_METADATA_BYTES",
    "`peer_timeout`, in seconds": lambda n: jr.Subscriber("unused", peer_timeout=n).close(),
    "changes in an item of a sparse payload": "delta.nemo.payload:_MAX_ITEM_CHANGES",
    "a file's header": "wire.container:_MAX_HEADER_BYTES",
    "a file's index, decompressed": "wire.container:MAX_INDEX_BYTES",
    "a manifest, an anchor's record or the mark": "store.backends:MAX_READ_BYTES",
    "words in a tile": "wire.tiles:MAX_TILE_WORDS",
    "levels of nesting in a state": "checkpoint.state:_MAX_DEPTH",
    "plain values and `ShardedObject`s": "checkpoint.manifest:MAX_BYTES",
    "the OCDBT manifest": "checkpoint.storage:MAX_INDEX_BYTES",
    "a JSON file of a model, or of Orbax's": "files.access:MAX_JSON_BYTES",
    "bytes in a safetensors header": "files.safetensors_io:MAX_HEADER_BYTES",
    "a LoRA rank": "infra.lora.adapter:_MAX_RANK",
    "`adapter_config.json`": "infra.lora.peft_format:_MAX_BYTES",
    "steps of fp8 `history`": "infra.quantized_dot:_MAX_HISTORY",
    "terms in the sum of an 8-bit product": integer_product,
    "`num_experts`": jr.routing.route_dtype,
    "positions in a row of routes": "routing.routes:MAX_WIDTH",
    "a size or count in a config": "multimodal.config:MAX_COUNT",
    "pixels of an image or frame, unless you set `max_pixels`": "multimodal.decoding:MAX_PIXELS",
    "a processor's or model's JSON config": "multimodal.families:_MAX_FILE_BYTES",
    "a video's frame manifest": "multimodal.decoding:_MAX_MANIFEST_BYTES",
    "a YAML config": "recipes.config_file:_MAX_BYTES",
    "its keys and values, with aliases expanded": "recipes.config_file:_MAX_VALUES",
    "its levels of nesting": "recipes.config_file:_MAX_DEPTH",
    "a data file": "recipes.data:_MAX_BYTES",
    "the line of a CSV header": "recipes.data:_MOST_TITLE_LINES",
    "`tokenizer.json`": "recipes.hub:_MAX_TOKENIZER_BYTES",
    "a model's config or chat template": "recipes.hub:_MAX_JSON_BYTES",
}


def figure(text):
    match = re.fullmatch(r"([\d,]+)(?:\^(\d+))?(?: - (\d+))?(?: ([KMG])iB)?", text)
    base, power, less, unit = match.groups()
    scale = {None: 1, "K": 2**10, "M": 2**20, "G": 2**30}[unit]
    return (int(base.replace(",", "")) ** int(power or 1) - int(less or 0)) * scale


def test_the_table_of_limits_has_the_figures_that_the_code_enforces(empty_directory):
    stated = {what: figure(text) for _, what, text in rows("docs/errors.md", "area")}
    with pytest.raises(jr.RefitError, match=r"expected under 2\^31 elements"):
        sparse_matrix(stated.pop("elements of a matrix that becomes a sparse array") + 1)
    longest = stated.pop("characters in a server's `name`")
    seconds = stated.pop("a relay's `max_age`, `lease` and `timeout`, in seconds")
    subscribe(longest, seconds)
    for past, message in [((longest + 1, seconds), "name:"), ((longest, seconds + 1), "relay:")]:
        with pytest.raises(jr.InputError, match=message):
            subscribe(*past)
    assert stated.pop("characters in a CSV cell") == csv.field_size_limit()
    longest = stated.pop("characters in a part's name") * "a"
    assert Part(longest[12:] + ".safetensors", 2, "", 1, "")
    with pytest.raises(ValueError, match="a part has the name"):
        Part(longest[11:] + ".safetensors", 2, "", 1, "")
    assert stated.keys() == LIMITS.keys()
    for what, limit in LIMITS.items():
        if isinstance(limit, str):
            assert stated[what] == pkgutil.resolve_name(f"jaxrefit.{limit}"), what
        else:
            limit(stated[what])
            with pytest.raises(jr.RefitError, match=f"found {stated[what] + 1}"):
                limit(stated[what] + 1)


def test_each_name_from_another_project_is_public_in_the_namespace_that_the_page_gives():
    sections = read("docs/names.md").split("\n## ")[1:]
    assert len(sections) == 5
    for section in sections:
        namespace = re.search(r"are in\s\[?`jr([.\w]*)`", section)[1]
        cells = re.findall(r"^\| (`.*?) \|", section, re.M)
        names = {name for cell in cells for name in cell.split("`")[1::2]}
        assert names and names <= set(importlib.import_module(f"jaxrefit{namespace}").__all__)

import os
import re
from pathlib import Path

import pytest

import jaxrefit as jr
from jaxrefit.recipes.config import RunConfig
from jaxrefit.recipes.config_file import load_config

ROOT = Path(__file__).parents[2]
BASE = "model:\n  name: someone/small\ntask:\n  name: counting\nsteps: 3\n"  # Five lines.
FILE = "model:\n  name: someone/small\nsteps: 3\ntask:\n  file: a.csv\n"


def load(tmp_path, content):
    file = tmp_path / "my run.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(file)


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.yaml")), ids=lambda file: file.name)
def test_shipped_configs_load_and_survive_the_trip_to_a_worker(file):
    config = load_config(file)
    assert load_config(file.stem) == config
    assert RunConfig.model_validate(config.model_dump(mode="json")) == config
    assert config.trainer.mesh != config.rollout.mesh
    assert min(config.trainer.device_count, config.rollout.device_count) > 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    assert load(tmp_path, BASE.replace("\n", "\r\n").encode(encoding)) == load(tmp_path, BASE)


def test_values_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run.yaml").write_text(
        BASE
        + "seed: 010\n"
        + "training: {learning_rate: 2e-6}\n"
        + "refit:\n  dtype: FP16\n  store: ~/my runs/a\n  anchor_every: 1_000\n"
        + "trainer: &side {mesh: {data: 2}, platform: CUDA, env: {CUDA_VISIBLE_DEVICES: 0}}\n"
        + "rollout:\n  <<: *side\n  env:\n    CUDA_VISIBLE_DEVICES: 2,3\n"
    )
    config = load_config("~/run.yaml")
    assert (config.seed, config.training.learning_rate) == (10, 2e-6)
    assert (config.refit.dtype, config.refit.anchor_every) == ("float16", 1000)
    assert config.refit.store == str(tmp_path / "my runs" / "a")
    assert config.trainer.env == {"CUDA_VISIBLE_DEVICES": "0"}
    assert (config.rollout.platform, config.rollout.env["CUDA_VISIBLE_DEVICES"]) == ("cuda", "2,3")
    assert load(tmp_path, BASE + "refit: {dtype: BF16}").refit.dtype == "bfloat16"
    assert load(tmp_path, BASE + "seed: 2.5e4").seed == 25_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE + "sed: 1", ":6: sed: unknown key. Did you mean seed?"),
        (BASE + "training:\n  learning-rate: 1", ":7: training.learning-rate: unknown key. Did"),
        (BASE + "learning_rate: 1", "Did you mean training.learning_rate?"),
        (BASE + "refit: {zzz: 1}", "refit.zzz: unknown key; expected one of store, dtype, codec"),
        (BASE + "pattern: x", "Did you mean lora.pattern or quantize.pattern?"),
        (BASE + "refit.dtype: bf16", ":6: refit.dtype: unknown key. Dots nest only on the command"),
        (BASE + "~: 1", "None: unknown key"),
        (BASE + "seed: 1.5e0", "seed: expected a valid integer, found '1.5'"),
        (BASE + "seed: !!bool maybe", "not valid YAML"),
        (BASE + "refit: {codec: small}", "refit.codec: expected 'fast' or 'compact', found"),
        (BASE + 'refit: {store: "a\\0"}', "refit.store: expected text without a NUL"),
        (BASE + "trainer: {mesh: {data: 1}, env: {A=1: x}}", "trainer.env: expected entries as"),
        (BASE + "trainer: {mesh: {data: 33, model: 32}}", "1024 simulated devices, found 1056"),
        (BASE + "lora:\n  pattern: [qv]_proj", "If the value is text, put it in quotes"),
        (BASE.replace("name: some", "name:\xa0some"), "this has a no-break space"),
        (BASE.replace("  name: count", "\xa0\xa0name: count"), "this has a no-break space"),
        (BASE + "steps: 4", ":6: steps: already set on line 5"),
        (BASE + "trainer:\n  mesh: {data: 1, data: 2}", ":7: trainer.mesh.data: already set"),
        (BASE + "seed: true", ":6: seed: expected a valid integer, found 'true'"),
        (BASE + "seed: 1.5", "seed: expected a valid integer, found '1.5'"),
        (BASE + "seed:", "seed: expected a valid integer, found nothing"),
        (BASE + "sampling: {group_size: 1}", "greater than or equal to 2, found '1'"),
        (BASE + "training: {learning_rate: nan}", "expected a finite number, found 'nan'"),
        (BASE + "refit: {dtype: int8}", "expected 'bfloat16', 'float16' or 'float32', found"),
        (BASE + "refit: {store: ''}", "refit.store: expected a value that is not empty"),
        (BASE + "refit: /data", "refit: expected a mapping with keys from store, "),
        (BASE + "rollout: {mesh: {modle: 2}}", "expected the axes 'data' and 'model', found 'mod"),
        (BASE + "rollout: {platform: tpu}", ":6: rollout.mesh: this key is required"),
        (
            BASE + "trainer: &a {mesh: {data: 1}, platform: cuda}\nrollout: *a",
            "both processes would claim every cuda device",
        ),
        (BASE.replace("name: someone/small", "{}"), "expected either 'name' or 'random'"),
        (BASE.replace("counting", "addition"), "task: expected 'prompt' for the addition task"),
        (BASE.replace("counting", "counting\n  largest: 9"), "'largest' belongs to the addition"),
        (
            BASE.replace("counting", "addition\n  largest: 9\n  prompt: '{a}+{c}'"),
            "expected a prompt with the fields {a} and {b} alone",
        ),
        (
            BASE.replace("counting", "counting\n  file: a.csv"),
            "either 'name' or 'file', found both",
        ),
        (
            BASE.replace("counting", "counting\n  reward: numeric"),
            "belongs to a task with a 'file'",
        ),
        (FILE + "  prompt: question", "Did you mean prompt_column?"),
        (FILE + "  reward: reward.py", "task.reward: expected 'exact', 'numeric', 'math', 'file"),
        (FILE + "  chat_template: no\n  system: Hi", "'system' needs the chat template"),
        (FILE, ":5: task.file: expected a file, found none at "),
        (FILE.replace("a.csv", "s3://a/b.csv"), "task.file: expected a path on a local or mounted"),
        (BASE + "evaluation: {every: 2}", "evaluation: expected either 'file' or 'prompts'"),
        (BASE + "evaluation: {file: a.csv}", "evaluation.file: it needs task.file"),
        (BASE + "lag: 2", "lag: expected a number less than or equal to 1"),
        (BASE + "metrics: {tensorboard: true}", "metrics.tensorboard: expected a path, found 'tr"),
        (BASE + "lora: {alpha: 8}", ":6: lora.rank: this key is required"),
        (BASE + "lora: {rank: 0}", "lora.rank: expected a number greater than or equal to 1"),
        (BASE + "lora: {rank: 2, pattern: '*_proj'}", "lora.pattern: expected a regular expr"),
        (BASE + "lora: {rank: 2, send: merged}", "expected 'adapters' or 'folded', found 'merged'"),
        (BASE + "quantize: {method: int3}", "expected 'int8', 'int4', 'nf4', 'fp8', 'mxfp4',"),
        (BASE + "quantize: int8", "quantize: expected a mapping with keys from method, "),
        (BASE + "checkpoint: {every: 5}", "checkpoint.directory: this key is required"),
        (BASE + "checkpoint:\n", ":6: checkpoint: expected a mapping with keys from directory"),
        (BASE + "routing: {replay: maybe}", "routing.replay: expected a valid boolean"),
        (BASE + "routing: {trace_steps: 2}", "routing: expected 'trace', the directory for"),
        (BASE + "routing: {trace: true}", "routing.trace: expected a path, found 'true'"),
        (BASE + "sampling:\n\tprompts: 1", ":7: not valid YAML"),
        (BASE + "sampling:\n\tprompts: 1", "Line 7 has a tab"),
        (BASE + "sampling:\n  prompts:\xa01\n  group_size: 2", "Line 7 has a no-break space"),
        (BASE + "---\n" + BASE, "expected a single document"),
        (BASE + "refit: &a {store: *a}", "an alias refers to a mapping that contains it"),
        (BASE.encode() + "# café".encode("latin-1"), "Save the file as UTF-8"),
        ("", "expected a mapping with keys from model, task, steps"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, message):
    with pytest.raises(jr.RefitError, match=re.escape(message)) as caught:
        load(tmp_path, content)
    assert str(caught.value).startswith(str(tmp_path / "my run.yaml"))


@pytest.mark.parametrize("nest", ["[{0}, {0}, {0}]", "{{a: {0}, b: {0}}}", "{{<<: [{0}, {0}]}}"])
def test_aliases_that_multiply_are_refused_before_they_are_expanded(tmp_path, nest):
    lines = [f"a{n + 1}: &a{n + 1} {nest.format(f'*a{n}')}" for n in range(60)]
    with pytest.raises(jr.RefitError, match=r":\d+: expected at most 2,000 keys and values"):
        load(tmp_path, "\n".join(["a0: &a0 {x: y}", *lines]))


def test_a_config_that_is_too_deep_or_too_long_is_refused(tmp_path):
    with pytest.raises(jr.RefitError, match="nested at most 16 deep"):
        load(tmp_path, "[" * 60_000)
    os.truncate(tmp_path / "my run.yaml", 50 << 30)
    with pytest.raises(jr.RefitError, match="expected a config of at most 65,536 bytes"):
        load_config(tmp_path / "my run.yaml")


def test_an_input_is_in_the_working_directory_or_else_beside_the_config(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in ("a.csv", "work/a.csv", "my: reward.py"):
        (tmp_path / name).touch()
    task = load(tmp_path, FILE + "  reward: 'my: reward.py:score'").task
    assert (task.file, task.reward) == (f"{tmp_path}/work/a.csv", f"{tmp_path}/my: reward.py:score")


def test_every_mistake_is_listed_at_once(tmp_path):
    with pytest.raises(jr.RefitError, match=r"(?s):5: steps: .*\n.*:6: seed: "):
        load(tmp_path, BASE.replace("3", "0") + "seed: x")


def test_a_random_model_is_checked_before_any_process_starts(tmp_path):
    tiny = (ROOT / "configs/tiny.yaml").read_text()
    with pytest.raises(jr.RefitError, match=r"model\.random: num_attention_heads: expected a mul"):
        load(tmp_path, tiny.replace("num_key_value_heads: 4", "num_key_value_heads: 3"))
    with pytest.raises(jr.RefitError, match="addition needs a tokenizer"):
        load(tmp_path, tiny.replace("counting", "addition\n  largest: 9\n  prompt: '{a}+{b}'"))


def test_overrides_give_what_the_same_text_gives_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    overrides = [
        "steps=1e3",
        "training.learning_rate=2e-6",
        "refit.dtype=FP16",
        "refit.store=~/my runs/#1",
        "lora={rank: 010}",
        "lora.pattern=[qv]_proj$",
        "task.name=addition",
        "task.largest=9",
        "task.prompt={a}+{b}=",
        'quantize.pattern="a\\tb"',
        "quantize.method=int8",
        "routing.replay=no",
        "trainer.mesh.model=4",
    ]
    expected = load(
        tmp_path,
        "model: {name: someone/small}\nsteps: 1000\ntraining: {learning_rate: 0.000002}\n"
        "task: {name: addition, largest: 9, prompt: '{a}+{b}='}\n"
        f"refit: {{dtype: float16, store: '{tmp_path}/my runs/#1'}}\n"
        "lora: {rank: 10, pattern: '[qv]_proj$'}\nquantize: {method: int8, pattern: 'a\tb'}\n"
        "routing: {replay: false}\ntrainer: {mesh: {model: 4}}",
    )
    (tmp_path / "base.yaml").write_text(BASE)
    assert load_config(tmp_path / "base.yaml", overrides) == expected


def test_an_override_leaves_alone_what_shares_its_alias(tmp_path):
    (tmp_path / "a.yaml").write_text(BASE + "trainer: &side {mesh: {data: 2}}\nrollout: *side")
    config = load_config(tmp_path / "a.yaml", ["rollout.mesh.data=4"])
    assert (config.trainer.mesh, config.rollout.mesh) == ({"data": 2}, {"data": 4})


def test_null_removes_a_key():
    removed = [
        f"{key}=null"
        for key in ("lora", "training.learning_rate", "trainer.mesh.data", "checkpoint.every")
    ]
    config = load_config("smollm2-lora", [*removed, "trainer.mesh.model=2"])
    assert (config.lora, config.checkpoint, config.training.learning_rate) == (None, None, 1e-6)
    assert config.trainer.mesh == {"model": 2}
    assert load_config("tiny", ["model.random=null", "model.name=other"]).model.random is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["steps", "=", "3"], "^command line: expected KEY=VALUE .* found 'steps'"),
        (["training..clip=1"], "^command line: expected KEY=VALUE"),
        (["step=3"], r"^command line: step: unknown key. Did you mean steps\?$"),
        (["refit.stor=null"], r"^command line: refit.stor: unknown key. Did you mean refit.store"),
        (["steps=many"], "^command line: steps: expected a valid integer, found 'many'$"),
        (["refit.store="], "^command line: refit.store: expected a value that is not empty"),
        (["lora="], "^command line: lora: expected a mapping with keys from rank"),
        (["steps=null"], "^command line: steps: this key is required"),
        (["lora.alpha=2"], "^command line: lora.rank: this key is required"),
        (["lora={rank: 2"], "^command line: lora:1: not valid YAML"),
        (["steps=1", "steps=2"], "^command line: steps: already set"),
        (["lora.rank=1", "lora={rank: 2}"], "^command line: lora: already set"),
        (["lora={rank: 2}", "lora.rank=1"], "^command line: lora.rank: already set"),
        (["model.name=x", "seed=1"], r"tiny.yaml:2 and command line: model: .* found both$"),
    ],
)
def test_a_mistake_in_an_override_is_named(overrides, message):
    with pytest.raises(jr.RefitError, match=message):
        load_config("tiny", overrides)


@pytest.mark.parametrize(
    ("name", "near"),
    [("tny", "tiny"), ("Tiny_MoE", "tiny-moe"), ("configs/tiny.yaml", "tiny"), ("my", "my.yaml")],
)
def test_an_unknown_name_suggests_the_near_one(tmp_path, monkeypatch, name, near):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.yaml").touch()
    with pytest.raises(jr.RefitError, match=re.escape(f"Did you mean {near}? The shipped ones")):
        load_config(name)


@pytest.mark.parametrize("name", ["~no such user/run.yaml", "x" * 5000, "."], ids=len)
def test_a_path_that_cannot_be_read_is_an_error(name):
    with pytest.raises(jr.RefitError, match="cannot read the config"):
        load_config(name)


def test_a_shipped_name_hides_no_file(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("tiny").mkdir()  # A run's output, say.
    assert load_config("tiny").steps == 25 and not caplog.text
    Path("tiny.yaml").write_text(BASE)
    assert load_config("tiny").steps == 25 and "For your own, give tiny.yaml" in caplog.text
    Path("tiny-moe").write_text(BASE)
    assert load_config("tiny-moe").steps == 3 and "Using the file ./tiny-moe" in caplog.text

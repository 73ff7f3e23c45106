"""`jaxrefit inspect`, `verify`, `export` and `diff`."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from flax import nnx

import jaxrefit as jr
from jaxrefit.cli import main, reports
from jaxrefit.core.schema import Schema
from jaxrefit.store.records import HeadHint, Manifest
from jaxrefit.wire import container
from tests.export import servers
from tests.support import BF16, count_changed, history, noise, trained
from tests.sync.servers import moto

STATES = history(7, density=0.05)


def named(state):
    layers = {f"layers.{n}.w": layer["w"] for n, layer in enumerate(state["layers"])}
    return {"embed": state["embed"], **layers}


def publish(url, states=STATES, **options):
    publisher = jr.Publisher(url, anchor_every=3, **options)
    return [publisher.publish(x, metadata={"step": n}) for n, x in enumerate(states)]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    publish(url := tmp_path_factory.mktemp("store"))
    return url


@pytest.fixture
def store(published, tmp_path):
    return shutil.copytree(published, tmp_path / "store")


@pytest.fixture
def call(capsys):
    def call(*arguments, status=0, text=False):
        assert main([*map(str, arguments), *([] if text else ["--json"])]) == status
        out = capsys.readouterr().out
        return out if text else json.loads(out)

    return call


def spans(report):
    return [(problem["first"], problem["last"]) for problem in report["problems"]]


def manifest_file(store, version):
    return store / f"versions/{version:012d}.safetensors"


def read_manifest(store, version):
    return Manifest.from_bytes(manifest_file(store, version).read_bytes(), "")


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_inspect_counts_versions_bytes_and_changes_by_layer(store, call):
    report = call("inspect", store)
    rows = report["versions"]
    assert [row["kind"] for row in rows] == ["anchor"] + 6 * ["delta"]
    assert [row["version"] for row in rows if row["anchor_bytes"]] == [0, 3, 6]
    assert [row["changed"] for row in rows[1:]] == list(map(count_changed, STATES, STATES[1:]))
    assert report["stored_bytes"] == sum(x.stat().st_size for x in store.glob("parts/*"))
    assert (rows[2]["metadata"], report["layers_version"]) == ({"step": 2}, 6)
    layers = call("inspect", store, "--version", 2)["layers"]
    old, new = map(named, STATES[1:3])
    assert [(x["name"], x["changed"], x["total"]) for x in layers] == [
        (name.removesuffix(".w"), count_changed(old[name], new[name]), old[name].size)
        for name in old
    ]
    text = call("inspect", store, "--leaves", text=True)
    assert "layers.1.w" in text and '{"step": 6}' in text


def test_inspect_counts_whole_leaves_and_wide_elements(tmp_path, call):
    old = {"\x1b[2J": noise((32, 32)), "wide": np.arange(8)}
    publish(tmp_path, [old, {"\x1b[2J": noise((32, 32), seed=1), "wide": np.arange(8) % 7}])
    assert [x["changed"] for x in call("inspect", tmp_path)["layers"]] == [1024, 1]
    assert "\x1b" not in call("inspect", tmp_path, text=True)


@pytest.mark.parametrize("codec", ["fast", "compact"])
@pytest.mark.parametrize("axis", [0, 1])
def test_inspect_shows_a_scanned_model_layer_by_layer(tmp_path, call, axis, codec):
    layers = [
        {"up": trained((96, 64), rate=rate), "norm": (np.arange(64.0), np.arange(64.0) * n)}
        for n, rate in enumerate([2e-5, 1e-6, 8e-5])
    ]

    def scanned(side):
        stack = {x: np.stack([layer[x][side] for layer in layers], axis) for x in layers[0]}
        return {"decoder": {"layers": stack}, "embed": np.zeros((3, 3), BF16)}

    publish(tmp_path, [scanned(0), scanned(1)], codec=codec)
    *rows, embed = call("inspect", tmp_path, "--leaves")["layers"]
    assert embed["name"] == "embed"
    assert [x["name"] for x in rows[1::2]] == [f"decoder.layers.{n}.up" for n in range(3)]
    assert [x["changed"] for x in rows[::2]] == [64, 64, 64]  # That leaf went whole.
    expected = [count_changed(*layer["up"]) for layer in layers]
    found = [x["changed"] for x in rows[1::2]]
    assert {x["is_estimate"] for x in rows[1::2]} == {codec == "compact"}
    assert found == expected if codec == "fast" else sum(found) == sum(expected)
    assert "decoder.layers.2 " in call("inspect", tmp_path, "--scan-axis", axis, text=True)
    assert "one length on axis 2" in call("inspect", tmp_path, "--scan-axis", 2, status=2)["error"]


def test_a_store_is_inspected_and_verified_without_jax(store, call):
    script = (
        "import sys; sys.modules['jax'] = None; from jaxrefit.cli import main; "
        "sys.exit(main(['inspect', sys.argv[1]]) or main(['verify', sys.argv[1]]))"
    )
    found = subprocess.check_output([sys.executable, "-c", script, store], text=True)
    assert found == call("inspect", store, text=True) + call("verify", store, text=True)


def test_compact_deltas_are_inspected_verified_and_exported(tmp_path, call):
    pairs = [trained((256, 192), rate=rate) for rate in (2e-5, 4e-5)]
    run = [dict(zip("ab", leaves, strict=True)) for leaves in zip(*pairs, strict=True)]
    _, report = publish(url := tmp_path / "store", run, codec="compact")
    assert report.wire_bytes < report.changed
    counts = {x["name"]: x["changed"] for x in call("inspect", url)["layers"]}
    assert counts == {"a": count_changed(*pairs[0]), "b": count_changed(*pairs[1])}
    assert call("verify", url)["reached"] == [0, 1]
    call("export", url, tmp_path / "out")
    assert jr.digest(jr.checkpoint.load_hf(tmp_path / "out")) == jr.digest(run[1])


def test_a_sound_store_passes_after_a_restart_too(store, call):
    publish(store, [{"other": x["embed"]} for x in STATES[:2]])
    report = call("verify", store)
    assert (report["sound"], report["reached"], report["anchors"]) == (True, list(range(9)), 4)
    assert report["checked_bytes"] == sum(x.stat().st_size for x in store.glob("parts/*"))
    assert "is sound" in call("verify", Path(__file__).parent / "golden/store-1", text=True)


def test_verify_finds_a_flipped_bit_in_any_object(store, call):
    files = [*store.glob("parts/*"), *store.glob("versions/*"), *store.glob("anchors/*")]
    assert len(files) == 9 + 7 + 2
    for file in files:
        flip(file)
        report = call("verify", store, status=1)
        assert not report["sound"] and file.name in report["problems"][0]["message"]
        assert report["problems"][0]["first"] == int(file.name[:12])
        flip(file)


def test_verify_goes_on_from_the_next_anchor(store, call):
    manifest_file(store, 1).unlink()
    (store / "parts" / read_manifest(store, 6).parts[0].name).unlink()
    report = call("verify", store, status=1)
    assert (spans(report), report["reached"]) == ([(1, 1), (2, 2), (6, 6)], [0, 3, 4, 5, 6])
    assert "version 1: The manifest is missing" in call("verify", store, status=1, text=True)
    assert spans(call("inspect", store, status=1)) == [(1, 1), (6, 6)]
    assert "is missing" in call("export", store, store / "x", "--version", 2, status=1)["error"]


@pytest.mark.parametrize("field", ["digest", "base", "parent"])
def test_verify_believes_no_manifest(store, call, field):
    forged = msgspec.structs.replace(read_manifest(store, 5), **{field: "0" * 32})
    manifest_file(store, 5).write_bytes(forged.file)
    report = call("verify", store, status=1)
    assert (spans(report)[0], report["reached"]) == ((5, 5), [0, 1, 2, 3, 4, 6])


def test_huge_claims_cost_nothing(tmp_path, call):
    publish(tmp_path, STATES[:1])
    manifest = read_manifest(tmp_path, 0)
    leaves = tuple(leaf._replace(shape=(2**15, 2**16)) for leaf in manifest.schema.leaves)
    forged = msgspec.structs.replace(manifest, schema=Schema(leaves))
    manifest_file(tmp_path, 0).write_bytes(forged.file)
    assert "claims weights of" in call("export", tmp_path, tmp_path / "out", status=1)["error"]
    manifest_file(tmp_path, 10**11).write_bytes(b"")
    report = call("verify", tmp_path, status=1)
    assert spans(report) == [(0, 0), (1, 10**11 - 1), (10**11, 10**11)]


@pytest.mark.parametrize(
    "leaf",
    [
        [[["embed"]], [64, 32], "bfloat16"],
        [[["embed", "x"]], [0], "bfloat16"],
        [[["x"], ["x"]], [0], "bfloat16"],
        [[[]], [0], "bfloat16"],
        [[["x"]], [0, 2**62, 2**62], "bfloat16"],
        [[["x"]], 64 * [1], "complex128"],
    ],
)
def test_a_forged_list_of_leaves_is_damage(tmp_path, call, leaf):
    publish(url := tmp_path / "store", STATES[:1])
    index = container.read("version", manifest_file(url, 0).read_bytes(), "").index
    index["leaves"].append(leaf)
    manifest_file(url, 0).write_bytes(container.write("version", index))
    assert spans(call("verify", url, status=1)) == [(0, 0)]
    assert call("export", url, tmp_path / "out", status=1)["error"]
    assert main(["inspect", str(url)]) in (0, 1)  # It builds no leaf, so it may list them.


def test_what_retention_removed_is_not_damage(tmp_path, call):
    publish(tmp_path, keep=2)
    assert call("verify", tmp_path)["reached"] == [3, 4, 5, 6]
    assert [row["version"] for row in call("inspect", tmp_path)["versions"]] == [3, 4, 5, 6]
    assert call("inspect", tmp_path, "--version", 3)["layers"]
    assert "3 to 6" in call("inspect", tmp_path, "--version", 2, status=2)["error"]
    refusal = call("export", tmp_path, tmp_path / "x", "--version", 2, status=2)
    assert "expected at least 3, the oldest" in refusal["error"]
    manifest_file(tmp_path, 1).write_bytes(b"from a stalled publisher")
    call("verify", tmp_path)
    for version in (3, 6):
        manifest_file(tmp_path, version).unlink()
    assert spans(call("verify", tmp_path, status=1)) == [(3, 3), (4, 5), (6, 6)]


@pytest.mark.parametrize("mark", [None, HeadHint(1, 0)], ids=["gone", "stale"])
def test_with_no_mark_to_go_by_a_lost_version_is_told_by_its_parts(tmp_path, call, mark):
    publish(tmp_path, keep=2)
    file = tmp_path / "mark.safetensors"
    file.write_bytes(mark.file) if mark else file.unlink()
    assert call("verify", tmp_path)["reached"] == [3, 4, 5, 6]
    assert "3 to 6" in call("inspect", tmp_path, "--version", 2, status=2)["error"]
    manifest_file(tmp_path, 3).unlink()
    assert spans(call("verify", tmp_path, status=1)) == [(3, 3), (4, 5)]


def test_verify_reads_the_mark_and_the_epochs(store, call):
    publish(store, STATES[:1])
    for file in [store / "mark.safetensors", *sorted(store.glob("epochs/*"))]:
        flip(file)
        report = call("verify", store, status=1)
        assert spans(report) == [(7, 7)] and file.name in report["problems"][0]["message"]
        flip(file)
    for file in store.glob("epochs/*"):
        file.unlink()
    assert spans(call("verify", store, status=1)) == [(7, 7), (7, 7)]


def test_retention_may_overtake_verify(tmp_path, call, monkeypatch):
    publisher = jr.Publisher(tmp_path, anchor_every=3, keep=1)
    for state in STATES[:3]:
        publisher.publish(state)

    def overtaken(manifests, description):
        yield next(manifests)
        publisher.publish(STATES[3])
        yield from manifests

    monkeypatch.setattr("jaxrefit.replica.audit.progress", overtaken)
    assert call("verify", tmp_path)["problems"] == []


def test_checkpoints_are_listed_and_verified(tmp_path, call):
    jr.save_checkpoint(path := tmp_path / "run" / "a", {"w": STATES[0]["embed"], "step": 3})
    report = call("inspect", path.as_uri())
    assert (report["kind"], report["nbytes"], report["values"]) == (
        "checkpoint",
        4096,
        {"step": "3"},
    )
    assert "is sound" in call("verify", path, text=True)
    assert "Name one" in call("verify", path.parent, status=2)["error"]
    flip(max((x for x in path.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size))
    assert not call("verify", path, status=1)["sound"]


def test_export_writes_any_version(store, tmp_path, call):
    out = tmp_path / "out"
    assert call("export", store, out, "--version", 4, "--max-shard-bytes", 4096)["tensors"] == 3
    assert servers.load(out) == servers.model_of(named(STATES[4]))
    assert "overwrite" in call("export", store, out, status=2)["error"]
    assert "Wrote version 6" in call("export", store, out, "--overwrite", text=True)
    assert servers.load(out) == servers.model_of(named(STATES[6]))


def test_export_completes_a_model_from_the_one_it_is_like(store, tmp_path, call):
    like, out, tower = tmp_path / "like", tmp_path / "out", {"visual.w": noise((4,))}
    jr.checkpoint.save_hf(like, named(STATES[0]) | tower, config={"a": 1}, max_shard_bytes=4096)
    for name in ("tokenizer.json", "pytorch_model.bin"):
        (like / name).write_text("{}")
    assert "visual.w" in call("export", store, out, "--like", like, status=2)["error"]
    assert call("export", store, out, "--like", like, "--frozen", "visual.*")["has_config"]
    assert servers.load(out) == servers.model_of(named(STATES[6]) | tower)
    assert {x.name for x in out.iterdir()} == {"config.json", "tokenizer.json", "model.safetensors"}
    call("export", store, like, "--like", like, "--frozen", "visual.*", "--overwrite", status=2)


def test_a_tied_leaf_is_saved_once_and_an_export_may_map_it(tmp_path):
    shared, url = nnx.Param(STATES[0]["embed"]), tmp_path / "store"
    publish(url, [nnx.Dict(lm_head=nnx.Dict(weight=shared), wte=shared)])
    jr.export.save_version(url, tmp_path / "a")
    assert servers.load(tmp_path / "a") == servers.model_of({"wte": STATES[0]["embed"]})
    export = jr.export.chain(jr.export.rename({"wte": None}), jr.export.transpose("*"))
    assert jr.export.save_version(url, tmp_path / "b", export=export) == 0
    expected = servers.model_of({"lm_head.weight": STATES[0]["embed"].T})
    assert servers.load(tmp_path / "b") == expected


def test_diff_gives_the_size_of_the_real_delta(tmp_path, call):
    a, b, (old, new) = tmp_path / "a", tmp_path / "b", map(named, STATES[:2])
    jr.checkpoint.save_hf(a, old)
    jr.checkpoint.save_hf(b, new, max_shard_bytes=4096)
    report = call("diff", a, b)
    assert (report["changed"], report["total"]) == (count_changed(old, new), 4096)
    assert (report["delta_bytes"], report["dense_bytes"]) == (len(jr.encode_delta(old, new)), 8192)
    assert report["layers"][2]["changed"] == count_changed(old["layers.1.w"], new["layers.1.w"])
    assert "0 of 4,096 elements differ" in call("diff", a, a, text=True)


def test_diff_narrows_master_weights(tmp_path, call):
    old = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    new = (old + 1e-4).astype(BF16)
    jr.checkpoint.save_hf(a := tmp_path / "a", {"w": old})
    jr.checkpoint.save_hf(b := tmp_path / "b", {"w": new})
    assert "--dtype" in call("diff", a, b, status=2)["error"]
    report = call("diff", a, b, "--dtype", "bfloat16")
    assert report["changed"] == count_changed(old.astype(BF16), new) > 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify", "absent"],
        ["verify", ""],
        ["verify", 300 * "x"],
        ["verify", "store/epochs/000000000000.safetensors"],
        ["verify", "ftp://127.0.0.1/x"],
        ["verify", "store", "-o", "region=x"],
        ["inspect", "store", "-o", "a-secret"],
        ["inspect", "store", "-o", "a=a-secret", "-o", "a.b=1"],
        ["inspect", "store", "--version", "7"],
        ["export", "absent", "out"],
        ["export", "store", "out", "--frozen", "x"],
        ["export", "store", "out", "--dtype", "int8"],
        ["diff", "store", "absent"],
    ],
)
def test_a_wrong_call_exits_with_2_and_writes_nothing(store, monkeypatch, call, arguments):
    monkeypatch.chdir(store.parent)
    assert "a-secret" not in call(*arguments, status=2)["error"]
    assert [x.name for x in store.parent.iterdir()] == ["store"]


def test_storage_options_reach_an_s3_store(tmp_path, call):
    with moto() as server:
        url, options = server.place(), server.options
        flags = [f"-o{key}={value}" for key, value in options.items() if key != "client_options"]
        flags += ["-o", "client_options.allow_http=true", "-o", "retry_config.max_retries=0"]
        publish(url, STATES[:2], storage_options=options)
        assert call("verify", url, *flags)["reached"] == [0, 1]
        assert len(call("inspect", url, *flags)["versions"]) == 2
        call("export", url, tmp_path, *flags)
        assert servers.load(tmp_path) == servers.model_of(named(STATES[1]))
        for wrong in ("no_such=1", "client_options.no_such=1", "retry_config.retry_timeout=x"):
            call("verify", url, *flags, "-o", wrong, status=2)
        call("verify", "s3://no-such-bucket/run", *flags, status=2)


def test_a_gs_url_names_a_store_if_the_gcs_extra_is_missing(monkeypatch):
    for module in ("google.auth.exceptions", "google.cloud", "google.cloud.storage"):
        monkeypatch.setitem(sys.modules, module, None)
    arguments = argparse.Namespace(url="gs://bucket/run", storage_option=[])
    assert reports.checkpoint_at(arguments) is None

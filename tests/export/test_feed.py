"""``Feed``, read back by servers that were written from the formats' descriptions."""

import json
import os
import random
import shutil
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import zstandard

import jaxrefit as jr
from jaxrefit import export as ex
from jaxrefit.files import safetensors_io
from tests.export import servers
from tests.support import BF16, count_changed, noise, on_device, sharding, step

GOLDEN = Path(__file__).parents[1] / "golden" / "feed-1"
HEAD, EMBED = "lm_head.weight", "model.embed_tokens.weight"


def states(count):
    first = {
        EMBED: noise((16, 8)),
        "model.layers.0.weight": noise((8, 16), seed=1).T,  # Not in C order.
        "model.layers.0.scale": noise((), np.float32),
        "model.layers.1.codes": noise((16, 8), jnp.float8_e4m3fn),
        "model.layers.1.ids": noise((5,), np.int64),
        "model.none": noise((0, 3)),
    }
    return [first, *(step(first, 0.3, seed=n) for n in range(1, count))]


class Run:
    def __init__(self, root, format, start=None, **options):
        self.format, self.directory, self.checkpoint = format, root / "updates", root / "model"
        self.states = states(4)
        jr.checkpoint.save_hf(self.checkpoint, start or self.states[0], **options)

    def feed(self, **options):
        return ex.Feed(self.directory, self.checkpoint, format=self.format, **options)

    def serves(self, version, arrays, **options):
        read = getattr(servers, self.format)
        return read(self.checkpoint, self.directory, version, **options) == servers.model_of(arrays)

    def files(self):
        found = self.directory.rglob("*")
        return {str(x.relative_to(self.directory)): x.read_bytes() for x in found if x.is_file()}


@pytest.fixture(params=["vllm", "slime"])
def run(request, tmp_path):
    return Run(tmp_path, request.param, max_shard_bytes=300)


def test_the_server_holds_each_step_bit_for_bit(run):
    feed, before = run.feed(), run.states[0]
    feed.check(before)
    for version, n in enumerate([1, 1, 2, 0], 1):
        weights = {name: x.copy(order="K") for name, x in run.states[n].items()}
        report = feed.write(weights)
        weights[EMBED][...] = 0
        assert report.version == feed.version == version
        assert report.changed == count_changed(before, run.states[n])
        before = run.states[n]
        assert run.serves(version, before)
        prefix = Path(report.path).name
        assert report.wire_bytes == sum(len(x) for k, x in run.files().items() if prefix in k)
    assert "wire bytes" in str(report) and not list(run.directory.glob(".*"))


def test_a_restarted_trainer_goes_on_from_what_the_server_holds(run):
    with run.feed() as feed:
        for weights in run.states[1:]:
            feed.write(weights)
    with pytest.raises(jr.RefitError, match="closed"):
        feed.write(run.states[1])
    feed = run.feed()
    feed.check(run.states[3])
    with pytest.raises(jr.RefitError, match=f"differ from version 3 .*{EMBED}"):
        feed.check(run.states[1])
    assert run.serves(feed.write(run.states[1]).version, run.states[1]) and feed.version == 4


def test_sharded_masters_are_mapped_and_narrowed(tmp_path):
    masters = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)

    def served(x):
        return {f"model.layers.{n}.weight": x[n].T.astype(BF16) for n in range(2)}

    run = Run(tmp_path, "vllm", served(masters))
    mapping = ex.unstack("w"), ex.rename({"w.*": "model.layers.*.weight"}), ex.transpose("*")
    feed = run.feed(export=ex.chain(*mapping), dtype=BF16, base_version=7)
    feed.check(on_device({"w": masters}, sharding((2,), "x")))
    assert feed.write(on_device({"w": masters + 0.002}, sharding((2,), "x"))).version == 8
    assert run.serves(8, served(masters + 0.002), base_version=7)


@pytest.mark.parametrize("config", [{"tie_word_embeddings": True}, {"model_type": "gemma"}])
def test_a_tied_head_and_frozen_tensors_are_not_sent(tmp_path, config):
    embed, tower = noise((16, 8)), {"visual.w": noise((4,))}
    run = Run(tmp_path, "vllm", {EMBED: embed, **tower}, config=config)
    new = step(embed, 0.5)
    with pytest.raises(jr.RefitError, match=r"(?s)visual.w: in .*model, but not in.*frozen="):
        run.feed().write({EMBED: new})
    feed = run.feed(frozen="visual.*")
    assert run.serves(feed.write({EMBED: new, HEAD: new}).version, {EMBED: new, **tower})
    with pytest.raises(jr.RefitError, match="the two differ"):
        feed.write({EMBED: new, HEAD: embed})
    assert feed.version == 1


TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize("frozen", [None, HEAD])
@pytest.mark.parametrize("config", [TIED, {}])
def test_a_tied_head_that_the_files_store_follows_the_embedding(tmp_path, config, frozen):
    old, new = noise((16, 8)), noise((16, 8), seed=1)
    run = Run(tmp_path, "vllm", {EMBED: old, HEAD: old}, config=config, tied={})
    assert run.serves(run.feed(frozen=frozen).write({EMBED: new}).version, {EMBED: new, HEAD: new})
    jr.Publisher(tmp_path / "store").publish({EMBED: new})
    ex.save_version(tmp_path / "store", tmp_path / "out", like=run.checkpoint, frozen=frozen)
    assert servers.load(tmp_path / "out") == servers.model_of({EMBED: new, HEAD: new})


def test_a_stored_head_may_differ_only_if_the_server_unties_it(tmp_path):
    old, new = noise((16, 8)), noise((16, 8), seed=1)
    tied = Run(tmp_path / "tied", "vllm", {EMBED: old, HEAD: old}, config=TIED, tied={})
    with pytest.raises(jr.RefitError, match=r"the two differ.*tie_word_embeddings: false"):
        tied.feed().write({EMBED: old, HEAD: new})
    for name, head, config in [("a", old, {"tie_word_embeddings": False}), ("b", new, TIED)]:
        run = Run(tmp_path / name, "vllm", {EMBED: old, HEAD: head}, config=config, tied={})
        weights = {EMBED: new, HEAD: old}
        assert run.serves(run.feed().write(weights).version, weights)


def test_a_vision_language_model_ties_its_nested_head(tmp_path):
    embed, head = f"language_model.{EMBED}", f"language_model.{HEAD}"
    run = Run(tmp_path, "vllm", {embed: noise((16, 8))}, config={"text_config": TIED})
    new = noise((16, 8), seed=1)
    assert run.serves(run.feed().write({embed: new, head: new}).version, {embed: new})


def test_dtype_spares_the_scales_of_an_fp8_checkpoint(tmp_path):
    scales, norm = np.float32([[1.001]]), np.float32([1.001])
    fp8 = {"p.weight": noise((4, 4), jnp.float8_e4m3fn), "p.weight_scale_inv": scales}
    run = Run(tmp_path, "vllm", fp8 | {"norm.scale": norm.astype(BF16)})
    run.feed(dtype=BF16).check(fp8 | {"norm.scale": norm})


def test_a_late_slime_server_starts_from_the_newest_full_version(tmp_path):
    run = Run(tmp_path, "slime", config={"a": 1})
    feed = run.feed(full_every=2)
    first, full, _ = (Path(feed.write(weights).path) for weights in run.states[1:])
    assert {file.name for file in full.iterdir()} == {"config.json", "model.safetensors"}
    shutil.rmtree(first)
    assert run.serves(2, run.states[2]) and run.serves(3, run.states[3])
    assert run.serves(run.feed().write(run.states[0]).version, run.states[0])
    data = (full / "model.safetensors").read_bytes()
    (full / "model.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(jr.RefitError, match=r"checksum|is damaged"):
        run.feed()
    with pytest.raises(jr.RefitError, match="vllm reads no full versions"):
        ex.Feed(tmp_path / "patches", run.checkpoint, format="vllm", full_every=2)


def test_a_group_with_a_huge_tensor_has_int64_indices(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrefit.export.formats.servers._INT32_ELEMENTS", 128)
    start = {"a": noise((128,)), "b": noise((129,)), "c": noise((128,), np.float32)}
    run = Run(tmp_path, "vllm", start)
    tensors, _ = servers.read_file(run.feed().write(step(start, 0.5)).path)
    assert [tensors[f"{g}.indices"][0] for g in (0, 1)] == ["I64", "I32"]
    run.feed().check(step(start, 0.5))


@pytest.mark.parametrize("late", [False, True])
def test_of_two_feeds_the_slower_is_refused(run, monkeypatch, late):
    old, new, mkdir = run.feed(), run.feed(), os.mkdir

    def overtake(path, *mode):  # After the old feed has looked, and before it commits.
        monkeypatch.undo()
        new.write(run.states[1])
        mkdir(path, *mode)

    monkeypatch.setattr(os, "mkdir", overtake) if late else new.write(run.states[1])
    for _ in range(2):
        with pytest.raises(jr.SupersededError):
            old.write(run.states[2])
    assert run.serves(1, run.states[1])
    assert run.serves(new.write(run.states[3]).version, run.states[3]) and new.version == 2


def test_a_cleared_directory_gets_no_version_after_a_gap(run):
    feed = run.feed()
    feed.write(run.states[1])
    shutil.rmtree(run.directory)
    run.feed()
    with pytest.raises(jr.SupersededError, match="cleared"):
        feed.write(run.states[2])


@pytest.mark.parametrize("killed", [False, True])
def test_a_write_that_stops_at_any_call_leaves_whole_versions(run, monkeypatch, killed):
    feed, calls, limit = run.feed(), 0, 0

    def failing(function):
        def call(*arguments, **options):
            nonlocal calls
            calls += 1
            if calls == limit or (killed and calls > limit):  # A killed process cleans nothing up.
                raise OSError(28, "No space left on device")
            return function(*arguments, **options)

        return call

    while calls >= limit:
        calls, limit, version = 0, limit + 1, feed.version
        with monkeypatch.context() as patch:
            for name in ("mkdir", "fsync", "link", "rename", "replace", "rmdir", "unlink"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                feed.write(run.states[1])
            except jr.RefitError as error:
                assert "No space left" in str(error)
        landed = len([x for x in run.directory.iterdir() if x.name[0] in "pw"]) - version
        assert landed in (0, 1) and run.serves(version + landed, run.states[landed])
        feed = run.feed() if killed else feed
        assert feed.write(run.states[0]).version == version + landed + 1
    assert limit > 8 and run.serves(feed.version, run.states[0])
    assert not list(run.directory.glob(".*"))


def test_a_wrong_start_is_refused(run, tmp_path):
    feed = run.feed()
    first, _ = (Path(feed.write(weights).path) for weights in run.states[1:3])
    other = Run(tmp_path / "other", run.format, run.states[1])
    with pytest.raises(jr.RefitError, match="begun for the checkpoint with the digest"):
        ex.Feed(run.directory, other.checkpoint, format=run.format)
    with pytest.raises(jr.RefitError, match="base_version"):
        run.feed(base_version=1)
    with pytest.raises(jr.RefitError, match=r"expected bfloat16\[16, 8\], found bfloat16\[8, 16\]"):
        feed.write(run.states[0] | {EMBED: run.states[0][EMBED].T})
    first.rename(tmp_path / "aside")
    with pytest.raises(jr.RefitError, match=f"{first.name} is missing"):
        run.feed()
    (run.directory / "jaxrefit-feed.json").unlink()
    with pytest.raises(jr.RefitError, match="base of its versions is unknown"):
        run.feed()


def test_it_follows_a_store_across_restarts(tmp_path):
    steps = [{"w": step(noise((16, 8)), 0.1, n)} for n in range(4)]
    run, url = Run(tmp_path, "slime", {"model.w": steps[0]["w"]}), tmp_path / "store"
    options = {"export": ex.rename({"*": "model.*"})}
    assert list(run.feed(**options).follow(url, timeout=0)) == []
    publisher, reports = jr.Publisher(url), run.feed(**options).follow(url, timeout=0)
    for version, some in enumerate([[1], [2, 3], [0]], 1):
        for n in some:
            last = publisher.publish(steps[n], metadata={"step": n}).version
        report = next(reports if version < 3 else run.feed(**options).follow(url))
        assert (report.store_version, report.metadata) == (last, {"step": n})
        assert report.version == version and run.serves(version, {"model.w": steps[n]["w"]})


@pytest.mark.parametrize("format", ["vllm", "slime"])
def test_the_golden_directories_go_on(tmp_path, format):
    shutil.copytree(GOLDEN, tmp_path / "golden")
    directory, checkpoint = tmp_path / "golden" / format, tmp_path / "golden" / "model"
    feed = ex.Feed(directory, checkpoint, format=format)
    feed.check({"w": np.array([0, 7, 2, 3], BF16)})
    assert feed.write({"w": np.zeros(4, BF16)}).version == 2


def test_the_golden_directory_with_a_full_version_goes_on(tmp_path):
    shutil.copytree(GOLDEN.with_name("feed-2"), tmp_path / "slime")
    feed = ex.Feed(tmp_path / "slime", GOLDEN / "model", format="slime")
    feed.check({"w": np.array([0, 7, 8, 9], BF16)})
    assert feed.write({"w": np.zeros(4, BF16)}).version == 4


def test_damaged_bytes_are_refused_or_change_nothing(run):
    run.feed().write(run.states[1])
    files, rng, refused = run.files(), random.Random(0), 0
    for _ in range(150):
        name = rng.choice(sorted(files))
        data, at = files[name], rng.randrange(len(files[name]))
        new = rng.choice([bytes([data[at] ^ 1 << rng.randrange(8)]), b"9", b"-", b"", b"[" * 5000])
        (run.directory / name).write_bytes(
            data[:at] + new + data[at + 1 :][: rng.choice([0, 9999])]
        )
        try:
            feed = run.feed()
        except jr.RefitError:
            refused += 1
        else:
            feed.check(run.states[1])
        (run.directory / name).write_bytes(data)
    assert refused > 100


ODD = [None, -1, 2**62, 10**30, 0.5, True, "", "../x", [], [[]], [2**40], {}]


def test_any_field_may_lie(run):
    path = Path(run.feed().write(run.states[1]).path)
    files, lies = run.files(), 0

    def refuses():
        with pytest.raises(jr.RefitError):
            run.feed()
        return 1

    for name in (name for name in files if name.endswith(".json")):
        fields = json.loads(files[name])
        for key, odd in ((key, odd) for key in fields for odd in ODD):
            (run.directory / name).write_text(json.dumps(fields | {key: odd}))
            lies += refuses()
        (run.directory / name).write_bytes(files[name])
    if run.format == "vllm":
        with safetensors_io.Reader(path) as file:
            tensors, metadata = {k: file.read(k) for k in file.tensors}, file.metadata
        first, *rest = json.loads(metadata["patches"])
        lists = [[first | {key: odd}, *rest] for key in first for odd in ODD]
        for text in [*map(json.dumps, [*lists, *ODD, [first, first, *rest]]), "[" * 10**5]:
            path.write_bytes(b"".join(safetensors_io.chunks(tensors, metadata | {"patches": text})))
            lies += refuses()
    assert lies > 90


@pytest.mark.parametrize("declares", [True, False])
def test_a_frame_that_is_too_large_is_not_opened(tmp_path, declares):
    run = Run(tmp_path, "slime")
    (file,) = Path(run.feed().write(run.states[1]).path).glob("*.safetensors")
    frame = zstandard.ZstdCompressor(1, write_content_size=declares).compress(bytes(2**26))
    file.write_bytes(b"".join(safetensors_io.chunks({EMBED: np.frombuffer(frame, np.uint8)})))
    tracemalloc.start()
    try:
        with pytest.raises(jr.RefitError, match="declares"):
            run.feed()
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()

import errno
import fcntl
import json
import os
import shutil

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jaxrefit as jr
from jaxrefit.core.dtypes import DTYPES
from jaxrefit.files import access as staging
from jaxrefit.files import safetensors_io
from jaxrefit.hf import directory as hf_directory
from tests.support import assert_same_bits, noise

CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float4_e2m1fn": "F4",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"F{n}" for n in (16, 32, 64)},
}


def read_all(reader):
    with reader:
        return {name: reader.read(name) for name in reader.tensors}


def test_every_dtype_is_written_as_the_library_reads_it(tmp_path):
    tensors = {name: noise((3, 6), DTYPES[name]).T for name in CODES}
    tensors |= {"scalar": noise(()), "empty": noise((0, 3))}
    safetensors_io.write(tmp_path / "f", tensors, {"format": "pt"})
    theirs = dict(safetensors.deserialize((tmp_path / "f").read_bytes()))
    for name, code in CODES.items():
        data = np.frombuffer(tensors[name].tobytes(), np.uint8)
        data = data[::2] + 16 * data[1::2] if code == "F4" else data
        assert theirs[name] == {"dtype": code, "shape": [6, 3], "data": data.tobytes()}
    reader = safetensors_io.Reader(tmp_path / "f")
    assert reader.metadata == {"format": "pt"}
    assert_same_bits(read_all(reader), tensors)


def test_reads_what_the_library_wrote(tmp_path):
    tensors = {"a": noise((70, 33), np.float32), "b": noise((5,), np.int8), "c": noise((4000,))}
    safetensors.numpy.save_file(tensors, tmp_path / "f")
    assert_same_bits(read_all(safetensors_io.Reader(tmp_path / "f")), tensors)


def entry(shape=(2,), offsets=(0, 2), dtype="U8"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": list(offsets)}


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 3},
        {"a": {"dtype": "U8"}},
        {"a": entry(dtype="F6_E2M3")},
        {"a": entry(dtype=["U8"])},
        {"a": entry(shape=(-1, -2))},
        {"a": entry(shape=(2.0,))},
        {"a": entry(shape=(3,), dtype="F4")},
        {"a": entry(shape=(2**40,), offsets=(0, 2**40))},
        {"a": entry(shape=(1,), offsets=(1, 2))},
        {"a": entry(shape=(1,), offsets=(0, 1))},
        {"a": entry(), "b": entry()},
        {"a": entry(), "b": entry(shape=(0, 2**70), offsets=(2, 2))},
        {"a": entry(), "__metadata__": {"step": 1}},
        f'{{"a": {json.dumps(entry())}, "a": {json.dumps(entry())}}}',
        "[" * 5000,
    ],
    ids=lambda header: str(header)[:60],
)
def test_a_bad_header_is_refused(header, tmp_path):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (tmp_path / "f").write_bytes(len(text).to_bytes(8, "little") + text + b"xy")
    with pytest.raises(jr.RefitError, match="not a sound safetensors file"):
        safetensors_io.Reader(tmp_path / "f")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    data = b"".join(safetensors_io.chunks({"a": noise((4,))}))
    for length in range(len(data)):
        (tmp_path / "f").write_bytes(data[:length])
        with pytest.raises(jr.RefitError, match="not a sound"):
            safetensors_io.Reader(tmp_path / "f")


def test_a_failed_write_leaves_no_file_and_replaces_none(tmp_path):
    with pytest.raises(jr.RefitError, match="no type for int4"):
        safetensors_io.write(tmp_path / "f", {"a": noise((2,), DTYPES["int4"])})
    with pytest.raises(jr.RefitError, match=r"expected bfloat16\[2\].* found bfloat16\[3\]"):
        safetensors_io.write(tmp_path / "f", {"a": noise((2,))}, fetch=lambda name: noise((3,)))
    assert not list(tmp_path.iterdir())
    (tmp_path / "f").write_text("mine")
    with pytest.raises(jr.RefitError, match="exists"):
        safetensors_io.write(tmp_path / "f", {})
    assert (tmp_path / "f").read_text() == "mine"


def test_a_directory_is_sharded_and_replaced_with_nothing_stale(tmp_path):
    def files():
        return sorted(file.name for file in tmp_path.iterdir())

    first, second = ({name: noise((8,), seed=n) for name in "abc"} for n in (0, 1))
    (tmp_path / "tokenizer.json").write_text("{}")
    hf_directory.write(tmp_path, first)
    with pytest.raises(jr.RefitError, match="overwrite=True"):
        hf_directory.write(tmp_path, second)
    hf_directory.write(tmp_path, second, max_shard_bytes=32, overwrite=True)
    shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    assert files() == [*shards, "model.safetensors.index.json", "tokenizer.json"]
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 48},
        "weight_map": {"a": shards[0], "b": shards[0], "c": shards[1]},
    }
    with pytest.raises(KeyError):
        hf_directory.write(tmp_path, first, {"a": first["a"]}.__getitem__, overwrite=True)
    assert_same_bits(read_all(hf_directory.Reader(tmp_path)), second)
    hf_directory.write(tmp_path, first, overwrite=True)
    assert files() == ["model.safetensors", "tokenizer.json"]
    assert_same_bits(read_all(hf_directory.Reader(tmp_path)), first)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(("before", "after"), [(16, 16), (16, 32), (16, 48), (48, 16)])
def test_a_kill_between_two_renames_leaves_one_whole_model(
    before, after, links, tmp_path, monkeypatch
):
    """A copy of the directory at some moment is what a kill at that moment would leave."""
    old, new = ({name: noise((8,), seed=n) for name in "abc"} for n in (0, 1))
    hf_directory.write(model := tmp_path / "model", old, max_shard_bytes=before)
    copies, seen = [], []

    def copying(operation):
        def wrapped(*arguments, **options):
            copies.append(shutil.copytree(model, tmp_path / str(len(copies))))
            if operation.__name__ == "link" and not links:
                raise OSError(errno.EPERM, "No hard links here")
            return operation(*arguments, **options)

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("link", "replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        hf_directory.write(model, new, max_shard_bytes=after, overwrite=True)
    for copy in [*copies, model]:
        with pytest.raises(KeyError):  # Nor does a write that fails take what the kill left.
            hf_directory.write(copy, old, {}.__getitem__, overwrite=True)
        found = read_all(hf_directory.Reader(copy))
        seen.append(found["a"].tobytes() == new["a"].tobytes())
        assert_same_bits(found, new if seen[-1] else old)
        hf_directory.write(copy, old, overwrite=True)
        assert [file.name for file in copy.iterdir()] == ["model.safetensors"]
    assert seen == sorted(seen) and set(seen) == {False, True}


def test_shards_of_any_name_go_and_a_config_stays_unless_asked(tmp_path):
    tensors = {"a": noise((2,))}
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(jr.RefitError, match=r"config\.json exists"):
        hf_directory.write(tmp_path, tensors, config={"a": 1})
    for file in ("part-1.safetensors", "mine.safetensors"):
        safetensors_io.write(tmp_path / file, tensors)
    (tmp_path / hf_directory.INDEX).write_text('{"weight_map": {"a": "part-1.safetensors"}}')
    hf_directory.write(tmp_path, tensors, overwrite=True)
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["config", "mine", "model"]


def test_a_staging_directory_in_use_is_never_cleared(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        staging.clear_if_abandoned(tmp_path / "s")
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", overtaken)
    held = staging.Staging(tmp_path / "s")
    staging.clear_if_abandoned(held.directory)
    assert held.directory.is_dir()
    held.release()
    staging.clear_if_abandoned(held.directory)
    assert not held.directory.exists()


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        (None, "expected a mapping"),
        ({"a": "../one"}, "expected a file in"),
        ({"a": 1}, "expected a file in"),
        ({"a": "\ud800"}, "expected a file in"),
        ({"a": "three"}, "three is missing"),
        ({"a": "one", "b": "one"}, "found it in no shard"),
        ({"a": "one", "b": "two"}, "an earlier shard holds it too"),
    ],
)
def test_a_bad_index_is_refused(weight_map, message, tmp_path):
    for file in ("one", "two"):
        safetensors_io.write(tmp_path / file, {"a": noise((2,))})
    (tmp_path / hf_directory.INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(jr.RefitError, match=message):
        hf_directory.Reader(tmp_path)

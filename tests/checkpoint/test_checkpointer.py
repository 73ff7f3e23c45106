import errno
import os
import shutil
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.checkpoint import saving, storage
from tests.checkpoint.states import assert_same_state, files_of, names_in
from tests.support import assert_same_bits, noise, on_device, sharding, shared_with_numpy


def test_steps_are_numbered_and_the_newest_are_kept(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "1").mkdir()
    with jr.Checkpointer(tmp_path, keep=2) as checkpointer:
        assert (checkpointer.steps(), checkpointer.latest_step()) == ([], None)
        with pytest.raises(jr.RefitError, match="found no finished step"):
            checkpointer.load()
        for step in (0, np.int64(9), jnp.uint32(10)):
            checkpointer.save(step, {"step": int(step)})
        assert (checkpointer.steps(), checkpointer.latest_step()) == ([9, 10], 10)
        assert (checkpointer.load(), checkpointer.load(step=9)) == ({"step": 10}, {"step": 9})
        with pytest.raises(jr.RefitError, match=r"expected step 0, found steps \[9, 10\]"):
            checkpointer.load(step=0)
        with pytest.raises(jr.RefitError, match="would be deleted at once"):
            checkpointer.save(8, {})
        with pytest.raises(jr.RefitError, match="overwrite=True"):
            checkpointer.save(10, {})
        checkpointer.save(10, {"step": "again"}, overwrite=True)
    assert names_in(tmp_path) == ["1", "10", "9", "notes.txt"]
    assert jr.load_checkpoint(tmp_path / "10") == {"step": "again"}
    with pytest.raises(jr.RefitError, match="is closed"):
        checkpointer.save(11, {})
    with pytest.raises(jr.RefitError, match="found a directory of them"):
        jr.load_checkpoint(tmp_path)
    with pytest.raises(jr.RefitError, match="found one checkpoint"):
        jr.Checkpointer(tmp_path / "10")


@pytest.mark.parametrize("step", [-1, 1.0, True, "1", None, np.ones(2, int)], ids=repr)
def test_a_bad_step_is_refused(step, tmp_path):
    with pytest.raises(jr.RefitError, match="step: expected an integer"):
        jr.Checkpointer(tmp_path).save(step, {})


@pytest.mark.parametrize("small", [0, 2**20], ids=["shards apart", "shards joined"])
def test_the_caller_may_donate_and_mutate_while_a_save_is_running(small, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SMALL_SHARD_BYTES", small)
    release, write = threading.Event(), storage.write

    def late(*arguments, **options):
        return release.wait(60) and write(*arguments, **options)

    monkeypatch.setattr(storage, "write", late)
    expected = {name: noise((64, 64), np.uint32, seed) for seed, name in enumerate("abc")}
    memory, alias = shared_with_numpy(expected["c"])
    state = {"a": on_device(expected["a"], sharding((2,), "x")), "b": expected["b"].copy()}
    state |= {"c": alias, "list": [1]}
    with jr.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        jax.jit(lambda x: x * 0, donate_argnums=0)(state["a"]).block_until_ready()
        state["b"][...] = memory[...] = state["list"][0] = 0
        assert state["a"].is_deleted() and jr.Checkpointer(tmp_path).steps() == []
        release.set()
        assert_same_state(checkpointer.load(), expected | {"list": [1]})


@pytest.mark.parametrize("call", ["wait", "steps", "load", "close", "save"])
def test_a_background_failure_is_raised_once_by_the_next_call(call, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpointer = jr.Checkpointer(tmp_path, keep=1)
    checkpointer.save(1, "good")
    checkpointer.wait()
    monkeypatch.setattr(os, "fsync", full)
    checkpointer.save(2, "lost")
    with pytest.raises(jr.RefitError, match="No space left"):
        getattr(checkpointer, call)(*((3, "next") if call == "save" else ()))
    assert checkpointer.load() == "good"
    assert names_in(tmp_path) == ["1"]


def test_only_a_checkpoint_is_replaced_and_only_when_asked(tmp_path):
    path = tmp_path / "deep" / "c"
    jr.save_checkpoint(path, {"w": noise((4,))})
    before = files_of(tmp_path)
    with pytest.raises(jr.RefitError, match="overwrite=True"):
        jr.save_checkpoint(path, {})
    with pytest.raises(jr.RefitError, match="found object"):
        jr.save_checkpoint(path, {"bad": object()}, overwrite=True)
    with pytest.raises(jr.RefitError, match="found other files"):
        jr.save_checkpoint(tmp_path, {}, overwrite=True)
    with pytest.raises(jr.RefitError, match="found a file"):
        jr.save_checkpoint(path / "jaxrefit.json", {}, overwrite=True)
    assert files_of(tmp_path) == before
    (tmp_path / "link").symlink_to(path)
    jr.save_checkpoint(tmp_path / "link", {"v": noise((2,))}, overwrite=True)
    assert_same_bits(jr.load_checkpoint(path), {"v": noise((2,))})
    assert names_in(path.parent) == ["c"]


def test_what_a_user_put_in_a_checkpoint_outlives_an_overwrite(tmp_path):
    jr.save_checkpoint(path := tmp_path / "c", {"w": noise((4,))})
    assert names_in(path) == [
        "_CHECKPOINT_METADATA",
        "commit_success.txt",
        "jaxrefit.json",
        "state",
    ]
    jr.save_checkpoint(path / "best", {"n": 1})
    (path / "notes.txt").write_text("mine")
    (path / "data").symlink_to("absent")
    jr.save_checkpoint(path, {"n": 2}, overwrite=True)
    assert names_in(path) == ["best", "data", "jaxrefit.json", "notes.txt"]
    assert (jr.load_checkpoint(path), jr.load_checkpoint(path / "best")) == ({"n": 2}, {"n": 1})
    assert (path / "notes.txt").read_text() == "mine"


def test_an_empty_directory_does_not_hide_what_a_killed_overwrite_left(tmp_path):
    jr.save_checkpoint(path := tmp_path / "c", {"n": 1})
    path.rename(tmp_path / ".c.old")
    path.mkdir()
    with pytest.raises(jr.RefitError, match="overwrite=True"):
        jr.save_checkpoint(path, {"n": 2})
    assert jr.load_checkpoint(path) == {"n": 1}
    jr.save_checkpoint(path, {"n": 2}, overwrite=True)
    assert (jr.load_checkpoint(path), names_in(tmp_path)) == ({"n": 2}, ["c"])


def test_what_a_killed_save_of_the_first_release_left_is_loaded_and_cleared(tmp_path):
    for step in (1, 2):
        jr.save_checkpoint(tmp_path / str(step), {"n": step})
    (tmp_path / "2").rename(tmp_path / ".2.old")
    shutil.copytree(tmp_path / "1", tmp_path / ".1.old")
    shutil.copytree(tmp_path / "1", tmp_path / ".2.tmp-0123456789ab" / "checkpoint")
    with jr.Checkpointer(tmp_path, keep=2) as checkpointer:
        assert (checkpointer.steps(), checkpointer.load()) == ([1, 2], {"n": 2})
        checkpointer.save(3, {})
        assert (checkpointer.steps(), names_in(tmp_path)) == ([2, 3], [".2.old", "3"])
        checkpointer.save(4, {})
    assert names_in(tmp_path) == ["3", "4"]


def test_a_path_is_not_a_pattern(tmp_path):
    state = on_device({"w": noise((8, 4)), "v": noise((4,))}, sharding((2,), "x"))
    with jr.Checkpointer(tmp_path / "layers=[1,2] *?%41", keep=1) as checkpointer:
        checkpointer.save(0, state)
        assert_same_bits(checkpointer.load(state), state)


def test_a_neighbour_that_may_not_be_read_is_not_looked_into(tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    stat = Path.stat

    def guarded(path, **options):
        if path.parent.name == "lost+found":
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", guarded)
    with jr.Checkpointer(tmp_path, keep=1) as checkpointer:
        checkpointer.save(4, {})
        assert checkpointer.steps() == [4]


@pytest.mark.parametrize("name", ["a\\b", "\udcff", "\ud800", "~no such user", 300 * "x"], ids=len)
def test_a_path_that_cannot_be_used_is_refused_before_any_write(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jr.RefitError, match=r"Expected|too long"):
        jr.save_checkpoint(name, {"w": noise((2,))})
    with pytest.raises(jr.RefitError):
        jr.checkpoint.list_hf(name)
    assert names_in(tmp_path) == []


@pytest.mark.parametrize("path", ["", None, 3, "az://bucket/run", "a\0"], ids=repr)
def test_a_path_must_name_a_directory_or_a_bucket(path):
    for call in (jr.load_checkpoint, jr.Checkpointer, lambda path: jr.save_checkpoint(path, {})):
        with pytest.raises(jr.RefitError, match="local or mounted"):
            call(path)

import errno
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.checkpoint import storage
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


def test_the_caller_may_donate_and_mutate_while_a_save_is_running(tmp_path, monkeypatch):
    release, start_save = threading.Event(), storage.start_save

    def late(*arguments):
        return lambda: release.wait(60) and start_save(*arguments)()

    monkeypatch.setattr(storage, "start_save", late)
    expected = {name: noise((64, 64), np.uint32, seed) for seed, name in enumerate("abc")}
    memory, alias = shared_with_numpy(expected["c"])
    state = {"a": on_device(expected["a"], sharding((2,), "x")), "b": expected["b"].copy()}
    state |= {"c": alias, "list": [1]}
    with jr.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        jax.jit(lambda x: x * 0, donate_argnums=0)(state["a"]).block_until_ready()
        state["b"][...] = memory[...] = state["list"][0] = 0
        assert state["a"].is_deleted() and not (tmp_path / "1").exists()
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


@pytest.mark.parametrize("path", ["", None, 3, "s3://bucket/run", "a\0"], ids=repr)
def test_a_path_must_name_a_local_directory(path):
    for call in (jr.load_checkpoint, jr.Checkpointer, lambda path: jr.save_checkpoint(path, {})):
        with pytest.raises(jr.RefitError, match="local or mounted"):
            call(path)

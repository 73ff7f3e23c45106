"""Long anchors, checkpoints and exports draw a bar on a terminal or in a notebook alone."""

import contextlib
import functools
import io
import re
import sys
import types

import numpy as np
import pytest
import tqdm

import jaxrefit as jr
from jaxrefit import checkpoint, export
from tests.support import abstract, step

WEIGHTS = {name: np.full((4, 4), n, np.float32) for n, name in enumerate("abc")}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def no_notebook(monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


@pytest.fixture
def long_work(monkeypatch):
    """Any work counts as long, and each step is drawn."""

    class Prompt(tqdm.tqdm):
        def __init__(self, *args, **options):
            super().__init__(*args, **options | {"delay": 0, "mininterval": 0, "miniters": 1})

    monkeypatch.setattr(tqdm, "tqdm", Prompt)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    jr.save_checkpoint(root / "plain", WEIGHTS)
    checkpoint.save_hf(root / "hf", WEIGHTS)
    jr.Publisher(root / "store").publish(WEIGHTS)
    export.Feed(root / "feed", root / "hf", format="vllm").write(WEIGHTS)
    return root


def feed(directory, saved):
    return export.Feed(directory, saved / "hf", format="vllm")


# Each call, given what is saved and a new directory, and the bars that it draws.
WORK = {
    "publish": (lambda saved, new: jr.Publisher(new).publish(WEIGHTS), ["writing an anchor: 100%"]),
    "pull": (
        lambda saved, new: jr.Subscriber(saved / "store").pull(abstract(WEIGHTS)),
        [f"{verb} an anchor: 100%" for verb in ("fetching", "checking", "loading")],
    ),
    "save": (
        lambda saved, new: jr.save_checkpoint(new, WEIGHTS),
        ["copying to the host: .* 1/1", "saving: .* 1/1"],  # They count batches.
    ),
    "load": (lambda saved, new: jr.load_checkpoint(saved / "plain"), ["loading: .* 3/3"]),
    "verify": (
        lambda saved, new: checkpoint.verify_checkpoint(saved / "plain"),
        ["verifying: .* 3/3"],
    ),
    "save_hf": (  # One bar for three files.
        lambda saved, new: checkpoint.save_hf(new, WEIGHTS, max_shard_bytes=1),
        ["saving: .* 2/3"],
    ),
    "load_hf": (lambda saved, new: checkpoint.load_hf(saved / "hf"), ["loading: .* 3/3"]),
    "save_version": (
        lambda saved, new: export.save_version(saved / "store", new),
        ["exporting: 100%", "saving: .* 2/3"],
    ),
    "restart a feed": (
        lambda saved, new: feed(saved / "feed", saved),
        ["reading the checkpoint: .* 3/3", "replaying versions: .* 1/1"],
    ),
    "feed": (lambda saved, new: feed(new, saved).write(WEIGHTS), ["exporting: 100%"]),
}


def drawn(stream, work):
    with contextlib.redirect_stderr(stream), contextlib.redirect_stdout(stream):
        work()
    return stream.getvalue()


def is_wiped(text):
    return text.endswith("\r") and "\n" not in text and not text.split("\r")[-2].strip()


@pytest.mark.parametrize(("work", "bars"), WORK.values(), ids=WORK)
def test_a_terminal_gets_a_bar_and_a_pipe_gets_none(work, bars, saved, long_work, tmp_path):
    text = drawn(Terminal(), functools.partial(work, saved, tmp_path / "first"))
    assert all(any(re.match(bar, line) for line in text.split("\r")) for bar in bars), text
    assert is_wiped(text)
    assert drawn(io.StringIO(), functools.partial(work, saved, tmp_path / "second")) == ""


def test_deltas_and_background_work_draw_nothing(long_work, tmp_path):
    pub, sub = jr.Publisher(tmp_path), jr.Subscriber(tmp_path)

    def work():
        pub.publish_async(WEIGHTS).result()
        pub.publish(step(WEIGHTS, 0.2))
        sub.pull(WEIGHTS)

    assert drawn(Terminal(), work) == ""
    assert sub.version == 1


def test_a_notebook_gets_one_though_it_is_no_terminal(saved, long_work, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    assert "loading: " in drawn(io.StringIO(), lambda: jr.load_checkpoint(saved / "plain"))


def test_a_failure_wipes_the_bar_before_it_is_reported(long_work, tmp_path):
    with (
        contextlib.redirect_stderr(terminal := Terminal()),
        pytest.raises(jr.RefitError, match="float16 can hold") as caught,
    ):
        checkpoint.save_hf(tmp_path, WEIGHTS | {"d": np.float32([1e9])}, dtype="float16")
    assert caught.tb and "saving: " in terminal.getvalue() and is_wiped(terminal.getvalue())

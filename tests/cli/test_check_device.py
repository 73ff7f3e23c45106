"""`jaxrefit check-device` passes sound devices, and catches those that lose a bit."""

import json

import jax
import numpy as np
import pytest

from jaxrefit.cli import device_trials, main
from jaxrefit.delta import devices
from tests.platforms import overlooking_a_column
from tests.support import BF16


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setenv("JAXREFIT_KERNELS", "accelerator")


@pytest.fixture
def patterns_alone(monkeypatch):
    monkeypatch.setattr(device_trials, "real_shapes", lambda num_devices: ())


def test_sound_devices_pass(capsys):
    assert main(["check-device", "--dtype", "bfloat16"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == ["bfloat16", "65,536", "exact"]
    trials = ["wide leaves", "stacked leaves", "float32", "float32 masters", "publish_async"]
    assert [line.split() for line in lines[2:7]] == [f"{x} random exact".split() for x in trials]
    assert lines[-1].startswith("Every bit pattern of 1 dtype came back on 8 x cpu")


def test_a_device_that_quiets_one_signalling_nan_fails(patterns_alone, monkeypatch, capsys):
    def write_and_quiet(*arguments):
        (leaf,) = write(*arguments)
        words = np.array(leaf).view(np.uint16)
        words[words == 0x7F81] |= 0x40
        return [jax.device_put(words.view(BF16), leaf.sharding)]

    write = devices.add
    monkeypatch.setattr(devices, "add", write_and_quiet)
    assert main(["check-device", "--dtype", "bfloat16", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["exact"] is False
    assert report["faults"]["bfloat16"] == (
        "After a delta from each pattern, 3 of 196,608 elements are wrong. "
        "The first is 0x7fc1, and should be 0x7f81."
    )


def test_a_device_that_cannot_run_a_program_fails_with_its_message(
    patterns_alone, monkeypatch, capsys
):
    def refuse(*arguments):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: bitcast")

    monkeypatch.setattr(devices, "select", refuse)
    assert main(["check-device", "--dtype", "bfloat16"]) == 1
    output = capsys.readouterr().out
    assert "bfloat16: Sending a delta from each pattern failed. UNIMPLEMENTED: bitcast" in output
    assert "Do not refit weights of bfloat16 on 8 x cpu" in output


def test_a_device_that_overlooks_changes_in_wide_shards_alone_fails(monkeypatch):
    mesh = jax.make_mesh((2,), ("devices",), devices=jax.devices()[:2])
    trials = dict(device_trials.real_shapes(2))
    with overlooking_a_column(wider_than=1024):
        assert device_trials.first_fault(trials["stacked leaves"], mesh) is None
        assert "do not add up" in device_trials.first_fault(trials["wide leaves"], mesh)


@pytest.mark.parametrize("num_devices", [1, 3, 8])
def test_every_pattern_is_overwritten_written_and_left_alone_by_a_sparse_delta(num_devices):
    versions = device_trials.every_pattern(BF16, num_devices).versions
    first, second, third, _ = (state.view(np.uint16) for state in versions.values())
    changes = first != second
    assert changes.mean() < 0.5  # Or the leaf would go whole.
    for words in (first[changes], third[changes], first[~changes]):
        assert np.unique(words).size == 2**16

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit import multimodal as mm


@pytest.mark.parametrize(
    ("expected", "values"),
    [
        (jnp.bfloat16, ["bfloat16", "torch.bfloat16", "jnp.bfloat16", jnp.dtype("bfloat16")]),
        (jnp.float32, ["float", "torch.float", "np.float32", np.float32, float]),
        (jnp.float16, ["half"]),
        (jnp.float64, ["double", np.double]),
        (jnp.int32, ["int", "torch.int"]),
        (jnp.int64, ["long", np.longlong]),
        (jnp.bool_, ["torch.bool", np.bool_, bool]),
        (jnp.float8_e4m3fn, ["torch.float8_e4m3fn"]),
    ],
)
def test_names_and_types_resolve(expected, values):
    for value in [expected, *values]:
        found = mm.resolve_torch_dtype(value)
        assert isinstance(found, np.dtype) and found == expected


@pytest.mark.parametrize("value", [None, "", "f4", "torch.", "tf.float32", 32, np.floating, str])
def test_anything_else_is_no_dtype(value):
    with pytest.raises(jr.RefitError, match="dtype: expected"):
        mm.resolve_dtype(value)


def test_the_memory_line_on_cpu(capsys):
    assert mm.log_gpu_memory("two\nlines") is None
    expected = "[process 0] two lines: no memory figures are available on cpu\n"
    assert capsys.readouterr().out == expected


def test_the_memory_line_with_figures(capsys, monkeypatch):
    stats = {"bytes_in_use": 3 << 20, "peak_bytes_in_use": 5 << 20, "bytes_limit": 1 << 30}
    devices = [
        SimpleNamespace(platform="gpu", id=0, memory_stats=lambda: stats),
        SimpleNamespace(platform="gpu", id=1, memory_stats=lambda: None),
    ]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    mm.log_device_memory("refit")
    assert capsys.readouterr().out == (
        "[process 0] refit: gpu:0 in use 3 MiB, peak 5 MiB, limit 1024 MiB; gpu:1 no figures\n"
    )

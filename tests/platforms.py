"""The two ways in which a refit handles JAX arrays, both run on CPU, and faults in each."""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest

from jaxrefit.arrays import host_views, programs
from jaxrefit.delta import cpu, devices
from jaxrefit.delta import programs as device_programs


@contextlib.contextmanager
def on_platform(name):
    """With "accelerator", host copies are also in column-major order, as a TPU's may be."""
    if name == "cpu":
        yield
        return

    def turned(fetch):
        def fetch_turned(*arguments):
            return [[np.array(x, order="F") for x in shards] for shards in fetch(*arguments)]

        return fetch_turned

    with (
        mock.patch.dict(os.environ, JAXREFIT_KERNELS="accelerator"),
        mock.patch.object(programs, "copy_to_host", turned(programs.copy_to_host)),
        mock.patch.object(host_views, "fetch_shards", turned(programs.fetch_shards)),
    ):
        yield


@pytest.fixture(params=["cpu", "accelerator"], autouse=True)
def each_platform(request):
    """Runs every test of a module that imports this on both."""
    with on_platform(request.param):
        yield request.param


def wrap_writes(patch, wrapper):
    """Each write to a batch of JAX arrays becomes ``wrapper(write, leaves)``."""
    for module, name in [(cpu, "set_words"), (devices, "add")]:

        def write(batch, leaves, runs, original=getattr(module, name)):  # noqa: B008
            return wrapper(lambda: original(batch, leaves, runs), leaves)

        patch.setattr(module, name, write)


@contextlib.contextmanager
def overlooking_a_column(wider_than):
    """As a miscompilation would, the accelerators' comparison misses one column in 32."""

    def pack(flags, exact=device_programs._pack):
        is_wide = flags.shape[-1] > wider_than
        return exact(flags) & np.uint32(0xFFFFFFFE if is_wide else 0xFFFFFFFF)

    uncached = device_programs.mark_program.__wrapped__
    with mock.patch.multiple(device_programs, _pack=pack, mark_program=uncached):
        yield

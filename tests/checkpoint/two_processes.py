"""One of the processes of test_processes.py: ``python -m ... INDEX PORT SCENARIO DIRECTORY``."""

import logging
import os
import resource
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.checkpoint import ShardedObject, ShardedTensor, ShardedTensorFactory, storage
from jaxrefit.core.dtypes import DTYPES
from jaxrefit.core.errors import PeerError
from jaxrefit.files.access import resolve
from tests.support import abstract, assert_same_bits, noise, sharding


def weights():
    return {
        "rows": noise((8, 512)),
        "columns": noise((4, 8), np.float32, seed=1),
        "replicated": noise((4, 4), seed=2),
        "codes": noise((4, 4), DTYPES["uint4"]),
        "stacked": noise((2, 4, 4), seed=3),
        "unlike": noise((2, 4, 4), seed=4),
        "halves": {"left": np.ones((4, 2), np.float32), "right": np.zeros((4, 2), np.float32)},
    }


def spread(array, *spec):
    return jax.make_array_from_callback(array.shape, sharding((2, 2), *spec), array.__getitem__)


def refused(message, function, *arguments, **options):
    with pytest.raises(jr.RefitError, match=message):
        function(*arguments, **options)


def together(index, directory):
    host = weights()
    joined = np.concatenate(list(host["halves"].values()), 1)
    specs = {"rows": ["x"], "columns": [None, ("y", "x")], "replicated": [], "codes": ["x"]}
    plain = {name: spread(host[name], *spec) for name, spec in specs.items()}
    state = plain | {
        "layers": [
            ShardedTensor(spread(layer, "x"), key="stacked", stack=(i, 2))
            for i, layer in enumerate(host["stacked"])
        ],
        "halves": ShardedTensorFactory(
            spread(joined, None, "x"),
            lambda x: {"left": x[:, :2], "right": x[:, 2:]},
            lambda parts: jnp.concatenate([parts["left"], parts["right"]], 1),
        ),
    }
    state["unlike"] = [
        ShardedTensor(spread(layer, "xy"[i]), key="unlike", stack=(i, 2))
        for i, layer in enumerate(host["unlike"])
    ]
    expected = {name: host[name] for name in specs} | {"unlike": list(host["unlike"])}
    expected |= {"layers": list(host["stacked"]), "halves": joined}
    assert_same_bits(jr.load_checkpoint(directory / "from one", state), expected)

    warnings = []
    logging.getLogger("jaxrefit.checkpoint.items").addFilter(warnings.append)
    state |= {"at": ShardedObject(10 + index), "host": f"host {index}", "key": jax.random.key(1)}
    with jr.Checkpointer(directory / "run [2]", keep=1) as checkpointer:
        checkpointer.save(1, {"step": 1})
        checkpointer.save(2, state)
        assert checkpointer.steps() == [2]
        loaded = checkpointer.load(state)
    assert [record.getMessage().split()[-1] for record in warnings] == ["host"]
    assert (loaded.pop("at"), loaded.pop("host")) == (10 + index, "host 0")
    assert loaded.pop("key") == jax.random.key(1)
    assert_same_bits(loaded, expected)
    jr.checkpoint.save_preprocess({"host": index}, True, lambda common: {})
    assert len(warnings) == 1

    nowhere = directory / "nowhere"
    refused("ShardedObject, or .*\n  w", jr.save_checkpoint, nowhere, {"w": np.full(2, index)})
    refused(r"process 1 has float64\[2\]", jr.save_checkpoint, nowhere, np.ones(1 + index))
    refused("found object", jr.save_checkpoint, nowhere, [object() if index else 1])
    refused("one path on every process", jr.save_checkpoint, nowhere / str(index), {})
    refused("overwrite=True", jr.save_checkpoint, directory / "from one", {})
    refused(
        "digests:\n  rows", jr.load_checkpoint, directory / "damaged", plain, strict="ignore_all"
    )

    del plain["codes"]
    jr.checkpoint.save_hf(directory / "hf", plain)
    refused("overwrite=True", jr.checkpoint.save_hf, directory / "hf", plain)
    loaded = jr.checkpoint.load_hf(directory / "hf", abstract(plain, sharding((4,), "x")))
    assert_same_bits(loaded, {name: host[name] for name in plain})

    if not isinstance(directory, os.PathLike):  # A bucket never runs out of room.
        jr.save_checkpoint(directory / "run [2]" / "3", plain)
        return
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    if index == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1]))
    refused("was not saved", jr.save_checkpoint, nowhere, plain)
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    jr.save_checkpoint(directory / "run [2]" / "3", plain)


def with_a_death(index, directory):
    """Process 1 writes for longer than the timeout, which is allowed, and dies in its next save."""
    states = [{"w": spread(noise((8, 4), seed=seed), "x")} for seed in range(3)]
    jr.save_checkpoint(directory / "0", states[0])
    write = storage.write

    def slowly(*arguments, **options):
        time.sleep(8)
        return write(*arguments, **options)

    def fatally(*arguments, **options):
        os.kill(os.getpid(), signal.SIGKILL)

    checkpointer = jr.Checkpointer(directory, keep=1, peer_timeout=5)
    for step, writer in [(1, slowly), (2, fatally)]:
        checkpointer.wait()
        if index == 1:
            storage.write = writer
        checkpointer.save(step, states[step])
    with pytest.raises(PeerError, match=r"Process 1 .* has probably died"):
        checkpointer.wait()
    assert checkpointer.steps() == [1]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(
        address,
        2,
        int(sys.argv[1]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    globals()[sys.argv[3]](int(sys.argv[1]), resolve(sys.argv[4]))
    print("finished", flush=True)

"""jaxrefit against the installed Orbax. If these fail after an upgrade, see orbax_compat.py."""

import json
import logging
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrefit as jr
from jaxrefit.checkpoint import ShardedTensor, list_checkpoint, verify_checkpoint
from jaxrefit.core.errors import CorruptError
from tests.checkpoint.states import assert_same_state, files_of, names_in
from tests.support import Tied, abstract, assert_same_bits, noise, on_device, sharding

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import orbax.checkpoint as ocp
    from orbax.checkpoint import v1

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
GOLDEN = Path(__file__).parents[1] / "golden"


def mixed_state():
    return {
        "layers": [on_device(noise((8, 4)), sharding((4,), "x")), jnp.zeros(3)],
        "a.b": noise((2,), np.int64),
        "key": jax.random.split(jax.random.key(1)),
        "plain": {"step": 3, "rate": 0.5, "none": None, "empty": {}},
    }


def save_with_options(**options):
    def save(path, state):
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
            checkpointer.save(path, state)

    return save


@pytest.mark.parametrize(
    "save",
    [v1.save, save_with_options(), save_with_options(use_ocdbt=False, use_zarr3=True)],
    ids=["v1", "zarr2", "no ocdbt"],
)
def test_what_orbax_wrote_loads_on_another_mesh_with_a_warning(save, tmp_path, caplog):
    state = mixed_state() | {"name": "run"}
    save(tmp_path / "c", state)
    target = state | {
        "layers": [abstract(state["layers"][0], sharding((2,), None, "x")), jnp.ones(3)]
    }
    with caplog.at_level(logging.WARNING, "jaxrefit"):
        loaded = jr.load_checkpoint(tmp_path / "c", target)
    assert "plain Orbax checkpoint. It has no digests" in caplog.text
    assert loaded["layers"][0].sharding == target["layers"][0].sharding
    assert_same_state(loaded, state)
    assert_same_state(jr.load_checkpoint(tmp_path / "c"), state)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The directory of a ``CheckpointManager``, with step 5 of a module and its optimizer."""
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(1))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    items = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    arguments = {name: ocp.args.StandardSave(item) for name, item in items.items()}
    arguments["notes"] = ocp.args.JsonSave({"epoch": 2})
    path = tmp_path_factory.mktemp("run")
    with ocp.CheckpointManager(path) as manager:
        manager.save(5, args=ocp.args.Composite(**arguments))
    return path, {"model": model, "optimizer": optimizer, "notes": {"epoch": 2}}


def test_the_items_of_a_step_load_into_modules_together_or_alone(run):
    path, state = run
    target = nnx.eval_shape(lambda: {name: state[name] for name in ("model", "optimizer")})
    loaded = jr.Checkpointer(path).load(target | {"notes": {"epoch": 0}})
    assert loaded["notes"] == {"epoch": 2}
    for name in target:
        assert_same_state(nnx.state(loaded[name]), nnx.state(state[name]))
    alone = jr.load_checkpoint(path / "5/model", target["model"])
    assert_same_state(nnx.state(alone), nnx.state(state["model"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": np.zeros((2, 4), np.float32)}, r"target has float32\[2, 4\]"),
        ({"bias": jnp.zeros(2, jnp.bfloat16)}, r"target has bfloat16\[2\]"),
        ({"extra": jnp.zeros(2)}, "extra: unexpected"),
    ],
)
def test_keys_shapes_and_dtypes_are_checked(change, message, run):
    target = {"kernel": jnp.zeros((4, 2)), "bias": jnp.zeros(2)} | change
    with pytest.raises(jr.RefitError, match=message):
        jr.load_checkpoint(run[0] / "5/model", target)


def test_a_step_of_orbaxs_is_listed_and_is_never_deleted_or_replaced(run, tmp_path):
    path = shutil.copytree(run[0], tmp_path / "run")
    shutil.copytree(path / "5", path / "checkpoint_0003")
    shutil.copytree(path / "5", path / "8.orbax-checkpoint-tmp")
    unfinished = shutil.copytree(path / "5", path / "9")  # As Orbax leaves one in a bucket.
    for name in ("commit_success.txt", "model/commit_success.txt"):
        (unfinished / name).unlink()
    (unfinished / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    before = files_of(path)
    with jr.Checkpointer(path, keep=1) as checkpointer:
        assert checkpointer.steps() == [3, 5]
        assert checkpointer.load()["notes"] == {"epoch": 2}
        with pytest.raises(jr.RefitError, match="plain Orbax's, which jaxrefit never replaces"):
            checkpointer.save(5, {}, overwrite=True)
        for step in (6, 10):
            checkpointer.save(step, {})
        assert checkpointer.steps() == [3, 5, 10]
    assert before.items() <= files_of(path).items() and "6" not in names_in(path)
    with pytest.raises(jr.RefitError, match="no finished save of Orbax's"):
        jr.load_checkpoint(unfinished / "model")


def test_only_the_steps_of_one_run_count(run, tmp_path):
    for name in ("sft_2000", "sft_1000"):
        shutil.copytree(run[0] / "5", tmp_path / name)
    with jr.Checkpointer(tmp_path, keep=1) as checkpointer:
        assert checkpointer.steps() == [1000, 2000]
        shutil.copytree(run[0] / "5", tmp_path / "best_7")
        with pytest.raises(jr.InputError, match=r"found the prefixes \['best_', 'sft_'\]"):
            checkpointer.load()
        checkpointer.save(100, {"step": 100})
        assert checkpointer.steps() == [100]
        shutil.rmtree(tmp_path / "best_7")
        assert (checkpointer.steps(), checkpointer.load()) == ([100], {"step": 100})


def test_a_tied_target_takes_two_arrays_only_if_they_are_equal(tmp_path):
    state = nnx.to_pure_dict(nnx.state(Tied(1)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "equal", state | {"head": state["embed"]})
        checkpointer.save(tmp_path / "untied", state | {"head": -state["embed"]})
    assert_same_bits(jr.load_checkpoint(tmp_path / "equal", Tied()).head[...], state["embed"])
    with pytest.raises(jr.MismatchError, match="embed and head: tied in the target, but differ"):
        jr.load_checkpoint(tmp_path / "untied", Tied())


def test_an_array_that_orbax_saved_alone_loads(tmp_path):
    v1.save(tmp_path / "c", noise((4,)))
    assert_same_bits(jr.load_checkpoint(tmp_path / "c"), noise((4,)))


def test_a_single_item_loads_with_or_without_its_name_and_takes_markers(tmp_path):
    state = {"w": noise((2, 4), np.float32), "moments": optax.adam(0.1).init(jnp.ones(2))}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(items=ocp.args.StandardSave(state)))
    for target in (state, {"items": state}):
        assert_same_state(jr.load_checkpoint(tmp_path / "0", target), target)
    row = ShardedTensor(np.zeros(4, np.float32), key="w", stack=(1, 2))
    assert_same_bits(jr.load_checkpoint(tmp_path / "0", row, strict="ignore_all"), state["w"][1])


def test_it_is_listed_and_a_lost_file_is_noticed(run, tmp_path):
    path = shutil.copytree(run[0] / "5", tmp_path / "5")
    contents = verify_checkpoint(path)
    assert contents == list_checkpoint(path) and contents.format == "orbax"
    assert "model.kernel.value float32[4, 2] 32" in " ".join(str(contents).split())
    for name in ("model/manifest.ocdbt", "optimizer/_METADATA"):
        data = (path / name).read_bytes()
        (path / name).unlink()
        with pytest.raises(CorruptError):
            jr.load_checkpoint(path)
        (path / name).write_bytes(data)
    (path / "model/_METADATA").write_text(json.dumps({"tree_metadata": []}))
    with pytest.raises(CorruptError, match="release of Orbax that jaxrefit does not know"):
        jr.load_checkpoint(path)


def test_orbax_reads_what_jaxrefit_wrote_also_after_an_overwrite(tmp_path):
    path = shutil.copytree(GOLDEN / "checkpoint-1", tmp_path / "c")
    for seed in (0, 1):
        state = {f"w{seed}": on_device(noise((8, 4), seed=seed), sharding((4,), "x"))}
        jr.save_checkpoint(path, state, overwrite=True)
        assert_same_bits(v1.load(path), state)
    target = abstract(state, sharding((2,), None, "x"))
    with ocp.StandardCheckpointer() as checkpointer:
        for loaded in (v1.load(path, target), checkpointer.restore(path / "state", target)):
            assert loaded["w1"].sharding == target["w1"].sharding
            assert_same_bits(loaded, state)


def test_orbaxs_manager_restores_a_step_of_jaxrefits(tmp_path):
    assert_orbax_restores(str(tmp_path))


def assert_orbax_restores(url):
    state = {"w": on_device(noise((8, 4)), sharding((4,), "x")), "host": noise((3,))}
    with jr.Checkpointer(url) as checkpointer:
        checkpointer.save(1, {"old": noise((2,))})
        checkpointer.save(1, state, overwrite=True)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_bits(checkpointer.restore(f"{url}/1/state", state), state)
    with ocp.CheckpointManager(url) as manager:
        assert_same_bits(manager.restore(manager.latest_step())["state"], state)
    with ocp.CheckpointManager(url) as manager:
        restored = manager.restore(
            1, args=ocp.args.Composite(state=ocp.args.StandardRestore(state))
        )
        assert_same_bits(restored["state"], state)


def test_a_checkpoint_that_lost_its_manifest_does_not_pass_for_orbaxs(tmp_path):
    jr.save_checkpoint(tmp_path / "1", {"w": noise((2,)), "step": 1})
    released = shutil.copytree(GOLDEN / "checkpoint-1", tmp_path / "2")
    for path in (tmp_path / "1", released):
        (path / "jaxrefit.json").unlink()
        with pytest.raises(CorruptError, match=r"has no jaxrefit\.json"):
            jr.load_checkpoint(path)
    with jr.Checkpointer(tmp_path, keep=1) as checkpointer:
        with pytest.raises(CorruptError, match=r"has no jaxrefit\.json"):
            checkpointer.load()  # A run must not silently start again.
        with pytest.raises(jr.RefitError, match=r"has lost its jaxrefit\.json"):
            checkpointer.save(2, {}, overwrite=True)
        checkpointer.save(3, {})
        assert checkpointer.steps() == [1, 2, 3]

"""Checkpoints in a bucket: on moto, and under ``make test-gcs`` on the Cloud Storage emulator."""

import json
import random
import time

import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.checkpoint import HFTensor, list_hf, load_hf, save_hf
from jaxrefit.cli import main
from jaxrefit.core.errors import CorruptError
from jaxrefit.files.access import resolve, upload
from tests.buckets import bucket, bucket_root  # noqa: F401
from tests.checkpoint.states import assert_same_state, files_of, names_in
from tests.checkpoint.test_faults import GOLDEN, golden_state, python
from tests.support import abstract, assert_same_bits, noise, on_device, sharding

# ruff: noqa: F811

on_the_emulator = pytest.mark.parametrize(
    "bucket_root", [pytest.param("gs", marks=pytest.mark.gcs)], indirect=True
)


def state_of(step):
    return {"w": on_device(noise((16, 64), seed=step), sharding((8,), "x")), "step": step}


def objects(folder):
    return [folder / key.removeprefix(folder.prefix) for key in folder.bucket.keys(folder.prefix)]


def upload_golden(url):
    folder = resolve(url)
    for name, data in files_of(GOLDEN).items():
        (folder / name).write_bytes(data)
    return folder


def test_a_run_resumes_on_another_mesh_and_keeps_its_newest_steps(bucket):
    url = f"{bucket}/layers=[1,2] ?#%41"
    with jr.Checkpointer(url, keep=2) as checkpointer:
        assert checkpointer.latest_step() is None
        for step in (1, 2, 10):
            checkpointer.save(step, state_of(step))
    target = {"w": abstract(state_of(0)["w"], sharding((2,), None, "x")), "step": 0}
    resumed = jr.Checkpointer(url)
    loaded = resumed.load(target)
    assert loaded["w"].sharding == target["w"].sharding
    assert_same_state(loaded, state_of(10))
    assert (resumed.steps(), names_in(resumed.directory)) == ([2, 10], ["10", "2"])
    with pytest.raises(jr.RefitError, match=r"directory of them\. Name one, such as .*%41/10"):
        jr.load_checkpoint(url)


def test_a_save_of_several_batches_comes_back(bucket, monkeypatch):
    monkeypatch.setattr("jaxrefit.checkpoint.storage.BATCH_BYTES", 1)
    state = [state_of(1), state_of(2), noise((3,))]
    jr.save_checkpoint(bucket, state)
    assert_same_state(jr.load_checkpoint(bucket), state)


def test_a_file_too_large_for_one_small_request_comes_back(bucket):
    state = noise((2**18,), np.uint32)
    jr.save_checkpoint(bucket, state)
    assert_same_state(jr.load_checkpoint(bucket), state)


def test_an_overwrite_keeps_a_users_files_and_nothing_stale(bucket):
    folder = upload_golden(bucket)
    (folder / "notes.txt").write_bytes(b"mine")
    assert_same_state(jr.load_checkpoint(bucket), golden_state())
    with pytest.raises(jr.RefitError, match="overwrite=True"):
        jr.save_checkpoint(bucket, {})
    jr.save_checkpoint(bucket, state_of(1), overwrite=True)
    assert_same_state(jr.load_checkpoint(bucket), state_of(1))
    assert len(names_in(folder / "state")) == 4  # One folder of data, and three files for Orbax.
    jr.save_checkpoint(bucket, {"step": 2}, overwrite=True)
    assert names_in(folder) == ["jaxrefit.json", "notes.txt"]


def test_what_the_first_release_left_as_old_serves_until_a_save_has_replaced_it(bucket):
    folder = upload_golden(f"{bucket}/.1.old").parent
    (folder / "1/.saving").write_bytes(b"save-0123456789ab")  # As a killed save leaves it.
    with jr.Checkpointer(bucket, keep=1) as checkpointer:
        assert_same_state(checkpointer.load(), golden_state())
        checkpointer.save(1, {"n": 1}, overwrite=True)
        assert checkpointer.load() == {"n": 1}
        checkpointer.save(2, {})
    assert names_in(folder) == ["2"]


def test_the_commands_refuse_a_flipped_bit_and_a_deleted_object(bucket, capsys):
    jr.save_checkpoint(bucket, {"w": noise((16, 512))})  # Too large to lie within the index.
    assert main(["inspect", bucket, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["arrays"][0]["key"] == "w"
    assert main(["verify", bucket]) == 0
    largest = max(objects(resolve(bucket) / "state"), key=lambda file: file.stat().st_size)
    for file in (largest, resolve(bucket) / "jaxrefit.json"):
        data = file.read_bytes()
        flipped = data[:100] + bytes([data[100] ^ 1]) + data[101:]
        for damage in (lambda: file.write_bytes(flipped), file.unlink):  # noqa: B023
            damage()
            with pytest.raises(CorruptError):
                jr.load_checkpoint(bucket)
            assert main(["verify", bucket]) == 1
        file.write_bytes(data)


def test_a_hugging_face_directory_is_saved_and_loaded(bucket):
    weights = {"experts": noise((2, 8, 4)), "norm": noise((8,), np.float32)}
    names = {"experts": [HFTensor(f"e.{e}", leaf_index=e, transpose=True) for e in (0, 1)]}
    save_hf(bucket, weights, names=names, config={"model_type": "toy"}, max_shard_bytes=64)
    assert list_hf(bucket)["e.1"].shape == (4, 8)
    loaded = load_hf(bucket, abstract(weights, sharding((2,), "x")), names=names)
    assert_same_bits(loaded, weights)
    with pytest.raises(jr.RefitError, match="overwrite=True"):
        save_hf(bucket, weights)


SAVING_FOR_EVER = """
url, is_overwriting = sys.argv[1], sys.argv[2] == "True"
checkpointer = jr.Checkpointer(url, keep=1)
for n in range(checkpointer.load()["n"] + 1, 10**6):
    checkpointer.save(0 if is_overwriting else n, {"w": np.full(2**16, n), "n": n}, overwrite=True)
    checkpointer.wait()
    print(n, flush=True)
"""


@on_the_emulator
@pytest.mark.parametrize("is_overwriting", [False, True], ids=["next step", "overwrite"])
def test_a_killed_save_leaves_the_last_good_state(is_overwriting, bucket):
    rng, unfinished = random.Random(0), 0
    jr.save_checkpoint(f"{bucket}/0", {"n": 0})
    for _ in range(6):
        with python(SAVING_FOR_EVER, bucket, str(is_overwriting)) as process:
            first = process.stdout.readline()
            time.sleep(rng.uniform(0.1, 1))
            process.kill()
            durable = int((first + process.stdout.read()).split()[-1])
        unfinished += any(file.name == ".saving" for file in objects(resolve(bucket)))
        state = jr.Checkpointer(bucket).load()
        assert state["n"] in (durable, durable + 1)
        assert_same_bits(state["w"], np.full(2**16, state["n"]))
    with jr.Checkpointer(bucket, keep=1) as checkpointer:
        checkpointer.save(10**7, {})
    assert unfinished and [file.name for file in objects(resolve(bucket))] == ["jaxrefit.json"]


@on_the_emulator
@pytest.mark.filterwarnings("ignore")
def test_plain_orbax_and_jaxrefit_read_each_other(bucket):
    import orbax.checkpoint as ocp
    from orbax.checkpoint import v1

    with ocp.CheckpointManager(bucket) as manager:
        manager.save(5, args=ocp.args.StandardSave(state_of(5)))
    with jr.Checkpointer(bucket, keep=1) as checkpointer:
        assert_same_state(checkpointer.load(state_of(0)), state_of(5))
        checkpointer.save(6, state_of(6))
        assert checkpointer.steps() == [5, 6]
    assert_same_bits(v1.load(f"{bucket}/6")["w"], state_of(6)["w"])


@on_the_emulator
@pytest.mark.filterwarnings("ignore")
def test_orbaxs_checkpointer_and_manager_restore_a_step(bucket):
    from tests.checkpoint.test_orbax import assert_orbax_restores

    assert_orbax_restores(bucket)


def test_a_plain_orbax_checkpoint_that_was_copied_to_a_bucket_loads(bucket, tmp_path):
    import orbax.checkpoint as ocp

    state = state_of(1) | {"name": "run"}
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", state)
    upload(tmp_path / "c", resolve(bucket))
    assert_same_state(jr.load_checkpoint(bucket), state)

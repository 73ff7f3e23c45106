import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import xxhash

import jaxrefit as jr
from jaxrefit.checkpoint import ShardedTensor, commit, digests, saving, storage, writing
from jaxrefit.core.boxes import slices, whole
from jaxrefit.core.dtypes import DTYPES
from jaxrefit.core.errors import CorruptError
from tests.checkpoint.states import assert_same_state, files_of, names_in
from tests.support import abstract, assert_same_bits, noise, on_device, sharding

GOLDEN = Path(__file__).parents[1] / "golden" / "checkpoint-1"


def golden_state():
    """What the golden checkpoint holds, as a load without a target gives it."""
    table = (np.arange(48).reshape(8, 6) / 7).astype(DTYPES["bfloat16"])
    return {
        "table": on_device(table, sharding((2,), "x")),
        "layers": [np.arange(3) + 2**40, np.arange(3) - 2**40],
        "a.b": {7: np.arange(4).astype(DTYPES["uint4"]), 8: np.zeros((0, 2), np.float32)},
        "key": jax.random.key(5),
        "tied": {"a": jax.numpy.asarray(0.5)},
        "values": (None, True, 3, 2**70, 0.1, 2j, "é", b"\0", np.float16(2), {}),
        "position": {"epoch": 1, "order": np.arange(2)},
    }


def test_the_golden_checkpoint_opens():
    assert_same_state(jr.load_checkpoint(GOLDEN), golden_state())
    alias = jr.load_checkpoint(
        GOLDEN, ShardedTensor(jax.numpy.zeros(()), key="tied.b"), strict=False
    )
    assert alias == 0.5 and alias.weak_type


@pytest.mark.parametrize("name", ["checkpoint-1-indexed", "checkpoint-1-batched"])
def test_a_golden_checkpoint_that_names_its_data_opens(name):
    assert_same_state(jr.load_checkpoint(GOLDEN.with_name(name)), golden_state())


def documented_digest(words):
    """The definition in docs/format.md, in Python's integers."""

    def weight(axis, index):
        x = ((axis << 56) + index + 1) * 0x9E3779B97F4A7C15 % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31 | 1

    total = 0
    for index, word in np.ndenumerate(words):
        term = int(word)
        for axis, i in enumerate(index):
            term *= weight(axis, i)
        total += term
    return total % 2**64


@pytest.mark.parametrize(
    ("dtype", "word"), [("bfloat16", "u2"), ("complex128", "u4"), ("int4", "u1")]
)
def test_the_digest_is_the_documented_sum_however_it_is_split(dtype, word, monkeypatch):
    values = noise((3, 4, 7), DTYPES[dtype])
    expected = documented_digest(values.view(word))
    assert digests.box_digest(whole(values.shape), values) == expected
    monkeypatch.setattr(digests, "_MAX_SIDE", 2)
    monkeypatch.setattr(digests, "_THREADED_BYTES", 0)
    boxes = itertools.product([range(1), range(1, 3)], [range(4)], [range(3), range(3, 7)])
    shards = {box: values[slices(box)] for box in boxes}
    assert digests.shard_digests({"a": shards}) == {"a": expected}


def flip(file, bit):
    data = bytearray(file.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    file.write_bytes(data)


def flips_refused(directory, bits_of):
    """Flips bits one at a time, and counts the loads that raise. The others must be exact."""
    state = {"w": on_device(noise((16, 64)), sharding((2,), "x")), "host": noise((9,)), "step": 7}
    jr.save_checkpoint(directory, state)
    target = state | {"w": abstract(state["w"], sharding((2,), None, "x"))}
    outcomes = []
    for name, data in files_of(directory).items():
        for bit in bits_of(8 * len(data)) if data else ():
            flip(directory / name, bit)
            try:
                assert_same_state(jr.load_checkpoint(directory, target), state)
                outcomes.append(False)
            except jr.RefitError:
                outcomes.append(True)
            flip(directory / name, bit)
    return sum(outcomes), len(outcomes)


def test_a_flipped_bit_in_any_file_gives_the_exact_state_or_an_error(tmp_path):
    rng = random.Random(0)
    refused, tried = flips_refused(tmp_path, lambda bits: rng.sample(range(bits), 10))
    assert tried >= 50 and refused >= 10


@pytest.mark.large
def test_a_flipped_bit_in_every_fourth_byte_gives_the_exact_state_or_an_error(tmp_path):
    rng = random.Random(0)
    refused, tried = flips_refused(
        tmp_path,
        lambda bits: [start + rng.randrange(min(32, bits - start)) for start in range(0, bits, 32)],
    )
    print(f"{refused} of {tried} flips were refused, and the rest changed nothing")
    assert refused >= 16 * 64 * 2 // 4  # At least those in the data of w.


def test_damage_outside_a_slice_or_a_crop_is_noticed_but_not_in_another_array(tmp_path):
    state = {"w": noise((4, 512)), "other": noise((4,))}
    jr.save_checkpoint(tmp_path, state)
    for name, data in files_of(tmp_path).items():
        if (at := data.find(state["w"][3].tobytes())) >= 0:  # Noise does not compress.
            flip(tmp_path / name, 8 * at)
    for leaf in (
        ShardedTensor(state["w"][0], stack=(0, 4)),
        ShardedTensor(state["w"][:1], allow_shape_mismatch=True),
        abstract(state["w"], sharding((2, 2), "x")),
    ):
        with pytest.raises(jr.RefitError, match="do not match their digests:\n  w"):
            jr.load_checkpoint(tmp_path, {"w": leaf}, strict="ignore_all")
    del state["w"]
    assert_same_bits(jr.load_checkpoint(tmp_path, state, strict="ignore_all"), state)


@pytest.mark.parametrize(
    "golden", [GOLDEN, GOLDEN.with_name("checkpoint-1-indexed")], ids=["1", "indexed"]
)
def test_a_lost_or_cut_file_gives_the_exact_state_or_an_error(golden, tmp_path):
    shutil.copytree(golden, tmp_path / "c")
    expected, refused = golden_state(), 0
    for name, data in files_of(golden).items():
        for damage in (
            Path.unlink,
            lambda file, data=data: file.write_bytes(data[: len(data) // 2]),
        ):
            damage(tmp_path / "c" / name)
            try:
                assert_same_state(jr.load_checkpoint(tmp_path / "c"), expected)
            except jr.RefitError:
                refused += 1
            (tmp_path / "c" / name).write_bytes(data)
    assert refused >= 4


def test_a_newer_format_is_refused(tmp_path):
    body = json.dumps({"format": "jaxrefit.checkpoint/2"})[1:]
    checksum = xxhash.xxh3_128_hexdigest(body.encode())
    (tmp_path / "jaxrefit.json").write_text(f'{{"checksum":"{checksum}",{body}')
    with pytest.raises(jr.RefitError, match="upgrade"):
        jr.load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["jaxrefit.json", "state/manifest.ocdbt"])
def test_a_huge_file_is_refused_unread(name, tmp_path):
    jr.save_checkpoint(tmp_path / "new", {"w": noise((2,))})
    for path in (tmp_path / "new", shutil.copytree(GOLDEN, tmp_path / "released")):
        os.truncate(path / name, 50 * 2**30)
        with pytest.raises(CorruptError, match=r"expected at most .* found 53,687,091,200"):
            jr.checkpoint.verify_checkpoint(path)


def before_first_call(monkeypatch, name, action):
    """Runs ``action`` just before the next call of a function of ``storage``."""
    function = getattr(storage, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(storage, name, function)
        action()
        return function(*arguments, **options)

    monkeypatch.setattr(storage, name, interrupted)


@pytest.mark.parametrize("step", [1, 2], ids=["overwrite", "retention"])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_load_whose_checkpoint_is_replaced_gives_the_new_one(
    step, is_released, tmp_path, monkeypatch
):
    old, new = ({"table": noise((8, 6), seed=n)} for n in (0, 1))
    if is_released:
        shutil.copytree(GOLDEN, tmp_path / "1")
    else:
        jr.save_checkpoint(tmp_path / "1", old)

    def replace():
        with jr.Checkpointer(tmp_path, keep=1) as saver:
            saver.save(step, new, overwrite=True)

    before_first_call(monkeypatch, "read", replace)
    assert_same_state(jr.Checkpointer(tmp_path).load(old, strict="ignore_all"), new)


def test_a_save_that_another_has_overtaken_fails_and_harms_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "_LOCK_SECONDS", 0)  # As in a bucket, which has no locks.
    first, second = ({"w": noise((4,), seed=n)} for n in (0, 1))
    before_first_call(monkeypatch, "write", lambda: jr.save_checkpoint(tmp_path, second))
    with pytest.raises(jr.RefitError, match=r"was not saved\. Another save"):
        jr.save_checkpoint(tmp_path, first)
    assert_same_state(jr.load_checkpoint(tmp_path), second)
    assert len(names_in(tmp_path / "state")) == 4


def test_a_mount_that_cannot_rename_a_directory_works(tmp_path, monkeypatch):
    def files_only(operation):
        def refusing(source, destination):
            if Path(source).is_dir():
                raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
            return operation(source, destination)

        return refusing

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only(getattr(os, name)))
    with jr.Checkpointer(tmp_path, keep=1) as checkpointer:
        for seed, step in enumerate([1, 1, 2]):
            checkpointer.save(step, noise((4,), seed=seed), overwrite=True)
        assert_same_bits(checkpointer.load(), noise((4,), seed=2))
    assert names_in(tmp_path) == ["2"]


def test_arrays_of_several_chunks_and_batches_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_CHUNK_BYTES", 16)
    monkeypatch.setattr(saving, "_SMALL_SHARD_BYTES", 0)
    monkeypatch.setattr(storage, "BATCH_BYTES", 200)
    state = {name: noise((6, 7), seed=seed) for seed, name in enumerate("abcde")}
    state["a"] = on_device(state["a"], sharding((2,), "x"))
    jr.save_checkpoint(tmp_path, state)
    assert_same_state(jr.load_checkpoint(tmp_path), state)


def test_replicas_that_have_drifted_still_make_a_checkpoint_that_loads(tmp_path):
    everywhere = sharding((2,))
    copies = [jax.device_put(noise((4,), seed=n), d) for n, d in enumerate(jax.devices()[:2])]
    jr.save_checkpoint(tmp_path, jax.make_array_from_single_device_arrays((4,), everywhere, copies))
    assert_same_bits(jr.load_checkpoint(tmp_path), noise((4,), seed=0))


@pytest.mark.parametrize("step", [1, 2], ids=["overwrite", "next step"])
def test_the_disk_holds_a_good_step_between_any_two_operations(step, tmp_path, monkeypatch):
    """A copy of the directory at some moment is what a kill at that moment would leave."""
    run, copies = tmp_path / "run", []
    old, new = ({"w": noise((4,), seed=n), "n": n} for n in (0, 1))
    jr.save_checkpoint(run / "1", old)

    def copying(operation):
        def wrapped(*arguments, **options):
            copies.append(shutil.copytree(run, tmp_path / str(len(copies))))
            return operation(*arguments, **options)

        return wrapped

    with monkeypatch.context() as patch, jr.Checkpointer(run, keep=1) as checkpointer:
        for name in ("rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        checkpointer.save(step, new, overwrite=True)
    seen = []
    for copy in copies:
        with jr.Checkpointer(copy, keep=1) as checkpointer:
            state = checkpointer.load()
            seen.append(state["n"])
            assert_same_state(state, (old, new)[seen[-1]])
            checkpointer.save(3, {})
        assert names_in(copy) == ["3"]
    assert seen == sorted(seen) and set(seen) == {0, 1}


def python(code, *arguments, **options):
    command = [sys.executable, "-c", f"import sys, numpy as np, jaxrefit as jr\n{code}", *arguments]
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, **options)


SAVING_FOR_EVER = """
checkpointer = jr.Checkpointer(sys.argv[1], keep=1)
for step in range((checkpointer.latest_step() or 0) + 1, 10**6):
    checkpointer.save(step, {"w": np.full(2**16, step), "step": step})
    checkpointer.wait()
    print(step, flush=True)
"""


@pytest.mark.parametrize("kills", [1, pytest.param(30, marks=pytest.mark.large)])
def test_a_killed_save_leaves_the_last_good_step(kills, tmp_path):
    rng = random.Random(0)
    for _ in range(kills):
        with python(SAVING_FOR_EVER, tmp_path) as process:
            first = process.stdout.readline()
            time.sleep(rng.uniform(0.01, 0.3))
            process.kill()
            durable = int((first + process.stdout.read()).split()[-1])
        state = jr.Checkpointer(tmp_path).load()
        assert state["step"] in (durable, durable + 1)
        assert_same_bits(state["w"], np.full(2**16, state["step"]))


OUT_OF_SPACE = """
import resource
noise = np.random.default_rng(0).random(2**16)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
checkpointer = jr.Checkpointer(sys.argv[1], keep=1)
checkpointer.save(1, noise[:8])
checkpointer.save(2, noise)
first = sys.argv[1] + "/1"
for call in (checkpointer.wait, lambda: jr.save_checkpoint(first, noise, overwrite=True)):
    try:
        call()
    except jr.RefitError as error:
        print(error)
print(checkpointer.steps(), checkpointer.load().size)
checkpointer.save(3, noise[:9])  # Nothing waits for this one.
"""


def test_a_full_disk_gives_one_error_and_exit_waits_for_a_save(tmp_path):
    with python(OUT_OF_SPACE, tmp_path, stderr=subprocess.PIPE) as process:
        output, log = process.communicate(timeout=300)
    lines = output.splitlines()
    assert process.returncode == 0
    assert ["was not saved" in line and "too large" in line for line in lines[:2]] == [True, True]
    assert lines[2:] == ["[1] 8"] and log == ""
    assert names_in(tmp_path) == ["3"] and jr.load_checkpoint(tmp_path / "3").size == 9

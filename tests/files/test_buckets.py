import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.core.errors import CorruptError, InputError, StoreError
from jaxrefit.files import access, buckets, safetensors_io
from jaxrefit.hf import directory as hf_directory
from tests.buckets import bucket, bucket_root, moto, no_credentials  # noqa: F401
from tests.support import assert_same_bits, noise

# ruff: noqa: F811


def names(directory):
    return sorted(entry.name for entry in directory.iterdir())


def test_a_folder_in_a_bucket_behaves_like_one_on_a_disk(bucket, tmp_path):
    for root in (access.resolve(f"{bucket}//a b=[1,2]*?#%41é/"), access.resolve(tmp_path / "a")):
        assert not root.exists()
        (root / "deep").mkdir(parents=True)
        (root / "deep" / "file").write_bytes(b"old")
        access.write_atomically(root / "deeper", b"new")
        assert names(root) == ["deep", "deeper"]
        assert [(x.is_dir(), x.is_file()) for x in (root / "deep", root / "deeper")] == [
            (True, False),
            (False, True),
        ]
        access.move(root / "deeper", root / "deep" / "file")
        access.link_or_copy(root / "deep" / "file", root / "deeper")
        access.remove(root / "deep")
        access.remove(root / "absent")
        assert (names(root), (root / "deeper").read_bytes()) == (["deeper"], b"new")
        with pytest.raises(FileNotFoundError):
            (root / "absent").read_bytes()


def test_a_model_is_replaced_in_a_bucket_with_nothing_stale(bucket):
    directory = access.resolve(bucket)
    for seed, limit, count in [(0, 64, 4), (1, 64, 4), (2, 10**6, 1)]:
        tensors = {name: noise((8, 4), seed=seed) for name in "abc"}
        hf_directory.write(directory, tensors, max_shard_bytes=limit, overwrite=True)
        assert len(names(directory)) == count
        with hf_directory.Reader(directory) as reader:
            assert_same_bits({name: reader.read(name) for name in reader.tensors}, tensors)
            part = reader.view_box("b", (range(1, 8, 3), range(2, 4)))
            assert_same_bits(part, tensors["b"][1::3, 2:])


def test_a_large_file_travels_in_pieces_and_a_failed_upload_changes_nothing(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "_PIECE_BYTES", 5 * 2**20)  # The least that S3 takes.
    monkeypatch.setattr(buckets, "_MAX_S3_COPY_BYTES", 2**20)
    directory, tensors = access.resolve(bucket), {"a": noise((3 * 2**20,)), "b": noise((3,))}
    safetensors_io.write(directory / "draft", tensors)
    access.move(directory / "draft", directory / "file")
    with pytest.raises(InputError, match="b: expected bfloat16"):
        safetensors_io.write(directory / "file", tensors, fetch=lambda name: tensors["a"])
    with safetensors_io.Reader(directory / "file") as reader:
        assert_same_bits({name: reader.read(name) for name in tensors}, tensors)


def test_a_file_that_is_replaced_while_it_is_open_is_not_mixed_with_the_old_one(bucket):
    if bucket.startswith("gs"):
        pytest.skip("The emulator ignores the condition of a request.")
    file = access.resolve(bucket) / "file"
    safetensors_io.write(file, {"a": np.zeros(2)})
    with safetensors_io.Reader(file) as reader:
        safetensors_io.write(file, {"a": np.ones(2)})
        with pytest.raises(StoreError, match="was replaced while it was being read"):
            reader.read("a")


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(StoreError, match="://absent: the bucket does not exist"):
        access.resolve(f"{bucket[:5]}absent/run")


@pytest.mark.parametrize(("scheme", "cloud"), [("gs", "Google Cloud"), ("s3", "AWS")])
def test_missing_credentials_are_named(scheme, cloud, no_credentials):
    with pytest.raises(StoreError, match=f"found no {cloud} credentials"):
        access.resolve(f"{scheme}://box/run")


def test_a_missing_extra_is_named(no_credentials, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud", None)
    with pytest.raises(jr.RefitError, match=r"pip install 'jaxrefit\[gcs\]'"):
        access.resolve("gs://box/run")


@pytest.mark.parametrize("url", ["gs://", "gs://box/../x", Path("gs://box/x"), "az://box/x"])
def test_a_url_that_names_no_folder_is_refused(url, no_credentials):
    with pytest.raises(InputError, match="Expected a"):
        access.resolve(url)


def test_a_huge_json_file_is_refused_unread(tmp_path):
    (tmp_path / "config.json").touch()
    os.truncate(tmp_path / "config.json", 50 * 2**30)
    with pytest.raises(CorruptError, match="expected at most 268,435,456 bytes"):
        access.read_json(tmp_path / "config.json")


def test_all_of_a_checkpoint_goes_to_the_endpoint_for_s3(moto):
    url = moto.place()
    jr.save_checkpoint(url, {"w": noise((4,))})
    assert_same_bits(jr.load_checkpoint(url), {"w": noise((4,))})


def test_a_copy_may_outlast_the_timeout_of_other_requests(moto, monkeypatch):
    def slow_copy(environ, respond, app):
        time.sleep(2.5 * ("HTTP_X_AMZ_COPY_SOURCE" in environ))
        return app(environ, respond)

    monkeypatch.setenv("AWS_TIMEOUT", "2s")
    directory = access.resolve(moto.place())
    (directory / "draft").write_bytes(b"data")
    moto.filter = slow_copy
    access.move(directory / "draft", directory / "file")
    assert (directory / "file").read_bytes() == b"data"

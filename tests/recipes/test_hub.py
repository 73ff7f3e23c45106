import huggingface_hub.constants
import pytest

import jaxrefit as jr
from jaxrefit.recipes.hub import model_directory
from tests.recipes.llama import random_tensors, write_model


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The model `someone/small` in two shards, in the cache of a machine that is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    repository, commit = tmp_path / "models--someone--small", "a" * 40
    directory = write_model(repository / "snapshots" / commit, random_tensors(), shards=2)
    (directory / "tokenizer.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return directory


def test_a_cached_model_needs_no_network(snapshot):
    assert model_directory("someone/small") == snapshot


def test_half_a_download_does_not_count_as_cached(snapshot):
    (snapshot / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(jr.RefitError, match=r"no network.*configs/tiny\.yaml"):
        model_directory("someone/small")


def test_a_path_that_is_no_directory_says_what_is_there(snapshot):
    with pytest.raises(jr.RefitError, match="found nothing at"):
        model_directory(str(snapshot / "absent"))
    with pytest.raises(jr.RefitError, match="found a file at"):
        model_directory(str(snapshot / "config.json"))

"""Finds a model's directory: on disk, in the Hugging Face cache, or by downloading it."""

import contextlib
import json
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

import jaxrefit as jr

_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "model*.safetensors",
    "model.safetensors.index.json",
]
_TIMEOUT_SECONDS = 10
_WITHOUT_DOWNLOAD = "For a run that needs no download, use: jaxrefit run configs/tiny.yaml"


def model_directory(name: str | Path) -> Path:
    """Returns the directory `name` if there is one, or else that of the hub model `name`.

    A model that is in the cache is used as it is, with no request to the hub.
    """
    local = Path(name).expanduser()
    if local.is_dir():
        return local
    try:
        if isinstance(name, Path) or local.exists():
            raise errors.HFValidationError
        return _cached(name) or _download(name)
    except errors.HFValidationError:
        found = "a file" if local.exists() else "nothing"
        raise jr.RefitError(
            f"model {str(name)!r}: expected a directory, or a hub name such as 'owner/model'; "
            f"found {found} at {local.absolute()}"
        ) from None


def _cached(name: str) -> Path | None:
    with contextlib.suppress(errors.LocalEntryNotFoundError, FileNotFoundError):
        directory = Path(
            huggingface_hub.snapshot_download(name, allow_patterns=_FILES, local_files_only=True)
        )
        # An interrupted download leaves a snapshot with only some of its files.
        weights = ["model.safetensors"]
        if not (directory / weights[0]).exists():
            index = json.loads((directory / "model.safetensors.index.json").read_bytes())
            weights = list(index["weight_map"].values())
        if all((directory / file).exists() for file in ["config.json", "tokenizer.json", *weights]):
            return directory
    return None


def _download(name: str) -> Path:
    try:
        # The download's own first request has no timeout, and hangs where packets are dropped.
        huggingface_hub.model_info(name, timeout=_TIMEOUT_SECONDS)
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
    except errors.HfHubHTTPError as error:
        raise jr.RefitError(
            f"model {name!r} is not a directory, and the Hugging Face hub answered "
            f"{error.response.status_code} for it. Check the name; a private or gated model also "
            f"needs `hf auth login`. {_WITHOUT_DOWNLOAD}"
        ) from error
    # Network errors come from an HTTP library that changes with the release of huggingface_hub.
    except Exception as error:
        raise jr.RefitError(
            f"model {name!r} is not in the cache and cannot be downloaded, most likely because "
            f"there is no network ({type(error).__name__}: {error}). {_WITHOUT_DOWNLOAD}"
        ) from error

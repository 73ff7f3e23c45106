"""Finds a model's directory: on disk, in the Hugging Face cache, or by downloading it."""

import contextlib
import errno
import json
import os
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, utils

import jaxrefit as jr

_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "model*.safetensors",
    "model.safetensors.index.json",
]
_TIMEOUT_SECONDS = 10
_DISK_ERRORS = (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.ENOTDIR, errno.EROFS)
_WITHOUT_DOWNLOAD = "For a run that needs no download, use: jaxrefit run tiny"


def model_directory(name: str | Path) -> Path:
    """Returns the directory `name` if there is one, or else that of the hub model `name`.

    A model that is in the cache is used as it is, with no request to the hub.
    """
    local = Path(name).expanduser()
    exists = os.path.exists(local)  # noqa: PTH110 - Path.exists raises for a name that is too long.
    if exists and local.is_dir():
        return local
    if isinstance(name, str) and not exists:
        with contextlib.suppress(errors.HFValidationError):
            return _cached(name) or _download(name)
    raise jr.RefitError(
        f"model {str(name)!r}: expected a directory, or a hub name such as 'owner/model'; "
        f"found {'a file' if exists else 'nothing'} at {local.absolute()}"
    )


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


class _Bar(utils.tqdm):
    """The hub's progress bar, but never in a log, and also in a notebook that has no widgets."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        shown = sys.stderr.isatty() or "ipykernel" in sys.modules
        super().__init__(*arguments, **options | {"disable": not shown, "leave": False})


def _download(name: str) -> Path:
    try:
        # With no timeout, the first request would hang where packets are dropped.
        listed = huggingface_hub.model_info(name, timeout=_TIMEOUT_SECONDS).siblings or []
        files = utils.filter_repo_objects([x.rfilename for x in listed], allow_patterns=_FILES)
        # One by one, since Ctrl-C would wait for the threads of `snapshot_download` to finish.
        # The config is last, so that a model is never taken for whole while a file is missing.
        for file in [*sorted(set(files) - {"config.json"}), "config.json"]:
            path = huggingface_hub.hf_hub_download(name, file, tqdm_class=_Bar)
        return Path(path).parent
    except errors.HfHubHTTPError as error:
        raise jr.RefitError(
            f"model {name!r} is not a directory, and the Hugging Face hub answered "
            f"{error.response.status_code} for it. Check the name; a private or gated model also "
            f"needs `hf auth login`. {_WITHOUT_DOWNLOAD}"
        ) from error
    # Network errors come from an HTTP library that changes with the release of huggingface_hub.
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise jr.RefitError(
                f"model {name!r} cannot be saved in {constants.HF_HUB_CACHE}: {error.strerror}. "
                f"Set HF_HOME to a directory that is writable and has room."
            ) from error
        raise jr.RefitError(
            f"model {name!r} is not in the cache and cannot be downloaded, most likely because "
            f"there is no network ({type(error).__name__}: {error}). {_WITHOUT_DOWNLOAD}"
        ) from error

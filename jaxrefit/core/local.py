"""Paths that users give for directories on a local or mounted file system."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrefit.core.errors import InputError, RefitError, StoreError


def local_path(path: Any) -> Path:
    """The absolute path, with ``~`` and links resolved. A URL is an error."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text or re.match(r"\w+://", text):
        raise InputError(
            f"Expected the path of a directory on a local or mounted file system, found {path!r}."
        )
    try:
        resolved = Path(text).expanduser().resolve()
        resolved.exists()  # It raises if the name is too long, or may not be searched.
    except OSError as error:
        raise StoreError(f"{text}: {error.strerror}.") from error
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Expected the path of a directory, found {text!r}: {error}") from None
    return resolved


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turns an ``OSError`` into a ``StoreError`` that names ``path``."""
    try:
        yield
    except RefitError:
        raise
    except OSError as error:
        raise StoreError(f"{path}: {error}.") from error

"""What `inspect`, `verify`, `export` and `diff` share: options, output and exit statuses."""

import argparse
import dataclasses
import importlib.util
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from urllib.request import url2pathname

from jaxrefit.cli.messages import print_error
from jaxrefit.core.errors import CorruptError, InputError, RefitError
from jaxrefit.core.reports import Table, Tabular, printable
from jaxrefit.files.access import resolve
from jaxrefit.files.buckets import is_bucket_url
from jaxrefit.store.layers import LayerRow

SOUND, DAMAGED, WRONG_CALL = 0, 1, 2
EXITS = "Exits with 0 on success, 1 if the data is damaged, and 2 on a wrong call."
# Credentials that only a store takes. With one of these, a gs:// URL does not name a checkpoint.
_STORE_KEYS = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SKIP_SIGNATURE")


class Outcome(NamedTuple):
    """A command's result, as the fields of a JSON object and as paragraphs."""

    fields: dict[str, Any]
    paragraphs: Sequence[str]
    status: int = SOUND


@dataclasses.dataclass(frozen=True)
class Rows(Tabular):
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()

    def _table(self) -> Table:
        return Table(self.rows, self.header)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def layer_table(layers: Sequence[LayerRow], title: str) -> str:
    rows = []
    for layer in layers:
        about = "~" if layer.is_estimate else ""
        changed = f"{about}{layer.changed:,}"
        rows.append((layer.name, changed, f"{layer.total:,}", f"{about}{layer.density:.3%}"))
    return str(Rows(rows, (title, "changed", "elements", "density")))


def set_command(
    parser: argparse.ArgumentParser, work: Callable[[argparse.Namespace], Outcome]
) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    def command(arguments: argparse.Namespace) -> int:
        try:
            outcome = work(arguments)
        except RefitError as error:
            print_error(error)
            if arguments.json:
                print(json.dumps({"error": str(error)}))
            return DAMAGED if isinstance(error, CorruptError) else WRONG_CALL
        if arguments.json:
            print(json.dumps(outcome.fields, indent=2))
        else:
            print(printable("\n\n".join(filter(None, outcome.paragraphs)), keep="\n"))
        return outcome.status

    parser.set_defaults(command=command)


def add_url(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument("url", metavar="URL", help=description)
    parser.add_argument(
        "-o",
        "--storage-option",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="an option for an s3://, gs:// or az:// store, such as region=us-east-1 or "
        "client_options.allow_http=true; may be repeated",
    )


def storage_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for text in arguments.storage_option:
        key, equals, value = text.partition("=")
        *groups, last = keys = key.split(".")
        node: Any = options
        for group in groups:
            node = node.setdefault(group, {}) if isinstance(node, dict) else None
        if not (equals and all(keys) and isinstance(node, dict)) or last in node:
            # The text may be a secret, so it is not repeated.
            raise InputError("--storage-option: expected KEY=VALUE, with each key once.")
        is_count = groups[:1] == ["retry_config"] and re.fullmatch("[0-9]{1,9}", value)
        node[last] = int(value) if is_count else value
    return options


def checkpoint_at(arguments: argparse.Namespace) -> str | None:
    """The path of the checkpoint that the URL names, or of a directory of them, if it does."""
    if importlib.util.find_spec("jax") is None:  # A server may lack it, and reads only stores.
        return None
    from jaxrefit.checkpoint import directory

    url = arguments.url
    if url.startswith("file:///"):
        url = url2pathname(url.removeprefix("file://"))
    if not url or arguments.storage_option or ("://" in url and not is_bucket_url(url)):
        return None
    if url.startswith("gs://") and any(name.startswith(_STORE_KEYS) for name in os.environ):
        return None
    try:
        path = resolve(url)
    except RefitError as error:
        if isinstance(error.__cause__, ImportError):  # Only a checkpoint needs the gcs extra.
            return None
        raise
    if directory.find_any(path):
        return url
    return url if not (path / "versions").is_dir() and directory.names_in(path) else None


def count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number, found {text!r}")
    return int(text)

"""`jaxrefit export`."""

import argparse

from jaxrefit.cli import interrupts, reports
from jaxrefit.cli.reports import Outcome, counted
from jaxrefit.export import save_version
from jaxrefit.files.access import resolve
from jaxrefit.hf import directory as hf_directory


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = f"Each tensor is named by its leaf's dotted path. {reports.EXITS}"
    reports.add_url(parser, "a store")
    parser.add_argument(
        "directory", metavar="DIR", help="where to write: a path, or a gs:// or s3:// URL"
    )
    parser.add_argument(
        "--version", metavar="N", type=reports.count, help="which one (default: the newest)"
    )
    parser.add_argument(
        "--like",
        metavar="MODEL",
        help="a Hugging Face directory to check the tensors against, and to copy the config and "
        "the tokenizer from",
    )
    parser.add_argument(
        "--frozen",
        metavar="PATTERN",
        action="append",
        help="tensors to take from MODEL, such as 'visual.*'; may be repeated",
    )
    parser.add_argument("--dtype", help="narrow wider floats to this, such as bfloat16")
    parser.add_argument(
        "--max-shard-bytes",
        metavar="N",
        type=reports.count,
        default=hf_directory.MAX_SHARD_BYTES,
        help="split the weights into files of this size (default: %(default)s)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is in DIR")
    reports.set_command(parser, _export)


def _export(arguments: argparse.Namespace) -> Outcome:
    options = ("version", "like", "frozen", "dtype", "max_shard_bytes", "overwrite")
    with interrupts.cleaning_up():
        version = save_version(
            arguments.url,
            arguments.directory,
            storage_options=reports.storage_options(arguments),
            **{name: getattr(arguments, name) for name in options},
        )
    directory = resolve(arguments.directory)
    with hf_directory.Reader(directory) as written:
        count, size = len(written.tensors), sum(x.nbytes for x in written.tensors.values())
    has_config = (directory / hf_directory.CONFIG).exists()
    fields = {"version": version, "directory": str(directory), "tensors": count, "bytes": size}
    paragraphs = [
        f"Wrote version {version} to {directory}: {counted(count, 'tensor')} in {size:,} bytes.",
        "" if has_config else "It has no config.json. --like copies one, with the tokenizer.",
    ]
    return Outcome(fields | {"has_config": has_config}, paragraphs)

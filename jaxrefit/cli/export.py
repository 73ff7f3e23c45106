"""`jaxrefit export`."""

import argparse

from jaxrefit.cli import interrupts, reports
from jaxrefit.cli.arguments import add_lora_alpha
from jaxrefit.cli.reports import Outcome, counted
from jaxrefit.core.errors import InputError, MismatchError, RefitError
from jaxrefit.export import save_version
from jaxrefit.export.formats.model import host_leaves
from jaxrefit.files.access import reporting, resolve
from jaxrefit.hf import adapters
from jaxrefit.hf import directory as hf_directory
from jaxrefit.replica.host_subscriber import ManifestSubscriber
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain
from jaxrefit.sync.exporter import Exporter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Each tensor is named by its leaf's dotted path. A version that holds adapters alone "
        f"becomes a PEFT directory. {reports.EXITS}"
    )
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
    add_lora_alpha(parser)
    reports.set_command(parser, _export)


def _export(arguments: argparse.Namespace) -> Outcome:
    remark = "It has no config.json. --like copies one, with the tokenizer."
    if _holds_adapters(arguments):
        try:
            return _export_adapter(arguments)
        except _NoPeftForm as error:
            remark = f"It is not a PEFT directory, because of this. {error}"
    elif arguments.lora_alpha is not None:
        raise InputError("--lora-alpha: expected a version of adapters alone, and no --like.")
    return _export_tensors(arguments, remark)


class _NoPeftForm(Exception):
    """These adapters can be written only as they are."""


def _holds_adapters(arguments: argparse.Namespace) -> bool:
    """It is False for a version that cannot be read, for which ``save_version`` has the errors."""
    if arguments.like is not None or arguments.frozen:
        return False
    chain = Chain(Store(arguments.url, reports.storage_options(arguments)))
    try:
        version = chain.head() if arguments.version is None else arguments.version
        leaves = () if version is None else chain.manifest(version).schema.leaves
    except RefitError:
        return False
    return bool(leaves) and adapters.are_adapters(".".join(x.paths[0]) for x in leaves)


def _export_adapter(arguments: argparse.Namespace) -> Outcome:
    directory = resolve(arguments.directory)
    with reporting(directory):
        is_taken = any((directory / name).exists() for name in (adapters.CONFIG, adapters.WEIGHTS))
    if is_taken and not arguments.overwrite:
        raise InputError(f"{directory} holds an adapter already. Pass --overwrite to replace it.")
    with ManifestSubscriber(arguments.url, reports.storage_options(arguments)) as source:
        tensors, manifest = source.pull_with_manifest(arguments.version)
    try:
        adapter = adapters.from_version(tensors, manifest.lora_scales, arguments.lora_alpha)
    except MismatchError as error:
        raise _NoPeftForm(str(error)) from None
    narrowed = Exporter(None, arguments.dtype)(adapter.tensors)
    arrays = {narrowed.paths[index][0][0]: array for index, array in host_leaves(narrowed)}
    with interrupts.cleaning_up(), reporting(directory):
        (directory / adapters.CONFIG).unlink(missing_ok=True)  # It must not meet other weights.
        adapters.write(directory, adapter._replace(tensors=arrays))

    size = sum(array.nbytes for array in arrays.values())
    fields = {"version": manifest.version, "directory": str(directory), "tensors": len(arrays)}
    paragraph = (
        f"Wrote version {manifest.version} to {directory} as a PEFT adapter: "
        f"{counted(len(arrays), 'tensor')} in {size:,} bytes."
    )
    return Outcome(fields | {"bytes": size, "has_config": True, "peft": True}, [paragraph])


def _export_tensors(arguments: argparse.Namespace, remark_without_config: str) -> Outcome:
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
        "" if has_config else remark_without_config,
    ]
    return Outcome(fields | {"has_config": has_config}, paragraphs)

"""`jaxrefit inspect`."""

import argparse
import dataclasses
import json

import jaxrefit as jr
from jaxrefit.cli import reports
from jaxrefit.cli.reports import Outcome, counted
from jaxrefit.core.errors import CorruptError, InputError
from jaxrefit.store import survey
from jaxrefit.store.layers import layer_rows, leaf_changes
from jaxrefit.store.survey import History, Problem

_HEADER = (
    "version",
    "epoch",
    "kind",
    "changed",
    "non-finite",
    "delta bytes",
    "anchor bytes",
    "metadata",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"Reads a store's manifests and one delta, or a checkpoint's. {reports.EXITS}"
    )
    reports.add_url(parser, "a store, or a checkpoint's directory")
    parser.add_argument(
        "--version",
        metavar="N",
        type=reports.count,
        help="the version to show by layer (default: the newest delta)",
    )
    parser.add_argument("--leaves", action="store_true", help="show each leaf, not each layer")
    parser.add_argument(
        "--scan-axis",
        metavar="N",
        type=reports.count,
        help="the axis on which a scanned model stacks its layers (default: 0 or 1, by the shapes)",
    )
    parser.add_argument(
        "--relay", metavar="URL", help="the run's relay, to show its servers and their lag"
    )
    reports.set_command(parser, _inspect)


def _inspect(arguments: argparse.Namespace) -> Outcome:
    if path := reports.checkpoint_at(arguments):
        if arguments.version is not None:
            raise InputError(f"--version: {path} is a checkpoint, which has no versions.")
        if arguments.scan_axis is not None:
            raise InputError(f"--scan-axis: {path} is a checkpoint, which has no changes.")
        if arguments.relay is not None:
            raise InputError(f"--relay: {path} is a checkpoint, which has no servers.")
        contents = jr.checkpoint.list_checkpoint(path)
        return Outcome({"kind": "checkpoint", **dataclasses.asdict(contents)}, [str(contents)])

    history, found = History(arguments.url, reports.storage_options(arguments)), list[Problem]()
    versions = survey.version_rows(history, found)
    shown, layers = arguments.version, []
    if shown is None and versions:
        shown = max(versions, key=lambda row: (row.kind == "delta", row.version)).version
    if shown is not None:
        try:
            changes = leaf_changes(history, history.manifest(shown), arguments.scan_axis)
            layers = layer_rows(changes, by_leaf=arguments.leaves)
        except CorruptError as error:
            found.append(Problem(shown, shown, str(error)))
    problems = history.lasting(found)
    stored = sum(row.delta_bytes + row.anchor_bytes for row in versions)
    dense = sum(row.dense_bytes for row in versions)
    fields = {
        "kind": "store",
        "url": history.name,
        "stored_bytes": stored,
        "dense_bytes": dense,
        "versions": [dataclasses.asdict(row) for row in versions],
        "layers_version": shown,
        "layers": [dataclasses.asdict(row) for row in layers],
        "problems": [problem._asdict() for problem in problems],
    }
    paragraphs = [
        f"{history.name}: {counted(len(versions), 'version')} in {stored:,} bytes, "
        f"against {dense:,} dense",
        str(reports.Rows(list(map(_cells, versions)), _HEADER)),
        reports.layer_table(layers, f"version {shown}") if layers else "",
        "\n".join(map(str, problems)),
    ]
    if arguments.relay is not None:
        servers = survey.server_rows(history, arguments.relay)
        fields["servers"] = [dataclasses.asdict(row) for row in servers]
        paragraphs.append(_fleet_table(servers))
    return Outcome(fields, paragraphs, reports.DAMAGED if problems else reports.SOUND)


def _fleet_table(servers: list[survey.ServerRow]) -> str:
    if not servers:
        return "No server reports to the relay. A subscriber does so if it has a name."
    rows = [
        (row.name, str(row.version), "not in the store" if row.lag is None else str(row.lag))
        for row in servers
    ]
    return str(reports.Rows(rows, ("server", "version", "lag")))


def _cells(row: survey.VersionRow) -> tuple[str, ...]:
    notes = json.dumps(row.metadata) if row.metadata else ""
    return (
        *map(str, (row.version, row.epoch, row.kind)),
        f"{row.changed / max(row.total, 1):.3%}",
        "?" if row.non_finite is None else f"{row.non_finite:,}",
        *(f"{size:,}" if size else "-" for size in (row.delta_bytes, row.anchor_bytes)),
        notes if len(notes) <= 48 else f"{notes[:45]}...",
    )

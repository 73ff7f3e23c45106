"""`jaxrefit verify`."""

import argparse

import jaxrefit as jr
from jaxrefit.cli import reports
from jaxrefit.cli.reports import Outcome, counted
from jaxrefit.core.errors import CorruptError
from jaxrefit.replica.audit import audit
from jaxrefit.store.survey import History


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Reads every object, and checks every version against its digest. Exits with "
        "0 if all is sound, 1 if anything is damaged, and 2 on a wrong call or a store that "
        "cannot be read."
    )
    reports.add_url(parser, "a store, or a checkpoint's directory")
    reports.set_command(parser, _verify)


def _verify(arguments: argparse.Namespace) -> Outcome:
    if path := reports.checkpoint_at(arguments):
        return _verify_checkpoint(path)
    history = History(arguments.url, reports.storage_options(arguments))
    found = audit(history)
    problems = [*found.problems, *history.side_problems()]
    fields = {
        "kind": "store",
        "url": history.name,
        "sound": not problems,
        "reached": found.reached,
        "anchors": found.anchors,
        "checked_bytes": found.nbytes,
        "problems": [problem._asdict() for problem in problems],
    }
    match found.reached:
        case [only]:
            versions = f"version {only}"
        case [first, *_, last]:
            versions = f"{len(found.reached):,} versions from {first} to {last}"
        case _:
            versions = "0 versions"
    summary = (
        f"{history.name} is {'damaged' if problems else 'sound'}: replayed "
        f"{versions} and {counted(found.anchors, 'anchor')}, "
        f"in {found.nbytes:,} bytes."
    )
    status = reports.DAMAGED if problems else reports.SOUND
    return Outcome(fields, ["\n".join(map(str, problems)), summary], status)


def _verify_checkpoint(path: str) -> Outcome:
    fields = {"kind": "checkpoint", "path": path}
    try:
        contents = jr.checkpoint.verify_checkpoint(path)
    except CorruptError as error:
        verdict = {"sound": False, "problems": [{"message": str(error)}]}
        return Outcome(fields | verdict, [str(error), f"{path} is damaged."], reports.DAMAGED)
    arrays = counted(len(contents.arrays), "array")
    summary = f"{path} is sound: {arrays} in {contents.nbytes:,} bytes."
    verdict = {"sound": True, "checked_bytes": contents.nbytes, "problems": []}
    return Outcome(fields | verdict, [summary])

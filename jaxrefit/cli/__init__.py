"""The `jaxrefit` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import jaxrefit as jr
from jaxrefit.cli import check_trace, diff, export, inspect, run, verify

# Each has `add_to(commands)`, and sets `command` to a function that returns the exit status.
_COMMANDS = (run, inspect, verify, export, diff, check_trace)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return arguments.command(arguments)
    except jr.RefitError as error:
        print(f"jaxrefit: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxrefit: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As under `| head`. Python flushes standard output again on exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxrefit", description=jr.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxrefit {jr.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        module.add_to(commands)
    return parser

"""The `jaxrefit` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import jaxrefit as jr
from jaxrefit.cli import interrupts
from jaxrefit.cli.messages import print_error

# Each has a module, whose `configure(parser)` sets `command` to a function that returns the exit
# status. Most of those import JAX, so only the chosen one is loaded.
_COMMANDS = {
    "run": "train with GRPO while a second process follows the weights",
    "inspect": "list a store's versions and their density by layer, or a checkpoint's arrays",
    "verify": "replay a store's versions, or check a checkpoint's arrays",
    "export": "write a version of a store as a Hugging Face directory",
    "follow": "keep running vLLM servers at a store's newest version",
    "diff": "measure what delta sync would save between two Hugging Face directories",
    "check-device": "check that this host's devices refit weights exactly",
    "check-trace": "check that the trainer used the experts that the rollout chose",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status.

    Without `argv` it is the whole program, and takes over the signals that end one.
    """
    if argv is None:
        interrupts.exit_on_signals()
        argv = sys.argv[1:]
    try:
        arguments, unknown = _parser(argv).parse_known_args(argv)
        if unknown:  # With the command's own usage, where parse_args would give the program's.
            arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        status = arguments.command(arguments)
        sys.stdout.flush()  # A closed pipe may show only now.
        return status
    except jr.RefitError as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        print("jaxrefit: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As under `| head`. Python flushes standard output again on exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxrefit", description=jr.__doc__, epilog="To see it work: jaxrefit run tiny"
    )
    parser.add_argument("--version", action="version", version=f"jaxrefit {jr.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    chosen = next((word for word in argv if not word.startswith("-")), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        command.set_defaults(parser=command)
        if name == chosen:
            importlib.import_module(f"{__name__}.{name.replace('-', '_')}").configure(command)
    return parser

"""The `jaxrefit` command."""

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Sequence

import jaxrefit as jr

_RECIPE_MODULES = ("huggingface_hub", "optax", "pydantic", "safetensors", "tokenizers", "yaml")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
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
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxrefit", description=jr.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxrefit {jr.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    run = commands.add_parser(
        "run",
        help="train with GRPO while a second process follows the weights",
        description="Starts a trainer process and a rollout process, and checks after every "
        "step that they hold the same weights, bit for bit.",
    )
    run.add_argument("config", metavar="CONFIG", help="a YAML file, such as configs/tiny.yaml")
    run.set_defaults(command=_run)
    return parser


def _run(arguments: argparse.Namespace) -> None:
    missing = [name for name in _RECIPE_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        raise jr.RefitError(
            f"`jaxrefit run` needs the recipes extra, and cannot import {', '.join(missing)}. "
            f"Install it with: pip install 'jaxrefit[recipes]'"
        )
    from jaxrefit.recipes.config_file import load_config
    from jaxrefit.recipes.run import run

    run(load_config(arguments.config))

"""`jaxrefit run`."""

import argparse
import importlib.util

import jaxrefit as jr

_RECIPE_MODULES = ("huggingface_hub", "pydantic", "tokenizers", "yaml")


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "run",
        help="train with GRPO while a second process follows the weights",
        description="Starts a trainer process and a rollout process, and checks after every "
        "step that they hold the same weights, bit for bit.",
    )
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, such as configs/tiny.yaml")
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    missing = [name for name in _RECIPE_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        raise jr.RefitError(
            f"`jaxrefit run` needs the recipes extra, and cannot import {', '.join(missing)}. "
            f"Install it with: pip install 'jaxrefit[recipes]'"
        )
    from jaxrefit.recipes.config_file import load_config
    from jaxrefit.recipes.run import run

    run(load_config(arguments.config))
    return 0

"""`jaxrefit run`."""

import argparse
import importlib.util

import jaxrefit as jr
from jaxrefit.cli import interrupts
from jaxrefit.recipes import find_config, shipped_configs

_RECIPE_MODULES = (
    "huggingface_hub",
    "jinja2",
    "math_verify",
    "pyarrow",
    "pydantic",
    "tokenizers",
    "yaml",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Starts a trainer process and a rollout process, and checks after every step that they "
        "hold the same weights, bit for bit."
    )
    parser.epilog = "Example: jaxrefit run tiny steps=5 training.learning_rate=1e-3"
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help=f"a YAML file, or a shipped config: {', '.join(shipped_configs())}",
    )
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="replaces a key of the config; dots nest, and the value null removes the key",
    )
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

    file = find_config(arguments.config)
    config = load_config(file, arguments.overrides)
    print(f"config   {file}", flush=True)
    with interrupts.cleaning_up():
        run(config)
    return 0

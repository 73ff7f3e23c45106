"""`jaxrefit check-trace`."""

import argparse
import os

from jaxrefit.routing import check_trace


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Reads the routing trace that a run wrote under JAXREFIT_R3_TRACE=1. "
        "Exits with 0 if every rule holds, 1 if not, and 2 on bad usage."
    )
    parser.add_argument(
        "directory", metavar="DIR", type=_directory, help="the trace, such as logs/r3_trace"
    )
    parser.add_argument(
        "--require-forward-verify",
        action="store_true",
        help="fail if no record compares the experts used with those installed",
    )
    parser.add_argument(
        "--require-cp-identity",
        action="store_true",
        help="fail if no context-parallel shard had its tokens verified",
    )
    parser.add_argument(
        "--max-fallback",
        metavar="SHARE",
        type=_share,
        default=0.05,
        help="the largest share of routes that may be missing (default: %(default)s)",
    )
    parser.add_argument(
        "--allow-dummy-routes",
        action="store_true",
        help="only warn of a dummy route in the middle of a sequence",
    )
    parser.add_argument(
        "--train-only",
        action="store_true",
        help="expect no prev-logprob stage, for a trainer that has no such pass",
    )
    parser.set_defaults(command=_check)


def _directory(text: str) -> str:
    # Path's methods raise for a name that is too long, and for an unknown user.
    if not os.path.isdir(os.path.expanduser(text)):  # noqa: PTH111, PTH112
        raise argparse.ArgumentTypeError(f"{text!r} is not a directory")
    return text


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, found {text!r}")


def _check(arguments: argparse.Namespace) -> int:
    report = check_trace(
        arguments.directory,
        require_forward_verify=arguments.require_forward_verify,
        require_cp_identity=arguments.require_cp_identity,
        max_fallback=arguments.max_fallback,
        allow_dummy_routes=arguments.allow_dummy_routes,
        train_only=arguments.train_only,
    )
    print(report)
    return 0 if report.passed else 1

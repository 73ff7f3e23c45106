"""The options that `follow` and `export` share."""

import argparse


def add_lora_alpha(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lora-alpha",
        metavar="ALPHA",
        type=positive_number,
        help="the adapters' alpha, if they were published as plain arrays, which have no scale",
    )


def positive_number(text: str) -> float:
    number = float(text)
    if not 0 < number <= 1e6:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and up to 1e6, found {text!r}")
    return number

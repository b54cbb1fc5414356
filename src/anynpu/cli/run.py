"""`anynpu run`."""

import argparse
import os
import sys

SUMMARY = "run a Python program in which `import torch` registers npu, as it does beside a card"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="raise on what would fail on a card")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)


def run(options: argparse.Namespace) -> int:
    variables = {**os.environ, "ANYNPU_ENGINE": os.environ.get("ANYNPU_ENGINE") or "auto"}
    if options.strict:
        variables["ANYNPU_STRICT"] = "1"
    os.execve(sys.executable, [sys.executable, "--", options.script, *options.arguments], variables)

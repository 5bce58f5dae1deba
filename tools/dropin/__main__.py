"""The `dropin` command."""

import argparse
import sys
from pathlib import Path

from .build import build
from .project import Kernel, SourceError, source_folders


def _build(options: argparse.Namespace) -> None:
    for folder in options.folders or source_folders():
        for variant in build(Kernel.open(folder), folder / "build"):
            print(variant)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dropin", description="Build, check and benchmark the kernels.")
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("build", help="write each kernel's Hub build variants into its build/ folder")
    command.add_argument("folders", nargs="*", type=Path, help="folders that hold a build.toml (default: all)")
    command.set_defaults(run=_build)
    return parser


def main() -> None:
    options = _parser().parse_args()
    try:
        options.run(options)
    except SourceError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

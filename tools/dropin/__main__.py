"""The `dropin` command."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

from .build import build
from .project import Kernel, SourceError, source_folders
from .requirements import RequirementError

# The other commands are imported on use, so that building does not wait for torch.


def _build(options: argparse.Namespace) -> None:
    # So that it clears up. The other commands keep the default, which also ends a process that waits for a GPU.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for folder in options.folders or source_folders():
        kernel = Kernel.open(folder)
        for variant in build(kernel, (options.out / kernel.name if options.out else folder) / "build"):
            print(variant)


def _check(options: argparse.Namespace) -> None:
    from .check import check

    check(options.pattern)


def _bench(options: argparse.Namespace) -> None:
    from .bench import bench, chart_saved
    from .sweep import sweep

    if not options.saved:
        (sweep if options.sweep else bench)(options.pattern, options.skip, options.json, options.chart)
    elif options.chart and not (options.json or options.sweep):
        chart_saved(options.pattern, options.saved, options.chart)
    else:
        sys.exit("--saved needs --chart, and takes no --json or --sweep")


def _overhead(options: argparse.Namespace) -> None:
    from .overhead import overhead

    overhead(options.pattern)


def _doctor(options: argparse.Namespace) -> None:
    from .doctor import doctor

    doctor()


def _publish(options: argparse.Namespace) -> None:
    from .publish import publish

    publish(options.namespace, options.dry_run, options.private)


def _regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dropin", description="Build, check, benchmark and publish the kernels.")
    commands = parser.add_subparsers(required=True)
    selection = argparse.ArgumentParser(add_help=False)
    selection.add_argument("pattern", nargs="?", type=_regex, default="", help="regex on kernel/case names")

    command = commands.add_parser("build", help="write each kernel's Hub build variants into its build/ folder")
    command.add_argument("folders", nargs="*", type=Path, help="folders that hold a build.toml (default: all)")
    command.add_argument("--out", type=Path, help="write OUT/<kernel>/build instead")
    command.set_defaults(run=_build)

    command = commands.add_parser("check", parents=[selection], help="compare each kernel with its reference")
    command.set_defaults(run=_check)

    command = commands.add_parser("bench", parents=[selection], help="time each kernel beside its installed peers")
    command.add_argument("--skip", type=_regex, default="^$", help="regex on the names of peers to leave out")
    command.add_argument("--json", type=Path, help="write every figure to this file")
    command.add_argument("--chart", type=Path, help="draw the speed against each peer in an SVG, PNG or PDF")
    command.add_argument("--saved", type=Path, nargs="+", help="time nothing, and chart these files from --json")
    command.add_argument("--sweep", action="store_true", help="walk each operation's axes, and flag the slow calls")
    command.set_defaults(run=_bench)

    command = commands.add_parser(
        "overhead", parents=[selection], help="time compilation, and the host's part of a call"
    )
    command.set_defaults(run=_overhead)

    command = commands.add_parser(
        "doctor", help="show what would run here, and what each installed framework would get"
    )
    command.set_defaults(run=_doctor)

    command = commands.add_parser("publish", help="upload every kernel and the umbrella to the Hugging Face Hub")
    command.add_argument("--namespace", required=True, help="the Hub user or organisation that will own them")
    command.add_argument("--dry-run", action="store_true", help="list the files, and contact no server")
    command.add_argument("--private", action="store_true", help="make new repositories private")
    command.set_defaults(run=_publish)
    return parser


def _run() -> None:
    try:
        options = _parser().parse_args()
        options.run(options)
    finally:
        try:
            print(end="", flush=True)
        except OSError:
            # Or Python would try again as it exits, and print that failure too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def main() -> None:
    try:
        _run()
    except (RequirementError, SourceError) as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        if error.name != "matplotlib":
            raise
        sys.exit("--chart needs matplotlib: pip install matplotlib")
    except BrokenPipeError:
        sys.exit("stopped, because the pipe for the output was closed")
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()

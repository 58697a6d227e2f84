"""`megatron-grpo report RUN [RUN ...]`."""

import argparse
from pathlib import Path

from megatron_grpo.errors import InputError
from megatron_grpo.report import render_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run's output_dir, finished or not")
    parser.add_argument("-o", "--output", type=Path, help="the page to write (default: report.html in the first RUN)")


def run(options: argparse.Namespace) -> None:
    page = render_report(options.runs)
    output: Path = options.output or options.runs[0]
    if output.is_dir():
        output /= "report.html"
    if output.is_file() and not _is_replaceable(output):
        raise InputError(f"{output} exists and is not a report; move it away, or choose another place with --output")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}; choose another place with --output") from None
    print(output)


def _is_replaceable(path: Path) -> bool:
    """An earlier report, or an empty file such as mktemp makes."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return not start or "· megatron-grpo</title>".encode() in start

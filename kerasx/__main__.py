"""`python -m kerasx`: shows, compares and plots runs from a shell."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from kerasx import plots, runs
from kerasx._util._secrets import hidden
from kerasx._util._text import printable
from kerasx.plots._axes import without_window
from kerasx.runs.report import report


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit code."""
    given = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            text = given.command(given)
    except (ImportError, OSError, ValueError) as error:
        _complain("error", error)
        return 1
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:  # As under `head`. Python would flush once more as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(hidden(message)))


def _parser() -> argparse.ArgumentParser:
    about = "Reads runs from the folders of `kerasx.callbacks.Resume`, by path or URL."
    parser = _Parser(prog="python -m kerasx", description=about)
    commands = parser.add_subparsers(required=True, metavar="{show,compare,plot}")

    show = commands.add_parser("show", help="print a run's status, scores, events and settings")
    show.add_argument("directory", metavar="DIR")
    show.add_argument("--all", action="store_true", help="list every event and setting")
    show.set_defaults(command=lambda given: report(runs.load(given.directory), given.all))

    compare = commands.add_parser("compare", help="print scores, and the settings that differ")
    compare.add_argument("directories", metavar="DIR", nargs="+")
    compare.set_defaults(command=lambda given: runs.compare(given.directories))

    plot = commands.add_parser("plot", help="draw a metric and the events into a file")
    plot.add_argument("directories", metavar="DIR", nargs="+")
    plot.add_argument("--output", metavar="FILE", required=True, help="a .png, .svg or .pdf file")
    plot.add_argument("--metric", help="the logged name to draw (default: the loss)")
    plot.set_defaults(command=_plot)
    return parser


def _plot(given: argparse.Namespace) -> str:
    loaded = list(map(runs.load, given.directories))
    # A GAN, for one, logs no "loss".
    names = [name for run in loaded for name in run.history if name != "epoch"]
    usual = min(names, key=lambda n: (n != "loss", not n.endswith("loss")), default="loss")
    figure: Any = plots.plot_history(loaded, given.metric or usual, without_window()).figure
    output = os.path.expanduser(given.output)
    os.makedirs(os.path.dirname(output) or ".", exist_ok=True)
    # Left to itself, matplotlib would add an ending to a name without one.
    kind = os.path.splitext(output)[1][1:] or "png"
    figure.savefig(output, format=kind, dpi=120, bbox_inches="tight")  # Names may be long.
    return f"Wrote {printable(output)}."


def _complain(kind: str, message: object) -> None:
    print(f"kerasx: {kind}: {printable(hidden(str(message)))}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())

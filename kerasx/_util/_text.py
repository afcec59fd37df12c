"""Users' text in a terminal or a plot, where none of it may act as a command."""

import numbers
import unicodedata
from collections.abc import Mapping, Sequence


def printable(text: object) -> str:
    """`text` on one line, with escapes such as `\\n` for the characters that do not print."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns under a heading, which is the first row. Numbers stand to the right."""
    cells = [list(map(_cell, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    are_numbers = [
        all(_is_number(value) or value is None for value in column[1:])
        for column in zip(*rows, strict=True)
    ]

    def padded(cell: str, width: int, is_number: bool) -> str:
        padding = " " * (width - _width(cell))
        return padding + cell if is_number else cell + padding

    return "\n".join("  ".join(map(padded, row, widths, are_numbers)).rstrip() for row in cells)


def assignments(values: Mapping[str, object]) -> str:
    """`name=value, ...`, with each value as a table shows it."""
    return ", ".join(f"{printable(name)}={_cell(value)}" for name, value in values.items())


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, type) or (not isinstance(value, str) and " at 0x" in repr(value)):
        value = getattr(value, "__name__", type(value).__name__)
    return "-" if value is None else printable(value)


def _width(cell: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in cell)
    return len(cell) + wide - sum(bool(unicodedata.combining(c)) for c in cell)

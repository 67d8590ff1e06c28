"""Leaderboards on standard output."""

import sys
import textwrap
from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ktbench.errors import unknown_name
from ktbench.reporting import display
from ktbench.reporting.exports import EXPORTS
from ktbench.reporting.leaderboard import Leaderboard

# Each fits 80 columns.
_TABLES = (
    ("auroc", "interval", "auprc", "accuracy", "forgetting"),
    display.DIFFERENCES,
    ("worst_auroc", "log_loss", "runs", "carried_bytes", "seconds", "responses_seen"),
)
_NARROWEST_NAMES = 15
_WIDEST_PROSE = 100


def print_leaderboards(boards: Sequence[Leaderboard], format: str = "table") -> None:
    """Print the boards as `table`, `json`, `csv`, `markdown` or `latex`."""
    if format in EXPORTS:
        sys.stdout.write(EXPORTS[format].write(boards))
    elif format == "table":
        console = Console(markup=False, highlight=False, emoji=False)
        for number, board in enumerate(boards):
            console.line(2 * bool(number))
            _print_board(console, board)
    else:
        raise unknown_name("format", format, ["table", *EXPORTS])


def _print_board(console: Console, board: Leaderboard) -> None:
    def paragraph(text: str, style: str = "", indent: str = "") -> None:
        width = min(console.width, _WIDEST_PROSE)
        lines = textwrap.fill(text, width, subsequent_indent=indent, break_on_hyphens=False)
        console.print(lines, style=style, soft_wrap=True)

    paragraph(display.title(board), "bold")
    paragraph(display.subtitle(board))
    for caution in display.cautions(board.setup.data):
        paragraph(caution, "yellow")
    for columns in _TABLES:
        table = display.table(board, columns)
        if table.headers:
            console.line()
            console.print(_layout(console, table, is_main=columns is _TABLES[0]), crop=False)
    console.line()
    for note in display.footnotes(board):
        paragraph(f"- {note}", indent="  ")


def _layout(console: Console, table: display.Table, is_main: bool) -> Table:
    """Every width is set here, because Rich would make room by cutting numbers short."""
    lines = [line for group in table.groups.values() for line in group]
    widths = [
        max(*map(len, header.split()), *(len(line.cells[index]) for line in lines))
        for index, header in enumerate(table.headers)
    ]
    names = {id(line): f"{line.rank:>2} {line.name}" if is_main else line.name for line in lines}
    headings = list(table.groups) if is_main else []
    name_width = max(map(cell_len, ["Strategy", *headings, *names.values()]))
    numbers_width = sum(width + 2 for width in widths)
    if console.is_terminal:
        name_width = min(name_width, max(_NARROWEST_NAMES, console.width - numbers_width))
    layout = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 0, 0, 1),
        pad_edge=False,
        width=name_width + numbers_width,
    )
    layout.add_column("Strategy", width=name_width, overflow="fold")
    for header, width in zip(table.headers, widths, strict=True):
        layout.add_column(header, width=width, justify="right")
    for heading, group in table.groups.items():
        if is_main:
            layout.add_row(Text(heading, "italic dim"))
        for line in group:
            # Rich would strip the space that keeps the digits of a difference in line.
            cells = [
                Text(cell.rjust(width), justify="left")
                for cell, width in zip(line.cells, widths, strict=True)
            ]
            layout.add_row(Text(names[id(line)]), *cells)
    return layout

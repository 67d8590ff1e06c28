"""Leaderboards as JSON, CSV, Markdown and LaTeX."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ktbench.data.spreadsheet import csv_text
from ktbench.reporting import display
from ktbench.reporting.leaderboard import Leaderboard, stack

_COLUMNS = (
    *("auroc", "interval", *display.DIFFERENCES),
    *("auprc", "accuracy", "forgetting", "carried_bytes", "seconds"),
)
# An underscore inside a word is plain text. Dollars and @ matter where GitHub renders the page.
_MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)")
_MARKDOWN_LIST_MARK = re.compile(r"^(\s*\d*)([-+.)])(?=\s|$)")
_LATEX_ESCAPES = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        **{special: f"{{{special}}}" for special in "[]*`"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def to_json(boards: Sequence[Leaderboard]) -> str:
    frame = stack(boards).astype(object)
    records = frame.where(frame.notna(), None).to_dict("records")
    return json.dumps(records, indent=2, allow_nan=False) + "\n"


def to_csv(boards: Sequence[Leaderboard]) -> str:
    return csv_text(stack(boards))


def to_markdown(boards: Sequence[Leaderboard]) -> str:
    return "\n".join(map(_markdown, boards))


def to_latex(boards: Sequence[Leaderboard]) -> str:
    return "% Needs \\usepackage{booktabs,graphicx}\n" + "\n".join(map(_latex, boards))


class Export(NamedTuple):
    suffix: str
    write: Callable[[Sequence[Leaderboard]], str]


EXPORTS = {
    "json": Export("json", to_json),
    "csv": Export("csv", to_csv),
    "markdown": Export("md", to_markdown),
    "latex": Export("tex", to_latex),
}


def _markdown_text(text: str) -> str:
    return _MARKDOWN_LIST_MARK.sub(r"\1\\\2", _MARKDOWN_SPECIALS.sub(r"\\\g<0>", text.strip()))


def _markdown(board: Leaderboard) -> str:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    table = display.table(board, _COLUMNS)
    width = len(table.headers)
    lines = [f"### {_markdown_text(display.title(board))}", ""]
    lines += [_markdown_text(display.subtitle(board)), ""]
    for caution in display.cautions(board.setup.data):
        lines += [f"**{_markdown_text(caution)}**", ""]
    lines += [row(["Rank", "Strategy", *table.headers]), row(["--:", ":--", *["--:"] * width])]
    for heading, group in table.groups.items():
        lines.append(row(["", f"**{heading}**", *[""] * width]))
        for line in group:
            cells = [cell.strip().replace("*", r"\*") for cell in line.cells]
            lines.append(row([line.rank, _markdown_text(line.name), *cells]))
    lines += ["", *(f"- {_markdown_text(note)}" for note in display.footnotes(board))]
    return "\n".join(lines) + "\n"


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))


def _latex_number(text: str) -> str:
    return re.sub(r"[-+](?=\d)", r"$\g<0>$", text.strip().replace("%", r"\%"))


def _latex(board: Leaderboard) -> str:
    def row(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    table = display.table(board, _COLUMNS)
    width = len(table.headers)
    caption = [f"{display.title(board)}.", display.subtitle(board)]
    caption += display.cautions(board.setup.data)
    lines = [
        r"\begin{table}",
        rf"\caption{{{_latex_text(' '.join(caption))}}}",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{rl{'r' * width}}}",
        r"\toprule",
        row(["Rank", "Strategy", *map(_latex_text, table.headers)]),
    ]
    for heading, group in table.groups.items():
        lines += [r"\midrule", row([rf"\multicolumn{{{width + 2}}}{{l}}{{\emph{{{heading}}}}}"])]
        lines += [
            row([line.rank, _latex_text(line.name), *map(_latex_number, line.cells)])
            for line in group
        ]
    lines += [
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\par\smallskip{{\footnotesize {_latex_text(' '.join(display.footnotes(board)))}\par}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"

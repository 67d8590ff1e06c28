"""CSV and TSV, read block by block so that only the needed columns are ever held."""

import csv
import io
from collections.abc import Callable, Mapping
from itertools import islice
from typing import IO

import pyarrow as pa
import pyarrow.csv

from ktbench.data import limits
from ktbench.data.columns import HEADER_ROWS, Layout, NoHeader, find_header, positions
from ktbench.data.sheet import Sheet, counted
from ktbench.errors import KtbenchError

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 128_000  # Within the csv module's limit on one field.
_MOST_LINES_SKIPPED = 10_000


def read_delimited(
    stream: IO[bytes],
    name: str,
    columns: Mapping[str, str],
    encoding: str,
    check_size: Callable[[int], None],
) -> Sheet:
    """Read `stream`, calling `check_size` on the way with the amount read so far."""
    # Bad bytes are harmless in free text. In a needed cell, their replacement is refused later.
    text = io.TextIOWrapper(stream, encoding, errors="replace")
    head = text.read(_HEAD_CHARACTERS).removeprefix("\ufeff")
    try:
        delimiter, rows, index, layout = _find_layout(head, name, columns)
    except NoHeader:
        _refuse_other_formats(head, name, encoding)
        raise
    header = rows[index]
    below = io.StringIO(head)
    for _ in islice(csv.reader(below, delimiter=delimiter), index + 1):
        pass
    sheet = Sheet(name, header, layout, {}, first_row=index + 2)
    parser = _BlockParser(sheet, delimiter, _width(header, rows[index + 1 :]))
    size = 0
    block = below.read() or text.read(limits.MAX_ROW_CHARACTERS)
    while block:
        size += len(block)
        check_size(size)
        parser.feed(block)
        block = text.read(limits.MAX_ROW_CHARACTERS)
    parser.finish()
    return sheet


def _refuse_other_formats(head: str, name: str, encoding: str) -> None:
    start = head.lstrip()[:1000].lower()
    if start.startswith("<") and any(tag in start for tag in ("<html", "<!doctype", "<head")):
        raise KtbenchError(
            f"{name} is an HTML web page, not a log. A download probably saved a sign-in or "
            "confirmation page: download the file again in a browser."
        )
    if start.startswith("version https://git-lfs"):
        raise KtbenchError(f"{name} is a Git LFS pointer, not the log. Run `git lfs pull`.")
    if "\0" in start:
        raise KtbenchError(
            f"{name} is not {encoding} text. Save it as CSV UTF-8, xlsx or Parquet, or name its "
            "encoding, such as --encoding utf-16."
        )


def _find_layout(
    head: str, name: str, columns: Mapping[str, str]
) -> tuple[str, list[list[str]], int, Layout]:
    """The delimiter under which a header appears, the first rows, its index and its layout."""
    failures = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter)
        rows = list(islice(reader, HEADER_ROWS))
        try:
            return delimiter, rows, *find_header(rows, columns, name)
        except NoHeader as failure:
            failures.append((sum(map(len, rows)), failure))
    raise max(failures, key=lambda failure: failure[0])[1]


def _width(header: list[str], below: list[list[str]]) -> int:
    """The cells in a data row. Some exports end only the header, or only rows, in a delimiter."""
    first = next((row for row in below if len(row) > 1), header)
    shorter, longer = sorted((header, first), key=len)
    surplus = longer[len(shorter) :]
    always_empty = not any(any(row[len(shorter) :]) for row in below)
    return len(first) if always_empty and not any(surplus) else len(header)


class _BlockParser:
    """Fills a sheet's cells from blocks of text that may end anywhere.

    Arrow's streaming reader would call Python from its own threads, which aborts the process
    if an error ends it meanwhile. So each block is parsed alone, with a tail that gives its
    last, unfinished row too many cells, inside a quote or not. Arrow hands that row back.
    """

    def __init__(self, sheet: Sheet, delimiter: str, width: int) -> None:
        self._sheet, self._delimiter, self._width = sheet, delimiter, width
        self._tail = f'{delimiter * width}"{delimiter * width}\0'
        self._schema = pa.schema(
            (str(position), pa.dictionary(pa.int32(), pa.string()))
            for position in positions(sheet.layout)
        )
        self._tables = [self._schema.empty_table()]
        self._unfinished = ""
        self._rows = self._lines = 0
        self._ragged: pyarrow.csv.InvalidRow | None = None

    def feed(self, block: str) -> None:
        sheet = self._sheet
        content = pa.BufferOutputStream()
        content.write(f"{self._unfinished}{block}{self._tail}".encode())
        size = content.tell()
        skipped = len(sheet.skipped)
        try:
            table = pyarrow.csv.read_csv(
                content.getvalue(),
                # Arrow numbers rows only on a single thread.
                pyarrow.csv.ReadOptions(
                    column_names=[str(position) for position in range(self._width)],
                    block_size=size + 1,
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=self._judge,
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=self._schema.names, column_types=self._schema
                ),
            )
        except pa.ArrowInvalid as error:
            if self._ragged is None:
                raise
            raise KtbenchError(
                f"{sheet.name}, row {self._number(self._ragged.number)} has "
                f"{counted(self._ragged.actual_columns, 'cell')} instead of {self._width}. Look "
                f"there for a missing or unquoted {self._delimiter!r}, an unclosed quote, or a "
                "file cut short."
            ) from error
        self._tables.append(table)
        self._rows += len(table) + len(sheet.skipped) - skipped
        self._lines += block.count("\n")
        limits.check_rows(sheet.name, self._rows)
        if len(self._unfinished) > limits.MAX_ROW_CHARACTERS:
            raise KtbenchError(
                f"{sheet.name}, row {self._number(1)} has an unclosed quote, or is longer than "
                f"{limits.MAX_ROW_CHARACTERS:,} characters, which is the limit."
            )

    def finish(self) -> None:
        sheet = self._sheet
        if self._unfinished:
            self.feed("\n")
        if self._unfinished:
            raise KtbenchError(
                f"{sheet.name}, row {self._number(1)} opens a quote that is never closed. "
                "Close or remove it, or export the file again if it was cut short."
            )
        table = pa.concat_tables(self._tables)
        sheet.cells = {int(position): table[position] for position in table.column_names}
        if sheet.skipped:
            sheet.notes.append(
                f"Skipped {counted(len(sheet.skipped), 'line')} without cells in {sheet.name}, "
                f"such as a comment or a footer; the first is row {sheet.skipped[0]}."
            )
        if hidden := self._lines - self._rows:
            sheet.notes.append(
                f"{sheet.name} has {counted(hidden, 'line break')} inside quoted cells. If its "
                "cells should hold none, stray quotes hide that many rows."
            )

    def _number(self, in_block: int) -> int:
        return self._sheet.first_row + self._rows + in_block - 1

    def _judge(self, row: pyarrow.csv.InvalidRow) -> str:
        skipped = self._sheet.skipped
        if row.text.endswith(self._tail):
            self._unfinished = row.text.removesuffix(self._tail)
        elif len(skipped) < _MOST_LINES_SKIPPED and (
            row.actual_columns == 1
            or row.text.startswith("# ")
            or not row.text.strip(self._delimiter + " ")
        ):
            skipped.append(self._number(row.number))
        else:
            self._ragged = row
            return "error"
        return "skip"

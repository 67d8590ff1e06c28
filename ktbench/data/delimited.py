"""CSV and TSV, streamed so that only the needed columns are ever held."""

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
    _refuse_other_formats(head, name, encoding)
    delimiter, rows, index, layout = _find_layout(head, name, columns)
    header = rows[index]
    below = io.StringIO(head)
    for _ in islice(csv.reader(below, delimiter=delimiter), index + 1):
        pass
    body = _Body(below.read(), text, check_size)
    sheet = Sheet(name, header, layout, {}, first_row=index + 2)
    _parse(body, delimiter, _width(header, rows[index + 1 :]), sheet)
    if (hidden := body.lines - len(sheet) - len(sheet.skipped)) > 0:
        sheet.notes.append(
            f"{name} has {counted(hidden, 'line break')} inside quoted cells. If its cells "
            "should hold none, a quote is unclosed and hides that many rows."
        )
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


class _Body(io.RawIOBase):
    """The lines below the header as UTF-8, counted as they pass."""

    def __init__(self, start: str, rest: IO[str], check_size: Callable[[int], None]) -> None:
        self._start, self._rest, self._check_size = start, rest, check_size
        self._size = self._breaks = 0
        self._unfinished = False

    @property
    def lines(self) -> int:
        return self._breaks + self._unfinished

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        # A character takes up to four bytes, and Arrow accepts no more than it asked for.
        block = (self._start + self._rest.read(size // 4 - len(self._start))).encode()
        self._start = ""
        if block:
            self._size += len(block)
            self._breaks += block.count(b"\n")
            self._unfinished = not block.endswith(b"\n")
            self._check_size(self._size)
        return block


def _parse(body: _Body, delimiter: str, width: int, sheet: Sheet) -> None:
    """Fill the sheet's cells from the body."""
    skipped: list[int] = []
    ragged: list[pyarrow.csv.InvalidRow] = []

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        if row.actual_columns == 1 or row.text[0] == "#" or not row.text.strip(delimiter + " "):
            skipped.append(sheet.first_row + row.number - 1)
            return "skip"
        ragged.append(row)
        return "error"

    needed = [str(position) for position in positions(sheet.layout)]
    schema = pa.schema(dict.fromkeys(needed, pa.dictionary(pa.int32(), pa.string())))
    batches, rows = [], 0
    try:
        with pyarrow.csv.open_csv(
            body,
            # Arrow numbers rows only on a single thread.
            pyarrow.csv.ReadOptions(
                column_names=[str(position) for position in range(width)],
                block_size=4 * limits.MAX_ROW_BYTES,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=judge,
            ),
            pyarrow.csv.ConvertOptions(include_columns=needed, column_types=schema),
        ) as reader:
            for batch in reader:
                batches.append(batch)
                rows += len(batch)
                limits.check_rows(sheet.name, rows)
    except pa.ArrowInvalid as error:
        if ragged:
            raise KtbenchError(
                f"{sheet.name}, row {sheet.first_row + ragged[0].number - 1} has "
                f"{ragged[0].actual_columns} cells instead of {width}. Look there for a missing "
                f"or unquoted {delimiter!r}, an unclosed quote, or a file cut short."
            ) from error
        if body.lines:
            raise KtbenchError(
                f"{sheet.name} has a row longer than {limits.MAX_ROW_BYTES / 1e6:g} MB, which is "
                f"the limit, or an unclosed quote, after row {sheet.first_row + rows - 1}."
            ) from error
    table = pa.Table.from_batches(batches, schema)
    sheet.cells = {int(position): table[position] for position in needed}
    sheet.skipped = skipped
    if skipped:
        sheet.notes.append(
            f"Skipped {counted(len(skipped), 'line')} without cells in {sheet.name}, such as "
            f"a comment or a footer; the first is row {skipped[0]}."
        )

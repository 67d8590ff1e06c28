"""Opening a file, an archive, a folder or a DataFrame as sheets of text."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import pandas as pd
import pyarrow as pa

from ktbench.data import limits
from ktbench.data.delimited import read_delimited
from ktbench.data.sheet import Sheet
from ktbench.data.typed import read_frame, read_parquet, read_workbook
from ktbench.errors import KtbenchError

_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
}
_LOG_SUFFIX = re.compile(
    r"(\.(csv|tsv|tab|txt))?\.(gz|bz2|xz|zst|zip)$|\.(csv|tsv|tab|parquet|xlsx)$", re.I
)
_DAMAGE = (EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException, ParseError)


def open_source(
    source: Path | pd.DataFrame, columns: Mapping[str, str], encoding: str
) -> list[Sheet]:
    if isinstance(source, pd.DataFrame):
        return [read_frame(source, "The DataFrame", columns)]
    try:
        if source.is_dir():
            return _open_folder(source, columns, encoding)
        return _open_file(source, columns, encoding)
    except OSError as error:
        raise KtbenchError(f"Cannot read {error.filename or source}: {error.strerror}.") from error


def _open_folder(folder: Path, columns: Mapping[str, str], encoding: str) -> list[Sheet]:
    entries = sorted(path for path in folder.iterdir() if not _is_hidden(path.name))
    logs = [path for path in entries if _LOG_SUFFIX.search(path.name) and not path.is_dir()]
    if not logs:
        raise KtbenchError(f"The folder {folder} holds no CSV, TSV, Parquet or xlsx file.")
    limits.check_bytes(str(folder), sum(path.stat().st_size for path in logs))
    sheets = []
    for path in logs:
        for sheet in _open_file(path, columns, encoding):
            sheet.school = _LOG_SUFFIX.sub("", path.name)
            sheets.append(sheet)
        limits.check_rows(str(folder), sum(map(len, sheets)))
    if others := [repr(path.name) for path in entries if path not in logs]:
        sheets[0].notes.append(f"Not read, as they are not log files: {', '.join(others)}.")
    return sheets


def _is_hidden(name: str) -> bool:
    """Whether this is a dot file or Excel's lock file."""
    return name.startswith((".", "~$"))


def _open_file(path: Path, columns: Mapping[str, str], encoding: str) -> list[Sheet]:
    name, size = str(path), path.stat().st_size
    if not path.is_file():
        raise KtbenchError(f"{name} is not an ordinary file. Save its content to one first.")
    limits.check_bytes(name, size)
    with path.open("rb") as file:
        signature = file.read(8)
        file.seek(0)
        try:
            if signature.startswith(b"PAR1"):
                return [read_parquet(name, columns)]
            if signature.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                return _open_zip(file, size, name, columns, encoding)
            if signature.startswith(b"\xd0\xcf\x11\xe0"):
                raise KtbenchError(
                    f"{name} is an old .xls workbook, or has a password. "
                    "Save it as xlsx or CSV, without one."
                )
            unpack = next(
                (f for start, f in _UNPACKERS.items() if signature.startswith(start)), None
            )

            def check_size(unpacked: int) -> None:
                limits.check_unpacked(name, file.tell(), unpacked)

            stream = unpack(file) if unpack else file
            return [read_delimited(stream, name, columns, encoding, check_size)]
        except UnicodeError as error:
            raise KtbenchError(f"{name} is not {encoding} text. Check --encoding.") from error
        except (OSError, *_DAMAGE) as error:
            raise KtbenchError(
                f"{name} is damaged or cut short ({error}). Download or export it again."
            ) from error


def _open_zip(
    file: IO[bytes], size: int, name: str, columns: Mapping[str, str], encoding: str
) -> list[Sheet]:
    with zipfile.ZipFile(file) as archive:
        # zipfile never yields more than a member declares.
        unpacked = sum(member.file_size for member in archive.infolist())
        if "xl/workbook.xml" in archive.namelist():
            limits.check_workbook(name, size, unpacked)
            try:
                return read_workbook(file, name, columns)
            except KtbenchError:
                raise
            except (LookupError, ValueError, TypeError, SyntaxError) as error:
                raise zipfile.BadZipFile(error) from error
        limits.check_unpacked(name, size, unpacked)
        files = [
            member
            for member in archive.infolist()
            if not member.is_dir() and not _is_hidden(PurePosixPath(member.filename).name)
        ]
        logs = [m for m in files if m.filename.lower().endswith((".csv", ".tsv"))] or files
        if len(logs) != 1 or _LOG_SUFFIX.search(
            re.sub(r"(?i)\.(csv|tsv|tab)$", "", logs[0].filename)
        ):
            raise KtbenchError(
                f"{name} must hold exactly one CSV or TSV file. Unpack it and pass the file "
                "or the folder."
            )
        try:
            stream = archive.open(logs[0])
        except RuntimeError as error:
            raise KtbenchError(
                f"{name} has a password or an unusual compression. Unpack it first."
            ) from error
        with stream:
            return [read_delimited(stream, name, columns, encoding, lambda _: None)]

"""Turning an order column, of numbers or timestamps, into values to sort by."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ktbench.data.cells import refuse_damage
from ktbench.data.sheet import Column, matches
from ktbench.data.timestamps import DAY, microseconds

_GROUPING = "[ '\u2019\u00a0\u202f]"
# The pattern of every number, and the mark that groups thousands, in each convention.
_POINT = (r"[+-]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)(e[+-]?\d+)?", ",")
_COMMA = (r"[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?(e[+-]?\d+)?", ".")


class Order(NamedTuple):
    keys: np.ndarray
    """int64 for each row. Empty cells come last."""
    exact: bool
    """Whether it is fine enough that one student's equal keys on one problem are one answer."""


def read_order(column: Column, dates: str | None, notes: list[str]) -> Order:
    filled = np.asarray(pc.not_equal(column.texts, ""))
    if not filled.any():
        return Order(np.zeros(len(column.codes), np.int64), exact=False)
    # A stand-in spares every parser the empty case; it is a text that the column holds anyway.
    texts = column.texts
    if not filled.all():
        texts = pc.if_else(filled, texts, texts[int(filled.argmax())])
    exact = True
    keys = _whole_numbers(texts)
    if keys is None:
        refuse_damage(column)
        keys = _numbers(column, texts, filled)
    if keys is None:
        keys = microseconds(column, texts, filled, dates, notes)
        exact = bool((keys % DAY).any())
        if not exact:
            notes.append(
                "The order column has dates without times: within a day, file order holds."
            )
    return Order(np.where(filled, keys, np.iinfo(np.int64).max)[column.codes], exact)


def _whole_numbers(texts: pa.Array) -> np.ndarray | None:
    # A failing cast is slow, so try a few first.
    with suppress(pa.ArrowInvalid):
        texts[:100].cast(pa.int64())
        return np.asarray(texts.cast(pa.int64()))
    return None


def _numbers(column: Column, texts: pa.Array, filled: np.ndarray) -> np.ndarray | None:
    """Ranks of numbers with decimals or grouped digits; None for a column of something else."""
    anything = f"{_POINT[0]}|{_COMMA[0]}"
    sample = texts[:: max(1, len(texts) // 1000)]
    if matches(pc.replace_substring_regex(sample, _GROUPING, ""), anything).mean() <= 0.5:
        return None
    texts = pc.replace_substring_regex(texts, _GROUPING + r"(\d{3})", r"\1")
    fits = {convention: matches(texts, convention[0]) for convention in (_POINT, _COMMA)}
    readings = [_ranks(texts, grouping) for (_, grouping), fit in fits.items() if fit.all()]
    if not readings:
        column.refuse(
            filled & ~max(fits.values(), key=np.sum),
            "which is not a number like the others in its column. Change the cell, or name "
            "another column with --column order=NAME.",
        )
    if not np.array_equal(readings[0], readings[-1]):
        column.refuse(
            filled & matches(texts, ".*[.,].*"),
            "where the mark may set off thousands or decimals, and the order depends on which. "
            "Save the column without thousands separators, or with one more decimal.",
        )
    return readings[0]


def _ranks(texts: pa.Array, grouping: str) -> np.ndarray:
    plain = pc.replace_substring(pc.replace_substring(texts, grouping, ""), ",", ".")
    # Floats would tie long numbers that differ only in their last digits.
    long = pc.max(pc.binary_length(plain)).as_py() > 15
    numbers = plain.cast(pa.float64())
    if long:
        with suppress(pa.ArrowInvalid):
            numbers = plain.cast(pa.decimal256(76, 30))
    return np.asarray(pc.rank(numbers, tiebreaker="dense")).astype(np.int64)

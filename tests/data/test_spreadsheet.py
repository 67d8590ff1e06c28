import csv
import io

import pandas as pd
import pytest

from ktbench.data.spreadsheet import csv_text


@pytest.mark.parametrize("kind", [object, "string", "category"])
def test_formulas_stay_text_and_numbers_stay_numbers(kind):
    names = ["=1+1", " @SUM(A1)", "-2+3", "a\r=1", "-7", "École, Nord", None]
    frame = pd.DataFrame({"=name": pd.Series(names, dtype=kind), "score": -0.5})
    rows = list(csv.reader(io.StringIO(csv_text(frame), newline="")))
    shown = ["'=name", "'=1+1", "' @SUM(A1)", "'-2+3", "a\n=1", "-7", "École, Nord", ""]
    assert [row[0] for row in rows] == shown
    assert {row[1] for row in rows[1:]} == {"-0.5"}
    assert frame.iloc[0, 0] == "=1+1"

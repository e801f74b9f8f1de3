"""Parsing the numeric targets in the cells of a CSV file."""

import numpy as np
import pytest

import stn
from stn.data import columns
from stn.data.columns import Cells


def numbers(*table):
    return Cells(table).numbers(lambda index: f"line {index + 2}")


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (["1.5", "-2e-3", "+.5", "7"], [1.5, -0.002, 0.5, 7]),
        (["1,5", "\u22120,013", "1,234"], [1.5, -0.013, 1.234]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["1.234,5", "1.000", "1\u00a0000,5"], [1234.5, 1000, 1000.5]),
        (["1.234", "2"], [1.234, 2]),
        ([("1,234", "0,5")], [1.234, 0.5]),
        (["", "#N/A", "1"], [np.nan, np.nan, 1]),
    ],
)
def test_numbers_as_spreadsheets_spell_them(table, expected):
    np.testing.assert_array_equal(numbers(*table).ravel(), expected)


@pytest.mark.parametrize("cell", ["5 kg", "12%", "inf", "1_0", "e5", ".", "1.2.3", "1,5"])
def test_a_cell_that_is_not_a_number_is_reported_with_its_line(cell):
    with pytest.raises(stn.InputError, match="line 4: "):
        numbers("0.25", "3.5", cell)


def test_each_cell_is_parsed_a_few_times_however_wide_the_table(monkeypatch):
    calls, parse = [], columns._number
    monkeypatch.setattr(columns, "_number", lambda *cell: calls.append(cell) or parse(*cell))
    table = np.arange(3 * 936).reshape(3, -1)
    assert np.array_equal(numbers(*map(tuple, table.astype(str).tolist())), table)
    assert len(calls) <= 3 * table.size


def test_a_comma_that_may_mean_either_is_not_guessed():
    with pytest.raises(stn.InputError, match=r"line 3: .* decimals or thousands"):
        numbers("7", "1,234")

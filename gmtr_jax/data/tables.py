"""Reads tables as people and spreadsheets save them: any separator, titles, blank rows, decimal commas."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gmtr_jax.errors import InputError

_SEPARATORS = "\t;,| "
_NUMBER = re.compile(r"[-+\u2212]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a thousand and more, or about one?


class Row(NamedTuple):
    line: int
    cells: list[str]
    slots: int  # with the empty cells at its end


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8".') from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def simplified(name: str) -> str:
    """A column's name without its case, punctuation or unit: "X (px)" is "x"."""
    return re.sub(r"[(\[].*|[\W_]", "", name.lower())


class Table:
    """The non-empty rows below the header, which is the first row that names the `required` columns."""

    def __init__(self, path: Path, names: Mapping[str, Sequence[str]], required: Sequence[str]) -> None:
        """`names` lists each column's accepted spellings, simplified, best first."""
        self.path = path
        text = read_text(path)
        readings = {separator: self._split(text, separator) for separator in _SEPARATORS}
        self.columns: dict[str, int] = {}
        self._width: int | None = None
        for separator, rows in readings.items():
            self._separator = separator
            if self._find_header(rows, names, required):
                break
        else:  # the right separator is the first that leaves the most rows with two numbers
            self._separator, self.rows = max(
                readings.items(), key=lambda item: sum(sum(map(is_number, row.cells)) >= 2 for row in item[1])
            )
        for row in self.rows:
            if any("\n" in cell and self._separator in cell for cell in row.cells):
                raise self.error(row, "a quotation mark is not closed")
            if self._separator == " " and self._width not in (None, len(row.cells)):  # spaces cannot show a gap
                raise self.error(row, f"it has {len(row.cells)} words, but the header has {self._width}")
        self._mark = self._decimal_mark()

    def _find_header(self, rows: list[Row], names: Mapping[str, Sequence[str]], required: Sequence[str]) -> bool:
        for position, row in enumerate(rows[:50]):
            comment = self._separator == " " and row.cells[0] == "#"  # as NumPy writes a header
            cells = [simplified(cell) for cell in row.cells[comment:]]
            found = {key: name for key in names for name in names[key][::-1] if name in cells}
            if found.keys() >= {*required}:
                if twice := [name for name in found.values() if cells.count(name) > 1]:
                    raise self.error(row, f"there are two columns named {twice[0]!r}")
                self.columns, self._width = {key: cells.index(name) for key, name in found.items()}, len(cells)
                self.rows = [below for below in rows[position + 1 :] if below.cells != row.cells]
                return True
        return False

    def error(self, row: Row, problem: str) -> InputError:
        return InputError(f"{self.path}, line {row.line}: {problem}.")

    def text(self, row: Row, column: str) -> str:
        """A cell, or "" if the table or the row has no such column."""
        if self._width is not None and len(row.cells) > self._width:
            raise self.error(row, "it has more cells than the header. Is there a separator inside a value?")
        return row.cells[self.columns[column]] if self.columns.get(column, math.inf) < len(row.cells) else ""

    def number(self, row: Row, column: str) -> float:
        cell = self.text(row, column).replace("\u2212", "-")
        if self._mark is None and ("," in cell or self._separator == ";") and _EITHER_WAY.fullmatch(cell):
            advice = "Write it without the first, or with a fourth decimal"
            raise self.error(row, f"{cell} could have a thousands separator or a decimal mark. {advice}")
        mark = self._mark or "."
        thousands = "," if mark == "." else "."
        try:
            if thousands in cell and not re.fullmatch(rf"[-+]?\d{{1,3}}(\{thousands}\d{{3}})+(\{mark}\d*)?", cell):
                raise ValueError
            value = float(cell.replace(thousands, "").replace(mark, "."))
        except ValueError:
            raise self.error(row, f"{column} is {cell!r}, not a number" if cell else f"{column} is missing") from None
        if not math.isfinite(value):
            raise self.error(row, f"{column} is {cell}, which is not finite")
        return value

    def _split(self, text: str, separator: str) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows, line = [], 1
        try:
            for raw in reader:
                cells = [cell.strip() for cell in raw]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    rows.append(Row(line, cells, len(raw)))
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {reader.line_num}: {error}.") from None
        return rows

    def _decimal_mark(self) -> str | None:
        """As shown by the first number that leaves no doubt."""
        for row in self.rows:
            for cell in (row.cells[i] for i in range(len(row.cells)) if self._is_numeric_column(i)):
                marks = re.findall(r"[.,]", cell)
                if marks and is_number(cell) and not _EITHER_WAY.fullmatch(cell) and marks.count(marks[-1]) == 1:
                    return marks[-1]
        return None

    def _is_numeric_column(self, index: int) -> bool:
        return not self.columns or any(key[0] in "xy" and i == index for key, i in self.columns.items())

"""The header and the rows of a CSV file, as people and spreadsheets save one."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from camels_train.data import limits
from camels_train.data.labels import is_number, tidy
from camels_train.errors import UserError

_DELIMITERS = ",;\t|"
_ROWS_SEARCHED = 50
Row = tuple[int, list[str]]  # the line number, and the cells


def _read_text(path: Path) -> str:
    import charset_normalizer  # here, so that other data does not need it

    limits.check(path, path.stat().st_size, limits.CSV_BYTES, "bytes", "Save it as an .npz.")
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=20).best()
    if text is None or "\0" in str(text):
        raise UserError(f"{path} is not a text file. Save it as CSV, in UTF-8.")
    return str(text)


def _filled_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _is_data(names: list[str], rows: list[list[str]]) -> bool:
    """Columns may be named by numbers, but then the other names are not also values below them."""
    words = {(column, name) for column, name in enumerate(names) if not is_number(name)}
    if 2 * len(words) > len(names):
        return False
    others = [row for row in rows if list(map(tidy, row[: len(names)])) != names]
    fitting = [row for row in others if _fits(row, len(names))]
    follows_its_like = bool(fitting) and fitting[0] is rows[0] and all(map(str.strip, rows[0]))
    return follows_its_like or any(
        tidy(row[c]) == name for row in fitting for c, name in words if name
    )


class Sheet:
    """Titles may stand above the header: of the rows that could be it, the later rows vote."""

    def __init__(self, path: Path, is_header: Callable[[list[str]], bool], wanted: str) -> None:
        self.path = path
        self._text = _read_text(path)
        widest: list[str] = []
        found: dict[tuple[str, int], tuple[int, int, list[str]]] = {}
        for delimiter in _DELIMITERS:
            top = list(itertools.islice(self._rows(delimiter, strict=False), _ROWS_SEARCHED))
            for index, (line, cells) in enumerate(top):
                names = [tidy(cell) for cell in cells[: _filled_width(cells)]]
                widest = max(widest, names, key=len)
                if is_header(names) and not _is_data(names, [row for _, row in top]):
                    votes = sum(1 if _fits(row, len(names)) else -1 for _, row in top[index + 1 :])
                    found.setdefault((delimiter, len(names)), (votes, line, names))
        if not widest:
            raise UserError(f"{path} is empty.")
        if not found:
            shown = ", ".join(widest[:12]) + (", ..." if widest[12:] else "")
            raise UserError(f"{path} has no header row with {wanted}. Its first row: {shown}.")
        best = max(found, key=lambda key: (found[key][0], key[1]))
        self.delimiter, (_, self._header_line, self.header) = best[0], found[best]
        for name, count in Counter(filter(None, self.header)).items():
            if count > 1:
                raise UserError(
                    f"{path}, line {self._header_line}: {count} columns are named {name!r}."
                )

    def _rows(self, delimiter: str, strict: bool) -> Iterator[Row]:
        text = self._text if strict else self._text[: 2**24]
        lines = io.StringIO(text, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise UserError(f"{self.path}, line {line}: check its quotes ({error}).") from error

    def rows(self) -> Iterator[Row]:
        width = len(self.header)
        for line, cells in self._rows(self.delimiter, strict=True):
            # Files that were joined end to end repeat their header.
            if line <= self._header_line or (
                tidy(cells[0]) == self.header[0] and list(map(tidy, cells[:width])) == self.header
            ):
                continue
            if not _fits(cells, width):
                raise UserError(
                    f"{self.path}, line {line}: {_filled_width(cells)} cells, where the header "
                    f"has {width}."
                )
            yield line, cells

"""Excel and OpenDocument workbooks."""

import zipfile
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineWorkbook, SheetVisibleEnum

from camels_train.data import limits
from camels_train.data.table import frames, header
from camels_train.data.table.layout import Expected, choose_header, drop_clutter, drop_totals
from camels_train.data.table.sheet import Sheet
from camels_train.errors import UserError
from camels_train.messages import listed

_ROWS_OF_A_TABLE = 8  # of several sheets with this many, the first is read, and not the longest
_ROWS_OF_A_LEGEND = 50


def _plain(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer():
        return int(cell) if abs(cell) < 2**53 else cell
    return None if cell == "" else cell


def _cells(book: CalamineWorkbook, name: str, has_merged_cells: bool) -> list[list[Any]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
    rows = [list(map(_plain, row)) for row in sheet.to_python(skip_empty_area=False)]
    merged = sheet.merged_cell_ranges if has_merged_cells else None
    # A cell that is merged downwards stands for each of its rows.
    for (top, left), (bottom, _) in merged or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _refuse_a_legend(path: Path, name: str, grids: dict[str, list[list[Any]]]) -> None:
    """A short list of codes may have a column named label, while the data's has another name."""
    sizes = {
        each: sum(len(row) - row.count(None) > 1 for row in grid) for each, grid in grids.items()
    }
    longest = max(sizes, key=sizes.__getitem__)
    if sizes[name] < _ROWS_OF_A_LEGEND and sizes[longest] > 10 * sizes[name]:
        raise UserError(
            f"{path}: the sheet {name!r} looks like the table, but {longest!r} has far more rows. "
            "Give --sheet to choose one."
        )


def read(path: Path, expected: Expected) -> Sheet:
    if zipfile.is_zipfile(path):
        limits.check(path, limits.unpacked_size(path), limits.CSV_BYTES, "bytes, unpacked")
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    names, given = book.sheet_names, expected.settings.sheet
    visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    hidden = [name for name in names if name not in visible]
    if expected.is_test:
        chosen = header.find(visible, "test") or header.find(names, given) or visible
    elif not given:
        chosen = visible
    elif not (chosen := header.find(names, given)):
        raise UserError(f"{path} has no sheet named {given!r}. Its sheets: {listed(names)}.")
    has_merged_cells = path.suffix.lower() != ".ods"  # calamine finds none in OpenDocument files
    grids = {name: _cells(book, name, has_merged_cells) for name in chosen}
    if hidden and not given and not any(grids.values()):
        raise UserError(f"{path} shows no cells. --sheet reads a hidden sheet: {listed(hidden)}.")
    tops = {
        name: [["" if c is None else str(c) for c in row] for row in grid[: header.ROWS_SEARCHED]]
        for name, grid in grids.items()
    }
    name, found = choose_header(path, tops, expected, "row", _ROWS_OF_A_TABLE)
    if not expected.columns:
        _refuse_a_legend(path, name, grids)
    rows, unnamed = grids[name][found.row + 1 :], len(grids[name][0]) - len(found.names)
    numbers = range(found.row + 2, found.row + 2 + len(rows))
    frame = pd.DataFrame(rows, numbers, found.names + [""] * unnamed, dtype=object)
    sheet = frames.to_sheet(str(path), frame, expected)
    sheet.settings_read = ("sheet", "no_header")
    if len(names) > 1:
        shown = [f"{each} (hidden)" if each in hidden else each for each in names]
        sheet.notes.append(f"Read the sheet {name!r}, of: {listed(shown)}. See --sheet.")
    return drop_totals(drop_clutter(sheet))

"""A table reads alike in every format, encoding and layout, or is refused with the place."""

import bz2
import gzip
import io
import lzma
import zipfile

import pandas as pd
import pytest
import torch

from camels_train.data import limits
from camels_train.errors import UserError
from support.reading import CLEAN, ROWS, column, load, summary

SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.read_csv(io.StringIO(CLEAN))


def values(dataset):
    x = torch.cat([dataset.train.x, dataset.test.x]).double()
    x = x * torch.tensor(dataset.inputs.spread) + torch.tensor(dataset.inputs.centre)
    names = [dataset.class_names[y] for y in torch.cat([dataset.train.y, dataset.test.y])]
    return sorted(
        (round(a, 2), round(b, 3), n) for (a, b), n in zip(x.tolist(), names, strict=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        SEMICOLONS.replace("8005,5", "8.005,5").replace("-3000,0", "-3 000"),
        CLEAN.replace("8005.5", '"8,005.5"'),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        "\r" + CLEAN.replace("\n", "\r"),
        '"Survey\nof May"\n' + CLEAN,
        "Survey, class, of May\n\n" + SEMICOLONS,
        "label,,\n" + CLEAN,
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",", " , ").replace("label", "Label"),
        CLEAN.replace(",7\n", ",7.0\n", 2),
        "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
        CLEAN + "  \n",
        CLEAN + "Total,1.5,\n",
        CLEAN.replace(",2\n", ",2,,\n"),
        CLEAN.replace("-3000.0,0.0,10\n", "-3000.0,0.0,10\ngröße,b,label\n"),
        CLEAN + ",1.5,\n",
        CLEAN.replace("-3000.0,0.0,10\n", "-3000.0,0.0,10\ngröße,b,label \n"),
        CLEAN.replace("-3000.0", '"($3,000.00)"'),
        "Sizes,,Result\n" + CLEAN,
        "Exported,2024\nBy,the shop\n\n" + CLEAN,
        CLEAN.replace("8005.5", '"$8,005.50"').replace("0.125", "12.5%").replace("-3000", "−3000"),
        "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    ],
    ids=range(29),
)
def test_a_messy_csv_reads_like_the_clean_one(csv, content):
    dataset = csv(content)
    assert dataset.class_names == ["2", "7", "10"]
    assert dataset.inputs.columns == ["größe", "b"]
    assert values(dataset) == ROWS
    assert dataset.fingerprint() == csv(CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1002.0", "inf"), "line 6, column 'größe': 'inf' is not"),
        (CLEAN.replace("1002.0", "1e39"), "line 6, column 'größe': '1e+39' is not finite"),
        (CLEAN.replace("1002.0", "1_0"), "line 6, column 'größe': '1_0' is not a number"),
        (CLEAN.replace("1002.0", "1,2"), "line 6: 4 cells, where the table has 3"),
        (CLEAN.replace("1002.0,", ""), "line 6: 2 cells, where the table has 3"),
        ("label,a,b\nx,1,2\ny,3,4\nx,5,6\ny,7", "line 5: 2 cells"),
        (CLEAN.replace("1002.0", '"1'), "line 6: check its quotes"),
        ('a,b,label\n1,"x,p\n2,y,q\n3,"z"z,p\n4,x,q\n', "line 2: check its quotes"),
        ('a,b,label\n1,"x,p\n2,y,q\n3,"z,p\n4,x,q\n', "line 2: check its quotes"),
        ('a,label\n1,x\n2,y\n3,"x\n', "line 4: check its quotes"),
        ('a,n,label\n1, "p, q",x\n2, r,y\n3, "p, q"\n4, r,y\n', "line 4: 2 cells"),
        ("a,label,\n1,x,\n2,y,\n3,x,z\n4,y,\n", "line 4: 3 cells"),
        (CLEAN.replace(",2\n", ",2.5\n", 1), "line 3, column 'label': '2.5' is not a whole"),
        (SEMICOLONS.replace("1002,0", "1.5"), "line 6, column 'größe': '1.5' has '.' as its"),
        ("a;label\n1.250;x\n3;y\n", "line 2, column 'a': '1.250' may have a decimal mark"),
        (CLEAN.replace("label", "kind"), "--label-column, one of: größe, b, kind"),
        (CLEAN.replace(",b,", ",größe,"), "several columns are named 'größe'"),
        ("1,2,N\n3,4,Y\n5,6,N\n", "line 1 looks like data"),
        ("1,2,Y\n3,4,N\n5,6,Y\n", "Give --no-header"),
        ("6,148,0.6,1\n1,85,0.3,0\n8,183,0.7,1\n", "Give --no-header"),
        ("1,3,9.861\n0,2,1.5\n1,4,2.5\n", "Give --no-header"),
        ("a label\n1 x\n2 y\n", "has one column"),
        ("red,round,ripe\nred,long,raw\ngreen,round,ripe\n", "Give --no-header"),
        ("a,b,label\n1,1,2,x\n2,3,4,y\n3,5,6,y\n", "line 2: 4 cells"),
        ('a,n,label\n1,"p\nq",x\n2,r,y\n3,"p\n\nq",2.5\nfour,r,y\n', "line 8, column 'a': 'four'"),
        ("a,label\n", "no rows"),
        ("a,label\n1,\n2,\n", "the label column 'label' has no values"),
        ("a,label\n1,x\n2,x\n", "the one class 'x'"),
        ("", "is empty"),
        (b"PK\x03\x04\x00\x00\x81\x00", "encoding"),
    ],
    ids=range(30),
)
def test_a_faulty_csv_is_named_with_its_place(csv, content, message):
    with pytest.raises(UserError, match=r"data\.CSV") as raised:
        csv(content)
    assert message in str(raised.value)


def test_the_flags_settle_what_a_csv_leaves_open(csv):
    text = "who;a;b;kind\n" + "".join(
        f"n{i};{i + 1}.250;0;{'NA' if i else 'EU'}\n" for i in range(3)
    )
    flags = {"label_column": "kind", "ignore_columns": "who"}
    assert values(csv(text, decimal="comma", **flags))[0] == (1250, 0, "EU")
    assert values(csv(text, decimal="point", **flags))[1] == (2.25, 0, "NA")


def test_all_of_a_files_problems_come_at_once(csv):
    rows = [[f"{i}.5", f"2024-01-{i + 1:02}", f"01/02/{2000 + i}", "ab"[i % 2]] for i in range(30)]
    rows[0][3], rows[3][0], rows[5][1] = '"two\nlines"', "about 3", "2024-13-45"
    rows[9].append("more")
    with pytest.raises(UserError) as raised:
        csv("size,day,born,kind\n" + "".join(",".join(row) + "\n" for row in rows))
    first, *problems = str(raised.value).split("\n- ")
    assert first.endswith("has 5 problems:")
    expected = [
        ("line 12: 5 cells", "has 4"),
        ("no column is named label", "--label-column"),
        ("line 6, column 'size': 'about 3'", "--number-columns"),
        ("line 8, column 'day': '2024-13-45'", "--category-columns"),
        ("line 2, column 'born': '01/02/2000'", "--dates"),
    ]
    for problem, (place, flag) in zip(problems, expected, strict=True):
        assert problem.startswith(place)
        assert flag in problem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("rows", [10, 60_000])
def test_a_few_other_letters_in_a_mostly_ascii_file(csv, encoding, rows):
    text = "a,label\n" + "1.5,plain\n" * rows + "2.5,crème brûlée\n" * 2
    assert csv(text.encode(encoding)).class_names == ["crème brûlée", "plain"]


def test_any_other_encoding_is_named(csv):
    content = ("a,label\n" + "1,кот\n2,пёс\n" * 3).encode("cp1251")
    assert csv(content, encoding="cp1251").class_names == ["кот", "пёс"]
    assert "Read as cp1252. --encoding names another" in summary(csv(content))
    with pytest.raises(UserError, match="is not in that encoding"):
        csv(content, encoding="utf-8")
    with pytest.raises(UserError, match="--encoding must name one"):
        csv(content, encoding="cyrillic-ish")


def test_a_file_without_a_header_keeps_its_first_row(csv):
    body = CLEAN.partition("\n")[2]
    assert csv(body, no_header=True).fingerprint() == csv(CLEAN).fingerprint()
    turned = "".join(f"{label},{a},{b}\n" for a, b, label in ROWS)
    assert csv(turned, no_header=True, label_column="1").fingerprint() == csv(CLEAN).fingerprint()


def test_a_decimal_mark_that_shows_only_late(csv):
    dataset = csv("a;label\n" + "1;x\n1;y\n" * 600 + "1.5;x\n1.250;y\n")
    assert column(dataset, "a")[-2:] == pytest.approx([1.25, 1.5])


def test_a_column_of_words_does_not_decide_the_decimal_mark(csv):
    rows = (f"{['1.6', '2.0', 'electric'][i % 3]};2,39{i % 2};{'ab'[i % 2]}\n" for i in range(12))
    assert column(csv("engine;weight;label\n" + "".join(rows)), "weight")[-1] == pytest.approx(
        2.391
    )


def test_a_space_before_a_quote_that_comes_only_late(csv):
    assert csv("a,label\n" + "1,x\n2,y\n" * 600 + '1, "x"\n').class_names == ["x", "y"]


def test_files_with_numbered_columns_that_were_joined(csv):
    assert csv(("0,1,2,label\n" + "1.5,2,4,x\n2.5,3,5,y\n" * 2) * 2).class_names == ["x", "y"]


def test_a_title_as_wide_as_the_header(csv):
    assert csv("Survey,of,May\nf1,f2,y\n" + "1,2,0\n3,4,1\n" * 3).inputs.columns == ["f1", "f2"]


def test_rows_between_stray_quotes_are_named(csv):
    text = "a,note,label\n" + '1,",x\n2,b,y\n1,",x\n' + "1,b,x\n2,c,y\n" * 3
    with pytest.raises(UserError, match=r"quotes join line 2 to the lines after it.*--quotes"):
        csv(text)
    for quotes, rows in [("literal", 9), ("csv", 7)]:
        found = csv(text, quotes=quotes)
        assert len(found.train) + len(found.test) == rows


def test_one_row_between_stray_quotes_is_named(csv):
    with pytest.raises(UserError, match="quotes join line 3 to"):
        csv('a,note,label\n1,b,x\n2,",y\n3,5",x\n' + "1,b,x\n2,c,y\n" * 3)


@pytest.mark.parametrize("row", [2**18 - 1, 2**18, 2**18 + 1])
@pytest.mark.parametrize(("text", "cells"), [("1,5,x\n", 3), ("1\n", 1)])
def test_a_ragged_row_where_pandas_starts_a_new_chunk(csv, row, text, cells):
    with pytest.raises(UserError, match=f"line {row + 2}: {cells} cell"):
        csv("a,label\n" + "1,x\n" * row + text + "2,y\n" * 3)


def test_only_sums_make_a_row_of_totals(csv):
    rows = "shop,size,label\n" + "BP,1,x\nShell,7,y\n" * 3
    assert "7 samples" in summary(csv(rows + "Total,3,x\n"))
    assert "line 8, which has totals" in summary(csv(rows + "Total,24,x\n"))


@pytest.mark.parametrize(
    ("last", "is_total"),
    [
        ("Total,3,,x", False),
        ("Total,,,x", False),
        ("Total,7,$2.50,", False),
        ("BP,24,$12.00,x", False),
        ("Esso,24,,y", False),
        ("Total,24,,", True),
        ("Total:,4,$12.00,", True),
        ("Total,,$12.01,", True),
        (",24,$12.00,Sum", True),
        ("All shops,24,$12.00,", True),
    ],
)
def test_a_last_row_goes_only_if_its_numbers_are_totals(tmp_path, last, is_total):
    rows = "shop,size,price,label\n" + "BP,1,$1.50,x\nShell,7,$2.50,y\n" * 3 + last
    (tmp_path / "d.csv").write_text(rows)
    pd.read_csv(tmp_path / "d.csv").to_excel(tmp_path / "d.xlsx", index=False)
    for name in ("d.csv", "d.xlsx"):
        assert ("which has totals" in summary(load(tmp_path / name))) == is_total


@pytest.mark.parametrize("row", ["Target,0.5,x", "class,big,x"])
def test_a_cell_that_is_named_like_the_label_starts_no_table(tmp_path, row):
    size = row.split(",")[1]
    rows = f"BP,{size},x\nShell,{size},y\n" * 5
    (path := tmp_path / "d.csv").write_text(f"shop,size,outcome\n{rows}{row}\n{rows}")
    with pytest.raises(UserError, match="one of: shop, size, outcome"):
        load(path)


def test_a_class_that_is_named_class_starts_no_table(tmp_path):
    rows = [f"ticket {n},{'class' if n == 7 else 'ab'[n % 2]}" for n in range(20)]
    (path := tmp_path / "d.csv").write_text("\n".join(["request,intent", *rows]))
    with pytest.raises(UserError, match="one of: request, intent"):
        load(path)


def test_a_legend_is_not_learned_in_the_place_of_the_data(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "d.xlsx") as book:
        data = pd.concat([FRAME] * 4).rename(columns={"label": "outcome"})
        data.to_excel(book, sheet_name="Data", index=False)
        legend = pd.DataFrame({"code": [2, 7, 10], "label": ["low", "fair", "high"]})
        legend.to_excel(book, sheet_name="Codes", index=False)
    with pytest.raises(UserError, match="'Data' has far more rows"):
        load(path)
    assert load(path, label_column="outcome").class_names == ["2", "7", "10"]


def test_a_last_amount_may_equal_the_sum_by_chance(csv):
    rows = "shop,label\n" + "BP,1\nShell,7\n" * 3 + "Esso,24"
    assert "7 samples" in summary(csv(rows, target="regression"))


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_by_name(tmp_path, state):
    with pd.ExcelWriter(path := tmp_path / "d.xlsx") as book:
        FRAME.assign(label=["p", "q"] * 6).to_excel(book, sheet_name="Test", index=False)
        FRAME.to_excel(book, sheet_name="May", index=False)
        book.sheets["Test"].sheet_state = state
    assert load(path).class_names == ["2", "7", "10"]
    assert "of: Test (hidden), May" in summary(load(path))
    assert load(path, sheet="test").class_names == ["p", "q"]
    FRAME[:9].to_csv(tmp_path / "d.csv", index=False)
    assert len(load(tmp_path / "d.csv", test_data=str(path)).test) == 12


def test_an_opendocument_workbook(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell.format, line.split(',')))}</table:table-row>"
        for line in CLEAN.splitlines()
    )
    with zipfile.ZipFile(path := tmp_path / "d.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="May">{rows}</table:table>')
    assert column(load(path), "größe") == pytest.approx([row[0] for row in ROWS], abs=0.01)


def zipped(content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("data.csv", content)
        archive.writestr("__MACOSX/._data.csv", "")
    return packed.getvalue()


def workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["The survey of May"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="May", index=False, startrow=2, startcol=1)
        FRAME.iloc[:9].to_excel(book, sheet_name="June", index=False)


WRITERS = {
    "parquet": FRAME.to_parquet,
    "xlsx": workbook,
    "jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "csv.gz": lambda path: path.write_bytes(gzip.compress(SEMICOLONS.encode("cp1252"))),
    "csv.bz2": lambda path: path.write_bytes(bz2.compress(CLEAN.encode())),
    "csv.xz": lambda path: path.write_bytes(lzma.compress(CLEAN.encode())),
    "zip": lambda path: path.write_bytes(zipped(CLEAN)),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_reads_like_the_csv_and_its_damage_is_named(tmp_path, csv, suffix):
    WRITERS[suffix](path := tmp_path / f"data.{suffix}")
    assert load(path).fingerprint() == csv(CLEAN).fingerprint()
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(UserError, match=f"data.{suffix}"):
        load(path)


def test_a_workbooks_sheets(tmp_path):
    workbook(path := tmp_path / "data.xlsx")
    assert "Read the sheet 'May'" in summary(load(path))
    assert len(column(load(path, sheet="june"), "b")) == 9
    with pytest.warns(UserWarning, match="The test data is the training data"):
        load(path, test_data=str(path))
    with pd.ExcelWriter(path, mode="a") as book:
        FRAME.iloc[:3].to_excel(book, sheet_name="Test", index=False)
    assert len(load(path, sheet="May", test_data=str(path)).test) == 3
    with pytest.raises(UserError, match=r"no sheet named 'July'\. Its sheets: Notes, May, June"):
        load(path, sheet="July")


def test_merged_cells_stand_for_each_of_their_rows(tmp_path):
    FRAME.set_index(["label", "größe"]).sort_index().to_excel(path := tmp_path / "data.xlsx")
    assert values(load(path)) == ROWS


@pytest.mark.parametrize(
    ("limit", "suffix"),
    [
        ("CSV_BYTES", "csv.gz"),
        ("CSV_BYTES", "zip"),
        ("CSV_BYTES", "xlsx"),
        ("CELLS", "parquet"),
        ("CLASSES", "jsonl"),
    ],
)
def test_the_limits(monkeypatch, tmp_path, limit, suffix):
    WRITERS[suffix](path := tmp_path / f"data.{suffix}")
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(UserError, match="the limit is 2"):
        load(path)


@pytest.mark.parametrize(("suffix", "packer"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_the_limit_holds_for_what_a_small_file_unpacks_to(monkeypatch, tmp_path, suffix, packer):
    path = tmp_path / f"data[1].csv.{suffix}"
    path.write_bytes(packer.compress(CLEAN.encode() * 1000))
    monkeypatch.setattr(limits, "CSV_BYTES", 2 * path.stat().st_size)
    with pytest.raises(UserError, match="the limit is"):
        load(path)

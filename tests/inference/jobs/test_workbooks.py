"""Excel workbooks as a job's input."""

import datetime

import openpyxl
import pytest

from batchline.core.errors import BadRequest, TooLarge
from tests.inference.jobs.reading import kept, numbers_of, open_rows, read


def column(name, datatype, **more):
    return {"name": name, "datatype": datatype, "shape": [], **more}


PRICE = [column("price", "FP64")]


@pytest.fixture
def book(tmp_path):
    def write(hidden=(), **sheets):
        workbook = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
        workbook.save(path := tmp_path / "rows.xlsx")
        return path

    return write


def test_a_sheet_as_people_lay_it_out(book):
    day, time = datetime.date(2024, 3, 1), datetime.datetime(2024, 3, 1, 23, 59, 59)
    rows = [
        [None, "Orders; March, 2024"],
        [],
        [None, "Order No", "Count", "code", "price", "paid", "when"],
        [None, 123456789012345, 3, 7, 0.1, True, day],
        [],
        [None, 2, None, " 007, x\n", 1e-7, False, time],
        [None, 3, "#N/A", "a", 1.234, "no", "13/03/2024"],
        [None, 4, 1, "#REF!", 1, True, day],
        [None, 5, "#DIV/0!", "a", 1, True, day],
        [None, 6, 1.2345678901234567e18, "a", 1, True, day],
    ]
    path = book(Orders=rows)
    inputs = [column("count", "INT64", nullable=True), column("code", "STRING"), *PRICE]
    inputs += [column("paid", "BOOL"), column("when", "DATETIME")]
    *good, text, number, long = read(path, inputs)
    assert good == [
        {"count": 3, "code": "7", "price": 0.1, "paid": True, "when": "2024-03-01"},
        {"code": " 007, x\n", "price": 1e-7, "paid": False, "when": "2024-03-01T23:59:59"},
        {"code": "a", "price": 1.234, "paid": False, "when": "2024-03-13"},
    ]
    assert text == "code: the cell holds the error #REF!"
    assert number == "count: expected INT64, got '#DIV/0!'"
    assert "a spreadsheet has rounded" in long
    assert kept(path, inputs)["Order No"][:2] == ["123456789012345", "2"]
    assert numbers_of(opened := open_rows(path, inputs)) == [1, 3, 4, 5, 6, 7]
    assert opened.notes[:2] == [
        "the sheet 'Orders' is read",
        "the table begins on the sheet's row 3",
    ]


def test_a_sheet_is_never_guessed(book):
    sheets = {"May": [["price"], [1]], "June": [["price"], [2]]}
    with pytest.raises(BadRequest, match=r"2 sheets have data: 'May', 'June'; .* `sheet`"):
        read(path := book(**sheets), PRICE)
    assert read(path, PRICE, sheet="june") == [{"price": 2}]
    with pytest.raises(BadRequest, match=r"no sheet is named 'July'; the workbook has .*'June'"):
        read(path, PRICE, sheet="July")
    assert read(book(hidden=["June"], **sheets), PRICE) == [{"price": 1}]


def test_a_sheets_own_numbers_do_not_say_how_to_read_its_texts(book):
    path = book(Rows=[["price"], [2.5], ["1,250"]])
    assert "set the option `decimal`" in read(path, PRICE)[1]
    assert read(path, PRICE, decimal=",") == [{"price": 2.5}, {"price": 1.25}]


def test_a_formula_that_was_never_computed_is_no_missing_value(book):
    path = book(Rows=[["n", "price"], [1, "=A2*2"], ["=A2", 3]])
    first, second = read(path, [column("price", "FP64", nullable=True)])
    assert "price: the cell is empty, and may be a formula that was never computed" in first
    assert second == {"price": 3}


def test_a_row_of_totals_is_not_scored(book):
    rows = [["town", "price"], ["Bern", 1], ["Oslo", 2]]
    assert "seems to hold totals" in read(book(Rows=[*rows, [], ["Total", 3]]), PRICE)[2]
    for others in ([["Total", 3], ["Total", 3]], [["Total, and more", 3]]):
        assert read(book(Rows=[*rows, *others]), PRICE)[-1] == {"price": 3}


def test_results_as_csv_are_marked_as_utf8_for_excel(book):
    assert open_rows(book(Rows=[["price"], [1]]), PRICE).dialect == (",", ".", True)


def test_a_workbook_that_is_too_large_or_damaged_is_refused(book):
    with pytest.raises(TooLarge, match="unpacks to more than 1000 bytes"):
        read(path := book(Rows=[["price"], [1]]), PRICE, unpacked=1000)
    workbook = openpyxl.load_workbook(path)
    workbook["Rows"]["XFD1048576"] = 1
    workbook.save(path)
    with pytest.raises(TooLarge, match="stray cells"):
        read(path, PRICE)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BadRequest, match="cannot read the file as an Excel workbook"):
        read(path, PRICE)

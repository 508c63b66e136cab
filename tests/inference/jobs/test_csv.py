"""Tests how jobs read CSV files as people really save them."""

import csv
import io
import random
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from batchline.core.errors import BadRequest, TooLarge
from tests.inference.jobs.reading import numbers_of, open_rows, read
from tests.support.models import tensor

NAMED = [tensor("code", "STRING"), tensor("count", "INT64"), tensor("price", "FP64")]
NAMED_ROWS = [
    {"code": "007", "count": 9007199254740993, "price": 1.5},
    {"code": "two\nlines", "count": -2, "price": 1234.25},
]
VECTOR = [tensor("x", "FP32", [3])]
VECTOR_ROWS = [{"x": [1.5, 2, 3]}, {"x": [4, 5.25, 6]}]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "rows.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


BODY = '007,9007199254740993,1.5\n"two\nlines",-2,1234.25\n'


@pytest.mark.parametrize(
    "text",
    [
        f"code,count,price\n{BODY}",
        f"\ufeff Code , COUNT,Price\r\n{BODY}".replace("1.5\n", "1.5\r\n"),
        f"code,count,price\r{BODY.strip()}".replace("1.5\n", "1.5\r"),
        f"Prices, all shops\n\ncode\n,,\ncode,count,price\n\n{BODY},,\n  \n\n",
        f"code,count,price,\n{BODY}",
        'code,count,price\n007,9007199254740993,1.5,\n"two\nlines",-2,1234.25,\n',
        'sep=;\ncode;count;price\n007;9007199254740993;1,5\n"two\nlines";-2;1234,25\n',
        'code,count,price\n007,9007199254740993,"1,5"\n"two\nlines",-2,"1234,25"\n',
        'price\tn\tcount\tcode\n 1.5 \ta,b\t9007199254740993\t007\n1234.25\t\t-2.0\t"two\nlines"',
    ],
)
def test_named_columns_read_the_same_however_saved(saved, text):
    assert read(saved(text), NAMED) == NAMED_ROWS


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n1.5,2,3\n4,5.25,6\n",
        "x,y,z\n1.5,2,3\n4,5.25,6\n",
        "1.5,2,3\n4,5.25,6\n",
        "1,5;2;3\n4;5,25;6\n",
        ",0,1,2\n0,1.5,2,3\n1,4,5.25,6\n",
        "id,a,kind,b,c\n7,1.5,rose,2,3\n8,4,iris,5.25,6\n",
        "X_2,x_0,weight,x_1\n3,1.5,9,2\n6,4,9,5.25\n",
        "Report;;\nMade on;2024;\n;;\na;b;c\n1,5;2;3\n4;5,25;6\n",
        "Sizes, 2024\na,b,c\n1.5,2,3\n4,5.25,6\n",
        "a,b,c,kind\n1.5,2,3,y\n4,5.25,6,x\n",
        "plot,a,b,c\n007,1.5,2,3\n120,4,5.25,6\n",
        "a,b,c\n1.5,02,3\n4,5.25,6\n",
        'x\n"[1.5, 2, 3]"\n"[4,5.25,6]"\n',
    ],
)
def test_a_vector_takes_as_many_numeric_columns(saved, text):
    assert read(saved(text), VECTOR) == VECTOR_ROWS


def test_options_choose_a_vectors_columns(saved):
    path = saved("customer,a,b,c\n9,1.5,2,3\n9,4,5.25,6\n")
    assert read(path, VECTOR, keep=("Customer",)) == VECTOR_ROWS
    assert read(path, VECTOR, columns=("c", "b", "a"))[0] == {"x": [3, 2, 1.5]}


def test_kept_codes_do_not_stand_in_for_a_missing_number(saved):
    with pytest.raises(BadRequest, match="missing column: x, or 3 numeric columns"):
        open_rows(saved("plot,a,b\n007,1,2\n008,3,4\n"), VECTOR, keep=("plot",))


@pytest.mark.parametrize("bad", ["1,x,3", "x,x,x", "x", "1,2,3,x"])
def test_a_bad_row_that_names_the_vector_is_not_its_header(saved, bad):
    first, second, third = read(saved(f"a,b,c\n1.5,2,3\n{bad}\n4,5.25,6\n"), VECTOR)
    assert [first, third] == VECTOR_ROWS
    assert isinstance(second, str)


@pytest.mark.parametrize(
    "text",
    [
        "text\nhello\nfine, text\n",
        'Text,,\nid,text,kind\n1,hello,a\n2,"fine, text",b\n',
        'Text\nid,text\n1,hello,\n2,"fine, text",\n',
        ',text\ntext,hello\n1,"fine, text"\n',
    ],
)
def test_neither_a_row_nor_a_title_that_names_the_input_is_the_header(saved, text):
    found = read(saved(text), [tensor("text", "STRING")])
    assert found == [{"text": "hello"}, {"text": "fine, text"}]


def test_a_bad_row_keeps_its_place_and_names_its_cause(saved):
    rows = ["1,2", "1,oops,3", "1,2,3", "1,,3", "1,2,3,4", "1,2,1e99", "nan,2,-inf", "1,2,3", "9"]
    found = read(saved("a,b,c\n4,5,6\n" + "\n\n".join(rows)), VECTOR)
    assert found[1] == "the row has 2 cells; the header has 3"
    assert found[2] == "x: column b: expected FP32, got 'oops'"
    assert found[4] == "x: column b is empty"
    assert found[5] == "the row has 4 cells; the header has 3"
    assert "outside the range of FP32" in found[6]
    assert str(found[7]) == "{'x': [nan, 2.0, -inf]}"
    assert found[3] == found[8] == {"x": [1, 2, 3]}
    assert found[9] == "the row has 1 cells; the header has 3"


def test_rows_stay_in_order_across_blocks(saved):
    lines = [f"{n},{'y' * 100}" if n % 977 else f"{n}" for n in range(1, 9000)]
    lines[4000] = f"4001,{'y' * 600_000}"
    found = read(saved("n,note\n" + "\n".join(lines)), [tensor("n", "INT64")])
    assert [row if n % 977 else None for n, row in enumerate(found, 1)] == [
        {"n": n} if n % 977 else None for n in range(1, 9000)
    ]
    assert all(isinstance(row, str) for row in found[976::977])


def test_an_integer_is_never_rounded_or_wrapped(saved):
    cells = ["18446744073709551615", "18446744073709551616", "1.5", "1.23457E+15", "0x10", "2.0"]
    found = read(saved("n\n" + "\n".join(cells)), [tensor("n", "UINT64")])
    assert (found[0], found[5]) == ({"n": 2**64 - 1}, {"n": 2})
    causes = ["outside the range", "not a whole number", "spreadsheet", "got '0x10'"]
    assert all(cause in row for cause, row in zip(causes, found[1:5], strict=True))


def test_an_empty_cell_takes_the_default(saved):
    inputs = [tensor("on", "BOOL"), tensor("k", "INT32", default=7), tensor("text", "STRING")]
    assert read(saved("on,k,text\nTRUE,,\nno,1,NA\n"), inputs) == [
        {"on": True, "k": 7, "text": ""},
        {"on": False, "k": 1, "text": "NA"},
    ]


@pytest.mark.parametrize("gap", ["", "NA", "NaN", "null", "#N/A", "<NA>"])
def test_a_cell_is_missing_where_pandas_takes_it_so(saved, gap):
    path = saved(f"sex,mass,land\n{gap},3.6,NA\nmale,{gap},\nna,1,US\n")
    inputs = [tensor("sex", "STRING", nullable=True), tensor("mass", "FP64", nullable=True)]
    inputs += [tensor("land", "STRING", nullable=True, not_missing=["NA"])]
    found = pd.DataFrame(read(path, inputs))
    pd.testing.assert_frame_equal(found[["sex", "mass"]], pd.read_csv(path)[["sex", "mass"]])
    assert found["land"].fillna("?").tolist() == ["NA", "?", "US"]


def test_a_vector_may_have_gaps_and_booleans(saved):
    inputs = [tensor("x", "FP32", [3], nullable=True, booleans=True)]
    found = read(saved("a,b,c\n1,,True\nNA,\u22122,FALSE\n"), inputs)
    assert str(found) == "[{'x': [1.0, nan, 1.0]}, {'x': [nan, -2.0, 0.0]}]"
    assert "got 'True'" in read(saved("a,b,c\n1,2,True\n"), VECTOR)[0]


@pytest.mark.parametrize(
    "text",
    [
        'n, town, price\n1, Lima, 2.5\n2, "Rio, RJ", 3\n',
        'n,town,price\n1, Lima, 2.5\n2, "Rio, RJ", 3\n',
        "n | town    | price\n1 | Lima    | 2.5\n2 | Rio, RJ | 3\n",
    ],
)
def test_spaces_that_only_set_cells_apart_are_not_theirs(saved, text):
    found = read(saved(text), [tensor("town", "STRING"), tensor("price")])
    assert found == [{"town": "Lima", "price": 2.5}, {"town": "Rio, RJ", "price": 3}]


def test_a_text_keeps_its_own_spaces_and_quotes(saved):
    texts = ['"Hi" she said', " and so ", '5" nails', '"a" or "b"']
    for text in ("text\n{}", "n,text\n{}"):
        rows = "\n".join(("1," if "," in text else "") + each for each in texts)
        found = read(saved(text.format(rows)), [tensor("text", "STRING")])
        assert [row["text"] for row in found] == texts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_a_csv_writer_writes_is_read_back(saved, quoting):
    draw = random.Random(0)
    texts = ["".join(draw.choices('a ,";\n\r\ufeff\0', k=draw.randrange(6))) for _ in range(3000)]
    rows = [{"a": a, "n": 1, "b": b} for a, b in zip(texts, texts[::-1], strict=True)]
    writer = csv.DictWriter(file := io.StringIO(newline=""), ["a", "n", "b"], quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    inputs = [tensor("a", "STRING"), tensor("n", "INT8"), tensor("b", "STRING")]
    assert read(saved(file.getvalue()), inputs) == rows


def test_a_comma_in_a_text_does_not_push_its_rest_into_an_empty_cell(saved):
    found = read(saved("text,label\nfine,a\nwell, no,\nyes,\n"), [tensor("text", "STRING")])
    assert found == [{"text": "fine"}, "the row has 3 cells; the header has 2", {"text": "yes"}]


def test_empty_rows_keep_their_numbers_and_are_counted(saved):
    rows = open_rows(saved("a,b,c\n1,2,3\n,,\n\n4,5,6\n7,8\n\n"), VECTOR)
    assert numbers_of(rows) == [1, 4, 5]
    assert "empty rows that are skipped, and keep their numbers: 2" in rows.notes


@pytest.mark.parametrize("first", ["5.1,,", "0,,", "5.1", "5.1,NA,NA", "NA,NA,NA", "5.1,oops,"])
def test_a_bad_first_row_of_a_file_with_no_header_is_an_error(saved, first):
    bad, *rest = read(saved(f"Sizes\n{first}\n1.5,2,3\n4,5.25,6\n"), VECTOR)
    assert isinstance(bad, str)
    assert rest == VECTOR_ROWS


@pytest.mark.parametrize("columns", [(), ("*",)])
@pytest.mark.parametrize("failed", ["#DIV/0!", "#NAME?", "#WERT!", "#NV", "#N/D", "Err:502"])
def test_a_first_row_of_failed_formulas_is_an_error_and_not_a_header(saved, failed, columns):
    path = saved(f"{failed},{failed},{failed}\n1.5,2,3\n4,5.25,6\n")
    bad, *rest = read(path, VECTOR, columns=columns)
    assert failed in bad
    assert rest == VECTOR_ROWS


def test_names_that_begin_with_a_hash_are_a_header(saved):
    assert read(saved("#1,#2,#3\n1.5,2,3\n4,5.25,6\n"), VECTOR, columns=("*",)) == VECTOR_ROWS


def test_a_wide_file_takes_little_memory_or_is_refused(saved):
    def wide(width):
        return saved(",".join(f"f{n}" for n in range(width)) + "\n" + "1," * (width - 1) + "2\n")

    with pytest.raises(TooLarge, match="more than 65536 columns"):
        open_rows(wide(100_000), [tensor("f0")])
    before = pa.default_memory_pool().max_memory()
    assert read(wide(60_000), [tensor("f59999")]) == [{"f59999": 2}]
    assert pa.default_memory_pool().max_memory() < max(before + 1, 2**28)
    with (path := wide(60_000)).open("a") as file:
        file.write(("1," * 59_999 + "2\n") * 20 + "1\n" * 10_000)
    with pytest.raises(BadRequest, match="too many rows are as short"):
        open_rows(path, [tensor("f0"), tensor("f1")])


def test_a_wide_vector_is_read_in_as_few_searches_as_a_narrow_one(saved):
    def searches(width):
        path = saved("1.25," * (width - 1) + "2.5\n")
        with patch.object(pc, "match_substring_regex", wraps=pc.match_substring_regex) as search:
            assert read(path, [tensor("x", shape=[width])]) == [{"x": [1.25] * (width - 1) + [2.5]}]
        return search.call_count

    assert searches(1000) == searches(4) > 0


@pytest.mark.parametrize("cell", ["12", '"a"', '"a"b'])
def test_a_late_row_with_more_cells_than_the_limit_is_refused(saved, cell):
    path = saved("x,y\n" + "1,2\n" * 300 + f"{cell}," * 70_000 + "\n")
    with pytest.raises(TooLarge, match="line 302: the row has more than 65536 cells"):
        open_rows(path, [tensor("x")])


@pytest.mark.parametrize("before", [0, 300])
@pytest.mark.parametrize("cell", ["{}", '"{}"'])
def test_a_row_over_the_limit_is_refused(saved, before, cell):
    long = cell.format(("y" * 2**20 + "\n" * ('"' in cell)) * 17)
    path = saved("n,text\n" + "1,a\n" * before + f"2,{long}\n3,b\n")
    with pytest.raises(TooLarge, match=f"line {before + 2}: the row is longer than 16777216"):
        open_rows(path, [tensor("text", "STRING")])


def test_a_lone_column_takes_whole_lines(saved):
    path = saved('text\nwell, hello\n""\n\n \nbye; now\n')
    texts = [row["text"] for row in read(path, [tensor("text", "STRING")])]
    assert texts == ["well, hello", "", "bye; now"]


@pytest.mark.parametrize(
    "text",
    [
        'a,b\n"1,234.5","1,250"\n',
        'a,b\n1234.5,"1,250"\n',
        "a;b\n1.234,5;1.250\n",
        "a;b\n1 234,5;1\u00a0250\n",
        "a;b\n1\u202f234,50;1.250,0\n",
        "a;b\n1'234.5;1'250\n",
    ],
)
def test_digits_may_be_grouped_where_the_file_leaves_no_doubt(saved, text):
    assert read(saved(text), [tensor("a"), tensor("b", "INT32")]) == [{"a": 1234.5, "b": 1250}]


def test_groups_that_are_not_thousands_fail_their_row(saved):
    cells = ['"12,34,567.5"', '"1,234,567"', "\u22121.5", '"1,23.5"', '"0,123.5"', "1 2", "1.2.3"]
    found = read(saved("a,b\n" + "".join(f"{cell},1\n" for cell in cells)), [tensor("a", "FP64")])
    assert found[:3] == [{"a": 1234567.5}, {"a": 1234567}, {"a": -1.5}]
    assert all("expected FP64" in row for row in found[3:])


def test_a_thousands_separator_is_never_taken_for_a_decimal_mark(saved):
    inputs = [tensor("a"), tensor("b")]
    found = read(saved("a;b\n1.250;2\n0,5;1,250\n0,25;0.5\n"), inputs)
    assert "may have a decimal mark or a thousands separator" in found[0]
    assert found[1] == {"a": 0.5, "b": 1.25}
    assert "the decimal mark is ','" in found[2]
    unclear = saved('a,b\n1,2\n"1,250",2\n')
    with pytest.raises(BadRequest, match="row 2, column a: 1,250 may have a decimal mark"):
        open_rows(unclear, inputs)
    assert read(unclear, inputs, decimal=",")[1] == {"a": 1.25, "b": 2}


@pytest.mark.parametrize(
    ("inputs", "text", "cause"),
    [
        (NAMED, "code,count\na,1\n", "missing column: price; the file has code, count"),
        (NAMED, "code,count,Price,PRICE\na,1,2,3\n", "2 columns are named"),
        (NAMED, "code,count,price\n", "no rows"),
        (NAMED, "", "no rows"),
        (NAMED, "code,count,price\né,1,2\n".encode("latin-1"), "save it as UTF-8"),
        (NAMED, "code,count,price\na,1,2\n".encode("utf-16"), "save it as UTF-8"),
        (NAMED, 'count,price,code\n1,2,a\n1,2,"open\n3,4,b\n', "line 3: a quote is not closed"),
        (NAMED, 'code,count,price\n"open,1,2\n"b",3,4\nc,5,6\n', "line 2: a quote is not closed"),
        (VECTOR, "a,b,kind\n1,2,rose\n", "3 numeric columns.*2 are numeric"),
        (VECTOR, "a,b,c,d\n1,2,3,4\n", "4 are numeric; choose them"),
        (VECTOR, "0,1,2\n3,4,5\n", "may be a header or a row"),
        (VECTOR, "2,0,1\n3.5,4.5,5.5\n", "may be a header or a row"),
    ],
)
def test_a_file_that_cannot_be_right_stops_before_its_first_row(saved, inputs, text, cause):
    with pytest.raises(BadRequest, match=cause):
        open_rows(saved(text), inputs)


@pytest.mark.parametrize(
    ("delimiter", "usual", "stray"),
    [(";", "1.459", "2,5"), ("\t", "1.459", "2,5"), ("\t", "1,459", "2.5")],
)
@pytest.mark.parametrize("count", [5, 60_000])
def test_a_stray_mark_does_not_make_thousands_of_the_rest(saved, delimiter, usual, stray, count):
    cells = [usual] * count + [stray]
    path = saved("price,n\n".replace(",", delimiter) + "".join(f"{c}{delimiter}1\n" for c in cells))
    first = next(open_rows(path, [tensor("price", "FP64")]).chunks).items.rows()[0]
    assert "or a thousands separator; set the option `decimal`" in str(first)


@pytest.mark.parametrize("text", ["a;b\n1,250;0.5\n", 'a,b\n1.250,"0,5"\n'])
def test_a_mark_that_does_not_go_with_the_delimiter_leaves_a_doubt(saved, text):
    assert "thousands separator" in read(saved(text), [tensor("a"), tensor("b")])[0]


def test_one_number_with_both_marks_leaves_no_doubt(saved):
    path = saved("a;b\n" + "1.250;1\n" * 9 + "1.250,5;1\n")
    assert read(path, [tensor("a")]) == [{"a": 1250}] * 9 + [{"a": 1250.5}]


@pytest.mark.parametrize("above", ["0,1,2", "1,2,3"])
def test_numbers_above_the_elements_names_are_a_title(saved, above):
    path = saved(f"{above}\nhigh,long,wide\n3,1.5,2\n6,4,5.25\n")
    assert read(path, [tensor("x", "FP32", [3], columns=["long", "wide", "high"])]) == VECTOR_ROWS


def test_a_row_that_has_the_numbers_that_name_the_elements_is_a_row(saved):
    inputs = [tensor("x", "FP32", [3], columns=["0", "1", "2"])]
    assert read(saved("7,8,9\n2,0,1\n"), inputs) == [{"x": [7, 8, 9]}, {"x": [2, 0, 1]}]


def test_a_frame_of_whole_numbers_is_read_however_often_its_index_was_saved(saved):
    frame = pd.DataFrame([[7, 8, 9], [4, 5, 6]])
    for _ in range(3):
        path = saved(frame.to_csv())
        assert read(path, VECTOR) == [{"x": [7, 8, 9]}, {"x": [4, 5, 6]}]
        frame = pd.read_csv(path)


def test_no_break_spaces_may_set_cells_apart(saved):
    path = saved('n,_town\n1,_Lima_\n2,_"Rio, RJ"\n"3",_Quito_\n'.replace("_", "\u00a0"))
    found = read(path, [tensor("town", "STRING")])
    assert [row["town"] for row in found] == ["Lima", "Rio, RJ", "Quito"]


def test_a_ragged_row_is_not_compared_with_a_header_that_is_not_there(saved):
    found = read(saved("1.5,2,3\n4,5.25,6\n7,8\n"), VECTOR)
    assert found == [*VECTOR_ROWS, "the row has 2 cells; the table has 3 columns"]

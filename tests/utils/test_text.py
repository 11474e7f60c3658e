import pytest

from apl_gym.errors import InputError
from apl_gym.utils.text import DecodedText, read_table, read_text, reading


def has_price(table):
    return "price" in table.header


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "windows-1252"])
def test_text_is_decoded_with_its_line_ends(tmp_path, encoding):
    (path := tmp_path / "a.txt").write_bytes("£5\r\ncrème\rend".encode(encoding))
    text = read_text(path)
    assert (text.lines, text.text) == (["£5\r\n", "crème\r", "end"], "£5\r\ncrème\rend")
    assert text.is_unicode == encoding.startswith("utf")


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_is_found_below_its_titles_and_rows_know_their_lines(tmp_path, delimiter):
    (path := tmp_path / "a.csv").write_text('Prices\n\nitem, price \n"two\nlines",1\n\nb ,2\n'.replace(",", delimiter))
    table = read_table(path, has_price)
    assert (table.delimiter, table.header) == (delimiter, ["item", "price"])
    assert [(row.line, row.cells[1:]) for row in table.body()] == [(4, ["1"]), (6, []), (7, ["2"])]
    assert list(table.rows()) == [(3, table.header), *table.body()]


@pytest.mark.parametrize(("line", "delimiter"), [("a,b;c;d", ";"), ("a,b;c", ","), ("a", ",")])
def test_the_first_best_score_wins(line, delimiter):
    assert read_table(DecodedText([line]), lambda table: len(table.header), has_header=False).delimiter == delimiter


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", None, r"Cannot read .*a\.csv: No such"),
        ("a.csv", "", r"Cannot use the price list .*a\.csv\. It needs prices\. It is empty\."),
        ("a.csv", "\nitem,cost\n", "It needs prices. It starts with 'item,cost'"),
        ("a.csv", "x" * 200_001, "larger than 200,000 bytes"),
        ("a.csv", 'price\n1\n"' + "x\n" * 70_000, "Line 3 cannot be read.*quotation mark"),
        ("a.XLSX", "price", "Save a spreadsheet as CSV"),
    ],
    ids=["absent", "empty", "no header", "too large", "open quote", "spreadsheet"],
)
def test_a_fault_names_the_file_and_the_cause(tmp_path, name, content, message):
    path = tmp_path / name
    if content is not None:
        path.write_text(content)
    with pytest.raises(InputError, match=message), reading(path, "price list"):
        list(read_table(path, has_price, refusal="It needs prices.", max_bytes=200_000).body())

"""Reading results.csv."""

import csv
import io
from pathlib import Path

import pytest
from commands import apl, made_up_results

from apl_bench.analysis.comparison import group_results
from apl_bench.results.csv_io import csv_bytes, read_results
from apl_gym.errors import InputError

pytestmark = pytest.mark.usefixtures("folder")
RELEASED = Path(__file__).with_name("released")


def test_cautions_come_back_as_they_were_written():
    results = made_up_results({"a": [0.5]}, cautions=('=1+1; "é", x', "Another."))
    Path("some.csv").write_bytes(csv_bytes(results, header=True))
    assert read_results(Path("some.csv")) == results


def test_results_that_a_spreadsheet_saved_read_the_same():
    rows = list(csv.reader(io.StringIO((RELEASED / "results.csv").read_text())))
    cells = [[cell.upper() if cell in ("True", "False") else cell.replace(".", ",") for cell in row] for row in rows]
    with Path("saved.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["My results"], *cells, [""] * 19])
    assert read_results(Path("saved.csv")) == read_results(RELEASED / "results.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "needs the columns"),
        ("{header}\na,x,0,0,0,61.5\n", "line 2 .* not a share"),
        ("{header}\na,x,0,0,0,\n", "accuracy is empty"),
        ("{header}\na,x,0,0,0,0,5\n", "7 cells"),
        ("{header}\na,x,one,0,0,0.5\n", "seed is 'one'"),
        ("{header}\na,x,0,0,3.5,0.5\n", "labels is '3.5'"),
        ("{header},format_version\na,x,0,0,0,0.5,3\n", "format version 3"),
        ("{header}\na,x,0,0,0,0.5\na,x,0,0,0,0.6\n", "two results for x on a"),
    ],
)
def test_a_wrong_results_file_is_explained(content, message):
    Path("wrong.csv").write_text(content.format(header="data,agent,seed,round,labels,accuracy"))
    with pytest.raises(InputError, match=message):
        group_results(read_results(Path("wrong.csv")))


def test_a_folder_without_results_is_explained():
    assert "There is no results.csv in nowhere" in apl("report", "nowhere", fails=True)

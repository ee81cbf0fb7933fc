"""Tables as HTML."""

import re
from html import unescape

import numpy as np
import pandas as pd
import pytest

from stkit.pl import page


def cells(item):
    rows = re.findall("<tr.*?</tr>", page.to_html(item), re.S)
    found = [re.findall("<t[hd]>(.*?)</t[hd]>", row, re.S) for row in rows]
    return [[unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in found]


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (pd.DataFrame({"n": [5]}), [["n"], ["5"]]),
        (pd.DataFrame({"n": [5]}, index=["<b>L1"]), [["", "n"], ["<b>L1", "5"]]),
        (pd.DataFrame({"n": [5]}, index=[7]), [["", "n"], ["7", "5"]]),
        (pd.DataFrame({"n": [5]}, index=pd.Index([0], name="n")), [["n", "n"], ["0", "5"]]),
        (pd.Series([5], pd.MultiIndex.from_tuples([("a", "b")]), name="n"), [["", "", "n"], ["a", "b", "5"]]),
        (pd.DataFrame({("n", "max"): [5]}), [["n max"], ["5"]]),
        (pd.DataFrame({"n": []}), [["n"]]),
        (
            pd.DataFrame({"n": [np.nan, np.inf], "g": [None, "x" * 200]}),
            [["n", "g"], ["–", "–"], ["inf", "x" * 200]],
        ),
    ],
)
def test_a_table_shows_its_row_names_and_every_value(item, expected):
    assert cells(item) == expected

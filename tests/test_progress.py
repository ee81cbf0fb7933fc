"""Long calls draw a bar wherever a person is watching."""

import io
import sys

import pytest

import stkit
from tests import cases


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_long_verbs_show_progress_but_not_in_a_log(place, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Terminal() if place == "terminal" else io.StringIO())
    monkeypatch.delitem(sys.modules, "ipykernel.zmqshell", raising=False)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel.zmqshell", sys)
    adata = cases.joined(cases.simulated())
    for verb in (stkit.tl.align, stkit.tl.embed, stkit.tl.domains):
        verb(adata)
    shown = [title in stream.getvalue() for title in ("Aligning", "Embedding", "Clustering")]
    assert shown == [place != "log"] * 3

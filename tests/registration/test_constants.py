"""Registration's numbers stand in one file, each with its source."""

import ast
import re
from pathlib import Path

from stkit.registration import constants

HOME = Path(constants.__file__)
CODE = [path.read_text() for path in HOME.parent.glob("*.py") if path != HOME]


def test_each_constant_is_used_and_names_its_source():
    for name, comment in re.findall(r"^([A-Z_]+) = [^#\n]*(.*)", HOME.read_text(), re.MULTILINE):
        assert re.match(
            "# (fitted|measured|judgement|budget|geometry|convention|definition|numerical): ", comment
        )
        assert any(re.search(rf"const\.{name}\b", code) for code in CODE), name


def test_other_files_hold_only_small_whole_numbers_and_guards_against_zero():
    nodes = [node for code in CODE for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]
    numbers = {node.value for node in nodes if type(node.value) in (int, float)}
    assert {number for number in numbers if number >= 1e-3} <= {1, 2, 3, 4, 5}

"""Imports run one way, and the docs name what exists."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import stkit

ROOT = Path(__file__).parents[1]
LEVELS = [
    {"_core", "errors", "keys", "_shipped"},
    {"registration", "transport", "embedding", "domains", "metrics"},
    {"pp", "io", "_access"},
    {"pl", "tl", "datasets"},
    {"pipeline", "report", "serve"},
    {"cli", "__main__"},
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    for path in (ROOT / "stkit").rglob("*.py"):
        own = level.get(path.relative_to(ROOT / "stkit").parts[0].removesuffix(".py"), 0)
        for name in imported(path):
            package, part, *_ = [*name.split("."), ""]
            assert package != "stkit" or level.get(part, 0) <= own, f"{path} imports {name}"
            assert package != "anndata" or own > 1, f"{path} imports {name}"


def test_the_api_page_lists_every_verb():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    for part in (stkit.tl, stkit.pp, stkit.metrics, stkit.datasets, stkit.pipeline):
        assert set(part.__all__) <= listed
        assert all(getattr(part, name) is not None for name in part.__all__)


@pytest.mark.slow
def test_the_reference_is_what_the_docstrings_give():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), "Run scripts/reference.py"


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"

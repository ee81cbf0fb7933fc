"""Write docs/reference.md from the docstrings: python scripts/reference.py"""

import inspect
import re
from pathlib import Path

import stkit

PAGE = Path(__file__).parents[1] / "docs/reference.md"
PARTS = ("io", "pp", "tl", "pl", "metrics", "datasets", "pipeline", "report", "serve")


def entry(name: str, item: object) -> str:
    """A heading, the call without annotations, and the docstring, whose sections are kept as they are laid out."""
    parameters = inspect.signature(item).parameters.values()
    call = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    call = re.sub(r"Options\(.*\)(?=, \*)", "Options()", str(call))
    text, *sections = re.split(r"\n\n(?=\w+\n-+\n|>>>)", inspect.getdoc(item), maxsplit=1)
    details = "".join(f"\n\n```text\n{section}\n```" for section in sections)
    return f"### `{name}`\n\n```python\n{name}{call}\n```\n\n{text}{details}"


def reference() -> str:
    blocks = [
        "# API reference",
        "Made from the docstrings by `scripts/reference.py`. [API](api.md) has the overview.",
    ]
    for part in PARTS:
        module = getattr(stkit, part)
        items = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        blocks.append(f"## `stkit.{part}`")
        blocks += [entry(f"{part}.{name}", item) for name, item in items.items() if callable(item)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")

"""Find a report's template, and check values for its parameters cell."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stkit import _access
from stkit._shipped import TEMPLATES
from stkit.errors import InputError


def templates() -> dict[str, Path]:
    """The templates that ship with stkit, by name. Copy one to make your own."""
    return {path.stem: path for path in sorted(TEMPLATES.glob("*.ipynb"))}


def find_template(template: str | Path) -> Path:
    """The notebook that a name or path stands for."""
    if Path(template).suffix != ".ipynb":
        return _access.lookup(templates(), str(template), "The list of report templates")
    if not Path(template).is_file():
        raise InputError(
            f"There is no template {template}. Give a notebook, or one of: {', '.join(templates())}."
        )
    return Path(template)


def read_template(template: Path) -> Any:
    """A template as a notebook."""
    import nbformat

    try:
        return nbformat.read(template, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InputError(
            f"Cannot read the template {template} as a notebook. Copy a shipped one and edit that."
        ) from error


def check_parameters(template: Path, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters as plain values that papermill passes intact. A name that the template lacks is an error."""
    if not parameters and template.parent == TEMPLATES:
        return {}  # so that an ordinary run starts without importing papermill
    from papermill.translators import PythonTranslator

    cells = [cell for cell in read_template(template).cells if "parameters" in cell.metadata.get("tags", ())]
    defaults = {found.name: found.default for cell in cells for found in PythonTranslator.inspect(cell)}
    values = json.loads(json.dumps(dict(parameters), default=_plain))
    for name, value in values.items():
        default = _access.lookup(defaults, name, f"The template {template.name}")
        if isinstance(value, str) and not default.startswith(("'", '"')):
            with suppress(ValueError, SyntaxError):
                values[name] = ast.literal_eval(value)
    return values


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

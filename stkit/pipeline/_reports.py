"""The reports in a run's folder, kept in step with its results."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stkit import io, report
from stkit.errors import InputError
from stkit.io._store import file_hash
from stkit.pipeline._cache import fingerprint
from stkit.pipeline._options import Options
from stkit.pipeline._workspace import Workspace
from stkit.report import Kernel

logger = logging.getLogger(__name__)

MAIN = ("report.ipynb", "report.html")


def rebuild_report(
    folder: str | Path,
    *,
    template: str | Path = "dataset",
    parameters: Mapping[str, Any] | None = None,
    kernel: Kernel | None = None,
) -> Path:
    """`report.build` in a run's folder, under its lock and without replacing anyone else's files.

    Later runs there make the report again with these `parameters`, if its template is a shipped one.
    """
    folder, path = io.results_file(folder).parent, report.find_template(template)
    name = "report" if template == "dataset" else f"report_{path.stem}"
    values = report.check_parameters(path, parameters or {})
    recipe = {"template": template, "parameters": values} if template in report.templates() else None
    with Workspace.open(folder) as workspace:
        return _write(workspace, name, template, values, kernel=kernel, recipe=recipe)


def check(options: Options) -> None:
    """Refuse a wrong template or parameter before any work."""
    if options.template is not None:
        report.check_parameters(report.find_template(options.template), options.parameters)


def edits_hash(folder: Path) -> str:
    """A key for the edits that people have made in `folder`."""
    return file_hash(path) if (path := folder / io.Edits.FILE).is_file() else ""


def write_all(workspace: Workspace, options: Options, kernel: Kernel | None) -> None:
    """The run's own report, and those that `rebuild_report` has made in the folder."""
    if options.template is None:
        return
    recipes = {
        Path(file).stem: entry["recipe"]
        for file, entry in workspace.ledger.items()
        if entry.get("recipe", {}).get("template") in report.templates()
    }
    earlier = recipes.pop("report", {})
    remembered = earlier["parameters"] if earlier.get("template") == options.template else {}

    def remake(name: str, template: str | Path, parameters: Mapping[str, Any], kernel: Kernel | None) -> bool:
        try:
            _write(workspace, name, template, parameters, unless_current=True, kernel=kernel)
        except InputError as error:  # its parameters may name genes that the new inputs lack
            logger.warning("%s.html was not made again with its earlier parameters. %s", name, error)
            return False
        return True

    if not remembered:
        _write(workspace, "report", options.template, options.parameters, unless_current=True, kernel=kernel)
    elif not remake("report", options.template, remembered | dict(options.parameters), kernel):
        _write(workspace, "report", options.template, options.parameters)
    for name, recipe in recipes.items():
        remake(name, **recipe, kernel=None)


def _write(
    workspace: Workspace,
    name: str,
    template: str | Path,
    parameters: Mapping[str, Any],
    *,
    unless_current: bool = False,
    kernel: Kernel | None = None,
    **notes: Any,
) -> Path:
    folder, files = workspace.folder, (f"{name}.ipynb", f"{name}.html")
    results = workspace.ledger.get("results.h5ad", {}).get("key"), edits_hash(folder)
    key = fingerprint(results, file_hash(report.find_template(template)), dict(parameters))
    if not (unless_current and workspace.is_current(key, *files)):
        logger.info("Writing %s", files[1])
        with workspace.writing(key, *files, **notes):
            report.build(folder, template=template, parameters=parameters, name=name, kernel=kernel)
    return folder / files[1]


def set_strays_aside(workspace: Workspace) -> None:
    """Rename the reports that `report.build` made here, which the ledger does not know."""
    for notebook in workspace.folder.glob("report_*.ipynb"):
        try:
            template = json.loads(notebook.read_bytes())["metadata"]["papermill"]["input_path"]
        except (ValueError, LookupError, TypeError):
            continue
        if notebook.name == f"report_{template}" and "hash" not in workspace.ledger.get(notebook.name, {}):
            for path in filter(Path.exists, (notebook, notebook.with_suffix(".html"))):
                workspace.set_aside(path.name)

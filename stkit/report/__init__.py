"""Reports: a notebook template, run by papermill on saved results, as one HTML file that opens offline."""

import ast
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import nbformat
import numpy as np
import pandas as pd
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient.exceptions import DeadKernelError
from nbconvert import HTMLExporter
from papermill.translators import PythonTranslator

from stkit import _access, io
from stkit._shipped import TEMPLATES
from stkit.errors import InputError

_LONGEST_SOCKET_FOLDER = 80


def templates() -> dict[str, Path]:
    """The templates that ship with stkit, by name. Copy one to make your own."""
    return {path.stem: path for path in sorted(TEMPLATES.glob("*.ipynb"))}


def build(
    folder: str | Path,
    *,
    template: str | Path = "dataset",
    parameters: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Path:
    """Make a report from a run's saved results, without computing them again.

    Parameters
    ----------
    template
        The name of one of `templates()`, or the path of a notebook. It runs inside `folder`.
    parameters
        Values for the template's parameters cell. Text is read as a literal where the default is not text.
    name
        The stem of both files: "report" for the dataset template, else "report_" and the template's.

    Returns
    -------
    The HTML file. The executed notebook is beside it. If the template fails, neither is touched.
    """
    folder, path = Path(folder), find_template(template)
    io.results_file(folder)
    notebook = _execute(path, check_parameters(path, parameters or {}), folder)
    for cell in notebook.cells:  # warnings and progress bars quote paths of this machine
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.papermill.update(input_path=path.name)
    name = name or ("report" if template == "dataset" else f"report_{path.stem}")
    with io.atomic(folder / f"{name}.html") as page, io.atomic(folder / f"{name}.ipynb") as executed:
        page.write_text(_export(notebook), encoding="utf-8")
        executed.write_text(nbformat.writes(notebook), encoding="utf-8")
    return folder / f"{name}.html"


def find_template(template: str | Path) -> Path:
    """The notebook that a name or path stands for."""
    if Path(template).suffix != ".ipynb":
        return _access.lookup(templates(), str(template), "The list of report templates")
    if not Path(template).is_file():
        raise InputError(
            f"There is no template {template}. Give a notebook, or one of: {', '.join(templates())}."
        )
    return Path(template)


def check_parameters(template: Path, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters as plain values that papermill passes intact. A name that the template lacks is an error."""
    cells = [cell for cell in _read(template).cells if "parameters" in cell.metadata.get("tags", ())]
    defaults = {found.name: found.default for cell in cells for found in PythonTranslator.inspect(cell)}
    values = json.loads(
        json.dumps(
            dict(parameters),
            default=lambda v: v.tolist() if isinstance(v, np.generic | np.ndarray) else str(v),
        )
    )
    for name, value in values.items():
        default = _access.lookup(defaults, name, f"The template {template.name}")
        if isinstance(value, str) and not default.startswith(("'", '"')):
            with suppress(ValueError, SyntaxError):
                values[name] = ast.literal_eval(value)
    return values


def _read(template: Path) -> nbformat.NotebookNode:
    try:
        return nbformat.read(template, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InputError(
            f"Cannot read the template {template} as a notebook. Copy a shipped one and edit that."
        ) from error


def _execute(template: Path, parameters: dict[str, Any], folder: Path) -> nbformat.NotebookNode:
    with TemporaryDirectory(prefix="stkit-") as private:
        sockets = os.name == "posix" and len(private) < _LONGEST_SOCKET_FOLDER

        class OwnKernel(AsyncKernelManager):
            """This interpreter, whatever kernels are registered, reached through private files."""

            def __init__(self, **options: Any) -> None:
                route = {"transport": "ipc", "ip": f"{private}/kernel"} if sockets else {}
                super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **route, **options)

        try:
            return papermill.execute_notebook(
                _read(template),
                None,
                parameters,
                kernel_name="python3",
                language="python",
                progress_bar=False,
                request_save_on_cell_execute=False,
                kernel_manager_class=OwnKernel,
                resources={
                    "metadata": {"path": str(folder)}
                },  # papermill's own `cwd` would move this process
                shutdown_kernel="immediate",
            )
        except papermill.PapermillExecutionError as error:
            cause = f"code cell {error.exec_count} raised {error.ename}: {error.evalue}"
        except DeadKernelError:
            cause = "its kernel died, perhaps for lack of memory"
    raise InputError(
        f"The report template {template.name} failed: {cause.rstrip('.')}. The results in {folder} are kept. "
        "Mend the cause and run `stkit report` on that folder."
    )


def _export(notebook: nbformat.NotebookNode) -> str:
    exporter = HTMLExporter(
        template_name="basic",
        template_file=str(TEMPLATES / "page.html.j2"),
        exclude_input=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    return exporter.from_notebook_node(notebook)[0]


def index(out: str | Path, datasets: Mapping[str, Path | str]) -> Path:
    """Write `index.html` for a cohort: each dataset's outcome, a link to its report, and scores across them.

    Parameters
    ----------
    datasets
        For each name, its folder as a `Path`, or as a `str` the error that stopped it.
    """
    from stkit.pl import explain, page, read_scores

    out, rows = Path(out), []
    for name, folder in datasets.items():
        if isinstance(folder, str):
            rows.append((name, "failed", folder))
        elif (folder / "report.html").is_file():
            target = quote(Path(os.path.relpath(folder / "report.html", out)).as_posix())
            rows.append((name, "finished", page.Html(f'<a href="./{target}">Open the report</a>')))
        else:
            rows.append((name, "finished", "It has no report."))
    outcomes = pd.DataFrame(rows, columns=["dataset", "outcome", "details"])
    items = [page.text("Cohort", "dataset", "h1"), page.tiles(outcomes["outcome"].value_counts().to_dict())]
    items += [page.text("Datasets", "name", "h2"), page.table(outcomes, most=len(outcomes))]
    scores = read_scores({name: folder for name, folder in datasets.items() if not isinstance(folder, str)})
    for step, own in scores.groupby("step", sort=False):
        means = own.pivot_table("value", ["dataset", "method"], "metric", sort=False).reset_index()
        means = means.drop(columns="method") if set(means["method"]) == {"stkit"} else means
        items += [
            page.text(str(step).replace("center", "centre").title(), "name", "h2"),
            page.table(means, name=f"scores_{step}"),
        ]
        items.append(page.text(f"Means over each dataset's slices or pairs. {explain(means.columns)}"))
    output = nbformat.v4.new_output(
        "display_data", {"text/html": f"<style>{page.CSS}</style>{''.join(items)}"}
    )
    with io.atomic(out / "index.html") as temporary:
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])])
        temporary.write_text(_export(notebook), encoding="utf-8")
    return out / "index.html"

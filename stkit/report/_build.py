"""Find a template, run it with papermill, and export it as one page."""

import ast
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import nbformat

from stkit import _access, io
from stkit._shipped import TEMPLATES
from stkit.errors import InputError
from stkit.report._kernel import Kernel


def templates() -> dict[str, Path]:
    """The templates that ship with stkit, by name. Copy one to make your own."""
    return {path.stem: path for path in sorted(TEMPLATES.glob("*.ipynb"))}


def build(
    folder: str | Path,
    *,
    template: str | Path = "dataset",
    parameters: Mapping[str, Any] | None = None,
    name: str | None = None,
    kernel: Kernel | None = None,
) -> Path:
    """Run a template on the results in `folder`, and return the HTML file. If it fails, no file is touched.

    `template` is one of `templates()` or a notebook's path, and `parameters` are for its parameters cell. `name` is
    the stem of the page and of the executed notebook. `kernel` is a `Kernel` that was started early.
    """
    folder, path = io.results_file(folder).parent, find_template(template)
    starting = nullcontext(kernel) if kernel else Kernel(warm_up=path.parent == TEMPLATES)
    with starting as running, ThreadPoolExecutor(1) as thread:
        import papermill  # noqa: F401  # here, so that two threads do not import the same packages

        exporter = thread.submit(page_exporter)  # while the kernel draws
        notebook = _execute(path, check_parameters(path, parameters or {}), folder, running)
    for cell in notebook.cells:  # warnings and progress bars quote paths of this machine
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.papermill.update(input_path=path.name)
    name = name or ("report" if template == "dataset" else f"report_{path.stem}")
    with io.atomic(folder / f"{name}.html") as page, io.atomic(folder / f"{name}.ipynb") as executed:
        page.write_text(exporter.result().from_notebook_node(notebook)[0], encoding="utf-8")
        executed.write_text(nbformat.writes(notebook), encoding="utf-8")
    return folder / f"{name}.html"


def find_template(template: str | Path) -> Path:
    """The notebook that a name or path stands for."""
    if Path(template).suffix != ".ipynb":
        return _access.lookup(templates(), str(template), "The list of report templates")
    if not Path(template).is_file():
        raise InputError(f"There is no template {template}. Give a notebook, or one of {list(templates())}.")
    return Path(template)


def check_parameters(template: Path, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters as plain values that papermill passes intact. A name that the template lacks is an error."""
    if not parameters and template.parent == TEMPLATES:
        return {}  # so that an ordinary run starts without importing papermill
    from papermill.translators import PythonTranslator

    cells = [cell for cell in _read(template).cells if "parameters" in cell.metadata.get("tags", ())]
    defaults = {found.name: found.default for cell in cells for found in PythonTranslator.inspect(cell)}
    plain = json.dumps(dict(parameters), default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    for name, value in (values := json.loads(plain)).items():
        default = _access.lookup(defaults, name, f"The template {template.name}")
        if isinstance(value, str) and not default.startswith(("'", '"')):
            with suppress(ValueError, SyntaxError):
                values[name] = ast.literal_eval(value)
    return values


def _read(template: Path) -> Any:
    try:
        return nbformat.read(template, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InputError(f"Cannot read the template {template}. Copy a shipped one and edit that.") from error


def _execute(template: Path, parameters: dict[str, Any], folder: Path, kernel: Kernel) -> Any:
    import papermill

    kernel.folder = folder
    replies = []  # papermill reads errors from a cell's outputs, and a failed magic has none
    try:
        return papermill.execute_notebook(
            _read(template),
            None,
            parameters,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            start_timeout=600,
            km=kernel,
            on_cell_error=lambda execute_reply, **_: replies.append(execute_reply["content"]),
        )
    except papermill.PapermillExecutionError as error:
        reply = replies[-1] if replies else vars(error)
        cause = f"code cell {error.exec_count} raised {reply['ename']}: {reply['evalue']}"
    except RuntimeError:
        if kernel.is_alive():
            raise
        cause = "its kernel died, perhaps for lack of memory"
    raise InputError(
        f"The report template {template.name} failed: {cause.rstrip('.')}. The results in {folder} are kept. "
        "Mend the cause and run `stkit report` on that folder."
    )


def page_exporter() -> Any:
    """What turns a notebook into a page of its Markdown and outputs. Its first use, which is slow, is over."""
    from nbconvert import HTMLExporter

    hidden = {f"exclude_{part}": True for part in ("input", "input_prompt", "output_prompt", "anchor_links")}
    exporter = HTMLExporter(template_name="basic", template_file=str(TEMPLATES / "page.html.j2"), **hidden)
    exporter.from_notebook_node(nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell("Text")]))
    return exporter

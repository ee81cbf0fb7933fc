"""Run a template with papermill, and export it as one page."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from stkit import io
from stkit._shipped import TEMPLATES
from stkit.errors import InputError
from stkit.report._kernel import Kernel
from stkit.report._templates import check_parameters, find_template, read_template


def build(
    folder: str | Path,
    *,
    template: str | Path = "dataset",
    parameters: Mapping[str, Any] | None = None,
    name: str | None = None,
    kernel: Kernel | None = None,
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
    kernel
        A `Kernel` on `folder` that was started early. By default one is started now.

    Returns
    -------
    The HTML file. The executed notebook is beside it. If the template fails, neither is touched.
    """
    folder, path = Path(folder), find_template(template)
    io.results_file(folder)
    with nullcontext(kernel) if kernel else Kernel(folder, warm_up=path.parent == TEMPLATES) as running:
        import nbformat  # this import and the next overlap with the kernel's

        exporter = page_exporter()
        notebook = _execute(path, check_parameters(path, parameters or {}), folder, running)
    for cell in notebook.cells:  # warnings and progress bars quote paths of this machine
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.papermill.update(input_path=path.name)
    name = name or ("report" if template == "dataset" else f"report_{path.stem}")
    with io.atomic(folder / f"{name}.html") as page, io.atomic(folder / f"{name}.ipynb") as executed:
        page.write_text(exporter.from_notebook_node(notebook)[0], encoding="utf-8")
        executed.write_text(nbformat.writes(notebook), encoding="utf-8")
    return folder / f"{name}.html"


def _execute(template: Path, parameters: dict[str, Any], folder: Path, kernel: Kernel) -> Any:
    import papermill
    from nbclient.exceptions import DeadKernelError

    replies = []  # papermill reads errors from a cell's outputs, and a failed magic has none
    try:
        return papermill.execute_notebook(
            read_template(template),
            None,
            parameters,
            kernel_name="python3",
            language="python",
            progress_bar=False,
            request_save_on_cell_execute=False,
            start_timeout=600,
            km=kernel,
            on_cell_error=lambda execute_reply, **_: replies.append(execute_reply["content"]),
        )
    except papermill.PapermillExecutionError as error:
        reply = replies[-1] if replies else vars(error)
        cause = f"code cell {error.exec_count} raised {reply['ename']}: {reply['evalue']}"
    except RuntimeError as error:
        if kernel.is_alive() and not isinstance(error, DeadKernelError):
            raise
        cause = "its kernel died, perhaps for lack of memory"
    raise InputError(
        f"The report template {template.name} failed: {cause.rstrip('.')}. The results in {folder} are kept. "
        "Mend the cause and run `stkit report` on that folder."
    )


def page_exporter() -> Any:
    """What turns a notebook into a page of its Markdown and outputs."""
    from nbconvert import HTMLExporter

    return HTMLExporter(
        template_name="basic",
        template_file=str(TEMPLATES / "page.html.j2"),
        exclude_input=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )

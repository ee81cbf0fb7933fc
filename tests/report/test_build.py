"""Running templates: their parameters, their kernel and their failures."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest

from stkit import InputError, report


@pytest.fixture
def folder(runs, tmp_path):
    return Path(shutil.copytree(runs["aligned"], tmp_path / "a {run}"))


def template(path, *cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.cells[0].metadata["tags"] = ["parameters"]
    nbformat.write(notebook, path)
    return path


def test_a_template_runs_with_plain_papermill(folder, tmp_path):
    command = [sys.executable, "-m", "papermill", report.templates()["alignment"], tmp_path / "out.ipynb"]
    subprocess.run(
        [*command, "-p", "folder", folder, "-p", "max_pairs", "0"], check=True, capture_output=True
    )
    assert "0 of 1 pairs are drawn" in (tmp_path / "out.ipynb").read_text(encoding="utf-8")


def test_own_template_gets_its_parameters_in_this_interpreter(folder, tmp_path, monkeypatch):
    foreign = tmp_path / "kernels" / "python3"
    foreign.mkdir(parents=True)
    (foreign / "kernel.json").write_text(
        json.dumps({"argv": ["false"], "language": "python", "display_name": "x"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    show = "import os, sys\nprint([word, count, sizes, sys.executable, os.path.exists('results.h5ad')])"
    own = template(
        tmp_path / "{mine}.ipynb",
        'word = ""\ncount = 1\nsizes = []',
        show,
        "print('hidden', file=sys.stderr)",
    )
    path = report.build(
        folder, template=own, parameters={"word": "007", "count": "12", "sizes": (np.int64(1), 2)}
    )
    assert path.name == "report_{mine}.html"
    assert str(["007", 12, [1, 2], sys.executable, True]) in path.read_text(encoding="utf-8")
    assert "hidden" not in re.sub("<style>.*</style>", "", path.read_text(encoding="utf-8"), flags=re.S)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("%matplotlb inline", "UsageError: .*%matplotlb"),
        ("import os\nos._exit(1)", "kernel died"),
    ],
)
def test_a_failing_template_names_the_cause_and_leaves_all_as_it_was(cell, cause, folder, tmp_path):
    (folder / "report.html").write_text("the last good report")
    before = (
        {path: path.read_bytes() for path in folder.iterdir() if path.is_file()},
        psutil.Process().children(),
    )
    with pytest.raises(InputError, match=cause):
        report.build(folder, template=template(tmp_path / "bad.ipynb", "x = 1", cell), name="report")
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before[0]
    assert set(psutil.Process().children()) <= set(before[1])


def test_wrong_requests_are_refused(folder, tmp_path):
    (tmp_path / "text.ipynb").write_text("not a notebook")
    for options, message in [
        ({"parameters": {"max_piars": 1}}, "Did you mean 'max_pairs'"),
        ({"template": "alignmnet"}, "Did you mean 'alignment'"),
        ({"template": tmp_path / "none.ipynb"}, "There is no template"),
        ({"template": tmp_path / "text.ipynb"}, "Cannot read the template"),
    ]:
        with pytest.raises(InputError, match=message):
            report.build(folder, **options)
    with pytest.raises(InputError, match=r"holds no results\.h5ad"):
        report.build(tmp_path)


def test_notebooks_are_committed_without_outputs():
    paths = [*report.templates().values(), *Path(__file__).parents[2].glob("notebooks/*.ipynb")]
    assert len(paths) > 10
    assert not any(cell.get("outputs") for path in paths for cell in nbformat.read(path, 4).cells)


def test_an_early_kernel_reads_results_that_were_written_after_it_started(folder, tmp_path):
    late, before = tmp_path / "late", psutil.Process().children()
    own = template(tmp_path / "pid.ipynb", "import os\nos.stat('results.h5ad')\nraise OSError(os.getpid())")
    with report.Kernel() as kernel:
        (process,) = set(psutil.Process().children()) - set(before)
        late.mkdir()
        shutil.copy(folder / "results.h5ad", late)
        with pytest.raises(InputError, match=f"OSError: {process.pid}"):
            report.build(late, template=own, kernel=kernel)
    assert not process.is_running()


def test_a_failed_analysis_ends_its_early_kernel():
    before = psutil.Process().children()
    with pytest.raises(ZeroDivisionError), report.Kernel():
        _ = 1 / 0
    assert set(psutil.Process().children()) <= set(before)


def test_importing_the_package_loads_no_notebook_or_plotting_library():
    code = "import sys, stkit.report; print({'papermill', 'nbconvert', 'holoviews', 'anndata'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

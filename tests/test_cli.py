import subprocess
import sys

import pandas as pd
import pytest

import stkit
from stkit.cli import main
from tests import cases


def test_import_and_help_load_nothing_heavy():
    code = "import sys, stkit.cli\ntry: stkit.cli.main(['--help'])\nfinally: print(*sys.modules)"
    words = set(
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
    )
    assert {"demo", "stkit.cli"} <= words
    assert not words & {"torch", "scanpy", "ot", "panel", "numpy"}


@pytest.mark.slow
def test_the_demo_writes_everything_and_can_be_reported_and_exported_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--out", "out"]) == 0
    expected = {
        "results.h5ad",
        "center.h5ad",
        "metrics.csv",
        "markers.csv",
        "report.ipynb",
        "report.html",
        ".stkit",
    }
    assert {path.name for path in (tmp_path / "out").iterdir()} == expected
    tables = stkit.io.load("out/results.h5ad").uns["stkit"]["tables"]
    assert tables["alignment_scores"]["plan_accuracy"].min() > 0.9
    assert tables["domain_scores"]["ARI"][0] > 0.7

    written = (tmp_path / "out/report.html").stat().st_mtime_ns
    assert main(["demo", "--out", "out"]) == 0
    assert (tmp_path / "out/report.html").stat().st_mtime_ns == written
    assert main(["report", "out", "--template", "benchmarks"]) == 0
    assert (tmp_path / "out/report_benchmarks.html").is_file()
    assert main(["export", "out", "--out", "tables"]) == 0
    assert main(["export", "out", "--out", "tables"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.h5ad"], "gone.h5ad"),
        ([], "--sheet"),
        (["a.h5ad", "b.h5ad", "--z", "1"], "one value for each slice"),
        (["a.h5ad", "--steps", "algin"], "Did you mean 'align'"),
        (["a.h5ad", "--label-key", "lable"], "Did you mean 'label'"),
        (["a.h5ad", "--batch-key", "slise"], "Did you mean 'slice'"),
        (["a.h5ad", "--alpha", "3"], "from 0 to 1"),
        (["a.h5ad", "empty.h5ad"], "empty.h5ad: Slice 'empty' has no counts"),
        (["a.h5ad", "logged.h5ad"], "logged.h5ad"),
        (["a.h5ad", "--out", "a.h5ad"], "Cannot write"),
    ],
)
def test_bad_input_ends_with_one_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    side = cases.simulated(n_spots=60)[0]
    for name, values in {
        "a": side.X,
        "b": side.X,
        "empty": 0 * side.X,
        "logged": stkit.pp.log_normalize(side.X),
    }.items():
        stkit.io.save(type(side)(values, obs=side.obs, var=side.var, obsm=dict(side.obsm)), f"{name}.h5ad")
    assert main(["run", "--out", "out", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_mistyped_option_suggests_the_right_one(capsys):
    with pytest.raises(SystemExit):
        main(["run", "a.h5ad", "--out", "out", "--alpah", "0.2"])
    assert "Did you mean --alpha?" in capsys.readouterr().err


def test_conditions_are_compared_with_the_sheets_first_unless_another_is_named(tmp_path):
    sheet = pd.DataFrame({"name": list("abcd"), "condition": ["wild", "wild", "mutant", "mutant"]})
    sheet = sheet.assign(path=sheet["name"] + ".h5ad", specimen=sheet["name"])
    for path, side in zip(sheet["path"], cases.simulated(n_slices=4, n_spots=200, n_genes=30), strict=True):
        stkit.io.save(side, tmp_path / path)
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    command = ["run", "--sheet", str(tmp_path / "sheet.csv"), "--out", str(tmp_path / "out"), "--no-report"]
    for more, reference in (([], "wild"), (["--reference", "mutant"], "mutant")):
        assert main([*command, "--steps", "markers", *more]) == 0
        genes, shares = (pd.read_csv(tmp_path / f"out/{name}.csv") for name in ("conditions", "composition"))
        assert set(genes["reference"]) == set(shares["reference"]) == {reference}
        assert genes.query("group == 'all'")["p_value"].notna().sum() == 30
    assert main([*command, "--reference", "mutnat"]) == 1


def test_slices_without_genes_are_aligned_and_clustered_from_their_cell_types(tmp_path, capsys):
    paths = [str(tmp_path / f"{name}.h5ad") for name in "ab"]
    for path, side in zip(paths, cases.simulated(), strict=True):
        obs = side.obs[["label"]].assign(cell_type=side.obs["label"])
        stkit.io.save(type(side)(obs=obs, obsm={"spatial": side.obsm["spatial"]}), path)
    command = ["run", *paths, "--out", str(tmp_path / "out"), "--no-report"]
    assert main(command) == 1
    assert "--use-rep" in capsys.readouterr().err
    assert main([*command, "--use-rep", "cell_type", "--embedding-key", "cell_type", "--n-domains", "6"]) == 0
    scores = pd.read_csv(tmp_path / "out/metrics.csv").set_index("metric")["value"]
    assert scores["ARI"] > 0.6
    assert scores["neighbour_agreement"] > 0.8

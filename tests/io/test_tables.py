import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stkit import InputError, io
from stkit.io import _text

COUNTS = "barcode,MARCH1,NA,SEPT2\nAC-1,1,0,3\nAG-1,0,2,5\nAT-1,4,1,0\nCC-1,0,0,7\n"
XY = "barcode,x,y\nCC-1,7,8.5\nAC-1,1,2.5\nAT-1,5,6.5\nAG-1,3,4.5\n"
TRUE_COUNTS = [[1, 0, 3], [0, 2, 5], [4, 1, 0], [0, 0, 7]]
TRUE_XY = np.array([[1, 2.5], [3, 4.5], [5, 6.5], [7, 8.5]])


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


SAVED_AS = {
    "plain": str,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " "),
    "decimal commas": lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
    "padded": lambda text: text.replace(",", ", "),
    "quoted": lambda text: each_line(text, lambda line: '"' + line.replace(",", '","') + '"'),
    "r row names": lambda text: text.removeprefix("barcode,"),
    "no heading": lambda text: text.removeprefix("barcode"),
    "title": lambda text: "# exported\nMy table,,\n,,\n" + text + ",,\n\n",
    "title with a comma": lambda text: '"Counts, mouse 1",,\n' + text,
    "title over tabs": lambda text: "Counts, mouse 1\t\t\n" + text.replace(",", "\t"),
    "trailing separator": lambda text: each_line(text, lambda line: line + ","),
    "reversed": lambda text: each_line(text, lambda line: ",".join(line.split(",")[::-1])),
    "remarks": lambda text: each_line(text, lambda line: line + ",remarks"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_tables_as_people_save_them(write, form):
    write("a_coordinates.csv", SAVED_AS[form](XY))
    labels = write("labels.csv", SAVED_AS[form]("barcode,label\nAT-1,007\nAC-1,L1\nAG-1,NA\n"))
    adata = io.read_slice(write("a.csv", SAVED_AS[form](COUNTS)), labels=labels)
    assert_array_equal(adata[:, ["MARCH1", "NA", "SEPT2"]].X.toarray(), TRUE_COUNTS)
    assert adata.n_vars == 3
    assert_allclose(adata.obsm["spatial"], TRUE_XY)
    assert adata.obs["label"].dropna().to_dict() == {"AC-1": "L1", "AT-1": "007"}


@pytest.mark.parametrize("seed", range(6))
def test_random_tables_in_blocks_and_either_way_round(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(_text, "_BLOCK", 40)
    rng = np.random.default_rng(seed)
    spots, genes = rng.integers(2, 30, 2) if seed else (9, 9)
    truth = pd.DataFrame(rng.poisson(0.7, (spots, genes))).add_prefix("g").rename(index="s{}".format)
    xy = pd.DataFrame(rng.normal(size=(spots, 2)), truth.index, ["x", "y"])
    xy.sample(frac=1, random_state=seed).to_csv(tmp_path / "coordinates.csv")
    for table in (truth, truth.T):
        table.to_csv(tmp_path / "counts.tsv.gz", sep="\t")
        adata = io.read_slice(tmp_path / "counts.tsv.gz")
        pd.testing.assert_frame_equal(
            adata.to_df(), truth, check_dtype=False, check_index_type=False, check_column_type=False
        )
        assert_allclose(adata.obsm["spatial"], xy)


def test_genes_in_rows_with_ids_repeats_and_names_that_r_changed(write):
    text = "gene_id,gene_name,AC.1,AG.1,AT.1,CC.1\nE1,A,1,0,4,0\nE2,A,0,2,1,0\nE3,B,3,5,0,7\n"
    adata = io.read_slice(write("a.csv", text), coordinates=write("xy.csv", XY))
    assert_array_equal(adata.X.toarray(), TRUE_COUNTS)
    assert_allclose(adata.obsm["spatial"], TRUE_XY)
    assert adata.var["gene_ids"].to_dict() == {"A": "E1", "A-1": "E2", "B": "E3"}


def test_repeated_symbols_and_genes_named_like_axes_are_kept(write):
    adata = io.read_slice(write("a.csv", ",A,y,A\n1x2,1,2,3\n3.5x4,4,5,6\nTotal,5,7,9\n"))
    assert adata.to_df().to_dict("list") == {"A": [1, 4], "y": [2, 5], "A-1": [3, 6]}
    assert_allclose(adata.obsm["spatial"], [[1, 2], [3.5, 4]])


def test_accents_match_however_they_are_encoded(write):
    counts = write("a.csv", ",Ne\u0301b\ne\u0301,1\nb,2\n")
    adata = io.read_slice(counts, coordinates=write("p.csv", "id,x,y\nb,3,4\n\u00e9,1,2\n"))
    assert (list(adata.var_names), adata.obsm["spatial"].tolist()) == (["N\u00e9b"], [[1, 2], [3, 4]])


def test_a_quoted_separator_stays_in_its_field(write):
    adata = io.read_slice(write("a.csv", ',kind,A\n1x1,"T cell, CD8",3\n1x2,B,0\n'))
    assert (list(adata.obs["kind"]), list(adata.to_df()["A"])) == (["T cell, CD8", "B"], [3, 0])


def test_columns_cut_off_from_the_genes_are_reported(write, caplog):
    adata = io.read_slice(write("a.csv", "cell,nuclei,x,y,A,B,C\ns,2,5,6,1,0,3\n"))
    assert (list(adata.var_names), adata.obs["nuclei"].item()) == (list("ABC"), 2)
    assert "'nuclei'" in caplog.text


def test_positions_among_the_counts(write):
    adata = io.read_slice(write("a.csv", "cell,x,y,A\n007,1000000.25,2,3\n8,4,5,6\n"))
    assert adata.to_df().to_dict() == {"A": {"007": 3, "8": 6}}
    assert_array_equal(adata.obsm["spatial"], [[1000000.25, 2], [4, 5]])


@pytest.mark.parametrize("lost", ["", "AG-1,NA,NA\n"])
def test_a_spot_without_a_position_is_reported_and_shifts_nothing(write, caplog, lost):
    adata = io.read_slice(
        write("a.csv", COUNTS), coordinates=write("p.csv", XY.replace("AG-1,3,4.5\n", lost))
    )
    assert list(adata.obs_names) == ["AC-1", "AT-1", "CC-1"]
    assert_allclose(adata.obsm["spatial"], TRUE_XY[[0, 2, 3]])
    assert adata.uns["stkit"]["inputs"]["without_position"].item() == 1
    assert "1 of 4 spots, such as 'AG-1'" in caplog.text


@pytest.mark.parametrize(
    ("spots", "positions"),
    [
        ("a b c", "1,2\n3,4\n5,6\n"),
        ("a b c", "0,1\n1,2\n3,4\n5,6\n"),
        ("a b c", ",0,1\nc,5,6\na,1,2\nb,3,4\n"),
        ("a b c", "1,2,0.5\n3,4,0.5\n5.0,6,0.5\n"),
        ("a b c", "c,5,6\na,1,2\nb,3,4\n"),
        ("0 1 2", '"","x","y"\n"1",1,2\n"2",3,4\n"3",5,6\n'),
        ("1x2 3x4 5x6", "5,6\n1,2\n3,4\n"),
        ("7x1 7x2 8x1", "x,y,new_x,new_y\n8,1,5,6\n7,1,1,2\n7,2,3,4\n"),
    ],
)
def test_positions_without_barcodes(write, spots, positions):
    counts = write("a.csv", ",A,B\n" + "".join(f"{spot},1,2\n" for spot in spots.split()))
    adata = io.read_slice(counts, coordinates=write("p.csv", positions))
    assert_array_equal(adata.obsm["spatial"], [[1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize("x", ['"1,234.5"', '"1.234,5"', "1\xa0234.5", "1.2345e3"])
def test_unambiguous_thousands(write, x):
    adata = io.read_slice(write("a.csv", ",A\ns,1\n"), coordinates=write("p.csv", f"barcode,x,y\ns,{x},−2\n"))
    assert_array_equal(adata.obsm["spatial"], [[1234.5, -2]])


@pytest.mark.parametrize(
    ("counts", "positions", "cause"),
    [
        (COUNTS.replace("2,5", "#DIV/0!,5"), XY, "a.csv, line 3: '#DIV/0!'"),
        (COUNTS.replace("1,0,3", "NaN,0,3"), XY, "a.csv, line 2: 'NaN'"),
        (COUNTS.replace(",", ";").replace("7", "1.250"), XY, "a.csv, line 5.*thousands"),
        (COUNTS.replace(",", "\t").replace("7", "1.000"), XY, "a.csv, line 5.*thousands"),
        (COUNTS[:-5], XY, "a.csv, line 5, has 2 fields"),
        (COUNTS.replace("AG-1", "AC-1"), XY, "a.csv lists the spot 'AC-1' twice"),
        ("s,1,1\nt,2,3\n", XY, "a.csv is not a count table"),
        (COUNTS.encode("utf-16"), XY, "a.csv is not UTF-8"),
        (COUNTS, XY + "AC-1,9,9\n", "p.csv lists 'AC-1' twice"),
        (COUNTS, XY.replace("-1", "-2"), "p.csv names none.*'CC-2'.*'AC-1'"),
        (COUNTS, "1,2\n3,4\n", "p.csv has 2 positions for 4 spots"),
        (COUNTS, XY.replace("x,y", "u,v"), "p.csv has no columns for x and y"),
    ],
)
def test_doubtful_tables_are_refused(write, counts, positions, cause):
    with pytest.raises(InputError, match=cause):
        io.read_slice(write("a.csv", counts), coordinates=write("p.csv", positions))


def test_another_slices_positions_are_not_adopted(write):
    write("s10_coor.csv", XY)
    write("c/A_spatial/tissue_positions.csv", XY)
    for name in ("s1.csv", "c/B.csv"):
        with pytest.raises(InputError, match="has no positions"):
            io.read_slice(write(name, COUNTS))
    write("b/other.csv", ",x,y,A\n1x2,8,9,3\n")
    for text in (",A\n1x2,3\n", ",x,y,A\n1x2,1,2,3\n"):
        assert io.read_slice(write("b/own.csv", text)).obsm["spatial"].tolist() == [[1, 2]]


def test_label_files(write):
    counts, xy = write("a.csv", COUNTS), write("p.csv", XY)
    adata = io.read_slice(counts, coordinates=xy, labels=write("l.txt", "AG-1\tL\xa01\nAC-1\tWM\nAT-1\n"))
    assert adata.obs["label"].dropna().to_dict() == {"AC-1": "WM", "AG-1": "L 1"}
    for text, cause in {"barcode,label\nZZ,a\n": "names none", "barcode,u,v\nAC-1,a,b\n": "no clear"}.items():
        with pytest.raises(InputError, match=f"l.csv.*{cause}"):
            io.read_slice(counts, coordinates=xy, labels=write("l.csv", text))


def test_a_line_break_inside_a_cell_is_named(tmp_path):
    rows = [f"spot{n},{n},{n % 3},1,2" for n in range(20)]
    rows[14] = '"spot\n14",14,2,1,2'
    (path := tmp_path / "counts.csv").write_text("\n".join(["barcode,x,y,Actb,Mobp", *rows]))
    with pytest.raises(InputError, match="line 16, has a line break"):
        io.read_slice(path)

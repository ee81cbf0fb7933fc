"""Which format a path holds, and which files belong to it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stkit.errors import InputError
from stkit.io import _axes
from stkit.io._text import first_rows, heading

# File names may have a prefix, a suffix at "~", and ".gz". Of several patterns the first is preferred.
_TABLE = r"\.(csv|tsv|txt|xlsx)"
_MATRIX = r"((filtered|raw)_feature_(bc|cell)|cell_feature)_matrix"
_COUNTS = {
    rf"{_MATRIX}~\.h5": "tenx",
    r"matrix~\.mtx": "tenx",
    rf"cell_by_gene~{_TABLE}": "merscope",
    rf"exprmat_file{_TABLE}": "cosmx",
    r"tissue\.gem": "gem",
    r"tissue(cut)?\.gef": "gef",
    rf"\.gem({_TABLE})?": "gem",
    r"adjusted\.cellbin\.gef": "gef",
    r"(cellbin\.)?[bc]?(?<=[.bc])gef": "gef",
    rf"(mappeddgeforr|digital_expression){_TABLE}": "table",
    r"\.h5ad": "anndata",
    r"\.loom": "loom",
    r"\.mtx": "tenx",
    r"(?<!molecule_info)(?<!probe_bc_matrix)(?<!feature_slice)\.h5": "tenx",
}
_POSITIONS = (
    r"(coor|coords?|coordinates|(bead_?)?locations?(forr)?|positions?(_list)?|selection|spot_data|spatial|xy)"
    rf"~({_TABLE}|\.parquet)"
)
_TENX_POSITIONS = [
    rf"(aggr_)?tissue_positions?(_list)?~({_TABLE}|\.parquet)",
    r"(?<!annotated_)cell_segmentations\.geojson",
    rf"cells({_TABLE}|\.parquet)",
]
_IMAGES = {
    "scales": [r"scale_?factors?(_json)?~\.json"],
    "image": [rf"(tissue_)?{size}(_image)?~\.(png|jpe?g)" for size in ("hires", "lowres")],
}
_SIDE_FILES = {
    "tenx": {
        "coordinates": [*_TENX_POSITIONS, _POSITIONS],
        "libraries": [r"aggregation\.csv"],
        "morphology": [r"(morphology_(focus(_0000)?|mip)|ch0000_dapi)\.ome\.tif"],
        **_IMAGES,
    },
    "mtx": {"barcodes": [rf"barcodes~{_TABLE}"], "features": [rf"(features|genes)~{_TABLE}"]},
    "merscope": {"coordinates": [rf"cell_metadata~{_TABLE}"]},
    "cosmx": {"coordinates": [rf"metadata_file{_TABLE}"]},
    "table": {"coordinates": [_POSITIONS], **_IMAGES},
    "anndata": {"beside": [_POSITIONS]},
}
_METADATA = rf"meta(data)?{_TABLE}"
_INNER = ("outs", "binned_outputs", "segmented_outputs", "feature_expression", "04.tissuecut")
# Words in file names that say what a file is, and not which sample it belongs to
_GENERIC = re.compile(
    r"(?i)(?<![a-z0-9])(filtered|raw|feature|bc|matrix|cells?|meta(data)?|spatial|counts?|expr(ession)?|stdata"
    r"|spots?|tissue|matched|outs)(?![a-z0-9])|matchedbead|moleculesper|matched$"
)


class Located(NamedTuple):
    """A format, its files by their role, and the options for reading them."""

    kind: str
    files: dict[str, Path]
    bin_size: int | None
    spatial_key: str | None
    barcode_key: str | None
    not_genes: list[str]  # with the columns that the other options name


def locate(path: Path, coordinates: Path | None, bin_size: int | None) -> tuple[str, dict[str, Path]]:
    """The format of `path`, and the files to read by their role."""
    given = {"coordinates": coordinates} if coordinates else {}
    if is_zarr(path):
        return "anndata", {"counts": path} | given
    counts = _counts_in(path.absolute(), bin_size) if path.is_dir() else path.absolute()
    pattern = _first_match(counts, [*_COUNTS, _TABLE])
    if pattern is None:
        raise InputError(
            f"{path} is of a type that stkit does not read. Unpack archives, save old workbooks as xlsx or "
            "'CSV UTF-8', and convert R objects to h5ad."
        )
    kind, sample = _COUNTS.get(pattern, "table"), _sample(counts, pattern)
    home = counts.parents[bool(_first_match(counts.parent, [_MATRIX]))]
    formats = {file: _first_match(file, list(_COUNTS)) for file in _listing(home, _MATRIX)}
    samples = {_sample(file, own) for file, own in formats.items() if own and _COUNTS[own] == kind}
    near = [file for file in _listing(home, "spatial|morphology_focus") if file != counts]
    for outputs in (home, home.parent):  # Visium HD keeps one set of images for all
        if outputs.name in ("binned_outputs", "segmented_outputs"):
            near += sorted(outputs.parent.glob("spatial/*.png"))
    files = {"counts": counts} | _side_files(_SIDE_FILES.get(kind, {}), near, sample, samples) | given
    if _first_match(counts, [r"\.mtx"]):
        files |= _side_files(_SIDE_FILES["mtx"], sorted(counts.parent.iterdir()), sample, samples)
        for role in sorted({"barcodes", "features"} - set(files)):
            raise InputError(f"{counts} has no {role}.tsv beside it. Put that file in its folder.")
    for folder in sorted(home.glob("spatial/*/")) if "libraries" in files else ():
        images = _side_files(_IMAGES, sorted(folder.iterdir()), "", {""})
        files |= {f"{folder.name}/{role}": file for role, file in images.items()}
    if "coordinates" not in files and kind in ("table", "tenx"):
        if (
            kind == "table"
            and heading(head := _header(counts), "geneid")
            and heading(head, "(mid|umi)counts?")
        ):
            return "gem", {"counts": counts}
        files |= _positions_by_header(counts, sample, near)
    if "coordinates" not in files and kind in ("tenx", "merscope", "cosmx"):
        tenx = "cell_segmentations.geojson" if "feature_cell" in str(counts) else "tissue_positions or cells"
        usual = {"merscope": "cell_metadata", "cosmx": "metadata_file"}.get(kind, tenx)
        raise InputError(
            f"{counts} has no table of positions beside it ({usual}). "
            "Put that file there, unpacked and with the same prefix, or name it as `coordinates`."
        )
    return kind, files


def default_name(path: Path) -> str:
    """A slice's name from its path: 151673.h5ad, A1.tsv.gz and a/outs give 151673, A1 and a."""
    names = [place.name for place in (path, *path.absolute().parents)]
    if not path.is_dir() or is_zarr(path):
        names[0] = _prefix(path, _first_match(path, list(_COUNTS)) or r"\.\w+") or ""
    generic = rf"(?i){_MATRIX}$|^({'|'.join(_INNER)}|square_\d+um|counts?)$"
    return next(filter(None, (re.sub(generic, "", name).strip("_.- ") for name in names)), "slice")


def is_zarr(path: Path) -> bool:
    return any((path / marker).exists() for marker in (".zgroup", "zarr.json"))


def _prefix(path: Path, pattern: str) -> str | None:
    """What surrounds `pattern` in a file's name, or None if the name does not end with it."""
    found = re.search(rf"(?i)(?:{pattern.replace('~', '(?P<suffix>[_-][^.]*)?')})(\.gz)?$", path.name)
    if not found or path.name.startswith("."):
        return None
    return path.name[: found.start()] + (found.groupdict().get("suffix") or "")


def _first_match(path: Path, patterns: list[str]) -> str | None:
    return next((pattern for pattern in patterns if _prefix(path, pattern) is not None), None)


def _sample(path: Path, pattern: str) -> str:
    """The words that name a file's sample. They may be written on its `spatial` or matrix folder."""
    prefixes = _prefix(path, pattern), _prefix(path.parent, f"spatial|{_MATRIX}")
    own, above = (re.findall(r"[^\W_]+|\+", _GENERIC.sub("", prefix or "")) for prefix in prefixes)
    return "_".join(own or above).lower()


def _listing(folder: Path, inner: str) -> list[Path]:
    """The files in a folder, and in those of its folders whose name ends with `inner`."""
    entries = sorted(folder.iterdir())
    nested = [f for d in entries if d.is_dir() and _first_match(d, [inner]) for f in sorted(d.iterdir())]
    return [path for path in entries + nested if path.is_file()]


def _header(path: Path) -> list[str]:
    """A table's first hundred headings."""
    with suppress(InputError):
        return first_rows(path)[0][:100]
    return []


def _side_files(
    roles: dict[str, list[str]], listing: list[Path], sample: str, samples: set[str]
) -> dict[str, Path]:
    """The files of one of a folder's `samples`. One that could be another's is never taken."""
    # Names are compared whole, then without GEO's number, then by that number alone. A vendor's counts, which
    # `samples` lists, also take a lone file of any name; a plain table may lie among unrelated ones.
    views = ["(.*)", r"(?:gs[me]\d+_?)?(.*)", r"(gsm\d+|.*)", *["()"] * (sample in samples)]

    def find(pattern: str, view: str) -> Path | None:
        def is_ours(name: str) -> bool:
            return re.findall(view, name)[0] == re.findall(view, sample)[0]

        owners = {file: _sample(file, pattern) for file in listing if _first_match(file, [pattern])}
        ours = [file for file, owner in owners.items() if is_ours(owner)]
        if len({owners[file] for file in ours}) != 1 or any(map(is_ours, samples - {sample})):
            return None
        return min(ours, key=lambda file: ".parquet" not in file.name)

    tries = {role: (find(p, view) for p in patterns for view in views) for role, patterns in roles.items()}
    return {role: file for role, found in tries.items() if (file := next(filter(None, found), None))}


def _positions_by_header(counts: Path, sample: str, listing: list[Path]) -> dict[str, Path]:
    """The one table with x and y whose name allows it to be this sample's, if the counts have none."""
    if _first_match(counts, [_TABLE]):
        rows = first_rows(counts)
        if _axes.axes(rows[0][:100]) or any(map(_axes.XY_IN_NAME.search, [rows[0][-1], rows[-1][0]])):
            return {}
    tables = {
        file: _first_match(file, [_POSITIONS, _METADATA]) for file in listing if _first_match(file, [_TABLE])
    }
    owners = {file: _sample(file, pattern) for file, pattern in tables.items() if pattern}
    # well01_spatial goes with well01raw, but s1_spatial not with s10, and A_spatial not with A_2.
    ours = [f for f, owner in owners.items() if re.match(rf"{re.escape(owner)}($|(?<=.)[a-z][a-z])", sample)]
    if (
        not ours
        and len(tables) < 6
        and all(_axes.axes(head) or len(head) < 7 for head in map(_header, tables))
    ):
        numbers = [[], re.findall(r"\d+", sample)]
        ours = [file for file in tables if not owners.get(file) and re.findall(r"\d+", file.name) in numbers]
        ours = [file for file in ours if tables[file] or len(_header(file)) < 40]
    placed = [file for file in ours if tables[file] == _POSITIONS or _axes.axes(_header(file))]
    return {"coordinates": placed[0]} if len(placed) == 1 else {}


def _counts_in(folder: Path, bin_size: int | None) -> Path:
    """The count file of a folder that holds one sample."""
    for inner in _INNER:
        folder = folder / inner if (folder / inner).is_dir() else folder
    if bins := {int(m[1]): d for d in folder.glob("*/") if (m := re.search(r"square_(\d+)um$", d.name))}:
        size = bin_size or min(bins, key=lambda size: (size < 8, abs(size - 8)))
        if size not in bins:
            raise InputError(f"{folder} has no {size} µm bins. Set `bin_size` to one of {sorted(bins)}.")
        folder = bins[size]
    sides = [_METADATA, *(p for roles in _SIDE_FILES.values() for own in roles.values() for p in own)]
    order = [*_COUNTS, *sides, _TABLE]
    patterns = {file: _first_match(file, order) for file in _listing(folder, _MATRIX)}
    found = {file: pattern for file, pattern in patterns.items() if pattern and pattern not in sides}
    if not found:
        folders = [d for d in folder.glob("[!._]*/") if not d.is_symlink()]
        if len(folders) == 1:
            return _counts_in(folders[0], bin_size)
        raise InputError(
            f"{folder} holds no count file that stkit knows. Name one sample's folder or its count file, "
            "and unpack any archive first."
        )

    def rank(file: Path) -> tuple:
        """Raw matrices come after filtered ones, and tables of labels or positions after others."""
        place, head = order.index(found[file]), _header(file) if {*found.values()} == {_TABLE} else []
        labels = len(head) < 7 and heading(head, "labels?") is not None
        is_raw = "raw_feature_" in str(file.relative_to(folder))
        return max(place, 1), is_raw, place, labels, bool(_axes.axes(head))

    ranks = {file: rank(file) for file in found}
    best = [file for file in found if ranks[file] == min(ranks.values())]
    if len({_sample(file, found[file]) for file in best}) > 1:
        raise InputError(
            f"{folder} holds several samples ({best[0].name}, {best[-1].name}). Name each count file."
        )
    return best[0]

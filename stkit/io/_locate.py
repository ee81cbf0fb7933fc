"""Which format a path holds, and which files belong to it."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from stkit.errors import InputError
from stkit.io._axes import axes, xy_in_names
from stkit.io._text import first_rows, heading

_TABLE = r"\.(csv|tsv|txt|xlsx)"
_POSITIONS = rf"tissue_positions?(_list)?~({_TABLE}|\.parquet)"
# Count files by format, the most preferred first. A name may have a prefix, a suffix at "~", and ".gz".
_COUNTS = [
    ("tenx", r"((filtered|raw)_feature_(bc|cell)|cell_feature)_matrix~\.h5"),
    ("tenx", r"matrix~\.mtx"),
    ("merscope", rf"cell_by_gene~{_TABLE}"),
    ("cosmx", rf"exprmat_file{_TABLE}"),
    ("gem", r"tissue\.gem"),
    ("gef", r"tissue(cut)?\.gef"),
    ("gem", rf"\.gem({_TABLE})?"),
    ("gef", r"adjusted\.cellbin\.gef"),
    ("gef", r"(cellbin\.)?[bc]?(?<=[.bc])gef"),
    ("table", rf"(mappeddgeforr|digital_expression){_TABLE}"),
    ("anndata", r"\.h5ad"),
    ("loom", r"\.loom"),
    ("tenx", r"\.mtx"),
    ("tenx", r"(?<!molecule_info)(?<!probe_bc_matrix)(?<!feature_slice)\.h5"),
]
_COORDINATES = (
    r"(coor|coords?|coordinates|(bead_?)?locations?(forr)?|positions?(_list)?|selection|spot_data|spatial|xy)"
    rf"~({_TABLE}|\.parquet)"
)
_IMAGES = {
    "scales": [r"scale_?factors?(_json)?~\.json"],
    "hires": [r"(tissue_)?hires(_image)?~\.(png|jpe?g)"],
    "lowres": [r"(tissue_)?lowres(_image)?~\.(png|jpe?g)"],
}
_SIDE_FILES = {
    "tenx": {
        "coordinates": [
            rf"(aggr_)?{_POSITIONS}",
            r"(?<!annotated_)cell_segmentations\.geojson",
            rf"cells({_TABLE}|\.parquet)",
            _COORDINATES,
        ],
        "libraries": [r"aggregation\.csv"],
        "morphology": [r"(morphology_(focus(_0000)?|mip)|ch0000_dapi)\.ome\.tif"],
        **_IMAGES,
    },
    "mtx": {"barcodes": [rf"barcodes~{_TABLE}"], "features": [rf"(features|genes)~{_TABLE}"]},
    "merscope": {"coordinates": [rf"cell_metadata~{_TABLE}"]},
    "cosmx": {"coordinates": [rf"metadata_file{_TABLE}"]},
    "table": {"coordinates": [_COORDINATES], **_IMAGES},
    "anndata": {"beside": [_COORDINATES]},
}
_INNER = ("outs", "binned_outputs", "segmented_outputs", "feature_expression", "04.tissuecut")
_MATRIX_FOLDER = r"((filtered|raw)_feature_(bc|cell)|cell_feature)_matrix"
# Words in file names that say what a file is, and not which sample it belongs to
_GENERIC = re.compile(
    r"(?<![a-z0-9])(filtered|raw|feature|bc|matrix|cells?|meta(data)?|spatial|counts?|expr(ession)?|stdata|spots?|tissue|matched|outs)"
    r"(?![a-z0-9])|matchedbead|moleculesper|matched$",
    re.IGNORECASE,
)


class Located(NamedTuple):
    """A format, its files by their role, and the options for reading them."""

    kind: str
    files: dict[str, Path]
    bin_size: int | None
    slice_key: str | None
    spatial_key: str | None
    barcode_key: str | None
    not_genes: list[str]


def _prefix(pattern: str, path: Path) -> str | None:
    """What surrounds `pattern` in a file's name, or None if the name does not end with it."""
    found = re.search(
        rf"(?:{pattern.replace('~', '(?P<suffix>[_-][^.]*)?')})(\.gz)?$", path.name, re.IGNORECASE
    )
    if not found or path.name.startswith("."):
        return None
    return path.name[: found.start()] + (found.groupdict().get("suffix") or "")


def _sample(prefix: str) -> str:
    """The words of a prefix that name the sample."""
    return "_".join(re.findall(r"[^\W_]+|\+", _GENERIC.sub("", prefix))).lower()


def _counts_prefix(path: Path) -> tuple[str, str] | None:
    found = ((kind, _prefix(pattern, path)) for kind, pattern in _COUNTS)
    return next(((kind, prefix) for kind, prefix in found if prefix is not None), None)


def _listing(folder: Path, inner: str) -> list[Path]:
    """The files in a folder, and in those of its folders whose name ends with `inner`."""
    entries = sorted(folder.iterdir())
    nested = [f for d in entries if d.is_dir() and _prefix(inner, d) is not None for f in sorted(d.iterdir())]
    return [path for path in entries + nested if path.is_file()]


def _owner(path: Path, prefix: str) -> str:
    """The sample of a file, which may be written on its `spatial` or matrix folder."""
    return _sample(prefix) or _sample(_prefix(f"spatial|{_MATRIX_FOLDER}", path.parent) or "")


def is_zarr(path: Path) -> bool:
    return any((path / marker).exists() for marker in (".zgroup", "zarr.json"))


def default_name(path: Path) -> str:
    """A slice's name from its path: 151673.h5ad, A1.tsv.gz and a/outs give 151673, A1 and a."""
    path = path.absolute()
    for place in (path, *path.parents):
        name = place.name
        if place == path and not (path.is_dir() and not is_zarr(path)):
            name = found[1] if (found := _counts_prefix(path)) else re.sub(r"(?i)\.\w+(\.gz)?$", "", name)
        name = re.sub(rf"(?i){_MATRIX_FOLDER}$|^({'|'.join(_INNER)}|square_\d+um|counts?|\.\.)$", "", name)
        if name := name.strip("_.- "):
            return name
    return "slice"


def locate(path: Path, coordinates: Path | None, bin_size: int | None) -> tuple[str, dict[str, Path]]:
    """The format of `path`, and the files to read by their role."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    given = {"coordinates": coordinates} if coordinates else {}
    if path.is_dir() and is_zarr(path):
        return "anndata", {"counts": path} | given
    counts = _counts_in(path, bin_size) if path.is_dir() else path
    kind, prefix = _counts_prefix(counts) or ("table", _prefix(_TABLE, counts))
    if prefix is None:
        raise InputError(
            f"{path} is of a type that stkit does not read. Unpack archives, save old workbooks as xlsx or "
            "'CSV UTF-8', and convert R objects to h5ad."
        )
    nested = _prefix(_MATRIX_FOLDER, counts.parent) is not None
    home = counts.absolute().parent.parent if nested else counts.parent
    sample = _owner(counts, prefix)
    neighbours = ((file, _counts_prefix(file)) for file in _listing(home, _MATRIX_FOLDER))
    rivals = {_owner(file, found[1]) for file, found in neighbours if found and found[0] == kind}
    files = {"counts": counts}
    near = _listing(home, "spatial|morphology_focus")
    for outputs in (home.absolute(), home.absolute().parent):  # Visium HD keeps one set of images for all
        if outputs.name in ("binned_outputs", "segmented_outputs"):
            near += sorted(outputs.parent.glob("spatial/*.png"))
    searches = [(kind, near)]
    if _prefix(r"\.mtx", counts) is not None:
        searches.append(("mtx", sorted(counts.parent.iterdir())))
    for group, listing in searches:
        listing = [file for file in listing if file.absolute() != counts.absolute()]
        for role, patterns in _SIDE_FILES.get(group, {}).items():
            # A plain table may lie among unrelated ones, so only a vendor's file adopts a lone side file.
            found_files = (_beside(sample, rivals - {sample}, p, listing, sample in rivals) for p in patterns)
            if file := next(filter(None, found_files), None):
                files[role] = file
            elif group == "mtx":
                raise InputError(f"{counts} has no {role}.tsv beside it. Put that file in its folder.")
    files |= given
    if kind in ("table", "tenx") and "coordinates" not in files:
        files |= _by_header(counts, sample, near)
    for folder in sorted(home.glob("spatial/*/")) if "libraries" in files else ():
        for role, (pattern,) in _IMAGES.items():
            files |= {f"{folder.name}/{role}": f for f in folder.iterdir() if _prefix(pattern, f) is not None}
    if "coordinates" not in files and kind in ("tenx", "merscope", "cosmx"):
        usual = {"merscope": "cell_metadata", "cosmx": "metadata_file"}.get(kind, "tissue_positions or cells")
        usual = "cell_segmentations.geojson" if "feature_cell" in str(counts) else usual
        raise InputError(
            f"{counts} has no table of positions beside it ({usual}). "
            "Put that file there, unpacked and with the same prefix, or name it as `coordinates`."
        )
    unused = [role.replace("hires", "lowres") for role in files if role.endswith("hires")]
    return kind, {role: file for role, file in files.items() if role not in unused}


def _header(path: Path) -> list[str]:
    """A table's first hundred headings."""
    with suppress(InputError):
        return first_rows(path)[0][:100]
    return []


def _by_header(counts: Path, sample: str, listing: list[Path]) -> dict[str, Path]:
    """The one table with x and y whose name allows it to be this sample's, if the counts have none."""
    tables = [file for file in listing if _prefix(_TABLE, file) is not None and file.name != counts.name]
    prefixes = {file: _prefix(rf"{_COORDINATES}|meta(data)?{_TABLE}", file) for file in tables}
    owners = {file: _sample(prefix or "") for file, prefix in prefixes.items()}
    # well01_spatial goes with well01raw, but s1_spatial not with s10, and A_spatial not with A_2.
    owned = [
        f
        for f in tables
        if prefixes[f] is not None and re.match(rf"{re.escape(owners[f])}($|(?<=.)[a-z]{{2}})", sample)
    ]
    if not owned and len(tables) < 6 and all(axes(head) or len(head) < 7 for head in map(_header, tables)):
        digits = re.findall(r"\d+", sample)
        owned = [
            file for file in tables if not owners[file] and re.findall(r"\d+", file.name) in ([], digits)
        ]
        owned = [file for file in owned if prefixes[file] is not None or len(_header(file)) < 40]
    placed = [file for file in owned if axes(_header(file)) or _prefix(_COORDINATES, file) is not None]
    if len(placed) == 1 and _prefix(_TABLE, counts) is not None:
        rows = first_rows(counts)
        if axes(rows[0][:100]) or np.isfinite(xy_in_names(pd.Index([rows[0][-1], rows[-1][0]]))).any():
            return {}
    return {"coordinates": placed[0]} if len(placed) == 1 else {}


def _beside(sample: str, rivals: set[str], pattern: str, listing: list[Path], lone: bool) -> Path | None:
    """The side file of a sample. One that could be another sample's is never taken."""
    owners = {f: _owner(f, prefix) for f in listing if (prefix := _prefix(pattern, f)) is not None}
    views: list[Callable[[str], str]] = [
        lambda name: name,
        lambda name: re.sub(r"^gs[me]\d+_?", "", name),  # GEO may number each file
        lambda name: re.sub(r"^(gsm\d+)_.*", r"\1", name),
        *([lambda name: ""] if lone else []),
    ]
    for view in views:
        matches = [file for file, owner in owners.items() if view(owner) == view(sample)]
        if len({owners[file] for file in matches}) == 1 and view(sample) not in map(view, rivals):
            return min(matches, key=lambda file: ".parquet" not in file.name)
    return None


def _counts_in(folder: Path, bin_size: int | None) -> Path:
    """The count file of a folder that holds one sample."""
    for inner in _INNER:
        if (folder / inner).is_dir():
            folder = folder / inner
    bins = {
        int(m[1]): d for d in folder.iterdir() if d.is_dir() and (m := re.search(r"square_(\d+)um$", d.name))
    }
    if bins:
        size = bin_size or min(bins, key=lambda size: (size < 8, abs(size - 8)))
        if size not in bins:
            raise InputError(f"{folder} has no {size} µm bins. Set `bin_size` to one of {sorted(bins)}.")
        folder = bins[size]
    listing = _listing(folder, _MATRIX_FOLDER)
    found: list[Path] = []
    filtered = [file for file in listing if "raw_feature_" not in str(file.relative_to(folder))]
    for files, patterns in ((filtered, _COUNTS[:2]), (listing, _COUNTS)):
        for _, pattern in patterns:
            found = found or [file for file in files if _prefix(pattern, file) is not None]
    sides = [pattern for roles in _SIDE_FILES.values() for patterns in roles.values() for pattern in patterns]
    tables = (file for file in listing if _prefix(_TABLE, file) is not None)
    if not found:
        sides.append(rf"meta(data)?{_TABLE}")
        found = [file for file in tables if all(_prefix(side, file) is None for side in sides)]
        # Of several tables, those of positions or labels are not the counts.
        heads = {file: _header(file) for file in found if len(found) > 1}
        unlabelled = [file for file in heads if len(heads[file]) > 6 or not heading(heads[file], "labels?")]
        found = [file for file in unlabelled if not axes(heads[file])] or unlabelled or found
    if len({_owner(file, (_counts_prefix(file) or ("", file.name))[1]) for file in found}) > 1:
        raise InputError(
            f"{folder} holds several samples ({found[0].name}, {found[-1].name}). Name each count file."
        )
    if not found:
        inner_folders = [d for d in folder.iterdir() if d.is_dir() and not d.name.startswith((".", "__"))]
        if len(inner_folders) == 1 and not inner_folders[0].is_symlink():
            return _counts_in(inner_folders[0], bin_size)
        raise InputError(
            f"{folder} holds no count file that stkit knows. Name one sample's folder or its count file, "
            "and unpack any archive first."
        )
    return found[0]

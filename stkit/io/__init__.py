"""Readers, sample sheets, saving and exports."""

from stkit.io._atomic import atomic, atomic_h5
from stkit.io._combine import combine, gene_columns, into_columns, placeholder
from stkit.io._edits import Edits, apply_edits, read_landmarks
from stkit.io._export import export_csv
from stkit.io._images import WarpedImage, tissue_image, warp_image
from stkit.io._limits import LIMITS, check_memory, estimate_memory
from stkit.io._read import read_slice, read_slices, sources
from stkit.io._regions import read_regions, write_regions
from stkit.io._sheet import read_sheet
from stkit.io._source import Source, read_each
from stkit.io._spatialdata import to_spatialdata
from stkit.io._store import FORMAT_VERSION, load, results_file, save, write_csv

__all__ = [
    "FORMAT_VERSION",
    "LIMITS",
    "Edits",
    "Source",
    "WarpedImage",
    "apply_edits",
    "atomic",
    "atomic_h5",
    "check_memory",
    "combine",
    "estimate_memory",
    "export_csv",
    "gene_columns",
    "into_columns",
    "load",
    "placeholder",
    "read_each",
    "read_landmarks",
    "read_regions",
    "read_sheet",
    "read_slice",
    "read_slices",
    "results_file",
    "save",
    "sources",
    "tissue_image",
    "to_spatialdata",
    "warp_image",
    "write_csv",
    "write_regions",
]

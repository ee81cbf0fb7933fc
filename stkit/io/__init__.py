"""Readers, sample sheets, saving and exports."""

from stkit.io._combine import combine
from stkit.io._images import tissue_image
from stkit.io._limits import LIMITS, check_memory, estimate_memory
from stkit.io._source import Source, read_sheet, read_slice, read_slices, sources
from stkit.io._store import FORMAT_VERSION, atomic, load, save, write_csv

__all__ = [
    "FORMAT_VERSION",
    "LIMITS",
    "Source",
    "atomic",
    "check_memory",
    "combine",
    "estimate_memory",
    "load",
    "read_sheet",
    "read_slice",
    "read_slices",
    "save",
    "sources",
    "tissue_image",
    "write_csv",
]

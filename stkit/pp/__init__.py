"""Counts, quality filters, shared genes and normalisation."""

from stkit._core.rows import log_normalize
from stkit.pp._counts import counts, find_counts
from stkit.pp._genes import match_genes, shared_genes
from stkit.pp._image_features import image_features
from stkit.pp._quality import filter_genes, filter_spots, pieces, quality, split_pieces
from stkit.pp._sections import sections

__all__ = [
    "counts",
    "filter_genes",
    "filter_spots",
    "find_counts",
    "image_features",
    "log_normalize",
    "match_genes",
    "pieces",
    "quality",
    "sections",
    "shared_genes",
    "split_pieces",
]

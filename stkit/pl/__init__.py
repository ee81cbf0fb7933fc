"""Figures, shared by notebooks, reports and dashboards."""

from stkit.pl import page, sections
from stkit.pl._charts import bars, composition, curve, paga, sankey, violins
from stkit.pl._dots import Frame, tile
from stkit.pl._glossary import GLOSSARY, explain
from stkit.pl._pair import Pair, plan
from stkit.pl._results import Results, read_scores
from stkit.pl._stack import stack
from stkit.pl._style import grid, palette
from stkit.pl._tissue import lassoed, maps, spatial, umap
from stkit.pl.page import show, start, table

__all__ = [
    "GLOSSARY",
    "Frame",
    "Pair",
    "Results",
    "bars",
    "composition",
    "curve",
    "explain",
    "grid",
    "lassoed",
    "maps",
    "paga",
    "page",
    "palette",
    "plan",
    "read_scores",
    "sankey",
    "sections",
    "show",
    "spatial",
    "stack",
    "start",
    "table",
    "tile",
    "umap",
    "violins",
]

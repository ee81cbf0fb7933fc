"""Figures, shared by notebooks, reports and dashboards."""

from stkit.pl import sections
from stkit.pl._charts import bars, composition, curves, paga, sankey, violins
from stkit.pl._page import show, start, table
from stkit.pl._results import Results
from stkit.pl._stack import stack
from stkit.pl._style import grid, palette
from stkit.pl._tissue import Pair, maps, plan, spatial, umap

__all__ = [
    "Pair",
    "Results",
    "bars",
    "composition",
    "curves",
    "grid",
    "maps",
    "paga",
    "palette",
    "plan",
    "sankey",
    "sections",
    "show",
    "spatial",
    "stack",
    "start",
    "table",
    "umap",
    "violins",
]

"""One of each kind of figure, drawn from the `block` fixture."""

import pandas as pd
from scipy import sparse

from stkit import pl

FLOWS = pd.DataFrame({"source": ["L1", "WM"], "target": ["L1", "WM"], "spots": [5, 1]})
LINKS = pd.DataFrame({"source": ["1"], "target": ["2"], "connectivity": [0.5], "in_tree": [True]})
# Each figure, and words that it must hold
FIGURES = {
    "spatial": (
        lambda a: pl.spatial(a, ["label", "A"], columns=3),
        {"$x^2$ <b>", "_deep", "not measured", "50 µm"},
    ),
    "maps": (lambda a: pl.maps(a.obsm["spatial"], {"{x}": a.obsm["spatial"][:, 0]}), {"{x}", "100"}),
    "umap": (pl.umap, {"UMAP by domain", "2"}),
    "plan": (lambda a: pl.plan(a[:9], a[:9], sparse.eye(9), color="slice", title="Plan"), {"Plan", "a"}),
    "stack": (lambda a: pl.stack(a, "label", surface="_deep"), {"$x^2$ <b>", "d", "50 µm"}),
    "stack by gene": (lambda a: pl.stack(a, "A"), {"A, log counts per 10,000", "not measured"}),
    "violins": (lambda a: pl.violins(a, "A", split="slice"), {"domain", "not measured"}),
    "dotplot": (lambda a: pl.dotplot(a, ["A", "B"]), {"A", "50%", "scaled mean"}),
    "composition": (pl.composition, {"share of spots", "d"}),
    "paga": (lambda a: pl.paga(a, LINKS), {"1", "2"}),
    "sankey": (lambda _: pl.sankey(FLOWS), {"L1", "WM"}),
    "bars": (lambda _: pl.bars(FLOWS, "target", "spots"), {"WM", " 5"}),
    "curve over names": (lambda _: pl.curve(FLOWS, "target", "spots"), {"WM", "spots"}),
    "row": (
        lambda _: [pl.bars(FLOWS, "target", "spots"), pl.curve(LINKS, "connectivity", "in_tree")],
        {"WM", "in_tree"},
    ),
}

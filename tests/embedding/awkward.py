"""Slices at the edge of what can be embedded."""

from stkit.datasets import layered_tissue

AWKWARD = ["20 spots", "1 spot", "3 in all", "10 genes", "1 gene", "identical rows"]
AWKWARD += ["empty spots", "an empty slice", "one position", "collinear"]


def awkward(case):
    adata = layered_tissue(n_slices=2, n_spots=150, n_genes={"10 genes": 10, "1 gene": 1}.get(case, 40))
    counts, first = adata.X.toarray(), (adata.obs["slice"] == "s1").sum()
    if case == "identical rows":
        counts[:] = counts[0]
    elif case == "empty spots":
        counts[::3], counts[:, 0], counts[1, 1] = 0, 0, 1e6
    elif case == "an empty slice":
        counts[first:] = 0
    elif case == "one position":
        adata.obsm["spatial"][:first] = 5
    elif case == "collinear":
        adata.obsm["spatial"][:, 1] = 0
    adata.X = counts
    rows = {
        "20 spots": slice(first + 20),
        "1 spot": slice(first + 1),
        "3 in all": slice(first - 2, first + 1),
    }
    return adata[rows.get(case, slice(None))].copy()

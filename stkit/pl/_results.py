"""A finished run, read once for reports and dashboards."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, io, keys, tl
from stkit.errors import InputError
from stkit.pl._colors import Expression

# table: what it is called, and the step that makes it
_TABLES = {
    "quality": ("quality table", "quality"),
    "alignment_scores": ("alignment scores", "align"),
    "alignment_benchmark": ("alignment benchmark", "benchmark"),
    "center_check": ("check of the centre", "center"),
    "center_markers": ("markers of the centre", "center"),
    "coherence": ("coherence scores", "domains"),
    "markers": ("marker genes", "markers"),
    "conditions": ("comparison of conditions", "conditions"),
    "paga": ("PAGA graph", "domains"),
    "label_flows": ("label flows", "embed"),
    "domain_sharing": ("comparison of domains", "domains"),
    "integration_benchmark": ("integration benchmark", "benchmark"),
    "denoising": ("check of denoising", "denoise"),
}
_NEED_LABELS = ("alignment_scores", "alignment_benchmark", "label_flows")


def default_basis(adata: AnnData) -> str:
    """The aligned positions without their warps, which would change sizes, or else the positions as read."""
    return next(filter(adata.obsm.__contains__, (keys.RIGID, keys.ALIGNED)), keys.SPATIAL)


def read_scores(folders: Mapping[str, Path]) -> pd.DataFrame:
    """The `metrics.csv` of several runs as one table, with each one's name in `dataset`."""
    parts = [pd.DataFrame(columns=["dataset", "step", "subject", "method", "metric", "value"])]
    for name, folder in folders.items():
        if (path := folder / "metrics.csv").is_file():
            parts.append(pd.read_csv(path, dtype=str, keep_default_na=False).assign(dataset=name))
    scores = pd.concat(parts, ignore_index=True)
    return scores.assign(value=pd.to_numeric(scores["value"], errors="coerce")).dropna(subset="value")


class Results:
    """The slices and centres of one dataset. Whatever is missing raises an `InputError` that says why.

    All visitors of a server share one object.
    """

    def __init__(self, adata: AnnData, center: AnnData | None = None, *, name: str = "Results") -> None:
        self.adata: AnnData = adata
        self.center: Any = center
        self.record: dict[str, Any] = adata.uns.get(keys.UNS, {})
        self.run: dict[str, Any] = self.record.get("run", {})
        self.name = str(self.run.get("name") or name)
        self.slices = _access.slice_rows(adata)
        label_key = self.run.get("parameters", {}).get("label_key") or keys.LABEL
        self.label_key: Any = label_key if self.has(label_key) else None

    @classmethod
    def load(cls, folder: Any) -> "Results":
        """Read the folder of a run, with people's edits applied."""
        path = io.results_file(folder)
        center = path.with_name("center.h5ad")
        adata, merged = io.load(path), io.load(center) if center.is_file() else None
        io.apply_edits(adata, path.parent)
        return cls(adata, merged, name=path.resolve().parent.name)

    def has(self, column: str) -> bool:
        """Whether any spot has a value in this column of `obs`."""
        return column in self.adata.obs and bool(self.adata.obs[column].notna().any())

    def need(self, present: bool, what: str, step: str) -> None:
        """Unless `present`, raise an error that names `what` is missing, and why `step` did not make it."""
        if not present:
            skipped = self.run.get("skipped", {"step": [], "reason": []})
            reason = dict(zip(skipped["step"], skipped["reason"], strict=True)).get(step)
            if not reason and step in ("align", "center") and len(self.slices) == 1:
                reason = "there is only one slice"
            reason = reason or "that step was not run, or does not apply"
            raise InputError(f"No {what}: {reason.rstrip('.')}.")

    def table(self, name: str) -> pd.DataFrame:
        """One of the tables that the run stored."""
        table, (what, step) = self.optional(name), _TABLES.get(name, (name, name))
        if table.empty and name in _NEED_LABELS and (count := len(self.labelled)) < 2:
            raise InputError(f"No {what}: that needs labels in two slices, and {count} had them.")
        if table.empty and name in _NEED_LABELS[:2]:
            links = zip(self.pairs["a"], self.pairs["b"], strict=True)
            if not any(self.labels[a] & self.labels[b] for a, b in links):
                raise InputError(f"No {what}: no aligned pair has a label in common.")
        if table.empty and name == "conditions" and self.comparison != keys.CONDITION:
            raise InputError(f"No {what}: the slices do not come from two or more conditions.")
        self.need(len(table) > 0, what, step)
        return table

    def ranked(self, name: str) -> pd.DataFrame:
        """A table of genes with the most telling rows first."""
        table = self.table(name).drop(columns="note", errors="ignore")
        if "rank" in table:
            return table.sort_values("rank", kind="stable")
        return table.iloc[np.lexsort([-table["log2_fold_change"].abs(), table["p_adjusted"]])]

    def notes(self, name: str) -> list[str]:
        """The first few caveats in a table's `note` column."""
        return [str(note) for note in pd.Series(self.table(name).get("note")).dropna().unique() if note][:3]

    def optional(self, name: str) -> pd.DataFrame:
        """A stored table, or an empty one."""
        return self.record.get("tables", {}).get(name, pd.DataFrame())

    @property
    def pairs(self) -> pd.DataFrame:
        """The pairs that were aligned, with their verdicts."""
        pairs = self.record.get(keys.ALIGNMENT, {}).get("pairs", ())
        if keys.ALIGNMENT in self.record and not len(pairs):
            raise InputError("No alignment: no specimen has more than one slice.")
        self.need(len(pairs) > 0, "alignment", "align")
        return pairs

    def verdicts(self) -> pd.DataFrame:
        """The columns of `pairs` that a reader needs."""
        table = self.pairs[["a", "b", "verdict", "overlap", "angle", "mirrored", "scale", "reason"]]
        return table.round({"angle": 0}).rename(columns={"a": "first", "b": "second", "angle": "turned (°)"})

    @cached_property
    def labels(self) -> dict[str, set[Any]]:
        """The labels that each slice uses."""
        column = self.adata.obs.get(self.label_key, pd.Series(np.nan, self.adata.obs_names))
        return {name: set(column.iloc[rows].dropna().unique()) for name, rows in self.slices.items()}

    @property
    def labelled(self) -> list[str]:
        """The slices that have labels."""
        return [name for name, own in self.labels.items() if own]

    @property
    def colorings(self) -> dict[str, str]:
        """The columns of `obs` worth colouring by, under plain names, the most telling first."""
        known = {"Edited domain": keys.EDITED, "Domain": keys.DOMAIN, "Label": self.label_key}
        known |= {"Centre cluster": keys.CENTER_CLUSTER, "Slice": keys.SLICE, "Condition": keys.CONDITION}
        known |= {"Confidence": keys.CONFIDENCE, "Domain confidence": keys.DOMAIN_CONFIDENCE}
        return {title: column for title, column in known.items() if column and self.has(column)}

    @cached_property
    def comparison(self) -> str:
        """The column of `obs` whose groups are compared: conditions if there are several, else slices."""
        several = self.has(keys.CONDITION) and self.adata.obs[keys.CONDITION].nunique() > 1
        return keys.CONDITION if several else keys.SLICE

    @cached_property
    def centers(self) -> dict[str, np.ndarray]:
        """Each centre's rows in `center`, by the name of its template, whose spots it has."""
        self.need(self.center is not None, "centre slice", "center")
        return _access.slice_rows(self.center)

    @cached_property
    def genes(self) -> dict[str, int]:
        """Each gene's column."""
        return {gene: column for column, gene in enumerate(self.adata.var_names)}

    @cached_property
    def measured(self) -> Expression:
        """Call it with several genes for spots × genes, at about the cost of one."""
        return Expression(self.adata)

    @cached_property
    def merged(self) -> Expression:
        """The same for the centres."""
        return Expression(self.center)

    def expression(self, gene: str, *, center: bool = False) -> np.ndarray:
        """A gene's log1p counts per 10,000 at each spot of the slices, or the centres. NaN: not measured."""
        if center and gene in self.genes and gene not in self.center.var_names:
            return np.full(self.center.n_obs, np.nan, np.float32)
        return (self.merged if center else self.measured)([gene]).ravel()

    def denoiser(self, rows: np.ndarray) -> Callable[[str], np.ndarray]:
        """A function that gives a gene's denoised values at these spots, from the stored decoder."""
        self.need("decoder" in self.record, "denoised values", "denoise")
        code = {keys.DECODER_CODE: self.adata.obsm[keys.DECODER_CODE][rows]}
        spots = pd.DataFrame(index=rows.astype(str))
        part = AnnData(obs=spots, obsm=code, uns=self.adata.uns)
        return lambda gene: tl.decode(part, gene).ravel()

    def stack_of(self, name: str) -> str:
        """The slice whose frame this one was moved into."""
        stacks = self.adata.obs.get(keys.STACK)
        return name if stacks is None else str(stacks.iloc[self.slices[name][0]])

    def template_of(self, name: str) -> str:
        """The template of the centre that this slice was merged into."""
        for template in self.centers:
            if self.stack_of(template) == self.stack_of(name):
                return template
        raise InputError(f"No centre values: slice {name} was not merged with any other.")

    def place(self, name: str) -> tuple[np.ndarray, float]:
        """A slice's positions, turned and shifted if it was aligned, and their micrometres per unit."""
        xy = np.asarray(self.adata.obsm[default_basis(self.adata)])[self.slices[name], :2]
        return xy, _access.um_per_unit(self.adata, self.slices.get(self.stack_of(name), self.slices[name])[0])

    def top_genes(self, most: int) -> list[str]:
        """The best marker of each domain, then the second best, and so on."""
        found = self.optional("markers")
        return list(self.ranked("markers")["gene"].astype(str).unique()[:most]) if len(found) else []

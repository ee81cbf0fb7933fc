"""Name, merge, split and draw regions. Every action is saved at once, as an edit."""

from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd
import panel as pn
from anndata import AnnData

from stkit import keys, pl, tl
from stkit.errors import InputError
from stkit.tl._domains import stored_tree

from .parts import Table, Text, flow, ticks
from .tissue import Tissue
from .view import GENE

_GROUPS = "Edited domain"
_SAMPLE = 500_000  # counts above zero, on either side of a test for markers


class Annotate(Tissue):
    """The chosen spots are those of the ticked groups, or else of a lasso on the slice `lassoed`."""

    lassoed: str | None = None

    def build(self) -> list[Any]:
        self.groups = self.watch("groups", ticks([], []))
        self.groups.param.update(align="start", margin=(4, 10))
        self.watch("lasso", pn.widgets.LiteralInput())  # a slice's name, and the rows of the spots inside
        self.text = pn.widgets.TextInput(label="Name", width=190, max_length=80)
        found = self.adata.obs[keys.DOMAIN].nunique() if self.results.has(keys.DOMAIN) else 1
        self.number = pn.widgets.IntInput(label="Number of domains", value=found, start=1, width=130)
        self.summary, self.markers = Text(), Table("markers", self.show_gene, rows=6)
        self.history = Table("edits", rows=6)

        self.follow(self.show_edits)
        self.follow(self.choose, "groups", "lasso")
        controls, maps = self.tissue(1, "groups", "lasso", on_lasso=self.draw_lasso)
        self.follow(self.list_markers, "groups", "lasso")
        tools = pn.Column(
            Text("Tick groups, or drag around tissue with the lasso.", "prose"),
            self.groups,
            pn.Row(
                self.text, self.button("Name or merge", self.name_chosen), self.button("Split", self.split)
            ),
            pn.Row(self.number, self.button("Use this number", self.cut), self.button("Undo", self.undo)),
            pn.Row(
                self.button("Spread marks to all slices", self.spread),
                self.button("Choose nothing", self.clear),
            ),
            self.summary,
            self.markers,
            width=480,
        )
        return [controls, flow(maps, tools), Text("Edits, newest first", "heading"), self.history]

    def colorings(self) -> list[str]:
        return list(dict.fromkeys([_GROUPS, *super().colorings()]))

    def show_edits(self) -> None:
        """A lasso outlasts someone else's edit. Ticks do not, since their groups may now be other tissue."""
        self.seen = self.edits.labels
        self.groups.param.update(value=[], options=list(self.seen.categories))
        self.history.fill(self.edits.history()[::-1])

    def draw_lasso(self, panel: int, corners: np.ndarray) -> None:
        name = list(self.maps.rows)[panel]
        rows = np.flatnonzero(self.maps.inside(name, corners)).tolist()
        self.act(lambda: self.set(groups=[], lasso=(name, rows)))

    def clear(self) -> None:
        self.set(groups=[], lasso=None)

    def choose(self) -> None:
        if self["groups"]:
            self.set(lasso=None)
        self.lassoed, rows = self["lasso"] or (None, [])
        spots = self.seen.isin(self["groups"])
        spots[rows] = True
        self.chosen = spots if spots.any() else None

    def list_markers(self) -> None:
        found = pd.DataFrame()
        said = "" if self.chosen is None else f"{self.chosen.sum():,} spots are chosen."
        # Against other slices, a lassoed slice's own batch effect would pass for markers.
        among = self.results.slices[self.lassoed] if self.lassoed else np.arange(self.adata.n_obs)
        if self.chosen is not None and self.chosen[among].all():
            said += " None are left to compare them with."
        elif self.chosen is not None and self.results.genes:
            found, tested = quick_markers(self.adata, self.chosen, among)
            self.markers.fill(found)
            said += f" Genes that are raised in them: {len(found):,} (adjusted p under 0.05, on {tested:,} spots)."
        self.summary.say(said)
        self.markers.layout.visible = len(found) > 0

    def show_gene(self, row: pd.Series) -> None:
        self.act(lambda: self.set(gene=row["gene"], color=GENE))

    def name_chosen(self) -> None:
        name, groups = " ".join((self.text.value or "").split()), self.groups.value
        if self.chosen is None:
            raise InputError("Tick a group or draw a lasso first.")
        if name.isdecimal():
            raise InputError(f"Numbers change from run to run. Add a word, as in “layer {name}”.")
        if not name and len(groups) < 2:
            raise InputError("Type a name first.")
        name = name or " + ".join(groups)
        kind = "lasso" if self.lassoed else "merge" if len(groups) > 1 else "name"
        source = f"{self.chosen.sum():,} spots of {self.lassoed}" if self.lassoed else " and ".join(groups)
        self.save(kind, np.where(self.chosen, 0, -1), [name], f"{source} → {name}")
        self.text.value = ""

    def split(self) -> None:
        if len(self.groups.value) != 1 or self.chosen is None:
            raise InputError("Tick the one group to split.")
        group, codes = self.groups.value[0], np.full(self.adata.n_obs, -1)
        codes[self.chosen] = self.tree().split(self.chosen, into=2)
        if codes.max() < 1:
            raise InputError(f"The data show no way to split {group}. Use the lasso.")
        free = (
            f"{group}{suffix}" for suffix in ascii_lowercase if f"{group}{suffix}" not in self.groups.options
        )
        names = [next(free), next(free)]
        self.save("split", codes, names, f"{group} → {' and '.join(names)}")

    def cut(self) -> None:
        codes = self.tree().cut(self.number.value)
        self.number.value = count = int(codes.max()) + 1
        self.save("cut", codes, [str(number + 1) for number in range(count)], f"{count} domains")

    def spread(self) -> None:
        """Label every spot that no person has named, from those that have a name.

        With one name only, or no spot left, look on the other slices for what the lassos hold instead.
        """
        edits, names = self.edits, self.seen.categories
        if not edits.drawn.any():
            raise InputError("Draw around some tissue with the lasso and name it first.")
        marks, wanted = np.where(edits.marked, self.seen.codes, -1), np.arange(len(names))
        if edits.marked.all() or len(np.unique(marks[edits.marked])) < 2:
            marks, wanted = np.full(len(marks), -1), np.unique(self.seen.codes[edits.drawn])
            for rows in self.results.slices.values():
                if edits.drawn[rows].any():
                    marks[rows] = np.where(self.seen.codes[rows] < 0, len(names), self.seen.codes[rows])
        space = self.results.record.get("domains", {}).get(keys.DOMAIN, {}).get("embedding_key")
        space = space if space in self.adata.obsm else keys.EMBEDDING
        self.results.need(space in self.adata.obsm, "embedding to spread marks by", "embed")
        found = transferred(self.adata, marks, space)
        codes = np.where((marks < 0) & np.isin(found, wanted), found, -1)
        self.save("spread", codes, names, ", ".join(names[np.unique(codes[codes >= 0])]))

    def tree(self) -> Any:
        if not (tree := stored_tree(self.adata, keys.DOMAIN)):
            raise InputError("These results have no tree of domains. Run them again with the default method.")
        return tree

    def save(self, kind: str, codes: np.ndarray, names: Any, what: str) -> None:
        labels = pd.Categorical.from_codes(codes, list(names))
        self.edits.label(kind, labels, who=self.editor(), what=what, seen=self.seen)
        self.clear()

    def undo(self) -> None:
        self.edits.undo(who=self.editor())
        self.clear()


def transferred(adata: AnnData, marks: np.ndarray, embedding_key: str) -> np.ndarray:
    """`tl.transfer_labels` on whole numbers, where −1 is no label. The shared `adata` stays as it is."""
    obs = adata.obs.assign(marks=pd.Categorical.from_codes(marks, np.arange(marks.max() + 1).astype(str)))
    own = AnnData(obs=obs, obsm=dict(adata.obsm), obsp=dict(adata.obsp), uns=dict(adata.uns))
    tl.transfer_labels(own, "marks", embedding_key=embedding_key)
    found = own.obs["marks_transferred"].array
    return np.append(found.categories.astype(int), -1)[found.codes]


def quick_markers(adata: AnnData, chosen: np.ndarray, among: np.ndarray) -> tuple[pd.DataFrame, int]:
    """The genes that are raised in `chosen` over the rest of `among`, and the size of the sample that was tested."""
    most = max(200, _SAMPLE * adata.n_obs // adata.X.size)
    sides = [among[chosen[among] == side] for side in (True, False)]
    rows = np.sort(np.concatenate([side[pl.sample(len(side), most)] for side in sides]))
    sample = AnnData(
        adata.X[rows], adata.obs.iloc[rows].assign(chosen=chosen[rows]), adata.var[[]], varm=dict(adata.varm)
    )
    table = tl.markers(sample, "chosen", groups=[True]).query("p_adjusted < 0.05 and log2_fold_change > 0")
    return table[["gene", "auc", "log2_fold_change", "p_adjusted"]], len(rows)

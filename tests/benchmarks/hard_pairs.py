"""Pairs of slices whose true alignment is known, cut from the real tissues."""

import json
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise

import numpy as np
import pandas as pd
from anndata import AnnData
from PIL import Image

import stkit
from stkit._core import points
from stkit.registration.transform import rotation
from tests.cases import moved

SERIES = {
    "dlpfc": "dlpfc/*.h5ad",
    "hypothalamus": "hypothalamus_series/*.h5ad",
    "heart": "heart/*.h5ad",
    "drosophila": "drosophila/*.h5ad",
    "synovium 2": "synovium/RA2*.h5ad",
    "synovium 3": "synovium/RA3*.h5ad",
    "her2 A": "her2/A?.tsv.gz",
    "her2 G": "her2/G?.tsv.gz",
}
OTHERS = {
    "baristaseq": "visual_cortex/baristaseq_*.h5ad",
    "stahl": "stahl_breast/slice?.csv",
    "her2 B": "her2_annotated/B1.h5ad",
    "her2 D": "her2_annotated/D1.h5ad",
    "other donor": "dlpfc_other_donor/*.h5ad",
}
TUMOURS = ["her2 A", "her2 G", "her2 B", "her2 D", "stahl"]


@dataclass(frozen=True)
class Case:
    """Two slices, and where the spots of the second belong in the first. Slices that share no tissue have None."""

    kind: str
    tissue: str
    a: AnnData
    b: AnnData
    truth: np.ndarray | None

    def error(self, landed, whole=None):
        """The mean distance from the truth, over the shared tissue, as a share of the width of `whole`, or of `a`."""
        if self.truth is None:
            return np.inf
        xy = self.a.obsm["spatial"]
        shared = points.nearest(xy, self.truth)[0][:, 0] < 1.5 * points.pitch(xy)
        width = np.ptp(xy if whole is None else whole.obsm["spatial"], axis=0).max()
        return np.linalg.norm(landed - self.truth, axis=1)[shared].mean() / width


@cache
def load(data, tissue):
    return [stkit.io.read_slice(path) for path in sorted(data.glob((SERIES | OTHERS)[tissue]))]


@cache
def whole_fit(data, tissue, number):
    """Where the whole second section of a pair lands, as mounted. BaristaSeq's already share a frame."""
    a, b = load(data, tissue)[number : number + 2]
    if tissue == "baristaseq":
        return b.obsm["spatial"]
    return stkit.tl.align_pair(a, b, allow_mirror=False).transform.apply(b.obsm["spatial"])


def true_pairs(data):
    for tissue in SERIES:
        for number, (a, b) in enumerate(pairwise(load(data, tissue))):
            yield Case("consecutive", tissue, a, moved(b, number)[0], whole_fit(data, tissue, number))


def cut(kind, xy_a, xy_b, random):
    """Masks of both slices, whose positions are in one frame."""
    turn = rotation(random.uniform(0, 2 * np.pi))
    low, high = np.quantile(xy_a @ turn, [0.02, 0.98], axis=0)
    a, b = ((xy @ turn - low) / (high - low) for xy in (xy_a, xy_b))
    if kind == "disjoint parts":
        return a[:, 0] < 0.48, b[:, 0] > 0.52
    if kind == "small piece":
        return np.ones(len(a), bool), np.abs(b - random.uniform(0.3, 0.7, 2)).max(axis=1) < random.uniform(
            0.15, 0.25
        )
    half, shift = random.uniform(0.27, 0.33), random.uniform(0.2, 0.45)
    offset = np.array([half * shift, 0])
    return np.abs(a - 0.5 + offset).max(axis=1) < half, np.abs(b - 0.5 - offset).max(axis=1) < half


def hard_pairs(data, seed=0):
    """Windows, parts and pieces of consecutive sections, and sections of different patients."""
    random = np.random.default_rng(seed)
    for tissue in [*SERIES, "baristaseq"]:
        sections = load(data, tissue)
        for kind in ("shifted windows", "disjoint parts", "small piece"):
            for turn in range(16 if tissue == "dlpfc" else 9):
                number = turn % (len(sections) - 1)
                (a, b), truth = sections[number : number + 2], whole_fit(data, tissue, number)
                in_a, in_b = cut(kind, a.obsm["spatial"], truth, random)
                if min(in_a.sum(), in_b.sum()) >= 20:
                    posed = moved(b[in_b], random.integers(2**32))[0]
                    yield Case(
                        kind, tissue, a[in_a], posed, None if kind == "disjoint parts" else truth[in_b]
                    )
    patients = [*combinations(TUMOURS, 2), ("synovium 2", "synovium 3"), ("dlpfc", "other donor")]
    for one, other in patients:
        for turn in range(4):
            a, b = (load(data, name)[turn % len(load(data, name))] for name in (one, other))
            a, b = (b, a) if turn % 2 else (a, b)
            yield Case("other patient", f"{one}, {other}", a, moved(b, random.integers(2**32))[0], None)


def known_traps(data):
    """Pairs that invite a confident wrong answer."""
    sections = load(data, "dlpfc")
    a, b = sections[2:]
    xy, truth = a.obsm["spatial"], whole_fit(data, "dlpfc", 2)
    low, size = xy.min(axis=0), np.ptp(xy, axis=0)
    in_a, in_b = (
        np.abs((own - low) / size - [x, 0.5]).max(axis=1) < 0.3 for own, x in ((xy, 0.41), (truth, 0.59))
    )
    yield Case("shifted windows", "dlpfc", a[in_a], b[in_b], truth[in_b])
    yield Case("other patient", "dlpfc", sections[0], *load(data, "other donor"), None)
    for tissue, number in (("dlpfc", 0), ("dlpfc", 2), ("hypothalamus", 1), ("baristaseq", 0)):
        whole = load(data, tissue)[number]
        left = whole.obsm["spatial"][:, 0] < np.median(whole.obsm["spatial"][:, 0])
        yield Case("left and right", tissue, whole[left], whole[~left], None)

    cells = load(data, "baristaseq")[0]
    xy, in_a = cells.obsm["spatial"], np.random.default_rng(0).random(cells.n_obs) < 0.5
    diagonal = ((xy - xy.min(axis=0)) / np.ptp(xy, axis=0)).sum(axis=1)
    in_a, in_b = in_a & (diagonal > 0.4), ~in_a & (diagonal < 1.6)
    turned = cells[in_b].copy()
    turned.obsm["spatial"] = xy[in_b] @ rotation(np.radians(40))
    yield Case("random halves", "baristaseq", cells[in_a], turned, xy[in_b])


def histology(data, name):
    """A DLPFC section with its thumbnail and layers, and no genes."""
    folder = data / "dlpfc_histology"
    table = pd.read_csv(folder / f"{name}.csv", index_col="barcode")
    scale = json.loads((folder / "image_scales.json").read_text())[f"{name}.png"]
    entry = {"images": {"lowres": np.asarray(Image.open(folder / f"{name}.png"))}}
    entry["scalefactors"] = {"tissue_lowres_scalef": scale}
    section = AnnData(obs=table[["label"]], obsm={"spatial": table[["x", "y"]].to_numpy(float)})
    section.uns["spatial"] = {str(name): entry}
    stkit.pp.image_features(section)
    return section

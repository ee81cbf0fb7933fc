"""Verdicts, sizes and histology on the real tissues, with default settings and from random poses."""

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.spatial import ConvexHull

import stkit
from stkit._core import points
from stkit.registration.transform import rotation
from tests import cases
from tests.benchmarks import hard_pairs
from tests.benchmarks.measure import DATA
from tests.cases import moved

align_pair = stkit.tl.align_pair


def agreement(a, b, landed):
    if "label" not in a.obs or "label" not in b.obs:
        return np.nan
    return stkit.metrics.neighbour_agreement(a.obsm["spatial"], landed, a.obs["label"], b.obs["label"])[0]


def judged(case):
    pair = align_pair(case.a, case.b)
    landed = pair.transform.apply(case.b.obsm["spatial"])
    whole = None if case.truth is None else hard_pairs.load(DATA, case.tissue)[0]
    row = {"kind": case.kind, "tissue": case.tissue, "pairs": 1}
    row |= {verdict: pair.verdict == verdict for verdict in ("good", "doubtful", "no match")}
    return row | {
        "good but wrong": row["good"] and case.error(landed, whole) > 0.1,
        "by the cut's own width": row["good"] and case.error(landed) > 0.1,
        "agreement": agreement(case.a, case.b, landed),
    }


def tally(cases, *by):
    groups = pd.DataFrame(map(judged, cases)).groupby(list(by), sort=False)
    return groups.sum(numeric_only=True).assign(agreement=groups["agreement"].mean()).reset_index()


def hard(_):
    """The truth is the fit of the whole sections, and wrong is off by a tenth of the whole tissue's width."""
    seeds = range(11, 17)  # lower ones served for tuning
    cases = (case for seed in seeds for case in hard_pairs.hard_pairs(DATA, seed))
    yield from tally(cases, "kind").drop(columns="agreement").to_dict("records")


def traps(_):
    yield from tally(hard_pairs.known_traps(DATA), "kind", "tissue").iloc[:, :-2].to_dict("records")


def consecutive(_):
    table = tally(hard_pairs.true_pairs(DATA), "tissue")
    yield from table[["tissue", "pairs", "good", "doubtful", "no match", "agreement"]].to_dict("records")


def series(_):
    """Each labelled region's hull in the default stack, over its hull as measured."""
    for tissue in ("dlpfc", "hypothalamus"):
        adata = cases.joined(
            [moved(side, seed)[0] for seed, side in enumerate(hard_pairs.load(DATA, tissue))]
        )
        stkit.tl.stack(adata)
        measured = adata.obsm["spatial"] * adata.obs[["um_per_unit"]].fillna(1).to_numpy()
        regions = [
            rows
            for rows in adata.obs.groupby(["slice", "label"], observed=True).indices.values()
            if len(rows) > 20
        ]
        areas = [
            ConvexHull(adata.obsm["spatial_3d"][rows, :2]).volume / ConvexHull(measured[rows]).volume
            for rows in regions
        ]
        row = {
            "tissue": tissue,
            "least area": min(areas),
            "most": max(areas),
            "stacks": adata.obs["stack"].nunique(),
        }
        for key in ("spatial_aligned", "spatial_rigid"):
            row[key] = np.mean(
                [
                    stkit.metrics.neighbour_agreement(
                        a.obsm[key], b.obsm[key], a.obs["label"], b.obs["label"]
                    )[0]
                    for a, b in pairwise(cases.split(adata))
                ]
            )
        yield row | {"notes": (adata.uns["stkit"]["alignment"]["slices"]["note"].str.contains("order")).sum()}


def rigid_copies(_):
    """Opposite crops of one section: with the same counts, and with each count given to one of them."""
    random = np.random.default_rng(0)
    for tissue, number in (("dlpfc", 0), ("dlpfc", 2), ("her2 G", 1), ("hypothalamus", 1)):
        whole = hard_pairs.load(DATA, tissue)[number]
        for split in (False, True) if tissue != "hypothalamus" else (False,):
            a, b, errors = whole.copy(), whole.copy(), []
            if split:
                a.X.data = random.binomial(whole.X.data.astype(int), 0.5).astype(a.X.dtype)
                b.X.data -= a.X.data
            for degrees in (10, 70, 130):
                in_a, in_b = cases.opposite_crops(a, b.obsm["spatial"], degrees)
                posed = moved(b[in_b], degrees)[0]
                landed = align_pair(a[in_a], posed).transform.apply(posed.obsm["spatial"])
                errors.append(np.linalg.norm(landed - b.obsm["spatial"][in_b], axis=1))
            errors = np.concatenate(errors) / points.spacing(whole.obsm["spatial"])
            yield {
                "tissue": tissue,
                "split counts": split,
                "mean spacings": errors.mean(),
                "most": errors.max(),
            }


def pieces(_):
    """A section cut in two, with one piece turned by 60° and set apart."""
    for tissue, number in (("dlpfc", 0), ("dlpfc", 2), ("synovium 3", 0)):
        a, b = hard_pairs.load(DATA, tissue)[number : number + 2]
        xy, b = b.obsm["spatial"], b.copy()
        right, truth = xy[:, 0] > np.quantile(xy[:, 0], 0.6), hard_pairs.whole_fit(DATA, tissue, number)
        middle = xy[right].mean(axis=0)
        b.obsm["spatial"] = np.where(
            right[:, None], (xy - middle) @ rotation(np.pi / 3) + middle + [0.5 * np.ptp(xy[:, 0]), 0], xy
        )
        pair = align_pair(a, b)
        errors = (
            np.linalg.norm(pair.transform.apply(b.obsm["spatial"]) - truth, axis=1)
            / np.ptp(truth, axis=0).max()
        )
        yield {
            "tissue": tissue,
            "verdict": pair.verdict,
            "pieces": pair.transform.n_pieces,
            "far off": np.mean(errors > 0.1),
            "mean error": errors.mean(),
        }


def foreign(_):
    """Another patient's section, second in a series."""
    for tissue, other, number in (
        ("her2 A", "stahl", 2),
        ("her2 A", "her2 G", 1),
        ("dlpfc", "other donor", 0),
    ):
        first, *rest = hard_pairs.load(DATA, tissue)[:4]
        adata = cases.joined([first, hard_pairs.load(DATA, other)[number], *rest])
        stkit.tl.align(adata)
        stacks = adata.uns["stkit"]["alignment"]["slices"]["stack"]
        yield {"series": tissue, "foreign": other, "stacks": " ".join(map(str, pd.factorize(stacks)[0]))}


def histology(_):
    for name in (151507, 151508, 151509, 151673, 151674, 151675):
        a, b = hard_pairs.histology(DATA, name), moved(hard_pairs.histology(DATA, name + 1), name)[0]
        pair = align_pair(a, b, use_rep="X_image")
        yield {
            "first": name,
            "verdict": pair.verdict,
            "agreement": agreement(a, b, pair.transform.apply(b.obsm["spatial"])),
        }


def image_with_expression(_):
    sections = [side.copy() for side in hard_pairs.load(DATA, "dlpfc")]
    for name, side in enumerate(sections, 151673):
        side.obsm["X_image"] = hard_pairs.histology(DATA, name)[side.obs_names].obsm["X_image"].copy()
    for number, (a, b) in enumerate(pairwise(sections)):
        b, row = moved(b, number)[0], {"first": 151673 + number}
        for title, use_rep in {"expression": None, "with the image": ["X", "X_image"]}.items():
            pair = align_pair(a, b, use_rep=use_rep)
            row[title] = agreement(a, b, pair.transform.apply(b.obsm["spatial"]))
            row[f"verdict, {title}"] = pair.verdict
        yield row


PARTS = [consecutive, hard, traps, series, rigid_copies, pieces, foreign, histology, image_with_expression]

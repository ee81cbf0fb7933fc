"""Alignment quality on real and simulated data."""

from itertools import pairwise, permutations, product

import numpy as np
import pandas as pd

import stkit
from stkit._core import points
from tests import cases
from tests.benchmarks.measure import DATA
from tests.cases import PASTE, moved
from tests.oracles import DenseProblem

align_pair = stkit.tl.align_pair


def scores(a, b, seed, mirror=None, **options):
    posed, pose = moved(b, seed, mirror=mirror)
    pair, labels = align_pair(a, posed, **options), (a.obs["label"], b.obs["label"])
    landed = pair.transform.apply(posed.obsm["spatial"])
    agreement, coverage = stkit.metrics.neighbour_agreement(a.obsm["spatial"], landed, *labels)
    accuracy, back = stkit.metrics.plan_accuracy(pair.plan, *labels), pair.transform @ pose
    row = {"plan accuracy": accuracy, "overlap": pair.overlap, "agreement": agreement, "coverage": coverage}
    return row | {"verdict": pair.verdict, "degrees": back.angle, "mirrored": back.mirrored}, pair


def paste_dlpfc(_):
    for number, (a, b) in enumerate(pairwise(cases.dlpfc(DATA))):
        row, pair = scores(a, b, number, **PASTE)
        yield {
            "pair": number + 1,
            "objective": DenseProblem(a, b).objective(pair.plan),
            "reported": pair.objective,
        } | row


def paste_small(_):
    for name, series in cases.tumours(DATA).items():
        for number, (a, b) in enumerate(pairwise(series)):
            problem = DenseProblem(a, b)
            ours, pot = (
                problem.objective(align_pair(a, moved(b, number)[0], **PASTE).plan),
                problem.best(a, b),
            )
            yield {
                "pair": f"{name} {number + 1}–{number + 2}",
                "stkit": ours,
                "POT": pot,
                "ratio": ours / pot,
            }


def simulation(_):
    published = pd.read_csv(DATA / "stahl_breast/published_simulation_accuracy.csv")
    published = published.query("mode == 'pairwise'").set_index(["slice", "setting", "pseudocount"])[
        "accuracy"
    ]
    for (number, source), pseudocount in product(enumerate(cases.stahl(DATA), 1), range(1, 6)):
        copies = [
            moved(stkit.datasets.replicate(source, pseudocount=pseudocount, rng=seed), seed)[0]
            for seed in range(5)
        ]
        row = {"slice": number, "pseudocount": pseudocount}
        for alpha, runs in ((0.1, copies), (0, copies[:2])):
            plans = [align_pair(source, copy, alpha=alpha, **PASTE).plan for copy in runs]
            row[f"α = {alpha}"] = np.mean(
                [cases.simulation_accuracy(source, *run) for run in zip(runs, plans, strict=True)]
            )
        yield row | {"published": published[f"slice{number}", "alpha=0.1", pseudocount]}


def default_dlpfc(_):
    for number, (a, b) in enumerate(pairwise(cases.dlpfc(DATA))):
        row, pair = scores(a, b, number)
        same = a.obs["label"].to_numpy(str)[:, None] == b.obs["label"].to_numpy(str)
        right = np.asarray(pair.plan.multiply(same).sum(axis=1)).ravel()[pair.matched_a] * a.n_obs
        fifths = np.array_split(right[np.argsort(pair.confidence_a[pair.matched_a])], 5)
        yield {"pair": number + 1} | row | {f"Q{k + 1}": fifth.mean() for k, fifth in enumerate(fifths)}


def crops(_):
    for number, (a, b) in enumerate(pairwise(cases.dlpfc(DATA))):
        whole, spacing = (
            align_pair(a, b).transform.apply(b.obsm["spatial"]),
            points.spacing(a.obsm["spatial"]),
        )
        errors, misses = [], []
        for degrees in range(4, 360, 15):
            in_a, in_b = cases.opposite_crops(a, whole, degrees)
            posed = moved(b[in_b], degrees)[0]
            pair = align_pair(a[in_a], posed)
            errors.append(
                np.linalg.norm(pair.transform.apply(posed.obsm["spatial"]) - whole[in_b], axis=1).mean()
                / spacing
            )
            misses.append(
                abs(pair.overlap - np.mean(points.nearest(whole[in_b], a.obsm["spatial"][in_a])[0] < spacing))
            )
        yield {
            "pair": number + 1,
            "over 1.5": sum(error > 1.5 for error in errors),
            "mean error": np.mean(errors),
            "worst": max(errors),
            "worst overlap error": max(misses),
        }


def semi_synthetic(_):
    for seed in range(5):
        yield {"seed": seed} | scores(*cases.semi_synthetic(DATA, seed), seed)[0]


def baristaseq(_):
    for (first, second), mirror in product(permutations(range(3), 2), (False, True)):
        slices = cases.baristaseq(DATA)
        yield {"pair": f"{first + 1}–{second + 1}", "given mirrored": mirror} | scores(
            slices[first], slices[second], first, mirror
        )[0]


def series(_):
    for seed, bend, ruined in product(range(2), (0.0, 0.04), (False, True)):
        slices = cases.simulated(n_slices=20, n_spots=1000, n_genes=200, bend=bend, rng=seed)
        if ruined:
            slices[10].X = slices[10].X[np.random.default_rng(seed).permutation(slices[10].n_obs)]
        adata = stkit.io.combine({f"s{number}": side for number, side in enumerate(slices)})
        stkit.tl.align(adata)
        gaps = np.linalg.norm(adata.obsm["spatial_aligned"] - adata.obsm["spatial_true"], axis=1) / 100
        errors = pd.Series(gaps).groupby(adata.obs["slice"].cat.codes.to_numpy()).mean()
        row = {"seed": seed, "bend": bend, "ruined": ruined, "first": errors[1], "last": errors[19]}
        notes = adata.uns["stkit"]["alignment"]["slices"]["note"].str.contains("order").sum()
        yield row | {
            "worst sound": errors.drop(10).max(),
            "stacks": adata.obs["stack"].nunique(),
            "order flags": notes,
        }


def order_flags(_):
    for size in (250, 1000):
        slices, row = cases.simulated(n_slices=60, n_spots=size, n_genes=200), {"spots": size}
        adata = cases.joined(slices)
        stkit.tl.align(adata)
        notes = adata.uns["stkit"]["alignment"]["slices"]["note"]
        yield row | {"sections in order": len(slices), "flagged": notes.str.contains("order").sum()}


PARTS = [
    paste_dlpfc,
    paste_small,
    simulation,
    default_dlpfc,
    crops,
    semi_synthetic,
    baristaseq,
    series,
    order_flags,
]

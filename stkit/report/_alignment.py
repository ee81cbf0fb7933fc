"""How the slices were aligned and stacked."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from stkit import keys, pl
from stkit.pl import Results
from stkit.report._parts import Concern, Items, counted, heading, listed, maps, section, set_aside, table

_MOST_PAIRS = 6  # named in the summary


def _worst_first(pairs: pd.DataFrame) -> pd.DataFrame:
    grade = pairs["verdict"].astype(str).map({"no match": 0, "doubtful": 1, "good": 2})
    return pairs.assign(grade=grade).sort_values(["grade", "evidence"])


def findings(results: Results) -> Iterator[str]:
    pairs, scores = results.pairs, results.optional("alignment_scores")
    good, weak = pairs[pairs["verdict"] == "good"], pairs[pairs["verdict"] != "good"]
    shared = f", sharing {good['overlap'].mean():.0%} of their tissue on average" if len(good) else ""
    yield f"{len(good)} of {counted(len(pairs), 'pair')} of slices aligned well{shared}."
    if len(scores := scores.dropna(subset="plan_accuracy") if len(scores) else scores):
        yield (
            f"{scores['plan_accuracy'].mean():.0%} of matched spots carry the same label, in the "
            f"{counted(len(scores), 'pair')} with labels. {_use_of_labels(results)}"
        )
    if aside := set_aside(results):
        still = ", but not out of the domains and markers" if results.has(keys.DOMAIN) else ""
        yield Concern(f"{listed(aside)} matched no other slice: set aside, and left out of the stack{still}.")
    for pair in _worst_first(weak).head(_MOST_PAIRS).sort_index().itertuples():
        yield Concern(f"{pair.a} and {pair.b}: {pair.verdict}. {pair.reason}")
    if len(weak) > _MOST_PAIRS:
        yield Concern(f"In all, {len(weak)} pairs are doubtful or no match.")
    slices = results.record[keys.ALIGNMENT]["slices"].astype(str)
    noted = slices[(slices["note"] != "") & ~slices["slice"].isin(aside)]
    for note, names in noted.groupby("note")["slice"]:
        yield Concern(f"{listed(names)}. {note}")


def representations(results: Results) -> list[str]:
    """What the alignment compared: "X" for expression, keys of `obsm` and columns of `obs`."""
    used = results.record.get(keys.ALIGNMENT, {}).get("parameters", {}).get("use_rep")
    return ["X"] if used is None else [str(name) for name in np.atleast_1d(used)]


def _use_of_labels(results: Results) -> str:
    if results.label_key in representations(results):
        return "The same labels were used to align, so that is no independent check."
    return "Labels were not used to align."


def _moves(results: Results) -> Iterator[str]:
    """What was done to the pairs that were stacked."""
    pairs = results.pairs[results.pairs["stacked"]]
    if pairs.empty:
        yield "No pair matched, so no slice was moved."
        return
    yield f"Rotations and translations joined {counted(len(pairs), 'pair')} of slices."
    for chosen, change in (
        (pairs["mirrored"], "A mirror image was taken"),
        (~np.isclose(pairs["scale"], 1, atol=0.005), "The second slice was rescaled"),
        (pairs["warped"], "A smooth warp (a cubic B-spline) was added"),
    ):
        if chosen.any():
            names = [f"{pair.b} onto {pair.a}" for pair in pairs[chosen].itertuples()]
            yield f"{change} in {'every pair' if chosen.all() and len(pairs) > 1 else listed(names, 3)}."


def methods(results: Results) -> Iterator[str]:
    pairs, used = results.pairs, results.record[keys.ALIGNMENT]["parameters"]
    words = {"X": "expression", keys.IMAGE: "features of the tissue images"}
    sources = listed(words.get(name, f"“{name}”") for name in representations(results))
    yield f"Neighbouring slices of each specimen were registered on {sources}."
    if used.get("landmarks"):
        yield f"Landmarks guided {counted(used['landmarks'], 'pair')}."
    verdicts = pairs["verdict"].astype(str).value_counts()
    tally = listed(f"{count} “{verdict}”" for verdict, count in verdicts.items())
    yield f"Fits were tested against surrogate tissue, with the verdicts {tally}."
    yield from _moves(results)
    if aside := set_aside(results):
        yield f"{listed(aside)} matched no other slice and {'was' if len(aside) == 1 else 'were'} not stacked."
    if pairs["stacked"].any():
        overlap = "an estimated overlap" if used["overlap"] == "auto" else f"an overlap of {used['overlap']}"
        cost = {"kl": "Kullback–Leibler"}.get(used["cost"], used["cost"].title())
        yield (
            "Spots were then matched by fused Gromov–Wasserstein optimal transport, after Zeira et al. (2022), "
            f"with α = {used['alpha']} (the weight of geometry), the {cost} cost and {overlap}."
        )


@section
def pairs(results: Results, *, max_pairs: int = 6, details: bool = False) -> Items:
    """Verdicts, and pairs before and after alignment. `details` adds match lines, the warp and confidence."""
    found = results.pairs.astype({"verdict": str})
    yield " ".join(_moves(results))
    yield from table(results.verdicts(), "pairs")
    yield (
        "Below, small dots are the second slice. In a good alignment, like colours lie on each other. "
        "Unmatched spots have their slice's colour: they are tissue that the other slice lacks."
    )
    if len(found) > max_pairs:
        yield f"{max_pairs} of {len(found)} pairs are drawn: the least certain. The dashboard has all."
    for row in _worst_first(found).head(max_pairs).sort_index().itertuples():
        pair = pl.Pair(results.adata, row.a, row.b)
        yield heading(f"{row.b} onto {row.a}", row.verdict)
        if not row.stacked:
            yield "This best fit is drawn only so that you can judge it. The stack does not use it."
        # Labels are the better witness, since the alignment helps to shape the domains.
        anatomy = keys.DOMAIN if results.has(keys.DOMAIN) else None
        anatomy = results.label_key if {row.a, row.b} <= set(results.labelled) else anatomy
        panels = [
            pair.overlay("before", anatomy, size=200, key=False),
            pair.overlay("after", anatomy, size=200),
        ]
        panels += [pair.overlay(size=200)] if anatomy else []
        yield pl.grid([*panels, pair.left_out(size=200, key=False)], 4, linked=True)
        if details:
            confidence = pair.overlay(color=keys.CONFIDENCE, size=280)
            yield pl.grid([pair.matches(size=280), pair.warp(size=280), confidence], 3)


@section
def stack(results: Results, *, max_slices: int = 10) -> Items:
    """The 3D stack, and each spot's confidence."""
    results.need(len(results.pairs) > 0 and keys.SPATIAL_3D in results.adata.obsm, "3D stack", "align")
    title, color = next(iter(results.colorings.items()))
    yield pl.stack(results.adata, color)
    yield f"Coloured by {title.lower()}. Drag to rotate, and click the legend to hide a group."
    if results.adata.obs[keys.STACK].nunique() > 1:
        yield "Slices that were not joined to the main stack stand beside it."
    yield heading("Confidence of each spot's match")
    yield from maps(results, keys.CONFIDENCE, max_slices, image=False)
    yield "Over all of a slice's pairs, from 0 (dark, no partner) to 1 (yellow)."

"""How the slices were aligned and stacked."""

import numpy as np
import pandas as pd

from stkit import keys, pl
from stkit.pl import Results, page
from stkit.report._parts import Concern, Items, counted, heading, listed, maps, section, set_aside, table

_MOST_PAIRS = 6  # named in the summary
_SIZE = 260  # of a pair's maps, so that three and their legends fit the page


def _worst(pairs: pd.DataFrame, most: int) -> pd.DataFrame:
    grade = pairs["verdict"].astype(str).map({"no match": 0, "doubtful": 1, "good": 2})
    return pairs.assign(grade=grade).sort_values(["grade", "stacked", "evidence"]).head(most).sort_index()


def representations(results: Results) -> list[str]:
    """What the alignment compared: "X" for expression, keys of `obsm` and columns of `obs`."""
    used = results.record.get(keys.ALIGNMENT, {}).get("parameters", {}).get("use_rep")
    return ["X"] if used is None else list(np.atleast_1d(used))


def findings(results: Results) -> Items:
    pairs = results.pairs
    good = pairs[(pairs["verdict"] == "good") & pairs["stacked"]]
    shared = f", sharing {good['overlap'].mean():.0%} of their tissue on average" if len(good) else ""
    yield f"{len(good)} of {counted(len(pairs), 'pair')} of slices aligned well{shared}."
    if len(accuracy := pd.Series(results.optional("alignment_scores").get("plan_accuracy")).dropna()):
        did_guide = results.label_key in representations(results)
        used = "guided the alignment" if did_guide else "were not used to align"
        where = f"in the {counted(len(accuracy), 'pair')} with labels"
        yield f"{accuracy.mean():.0%} of matched spots carry the same label, {where}. Labels {used}."
    slices = results.record[keys.ALIGNMENT]["slices"].astype(str)
    for note, names in slices[slices["note"] != ""].groupby("note")["slice"]:
        yield Concern(f"{listed(names)}: {note[0].lower()}{note[1:]}")
    for pair in _worst(weak := pairs.drop(good.index), _MOST_PAIRS).itertuples():
        yield Concern(f"{pair.a} and {pair.b}: {pair.verdict}. {pair.reason}")
    if len(weak) > _MOST_PAIRS:
        yield Concern(f"In all, {len(weak)} pairs did not align well.")


def _moves(results: Results) -> Items:
    """What was done to the pairs that were stacked."""
    pairs, slices = results.pairs[results.pairs["stacked"]], results.record[keys.ALIGNMENT]["slices"]
    yield (
        f"Rotation and translation joined {counted(len(pairs), 'pair')}."
        if len(pairs)
        else "No slice was moved."
    )
    names = pairs["b"].astype(str) + " onto " + pairs["a"].astype(str)
    for chosen, change in (
        (pairs["mirrored"], "A mirror image was taken"),
        (~np.isclose(pairs["scale"], 1, atol=0.005), "Coordinates were rescaled"),
        (pairs["warped"], "A smooth warp (a cubic B-spline) was added"),
    ):
        if chosen.any():
            yield f"{change} for {'every pair' if chosen.all() and len(pairs) > 1 else listed(names[chosen])}."
    if pairs["warped"].any() and not results.record.get("stack", {}).get("warped", True):
        yield "Warps served only to match spots: the stack keeps the measured sizes."
    if "pieces" in slices and len(torn := slices["slice"][slices["pieces"] > 1]):
        yield f"Separate pieces of tissue were moved on their own in {listed(torn)}."
    if aside := set_aside(results):
        yield f"Slices that matched no other were not stacked: {listed(aside)}."


def methods(results: Results) -> Items:
    pairs, used = results.pairs, results.record[keys.ALIGNMENT]["parameters"]
    words = {"X": "expression", keys.IMAGE: "features of the tissue images"}
    sources = listed(words.get(name, f"“{name}”") for name in representations(results))
    landmarks = f", with landmarks in {counted(used['landmarks'], 'pair')}" if used["landmarks"] else ""
    yield f"Neighbouring slices of each specimen were registered on {sources}{landmarks}."
    tally = listed(f"{n} “{verdict}”" for verdict, n in pairs["verdict"].astype(str).value_counts().items())
    yield f"Tests of the fits against surrogate tissue gave {tally}."
    yield from _moves(results)
    if pairs["stacked"].any():
        overlap = "an estimated overlap" if used["overlap"] == "auto" else f"an overlap of {used['overlap']}"
        cost = {"kl": "Kullback–Leibler"}.get(used["cost"], used["cost"].title())
        yield "Spots were matched by fused Gromov–Wasserstein optimal transport, after Zeira et al. (2022),"
        yield f"with α = {used['alpha']} (the weight of geometry), the {cost} cost and {overlap}."


@section
def pairs(results: Results, *, max_pairs: int = 6, details: bool = False) -> Items:
    """Verdicts, and pairs before and after alignment. `details` adds match lines, the warp and confidence."""
    yield " ".join(_moves(results))
    yield from table(results.verdicts(), "pairs")
    yield "Below, the second slice lies over the first. In a good alignment, like colours lie on each other."
    if len(results.pairs) > max_pairs:
        yield f"{max_pairs} of {len(results.pairs)} pairs are drawn: the least certain. The dashboard has all."
    for row in _worst(results.pairs, max_pairs).itertuples():
        pair = pl.Pair(results.adata, row.a, row.b)
        yield heading(f"{row.b} onto {row.a}", page.badge(row.verdict))
        if not row.stacked:
            yield "This best fit is drawn only so that you can judge it. The stack does not use it."
        # Labels are the better witness, since the alignment helps to shape the domains.
        anatomy = keys.DOMAIN if results.has(keys.DOMAIN) else None
        anatomy = results.label_key if {row.a, row.b} <= set(results.labelled) else anatomy
        before = pair.overlay("before", anatomy, size=_SIZE, key=False)
        after = pair.overlay("after", anatomy, size=_SIZE)
        yield pl.grid([before, after, pair.left_out(size=_SIZE)], 3, linked=True)
        if details:
            confidence = pair.overlay(color=keys.CONFIDENCE, size=_SIZE)
            yield pl.grid([pair.matches(size=_SIZE), pair.warp(size=_SIZE), confidence], 3)


@section
def stack(results: Results, *, max_slices: int = 10) -> Items:
    """The 3D stack, and each spot's confidence."""
    results.need(len(results.pairs) > 0 and keys.SPATIAL_3D in results.adata.obsm, "3D stack", "align")
    yield pl.stack(results.adata, next(iter(results.colorings.values())))
    yield page.text("Drag to rotate, and click the legend to hide a group.", "caption stkit-screen")
    if results.adata.obs[keys.STACK].nunique() > 1:
        yield "Slices that were not joined to the main stack stand beside it."
    yield heading("Confidence of each spot's match")
    yield from maps(results, keys.CONFIDENCE, max_slices, image=False)
    yield "Over all of a slice's pairs, from 0 (dark, no partner) to 1 (yellow)."

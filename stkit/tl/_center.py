"""Merge a specimen's slices into one centre slice."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from stkit import _access, keys, pp
from stkit._core import points
from stkit._core.rows import log_normalize, mix_rows
from stkit._core.threads import blocks, one_blas_thread, spread
from stkit.errors import InputError
from stkit.registration import pair
from stkit.registration.frame import Slice
from stkit.registration.transform import Transform
from stkit.tl._align import ensure_aligned, stored, transforms
from stkit.tl._align_pair import Inputs, check_settings
from stkit.transport import nmf
from stkit.transport.center import CenterSettings, merge_pools, merge_spots, mixing, needs_pooling
from stkit.transport.sharpen import sharpen

logger = logging.getLogger(__name__)

CENTER = "center"  # in obsp of the slices, and in uns["stkit"] of the centre


@one_blas_thread
def center(
    adata: AnnData,
    *,
    specimen: str | None = None,
    template: str | None = None,
    rank: int = 15,
    cost: Literal["kl", "euclidean"] = "kl",
    alpha: float = 0.1,
    overlap: float | Literal["auto"] = "auto",
    slice_weights: Mapping[str, float] | Sequence[float] | None = None,
    weights: str | None = None,
    smoothing: float = 0.1,
    keep_unmatched: bool = False,
    max_rounds: int = 10,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    rng: int = 0,
) -> AnnData:
    """Merge one specimen's slices on the spots of a template (Zeira et al. 2022), aligning them if need be.

    Slices that do not match the template are left out. The plans from the template's spots to every merged
    slice are written to `adata.obsp["center"]`.

    Parameters
    ----------
    specimen
        Needed only if several specimens have more than one slice, and no template is named.
    template
        The slice that gives the positions. By default, the one with the most spots in the largest stack.
    rank
        Number of factors; never more than there are genes or spots.
    cost
        "kl" on counts, or "euclidean" on log-normalised values.
    alpha, weights
        As in `align_pair`.
    overlap
        The share of the template that each slice must match, or "auto" to estimate it.
    slice_weights
        One weight for each slice, by name or in order. A template of weight 0 adds no counts. By default,
        a slice has the template's weight if the two differ only by chance, falling to half if by much more.
    smoothing
        How far each sweep of the factorisation draws a spot's factors to its neighbours', from 0 (as in the
        paper) to 1. `X` is never smoothed.
    keep_unmatched
        Merge slices that seem no match too, at their best rigid fit with full overlap, as the paper does.

    Returns
    -------
    A new AnnData with the template's `obs` and positions: the full-rank average in `X`, W in `obsm["X_nmf"]`,
    H transposed in `varm["nmf"]`, and how many slices reached each spot in `obs["n_slices"]`.
    """
    _access.lookup(dict.fromkeys(["kl", "euclidean"]), cost, "The list of costs")
    checked = check_settings(alpha, cost, None, overlap, True, "auto", True, rng)
    for option, value in (("rank", rank), ("max_rounds", max_rounds)):
        if not (isinstance(value, Integral) and value >= 1):
            raise InputError(f"{option} is {value!r}. It must be a whole number, 1 or more.")
    if not (isinstance(smoothing, Real) and 0 <= smoothing <= 1):
        raise InputError(f"smoothing is {smoothing!r}. It must be a number from 0 to 1.")
    rows = _access.slice_rows(adata, slice_key)
    template = None if template is None else str(template)
    specimen, names = _pick_specimen(adata, specimen, template, slice_key)
    given = None if slice_weights is None else _check_shares(slice_weights, rows, names)
    inputs: dict[str, Any] = {"cost": cost, "layer": layer, "weights": weights}
    inputs |= {"slice_key": slice_key, "spatial_key": spatial_key}
    slices = read_slices(adata, names, inputs)
    ensure_aligned(adata, alpha=alpha, overlap=overlap, rng=rng, **inputs)
    moves = _moves(stored(adata), transforms(adata), slices, template, checked, keep_unmatched)
    merged = list(moves)
    shares = None if given is None else given[merged].to_numpy()
    if shares is not None and not shares.any():
        raise InputError(f"The slices that match, {merged}, all have weight 0. Give one of them a weight.")

    base, own = slices[merged[0]], rows[merged[0]]
    rank = min(int(rank), *base.values.shape)
    settings = CenterSettings(rank, cost, checked.alpha, checked.overlap, smoothing, int(max_rounds), rng)
    pooled = needs_pooling(base, settings)
    merge = merge_pools if pooled else merge_spots
    fit = merge([slices[name] for name in merged], list(moves.values()), shares, settings)
    del slices  # they may be copies of the counts

    # Plans and means are taken over all rows of `adata`.
    everywhere = sparse.eye(adata.n_obs, format="csr")
    to_spots = everywhere[np.concatenate([rows[name] for name in merged])]
    other_specimens = ~np.isin(np.arange(adata.n_obs), np.concatenate([rows[name] for name in names]))
    plans = everywhere[own].T.tocsr() @ sparse.hstack(fit.plans, "csr") @ to_spots
    if CENTER in adata.obsp:
        plans += sparse.diags(other_specimens.astype(float)) @ adata.obsp[CENTER]
    adata.obsp[CENTER] = plans.sorted_indices()
    is_counts = base.is_counts
    values = pp.counts(adata, layer=layer, slice_key=slice_key) if is_counts else _access.matrix(adata, layer)
    average, factors = _average(adata, values, mixing(fit.plans, fit.shares) @ to_spots, own[0]), fit.factors
    n_columns = len(factors.loadings)
    n_genes = n_columns if n_columns == base.values.shape[1] else n_columns - 1  # one column sums the rest
    if n_columns < adata.n_vars or pooled:
        target = log_normalize(average) if is_counts and cost != "kl" else average
        factors = nmf.regress(target, factors.weights)

    obs = adata.obs.iloc[own].drop(columns=keys.CENTER_CLUSTER, errors="ignore")
    obs["n_slices"] = (fit.shares > 0).astype(int) @ [plan.getnnz(axis=1) > 0 for plan in fit.plans]
    centre = AnnData(average, obs, adata.var.copy(), uns={} if is_counts else {"log1p": {"base": None}})
    centre.obsm.update({keys.SPATIAL: base.xy.copy(), keys.NMF: factors.weights})
    centre.varm["nmf"] = factors.loadings
    if keys.MEASURED in adata.varm:
        centre.varm[keys.MEASURED] = adata.varm[keys.MEASURED]
    table = pd.DataFrame({"weight": fit.shares, "overlap": [plan.sum() for plan in fit.plans]}, merged)
    table = table.reindex(names, fill_value=0.0).reset_index(names="slice")
    _access.record(centre)[CENTER] = {
        "specimen": specimen,
        "template": merged[0],
        "slices": table.assign(merged=table["slice"].isin(merged)),
        "transforms": {str(names.index(name)): move.to_arrays() for name, move in moves.items()},
        "objective": np.array(fit.objectives),
        "converged": fit.converged,
        "pooled": pooled,
        "genes": n_genes,
        "parameters": inputs | asdict(settings),
    }
    return centre


def _average(
    adata: AnnData, values: sparse.csr_matrix, weights: sparse.csr_matrix, template_row: int
) -> sparse.csr_matrix:
    """`weights @ values` for the template's genes, where each gene is a mean over the slices that measured it."""
    average, (measured, panel) = mix_rows(weights, values), _access.panels(adata)
    if measured.all():
        return average
    mass = (weights @ points.averager(panel).sign().T).toarray()
    for part in blocks(len(mass), 2**20 // adata.n_vars + 1):
        factors = measured[panel[template_row]] / np.maximum(mass[part] @ measured, 1e-12)
        entries = slice(average.indptr[part.start], average.indptr[part.stop])
        average.data[entries] *= factors[average[part].tocoo().coords]
    average.eliminate_zeros()
    return average


def center_transforms(centre: AnnData) -> dict[str, Transform]:
    """Each merged slice's transform from its own coordinates to the centre's."""
    record = stored_center(centre)
    names, arrays = record["slices"]["slice"], record["transforms"]
    return {name: Transform.from_arrays(arrays[str(k)]) for k, name in enumerate(names) if str(k) in arrays}


def stored_center(centre: AnnData) -> dict[str, Any]:
    """What `center` recorded."""
    if CENTER not in centre.uns.get(keys.UNS, {}):
        raise InputError("This is not a centre. Pass the slices, and then what stkit.tl.center returned.")
    return centre.uns[keys.UNS][CENTER]


def stored_plans(adata: AnnData, centre: AnnData) -> sparse.csr_matrix:
    """The plans from the centre's spots to all spots, or an error if a later call has replaced them."""
    record = stored_center(centre)
    rows = _access.slice_rows(adata, record["parameters"]["slice_key"])
    template = rows.get(record["template"], np.empty(0, int))
    plans = adata.obsp[CENTER][template] if CENTER in adata.obsp else None
    if plans is None or not plans.nnz or not adata.obs_names[template].equals(centre.obs_names):
        raise InputError("This is not the latest centre of these slices. Run stkit.tl.center again.")
    return plans


def read_slices(adata: AnnData, names: Iterable[str], parameters: Mapping[str, Any]) -> dict[str, Slice]:
    """The named slices' checked arrays over the genes that all measured, from where `parameters` say that they are."""
    inputs = Inputs(*(parameters.get(field.name) for field in fields(Inputs)))  # type: ignore[arg-type]
    rows, weights = _access.slice_rows(adata, inputs.slice_key), parameters.get("weights")
    rows = {name: _access.lookup(rows, name, "The list of slices") for name in names}
    slices = {name: inputs.read(_access.subset(adata, own), name, weights) for name, own in rows.items()}
    measured, panel = _access.panels(adata)
    genes = measured[[panel[rows[name][0]] for name in slices]].all(axis=0)
    if not genes.any():
        raise InputError(f"No gene is measured in all of {list(slices)}. Leave a slice out of the centre.")
    if not genes.all():
        slices = {name: replace(side, values=side.values[:, genes]) for name, side in slices.items()}
    is_scaled = any(not side.is_counts and side.values.min() < 0 for side in slices.values())
    if is_scaled or len({side.is_counts for side in slices.values()}) > 1:
        raise InputError("A centre cannot merge scaled values, or counts with log values. Give counts.")
    return slices


def _pick_specimen(
    adata: AnnData, specimen: str | None, template: str | None, slice_key: str
) -> tuple[str, list[str]]:
    members = _access.specimens(adata, slice_key)
    if specimen is not None:
        members = {str(specimen): _access.lookup(members, str(specimen), "The list of specimens")}
    if template is not None:
        homes = {name: home for home, names in members.items() for name in names}
        home = _access.lookup(homes, template, "The list of slices to merge")
        return home, members[home]
    options = [home for home, names in members.items() if len(names) > 1] or list(members)
    if len(options) > 1:
        raise InputError(f"A centre stays within a specimen. Pick a `specimen`: {', '.join(options[:12])}.")
    return options[0], members[options[0]]


def _check_shares(given: Any, rows: dict[str, np.ndarray], names: list[str]) -> pd.Series:
    if isinstance(given, Mapping | pd.Series):
        given = {str(name): share for name, share in given.items()}
        for name in given:
            _access.lookup(rows, name, "The list of slices")
        given = [given.get(name, 1) for name in names]
    shares = np.asarray(given)
    are_numbers = shares.shape == (len(names),) and shares.dtype.kind in "iuf"
    if not (are_numbers and (np.isfinite(shares) & (shares >= 0)).all()):
        raise InputError(f"slice_weights must be {len(names)} numbers, 0 or more, for the slices {names}.")
    return pd.Series(shares, names, float)


def _moves(
    record: dict[str, Any],
    placed: dict[str, Transform],
    slices: dict[str, Slice],
    template: str | None,
    settings: pair.Settings,
    keep_unmatched: bool,
) -> dict[str, Transform]:
    """Transforms into the template's frame: first its own, then those of the slices that match it."""
    stack = record["slices"].set_index("slice")["stack"].astype(str)[list(slices)]
    if template is None:
        template = max(slices, key=lambda name: ((stack == stack[name]).sum(), len(slices[name].xy)))
    others = [name for name in slices if name != template]
    moves = {
        name: placed[template].inverse() @ placed[name] for name in others if stack[name] == stack[template]
    }

    # Two weak slices may fail each other and yet match the template, so try it where the chain is not good.
    sure, tried = DisjointSet(placed), set()
    for a, b, verdict in record["pairs"][["a", "b", "verdict"]].itertuples(index=False):
        tried |= {(a, b), (b, a)}
        if verdict == "good":
            sure.merge(a, b)
    unsure = [name for name in others if not sure.connected(name, template) and (template, name) not in tried]
    given = record["parameters"]
    settings = replace(settings, warp=bool(given["warp"]), allow_mirror=bool(given["allow_mirror"]))
    direct = spread(lambda name: pair.align(slices[template], slices[name], settings), unsure)
    moves |= {
        name: found.transform for name, found in zip(unsure, direct, strict=True) if found.verdict == "good"
    }

    for name in [name for name in others if keep_unmatched and name not in moves]:
        logger.warning("Slice %r is merged as asked, though it is no match for %r.", name, template)
        whole = replace(settings, overlap=1.0, warp=False)
        moves[name] = pair.align(slices[template], slices[name], whole).transform
    if others and not moves:
        raise InputError(
            f"No other slice matches {template!r}, so there is nothing to merge. Choose another template, "
            "or run stkit.tl.align with landmarks if the slices do come from one block."
        )
    if left_out := [name for name in others if name not in moves]:
        logger.warning("Left out of the centre, as no match for its template %r: %s.", template, left_out)
    merged = [name for name in others if name in moves]
    sharpened = spread(lambda name: sharpen(slices[template], slices[name], moves[name]), merged)
    return {template: Transform.similarity()} | dict(zip(merged, sharpened, strict=True))

"""One embedding for all slices."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from tqdm.auto import tqdm

from stkit import _access, keys, pp
from stkit._core.points import averager
from stkit._core.rows import mix_rows
from stkit._core.threads import one_blas_thread
from stkit.embedding.encoding import encode
from stkit.embedding.inputs import prepare
from stkit.embedding.settings import PRESETS, Settings
from stkit.embedding.smoothing import pool
from stkit.errors import InputError


@one_blas_thread
def embed(
    adata: AnnData,
    *,
    preset: str = "default",
    batch_key: str | None = None,
    n_genes: int | None = None,
    n_components: int | None = None,
    neighbours: int | None = None,
    use_alignment: bool | None = None,
    steps: int | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    key_added: str = keys.EMBEDDING,
    device: str = "auto",
    rng: int | np.random.Generator = 0,
    **settings: Any,
) -> None:
    """Embed all slices in one space: smoothed components of spatially variable genes, matched between batches.

    The graph contrastive network of Tu and Zhang (2025) is trained on them for `steps`.

    Parameters
    ----------
    preset
        "default", or "paper" for the published settings. Options left at None take the preset's value.
    batch_key
        The column of `obs`, such as "donor", between whose groups differences are removed. By default, slices.
    n_genes, n_components
        How many to keep. Only genes that every slice measured are used.
    neighbours
        About how many spots to average. By default each slice's size and noise decide; 1 averages none.
    use_alignment
        Whether spots are also averaged with their partners in the pairs that `align` found "good".
    steps
        Of training; 0 for none.
    device
        A torch device for training.
    **settings
        Options of the network and its losses, which docs/embedding.md lists.

    Notes
    -----
    Writes `obsm[key_added]`, and how it was made in `uns["stkit"]["embeddings"][key_added]`. Very large slices are
    pooled into small squares first, and the spots of a square share their result.
    """
    named = {"n_genes": n_genes, "n_components": n_components, "neighbours": neighbours}
    named |= {"use_alignment": use_alignment, "steps": steps}
    chosen = _settings(preset, settings | {name: value for name, value in named.items() if value is not None})
    counts, measured = pp.counts(adata, layer=layer, slice_key=slice_key), _access.common_genes(adata)
    xy, slices = _access.positions(adata, spatial_key, slice_key), _access.slice_rows(adata, slice_key)
    batches = groups(adata, batch_key or slice_key, slice_key).codes
    if batches.min() < 0:
        spot = _access.describe_spot(adata, batches.argmin(), slice_key)
        raise InputError(f"obs[{batch_key!r}] is missing at {spot}. Name its batch or drop it.")
    couplings = _good_couplings(adata, slices) if chosen.use_alignment else None
    random = np.random.default_rng(rng)

    with tqdm(desc="Embedding", total=3, leave=False, disable=None) as progress:
        pools = pool(xy, list(slices.values()))
        if len(pools.xy) < len(xy):
            summing = averager(pools.of_spot).sign().astype(np.float32)
            counts = mix_rows(summing, counts)
            couplings = None if couplings is None else summing @ couplings @ summing.T
        else:
            counts, order = counts[pools.first_spots], pools.first_spots
            couplings = None if couplings is None else couplings[order][:, order]
        counts = counts if len(measured) == adata.n_vars else counts[:, measured]
        if not counts.data.any():
            raise InputError(
                "No spot has counts of a gene that all slices measured, so there is nothing to embed. "
                "Put counts in X or name a layer."
            )
        progress.update()
        batches = np.unique(batches[pools.first_spots], return_inverse=True)[1]
        inputs = prepare(counts, pools.xy, pools.slices, batches, couplings, chosen, random)
        progress.update()
        result = encode(inputs, chosen, random, device)

    adata.obsm[key_added] = result.z[pools.of_spot]
    _outdate(adata, key_added)
    pooled = [len(spots) / len(squares) for spots, squares in zip(slices.values(), pools.slices, strict=True)]
    _access.record(adata).setdefault("embeddings", {})[key_added] = {
        "parameters": {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(chosen).items()},
        "batch_key": batch_key or slice_key,
        "genes": adata.var_names[measured[inputs.genes]].to_numpy(object),
        "gene_score": inputs.gene_score,
        "slices": pd.DataFrame({"slice": list(slices), "neighbours": inputs.neighbours, "pooled": pooled}),
        "loss": result.loss,
        "steps": result.steps,
        "used_alignment": couplings is not None,
        "device": result.device,
    }


def _settings(preset: str, changes: dict[str, Any]) -> Settings:
    chosen = _access.lookup(PRESETS, preset, "The list of presets")
    for name in changes:
        _access.lookup(asdict(chosen) | embed.__annotations__, name, "The list of embedding options")
    return chosen.changed(changes)


def _outdate(adata: AnnData, key: str) -> None:
    """Remove the trees of domains that came from an earlier `obsm[key]`."""
    adata.obsm.pop(key + keys.UNAVERAGED, None)
    for record in _access.record(adata).get("domains", {}).values():
        if record["embedding_key"] == key and "tree" in record:
            adata.obsm.pop(record.pop("tree")["pools_key"], None)


def _good_couplings(adata: AnnData, slices: dict[str, np.ndarray]) -> sparse.csr_matrix | None:
    """The plans of the pairs whose verdict is good, in both directions."""
    pairs = adata.uns.get(keys.UNS, {}).get(keys.ALIGNMENT, {}).get("pairs")
    if pairs is None or keys.ALIGNMENT not in adata.obsp:
        return None
    number, good = np.zeros(adata.n_obs, int), np.zeros((len(slices), len(slices)), bool)
    for place, rows in enumerate(slices.values()):
        number[rows] = place
    a, b = (pd.Index(slices).get_indexer(pairs[end][pairs["verdict"] == "good"].astype(str)) for end in "ab")
    good[a[(a >= 0) & (b >= 0)], b[(a >= 0) & (b >= 0)]] = True
    plans = sparse.coo_matrix(adata.obsp[keys.ALIGNMENT], dtype=np.float32, copy=True)
    plans.data *= good[number[plans.row], number[plans.col]]
    return sparse.csr_matrix(plans + plans.T) if plans.data.any() else None


def embedding(adata: AnnData, key: str, slice_key: str = keys.SLICE) -> np.ndarray:
    """`obsm[key]`, checked, or one column for each category of `obs[key]`, such as cell types."""
    if key not in adata.obsm and key in adata.obs:
        return pd.get_dummies(categories(adata, key)).to_numpy(np.float32)
    if key == keys.EMBEDDING and key not in adata.obsm:
        raise InputError(f"obsm has no {key!r}. Run stkit.tl.embed first, or name another `embedding_key`.")
    return _access.finite_rows(adata, key, slice_key)


def categories(adata: AnnData, key: str) -> pd.Categorical:
    """`obs[key]` as the categories that occur in it."""
    return pd.Categorical(_access.lookup(adata.obs, key, "obs")).remove_unused_categories()


def groups(adata: AnnData, key: str, slice_key: str = keys.SLICE) -> pd.Categorical:
    """As `categories`, but spots have a donor and a slice even where `obs` has no such column."""
    if key == keys.DONOR:
        return pd.Categorical(_access.donors(adata, slice_key))
    if key == keys.SLICE and key not in adata.obs:
        return pd.Categorical.from_codes(np.zeros(adata.n_obs, int), ["slice"])
    return categories(adata, key)

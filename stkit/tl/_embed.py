"""One embedding for all slices."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, pp
from stkit.embedding.inputs import prepare
from stkit.embedding.settings import PRESETS
from stkit.errors import InputError


def embed(
    adata: AnnData,
    *,
    preset: str = "default",
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    key_added: str = keys.EMBEDDING,
    device: str = "auto",
    rng: int | np.random.Generator = 0,
    **settings: Any,
) -> None:
    """Embed all slices in one space by community-aware graph contrastive learning (Tu and Zhang 2025).

    Parameters
    ----------
    preset
        "default", or "paper" for the published settings.
    device
        A torch device. "auto" takes a CUDA GPU if there is one, else the CPU.
    **settings
        Fields of `stkit.embedding.settings.Settings` to change, such as `steps=600`.

    Notes
    -----
    Writes `obsm[key_added]`, and how it was made in `uns["stkit"]["embeddings"][key_added]`. Single cells and
    shallow spots also get `obsm[key_added + "_unaveraged"]`, from which `domains` redraws its borders.
    """
    chosen = _access.lookup(PRESETS, preset, "The list of presets")
    for name in settings:
        _access.lookup(asdict(chosen), name, "The list of embedding options")
    chosen = replace(chosen, **settings)
    counts = pp.counts(adata, layer=layer, slice_key=slice_key)
    xy, slices = _access.positions(adata, spatial_key, slice_key), _access.slice_rows(adata, slice_key)
    if not counts.data.any():
        raise InputError(
            "No spot has any counts, so there is nothing to embed. Put counts in X or name a layer."
        )
    from stkit.embedding import training

    device, random = training.choose_device(device), np.random.default_rng(rng)
    couplings = _good_couplings(adata, slices) if chosen.use_alignment else None
    inputs = prepare(counts, xy, list(slices.values()), couplings, chosen, random)
    result = training.embed(inputs, chosen, random, device)
    adata.obsm[key_added] = result.z
    adata.obsm.pop(key_added + keys.UNAVERAGED, None)
    if inputs.detail is not None:
        adata.obsm[key_added + keys.UNAVERAGED] = inputs.features + inputs.detail
    parameters = {
        name: list(value) if isinstance(value, tuple) else value for name, value in asdict(chosen).items()
    }
    _access.record(adata).setdefault("embeddings", {})[key_added] = {
        "parameters": parameters,
        "genes": adata.var_names[inputs.genes].to_numpy(object),
        "slices": pd.DataFrame({"slice": list(slices), "neighbours": inputs.neighbours}),
        "loss": result.loss,
        "steps": result.steps,
        "used_alignment": couplings is not None,
        "device": device,
    }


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
    """`obsm[key]`, checked, with advice if `embed` has yet to run."""
    if key == keys.EMBEDDING and key not in adata.obsm:
        raise InputError(f"obsm has no {key!r}. Run stkit.tl.embed first, or name another `embedding_key`.")
    return _access.finite_rows(adata, key, slice_key)


def categories(adata: AnnData, key: str) -> pd.Categorical:
    """`obs[key]` as the categories that occur in it."""
    return pd.Categorical(_access.lookup(adata.obs, key, "obs")).remove_unused_categories()

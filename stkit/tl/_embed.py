"""One embedding for all slices."""

import logging
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys, pp
from stkit._core.progress import progress
from stkit._core.threads import one_blas_thread
from stkit.embedding.inputs import component_inputs, gene_inputs
from stkit.embedding.settings import PRESETS, Settings
from stkit.embedding.smoothing import Pools
from stkit.errors import InputError
from stkit.tl._embedded import pools_of, records, stacked_plans
from stkit.tl._groups import groups_of

logger = logging.getLogger(__name__)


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
    pooled into small squares first, and the spots of a square share their result. The domains and the UMAP of
    a different, earlier embedding under that key are removed.
    """
    named = {"n_genes": n_genes, "n_components": n_components, "neighbours": neighbours}
    named |= {"use_alignment": use_alignment, "steps": steps}
    chosen = _settings(preset, settings | {name: value for name, value in named.items() if value is not None})
    counts, measured = pp.counts(adata, layer=layer, slice_key=slice_key), _access.common_genes(adata)
    pools, random = pools_of(adata, slice_key, spatial_key), np.random.default_rng(rng)
    batches = _batches(adata, pools, batch_key, slice_key) if batch_key else pools.slice_of
    plans = pools.between(stacked_plans(adata, slice_key, ["good"] if chosen.use_alignment else []))

    with progress("Embedding", total=2) as bar:
        counts = pools.sum(counts if len(measured) == adata.n_vars else counts[:, measured])
        if not counts.data.any():
            raise InputError(
                "No spot has counts of a gene that all slices measured, so there is nothing to embed. "
                "Put counts in X or name a layer."
            )
        bar.update()
        if chosen.inputs == "genes":
            inputs = gene_inputs(counts, pools, chosen, random)
        else:
            inputs = component_inputs(counts, pools, batches, plans, chosen, random)
    z, trained = inputs.guide, {"loss": np.zeros(0), "steps": 0, "device": "cpu"}
    if chosen.needs_network or device not in ("auto", "cpu"):
        from stkit.embedding.training import train  # torch takes longer to import than all of the above

        z, trained = train(inputs, pools, chosen, random, device)

    z, earlier = z[pools.of_spot], records(adata, "embeddings").get(key_added, {})
    if not np.array_equal(adata.obsm.get(key_added, z), z):
        _remove_outdated(adata, key_added, earlier.pop("umap_key", ""))
    adata.obsm[key_added] = z
    slices = pd.DataFrame(
        {"slice": list(_access.slice_rows(adata, slice_key)), "neighbours": inputs.neighbours}
    )
    slices["pooled"] = np.bincount(pools.slice_of[pools.of_spot]) / np.bincount(pools.slice_of)
    record = {
        "parameters": {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(chosen).items()},
        "batch_key": batch_key or slice_key,
        "genes": adata.var_names[measured[inputs.genes]].to_numpy(object),
        "gene_score": inputs.gene_score,
        "slices": slices,
        "used_alignment": plans.nnz > 0 and chosen.inputs == "components",
    }
    _access.record(adata).setdefault("embeddings", {})[key_added] = earlier | trained | record


def _settings(preset: str, changes: dict[str, Any]) -> Settings:
    chosen = _access.lookup(PRESETS, preset, "The list of presets")
    for name in changes:
        _access.lookup(asdict(chosen) | embed.__annotations__, name, "The list of embedding options")
    return chosen.changed(changes)


def _batches(adata: AnnData, pools: Pools, batch_key: str, slice_key: str) -> np.ndarray:
    """The number of each pool's batch."""
    codes = groups_of(adata, batch_key).codes
    if codes.min() < 0:
        spot = _access.describe_spot(adata, codes.argmin(), slice_key)
        raise InputError(f"obs[{batch_key!r}] is missing at {spot}. Name its batch or drop it.")
    return np.unique(pools.first(codes), return_inverse=True)[1]


def _remove_outdated(adata: AnnData, embedding_key: str, umap_key: str) -> None:
    """Remove what was made from `obsm[embedding_key]`. Domains that someone has renamed are theirs, and stay."""
    adata.obsm.pop(umap_key, None)
    made = records(adata, "domains")
    for key in [key for key in made if made[key]["embedding_key"] == embedding_key]:
        del made[key]
        adata.obsm.pop(f"{key}_pools", None)
        if key in adata.obs and all(str(name).isdigit() for name in adata.obs[key].unique()):
            adata.obs.drop(columns=[key, f"{key}_confidence"], errors="ignore", inplace=True)
            logger.info("obs[%r] came from the earlier embedding and is removed. Run tl.domains again.", key)

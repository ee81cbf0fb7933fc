"""The steps after alignment: what each computes, and what it depends on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys, tl
from stkit.errors import InputError
from stkit.pipeline._options import Options

Tables = dict[str, Any]


class Skip(Exception):
    """The data give a step nothing to do. The message says why, as a clause."""


@dataclass(frozen=True)
class Step:
    """`compute` annotates the data and returns tables. It reruns when anything named in `inputs` changes."""

    name: str
    asked_by: tuple[str, ...]
    compute: Callable[[AnnData, Options], Tables]
    inputs: tuple[str, ...]
    needs_counts: bool = True


def _center(adata: AnnData, options: Options) -> Tables:
    centres, checks, markers = [], [], []
    for specimen, names in _access.specimens(adata).items():
        stacks = adata.obs.loc[adata.obs[keys.SLICE].isin(names), keys.STACK]
        if stacks.nunique() == len(names):
            continue
        centre = tl.center(adata, specimen=specimen, rng=options.rng)
        tl.center_clusters(adata, centre, n_clusters=options.n_domains, rng=options.rng)
        checks.append(tl.check_center(adata, centre, rng=options.rng))
        if centre.obs[keys.CENTER_CLUSTER].nunique() > 1:
            markers.append(_telling(tl.markers(centre, keys.CENTER_CLUSTER)))
        centre.obs = centre.obs[
            ["n_slices", keys.CENTER_CLUSTER]
        ]  # the rest is the template's, which may change
        centres.append(centre)
    if not centres:
        raise Skip("no two slices of a specimen match")
    tables = {"center": _joined(centres), "center_check": pd.concat(checks, ignore_index=True)}
    tables["coherence"] = tl.coherence(adata, keys.CENTER_CLUSTER)
    return tables | ({"center_markers": pd.concat(markers, ignore_index=True)} if markers else {})


def _joined(centres: list[AnnData]) -> AnnData:
    """Several specimens' centres in one object. Their factors differ, so loadings and records are numbered."""
    if len(centres) == 1:
        return centres[0]
    joined = anndata.concat(centres, join="outer", merge="same", fill_value=0)
    joined.varm = {f"nmf_{number}": centre.varm["nmf"] for number, centre in enumerate(centres)}
    _access.record(joined)["centers"] = {
        str(n): centre.uns[keys.UNS]["center"] for n, centre in enumerate(centres)
    }
    return joined


def _telling(markers: pd.DataFrame) -> pd.DataFrame:
    """The significant rows, and each group's best whatever their p-values."""
    return markers[(markers["p_adjusted"] < 0.01) | (markers["rank"] <= 25)].reset_index(drop=True)


def _embed(adata: AnnData, options: Options) -> Tables:
    tl.embed(adata, device=options.device, rng=options.rng)
    tl.umap(adata, rng=options.rng)
    return {}


def _domains(adata: AnnData, options: Options) -> Tables:
    tl.domains(adata, n_domains=options.n_domains, rng=options.rng)
    return {"paga": tl.paga(adata, rng=options.rng), "coherence": tl.coherence(adata, keys.DOMAIN)}


def _sharing(adata: AnnData, options: Options) -> Tables:
    by = keys.CONDITION if _levels(adata, keys.CONDITION) > 1 else keys.SLICE
    return {"domain_sharing": tl.domain_sharing(adata, by=by)} if _levels(adata, by) > 1 else {}


def _denoise(adata: AnnData, options: Options) -> Tables:
    tl.fit_decoder(adata, rng=options.rng)
    return {"denoising": tl.check_denoising(adata, rng=options.rng)}


def _markers(adata: AnnData, options: Options) -> Tables:
    if _levels(adata, keys.DOMAIN) < 2:
        raise Skip("there is only one domain")
    return {"markers": _telling(tl.markers(adata, keys.DOMAIN))}


def _conditions(adata: AnnData, options: Options) -> Tables:
    if _levels(adata, keys.CONDITION) < 2:
        return {}
    try:
        return {"conditions": tl.compare_conditions(adata, keys.DOMAIN)}
    except InputError as error:
        raise Skip(str(error).rstrip(".")) from error


def _alignment_scores(adata: AnnData, options: Options) -> Tables:
    return {"alignment_scores": tl.alignment_scores(adata, options.label_key)} if options.label_key else {}


def _alignment_benchmark(adata: AnnData, options: Options) -> Tables:
    if not options.label_key:
        return {}
    return {
        "alignment_benchmark": tl.alignment_benchmark(adata, options.label_key, max_pairs=3, rng=options.rng)
    }


def _flows(adata: AnnData, options: Options) -> Tables:
    """From the last labelled slice to the first, which tend to differ most."""
    if not options.label_key:
        return {}
    known = adata.obs[options.label_key].notna().to_numpy()
    names = [name for name, rows in _access.slice_rows(adata).items() if known[rows].any()]
    if len(names) < 2:
        return {}
    return {
        "label_flows": tl.label_flows(
            adata, options.label_key, source=names[-1], target=names[0], rng=options.rng
        )
    }


def _integration(adata: AnnData, options: Options) -> Tables:
    table = tl.benchmark(adata, label_key=options.label_key, n_domains=options.n_domains, rng=options.rng)
    return {"integration_benchmark": table}


def _domain_scores(adata: AnnData, options: Options) -> Tables:
    if not options.label_key:
        return {}
    from stkit.metrics.integration import agreement

    labels = pd.factorize(adata.obs[options.label_key])[0]
    scores = agreement(labels, np.asarray(adata.obs[keys.DOMAIN].cat.codes))
    return {"domain_scores": pd.DataFrame([scores])}


def _levels(adata: AnnData, column: str) -> int:
    return adata.obs[column].nunique() if column in adata.obs else 0


PLAN = (
    Step("alignment_scores", ("align",), _alignment_scores, ("align", "labels"), needs_counts=False),
    Step("center", ("center",), _center, ("align", "n_domains")),
    Step("embed", ("embed",), _embed, ("slices", "align", "device")),
    Step("domains", ("domains",), _domains, ("embed", "n_domains")),
    Step("domain_scores", ("domains",), _domain_scores, ("domains", "labels"), needs_counts=False),
    Step("sharing", ("domains",), _sharing, ("domains", "conditions"), needs_counts=False),
    Step("flows", ("embed",), _flows, ("embed", "labels"), needs_counts=False),
    Step("denoise", ("denoise",), _denoise, ("embed",)),
    Step("markers", ("markers", "domains"), _markers, ("domains",)),
    Step("conditions", ("markers", "domains"), _conditions, ("domains", "conditions")),
    Step("alignment_benchmark", ("benchmark", "align"), _alignment_benchmark, ("align", "labels")),
    Step("integration_benchmark", ("benchmark", "embed"), _integration, ("embed", "labels", "n_domains")),
)

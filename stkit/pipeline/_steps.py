"""The table of steps: what each computes with the verbs, what it reads and what it writes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anndata
import pandas as pd
from anndata import AnnData

from stkit import _access, io, keys, metrics, pp, tl
from stkit.errors import InputError
from stkit.pipeline._options import Options

Tables = dict[str, Any]


class Skip(Exception):
    """The data give a step nothing to do. The message says why, as a clause."""


@dataclass(frozen=True)
class Context:
    """What a step may use beside the data."""

    options: Options
    folder: Path
    runner: Callable[[Iterable[Any]], Iterable[Any]]  # for `tl.align`

    def given(self, *names: str, **renamed: str) -> dict[str, Any]:
        """Keywords for a verb: the seed, and those of these options that are set."""
        fields = {name: name for name in (*names, "rng")} | renamed
        values = {keyword: getattr(self.options, name) for keyword, name in fields.items()}
        return {keyword: value for keyword, value in values.items() if value is not None}


@dataclass(frozen=True)
class Step:
    """One resumable piece of a run. It is computed again when the slices, the seed or any of its `inputs` change."""

    compute: Callable[[AnnData, Context], Tables | None]  # annotates the data, and returns tables to report
    needs: list[str]  # it runs if all these are among the run's steps, with "labels" if the run has any
    inputs: list[str]  # earlier steps, options, places such as "obs/donor", "edits_file" and "landmarks"
    outputs: list[list[str]]  # the part and key of each place that it may write; "record" is uns["stkit"]


PLAN: dict[str, Step] = {}


def _step(*, needs: str, inputs: str, outputs: str = "") -> Callable[[Any], None]:
    """Add a function to `PLAN`, under its name. Lists are separated by spaces."""

    def add(compute: Any) -> None:
        places = [place.split("/") for place in outputs.split()]
        PLAN[compute.__name__] = Step(compute, needs.split(), inputs.split(), places)

    return add


@_step(needs="align", inputs="use_rep uns/spatial", outputs="obsm/X_image")
def image_features(adata: AnnData, run: Context) -> None:
    if keys.IMAGE in run.options.representations and keys.IMAGE not in adata.obsm:
        pp.image_features(adata)


@_step(
    needs="align",
    inputs="image_features obs/specimen obs/um_per_unit alpha overlap warp scale allow_mirror use_rep landmarks",
    outputs="record/alignment obsp/alignment obsp/alignment_confidence obsm/spatial_aligned obsm/spatial_rigid "
    "obs/alignment_confidence obs/alignment_matched obs/stack",
)
def align(adata: AnnData, run: Context) -> Tables:
    options = run.given("alpha", "overlap", "warp", "scale", "allow_mirror", "use_rep")
    tl.align(adata, landmarks=io.read_landmarks(adata, run.folder), runner=run.runner, **options)
    return {"pairs": _access.record(adata)[keys.ALIGNMENT]["pairs"][["a", "b", "overlap", "evidence"]]}


@_step(needs="align", inputs="align obs/slice_z", outputs="obsm/spatial_3d record/stack")
def stack(adata: AnnData, run: Context) -> None:
    tl.stack(adata)


@_step(needs="align labels", inputs="align label_key")
def alignment_scores(adata: AnnData, run: Context) -> Tables:
    return {"alignment_scores": tl.alignment_scores(adata, str(run.options.label_key))}


@_step(needs="center", inputs="align n_domains", outputs="obsp/center obs/center_cluster")
def center(adata: AnnData, run: Context) -> Tables:
    centres, checks, best = [], [], []
    for specimen, names in _access.specimens(adata).items():
        if adata.obs.loc[adata.obs[keys.SLICE].isin(names), keys.STACK].nunique() == len(names):
            continue
        centre = tl.center(adata, specimen=specimen, **run.given("alpha", "overlap"))
        tl.center_clusters(adata, centre, **run.given(n_clusters="n_domains"))
        checks.append(tl.check_center(adata, centre, **run.given()))
        if _varies(centre, keys.CENTER_CLUSTER):
            best.append(_best_markers(centre, keys.CENTER_CLUSTER))
        centre.obs = centre.obs[["n_slices", keys.CENTER_CLUSTER]]  # the template's own may change
        centres.append(centre)
    if not centres:
        raise Skip("no two slices of a specimen match")
    tables = {"center": _joined(centres), "center_check": pd.concat(checks, ignore_index=True)}
    tables["coherence"] = tl.coherence(adata, keys.CENTER_CLUSTER)
    return tables | ({"center_markers": pd.concat(best, ignore_index=True)} if best else {})


@_step(
    needs="embed",
    inputs="align obs/specimen obs/donor obs/um_per_unit batch_key device",
    outputs="obsm/X_tacos obsm/X_umap record/embeddings",
)
def embed(adata: AnnData, run: Context) -> None:
    tl.embed(adata, **run.given("batch_key", "device"))
    tl.umap(adata, **run.given())


@_step(needs="embed labels", inputs="embed label_key")
def flows(adata: AnnData, run: Context) -> Tables | None:
    """From the last labelled slice to the first, which tend to differ most."""
    label_key = str(run.options.label_key)
    known = adata.obs[label_key].notna().to_numpy()
    names = [name for name, rows in _access.slice_rows(adata).items() if known[rows].any()]
    if len(names) < 2:
        return None
    return {"label_flows": tl.label_flows(adata, label_key, source=names[-1], target=names[0], **run.given())}


@_step(
    needs="domains",
    inputs="embed obs/specimen obs/donor n_domains embedding_key domain_method",
    outputs="obs/domain obs/domain_confidence obsm/domain_pools record/domains",
)
def domains(adata: AnnData, run: Context) -> Tables:
    tl.domains(adata, **run.given("n_domains", "embedding_key", method="domain_method"))
    tables = {"coherence": tl.coherence(adata, keys.DOMAIN)}
    return tables | ({"paga": tl.paga(adata, **run.given())} if keys.EMBEDDING in adata.obsm else {})


@_step(needs="domains labels", inputs="domains label_key")
def domain_scores(adata: AnnData, run: Context) -> Tables:
    labels, found = (pd.factorize(adata.obs[key])[0] for key in (run.options.label_key, keys.DOMAIN))
    return {"domain_scores": pd.DataFrame([metrics.agreement(labels, found)])}


@_step(needs="domains", inputs="domains obs/condition")
def sharing(adata: AnnData, run: Context) -> Tables | None:
    by = keys.CONDITION if _varies(adata, keys.CONDITION) else keys.SLICE
    return {"domain_sharing": tl.domain_sharing(adata, by=by)} if _varies(adata, by) else None


@_step(needs="domains", inputs="domains edits_file", outputs="obs/domain_edited record/edits")
def edits(adata: AnnData, run: Context) -> None:
    io.apply_edits(adata, run.folder)


@_step(needs="denoise", inputs="embed", outputs="obsm/X_decoder record/decoder")
def denoise(adata: AnnData, run: Context) -> Tables:
    tl.fit_decoder(adata, **run.given())
    return {"denoising": tl.check_denoising(adata, **run.given())}


@_step(needs="markers domains", inputs="domains")
def markers(adata: AnnData, run: Context) -> Tables:
    if not _varies(adata, keys.DOMAIN):
        raise Skip("there is only one domain")
    return {"markers": _best_markers(adata, keys.DOMAIN)}


@_step(needs="markers domains", inputs="edits")
def edited_markers(adata: AnnData, run: Context) -> Tables | None:
    return {"edited_markers": _best_markers(adata, keys.EDITED)} if _varies(adata, keys.EDITED) else None


@_step(needs="markers domains", inputs="edits obs/condition reference")
def conditions(adata: AnnData, run: Context) -> Tables | None:
    """Genes in the whole tissue and in each domain, and the domains' shares; by people's names if they gave any."""
    if not _varies(adata, keys.CONDITION):
        return None
    groupby, reference = keys.EDITED if keys.EDITED in adata.obs else keys.DOMAIN, run.options.reference
    try:
        genes = [tl.compare_conditions(adata, key, reference=reference) for key in (None, groupby)]
        shares = tl.compare_composition(adata, groupby, reference=reference)
    except InputError as error:
        raise Skip(str(error).rstrip(".")) from error
    tables = {"conditions": pd.concat(genes, ignore_index=True), "composition_test": shares}
    return {name: table.assign(grouping=groupby) for name, table in tables.items()}


@_step(needs="benchmark align labels", inputs="align label_key")
def alignment_benchmark(adata: AnnData, run: Context) -> Tables:
    return {"alignment_benchmark": tl.alignment_benchmark(adata, max_pairs=3, **run.given("label_key"))}


@_step(needs="benchmark embed", inputs="embed domains label_key n_domains")
def integration_benchmark(adata: AnnData, run: Context) -> Tables:
    own = [run.options.embedding_key] if run.options.embedding_key else []
    table = tl.benchmark(adata, embeddings=own, label_key=run.options.label_key, **run.given("n_domains"))
    return {"integration_benchmark": table}


def _varies(adata: AnnData, column: str) -> bool:
    return column in adata.obs and adata.obs[column].nunique() > 1


def _best_markers(adata: AnnData, groupby: str) -> pd.DataFrame:
    """The significant rows, and each group's best whatever their p-values."""
    table = tl.markers(adata, groupby)
    return table[(table["p_adjusted"] < 0.01) | (table["rank"] <= 25)].reset_index(drop=True)


def _joined(centres: list[AnnData]) -> AnnData:
    """Several specimens' centres in one object. Their factors differ, so loadings and records are numbered."""
    if len(centres) == 1:
        return centres[0]
    joined = anndata.concat(centres, join="outer", merge="same", fill_value=0)
    joined.varm.update({f"nmf_{number}": centre.varm["nmf"] for number, centre in enumerate(centres)})
    records = (centre.uns[keys.UNS]["center"] for centre in centres)
    _access.record(joined)["centers"] = {str(number): record for number, record in enumerate(records)}
    return joined

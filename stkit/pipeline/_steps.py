"""The table of steps: what each computes with the verbs, what it reads and what it writes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anndata
import pandas as pd
from anndata import AnnData

from stkit import _access, io, keys, metrics, pp, tl
from stkit.errors import InputError

if TYPE_CHECKING:
    from stkit.pipeline._options import Options

Tables = dict[str, Any]


class Skip(Exception):
    """The data give a step nothing to do. The message says why, as a clause."""


@dataclass(frozen=True)
class Context:
    """What a step may use beside the data."""

    options: "Options"
    folder: Path
    runner: Callable[[Iterable[Any]], Iterable[Any]]  # for `tl.align`

    def given(self, *names: str, **renamed: str) -> dict[str, Any]:
        """Keywords for a verb: the seed, and those of these options that are set."""
        fields = {name: name for name in (*names, "rng")} | renamed
        values = {keyword: getattr(self.options, name) for keyword, name in fields.items()}
        return {keyword: value for keyword, value in values.items() if value is not None}


@dataclass(frozen=True)
class Step:
    """One resumable piece of a run. It is computed again when any of its `inputs` changes.

    Lists of names are separated by spaces.

    Attributes
    ----------
    asked_by
        It runs if all these are among the run's steps.
    compute
        Annotates the data, and returns tables for the report.
    inputs
        Steps that must end first, options, places in the data such as "obs/donor", "counts", "edits_file" and
        "landmarks". Every step depends on the slices and the seed; "counts" asks for all of them in memory.
    outputs
        The places that it may write. "record" is `uns["stkit"]`.
    scores
        For each table that goes into metrics.csv: its `step` there, then the columns that name a row's subject.
    """

    name: str
    asked_by: str
    compute: Callable[[AnnData, Context], Tables]
    inputs: str
    outputs: str = ""
    scores: Mapping[str, str] = field(default_factory=dict)


def _image_features(adata: AnnData, run: Context) -> Tables:
    if keys.IMAGE in run.options.representations and keys.IMAGE not in adata.obsm:
        pp.image_features(adata)
    return {}


def _align(adata: AnnData, run: Context) -> Tables:
    options = run.given("alpha", "overlap", "warp", "scale", "allow_mirror", "use_rep")
    tl.align(adata, landmarks=io.read_landmarks(adata, run.folder), runner=run.runner, **options)
    return {"pairs": _access.record(adata)[keys.ALIGNMENT]["pairs"][["a", "b", "overlap", "evidence"]]}


def _stack(adata: AnnData, run: Context) -> Tables:
    tl.stack(adata)
    return {}


def _alignment_scores(adata: AnnData, run: Context) -> Tables:
    label_key = run.options.label_key
    return {"alignment_scores": tl.alignment_scores(adata, label_key)} if label_key else {}


def _center(adata: AnnData, run: Context) -> Tables:
    centres, checks, markers = [], [], []
    for specimen, names in _access.specimens(adata).items():
        stacks = adata.obs.loc[adata.obs[keys.SLICE].isin(names), keys.STACK]
        if stacks.nunique() == len(names):
            continue
        centre = tl.center(adata, specimen=specimen, **run.given("alpha", "overlap"))
        tl.center_clusters(adata, centre, **run.given(n_clusters="n_domains"))
        checks.append(tl.check_center(adata, centre, **run.given()))
        if _levels(centre, keys.CENTER_CLUSTER) > 1:
            markers.append(_best_markers(centre, keys.CENTER_CLUSTER))
        centre.obs = centre.obs[
            ["n_slices", keys.CENTER_CLUSTER]
        ]  # the rest is the template's, and may change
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
    joined.varm.update({f"nmf_{number}": centre.varm["nmf"] for number, centre in enumerate(centres)})
    records = (centre.uns[keys.UNS]["center"] for centre in centres)
    _access.record(joined)["centers"] = {str(number): record for number, record in enumerate(records)}
    return joined


def _embed(adata: AnnData, run: Context) -> Tables:
    tl.embed(adata, **run.given("batch_key", "device"))
    tl.umap(adata, **run.given())
    return {}


def _flows(adata: AnnData, run: Context) -> Tables:
    """From the last labelled slice to the first, which tend to differ most."""
    if not (label_key := run.options.label_key):
        return {}
    known = adata.obs[label_key].notna().to_numpy()
    names = [name for name, rows in _access.slice_rows(adata).items() if known[rows].any()]
    if len(names) < 2:
        return {}
    return {"label_flows": tl.label_flows(adata, label_key, source=names[-1], target=names[0], **run.given())}


def _domains(adata: AnnData, run: Context) -> Tables:
    tl.domains(adata, **run.given("n_domains", "embedding_key", method="domain_method"))
    tables = {"coherence": tl.coherence(adata, keys.DOMAIN)}
    return tables | ({"paga": tl.paga(adata, **run.given())} if keys.EMBEDDING in adata.obsm else {})


def _domain_scores(adata: AnnData, run: Context) -> Tables:
    if not run.options.label_key:
        return {}
    labels, domains = (pd.factorize(adata.obs[key])[0] for key in (run.options.label_key, keys.DOMAIN))
    return {"domain_scores": pd.DataFrame([metrics.agreement(labels, domains)])}


def _sharing(adata: AnnData, run: Context) -> Tables:
    by = keys.CONDITION if _levels(adata, keys.CONDITION) > 1 else keys.SLICE
    return {"domain_sharing": tl.domain_sharing(adata, by=by)} if _levels(adata, by) > 1 else {}


def _edits(adata: AnnData, run: Context) -> Tables:
    io.apply_edits(adata, run.folder)
    return {}


def _denoise(adata: AnnData, run: Context) -> Tables:
    tl.fit_decoder(adata, **run.given())
    return {"denoising": tl.check_denoising(adata, **run.given())}


def _markers(adata: AnnData, run: Context) -> Tables:
    if _levels(adata, keys.DOMAIN) < 2:
        raise Skip("there is only one domain")
    return {"markers": _best_markers(adata, keys.DOMAIN)}


def _edited_markers(adata: AnnData, run: Context) -> Tables:
    return {"edited_markers": _best_markers(adata, keys.EDITED)} if _levels(adata, keys.EDITED) > 1 else {}


def _best_markers(adata: AnnData, groupby: str) -> pd.DataFrame:
    """The significant rows, and each group's best whatever their p-values."""
    markers = tl.markers(adata, groupby)
    return markers[(markers["p_adjusted"] < 0.01) | (markers["rank"] <= 25)].reset_index(drop=True)


def _conditions(adata: AnnData, run: Context) -> Tables:
    """Genes in the whole tissue and in each domain, and the domains' shares; by people's names if they gave any."""
    if _levels(adata, keys.CONDITION) < 2:
        return {}
    groupby, reference = keys.EDITED if keys.EDITED in adata.obs else keys.DOMAIN, run.options.reference
    try:
        genes = [tl.compare_conditions(adata, key, reference=reference) for key in (None, groupby)]
        shares = tl.compare_composition(adata, groupby, reference=reference)
    except InputError as error:
        raise Skip(str(error).rstrip(".")) from error
    tables = {"conditions": pd.concat(genes, ignore_index=True), "composition_test": shares}
    return {name: table.assign(grouping=groupby) for name, table in tables.items()}


def _alignment_benchmark(adata: AnnData, run: Context) -> Tables:
    if not (label_key := run.options.label_key):
        return {}
    return {"alignment_benchmark": tl.alignment_benchmark(adata, label_key, max_pairs=3, **run.given())}


def _integration_benchmark(adata: AnnData, run: Context) -> Tables:
    own = [run.options.embedding_key] if run.options.embedding_key else []
    table = tl.benchmark(adata, embeddings=own, label_key=run.options.label_key, **run.given("n_domains"))
    return {"integration_benchmark": table}


def _levels(adata: AnnData, column: str) -> int:
    return adata.obs[column].nunique() if column in adata.obs else 0


PLAN = (
    Step("image_features", "align", _image_features, "use_rep uns/spatial", "obsm/X_image"),
    Step(
        "align",
        "align",
        _align,
        "image_features obs/specimen obs/um_per_unit alpha overlap warp scale allow_mirror use_rep landmarks",
        "record/alignment obsp/alignment obsp/alignment_confidence obsm/spatial_aligned obsm/spatial_rigid "
        "obs/alignment_confidence obs/alignment_matched obs/stack",
        {"pairs": "alignment a b"},
    ),
    Step("stack", "align", _stack, "align obs/slice_z", "obsm/spatial_3d record/stack"),
    Step(
        "alignment_scores",
        "align",
        _alignment_scores,
        "align label_key",
        "",
        {"alignment_scores": "alignment a b"},
    ),
    Step(
        "center",
        "center",
        _center,
        "counts align n_domains",
        "obsp/center obs/center_cluster",
        {"center_check": "center specimen", "coherence": "coherence slice"},
    ),
    Step(
        "embed",
        "embed",
        _embed,
        "counts align obs/specimen obs/donor obs/um_per_unit batch_key device",
        "obsm/X_tacos obsm/X_umap record/embeddings",
    ),
    Step("flows", "embed", _flows, "embed label_key"),
    Step(
        "domains",
        "domains",
        _domains,
        "embed obs/specimen obs/donor n_domains embedding_key domain_method",
        "obs/domain obs/domain_confidence obsm/domain_pools record/domains",
        {"coherence": "coherence slice"},
    ),
    Step("domain_scores", "domains", _domain_scores, "domains label_key", "", {"domain_scores": "domains"}),
    Step("sharing", "domains", _sharing, "domains obs/condition"),
    Step("edits", "domains", _edits, "domains edits_file", "obs/domain_edited record/edits"),
    Step(
        "denoise",
        "denoise",
        _denoise,
        "counts embed",
        "obsm/X_decoder record/decoder",
        {"denoising": "denoising"},
    ),
    Step("markers", "markers domains", _markers, "counts domains"),
    Step("edited_markers", "markers domains", _edited_markers, "counts edits"),
    Step(
        "conditions",
        "markers domains",
        _conditions,
        "counts edits obs/condition reference",
    ),
    Step(
        "alignment_benchmark",
        "benchmark align",
        _alignment_benchmark,
        "counts align label_key",
        scores={"alignment_benchmark": "alignment a b"},
    ),
    Step(
        "integration_benchmark",
        "benchmark embed",
        _integration_benchmark,
        "counts embed domains label_key n_domains",
        scores={"integration_benchmark": "integration"},
    ),
)
STEPS = tuple(dict.fromkeys(step.asked_by.split()[0] for step in PLAN))


def with_prerequisites(wanted: set[str], *, own_embedding: bool) -> tuple[str, ...]:
    """These steps and those that they cannot do without, in order."""
    needs = {
        "stack": "align",
        "center": "align",
        "markers": "center" if "center" in wanted else "domains",  # the centre has markers of its own
        "domains": "domains" if own_embedding else "embed",
        "denoise": "embed",
    }
    for step, need in needs.items():
        wanted = wanted | {need} if step in wanted else wanted
    return tuple(step for step in STEPS if step in wanted)

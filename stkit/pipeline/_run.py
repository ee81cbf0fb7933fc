"""One dataset, or a cohort of them, from files to a report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from anndata import AnnData

from stkit import _access, datasets, io, keys, report, tl
from stkit.errors import InputError, SolverError
from stkit.io._store import file_hash
from stkit.pipeline import _tables
from stkit.pipeline._options import STEPS, Options
from stkit.pipeline._slices import Slices
from stkit.pipeline._steps import PLAN, Skip, Step
from stkit.pipeline._workers import Pool, connect, in_process, resumable
from stkit.pipeline._workspace import Workspace, fingerprint, keep, recall, versions
from stkit.registration.pair import Settings
from stkit.tl._align import align_loaded
from stkit.tl._align_pair import Inputs, check_settings

logger = logging.getLogger(__name__)

_RESULTS = ("results.h5ad", "center.h5ad", "metrics.csv", "markers.csv")
_REPORT = ("report.ipynb", "report.html")
_DEFAULTS = Options()


def run(
    sources: Sequence[io.Source],
    out: str | Path,
    options: Options = _DEFAULTS,
    *,
    name: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Path:
    """Analyse one dataset into the folder `out`, reusing whatever an earlier run there still has right.

    `sources` comes from `stkit.io.sources` or `read_sheet`. With `workers` or a Dask `scheduler`, pairs of slices
    are aligned in parallel.
    """
    _check(options)
    with connect(workers, scheduler) as pool:
        return _run(sources, Path(out).absolute(), options, name, pool)


def run_cohort(
    cohort: Mapping[str, Sequence[io.Source]],
    out: str | Path,
    options: Options = _DEFAULTS,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, str]:
    """`run` each dataset into its own folder, and write `index.html` and `metrics.csv` across them.

    Returns the error of each dataset that failed; the others finish regardless.
    """
    _check(options)
    out, files = Path(out).absolute(), ("index.html", "metrics.csv")
    if clashes := set(cohort) & set(files):
        raise InputError(
            f"A dataset cannot be called {clashes.pop()!r}, like a file of the cohort. Rename it."
        )
    with Workspace.open(out) as workspace, connect(workers, scheduler) as pool:
        workspace.check_free(*files)
        # Several datasets go to the workers whole. A single one sends its pairs.
        outer, inner = (pool, in_process) if len(cohort) > 1 else (in_process, pool)
        tasks = [
            partial(_attempt, sources, out / name, options, name, inner) for name, sources in cohort.items()
        ]
        finished = dict(outer(tasks))
        outcomes = {name: finished[number] for number, name in enumerate(cohort)}
        folders = {name: folder for name, folder in outcomes.items() if isinstance(folder, Path)}
        with workspace.writing("", *files):
            from stkit.pl import read_scores

            scores = read_scores(folders)
            io.write_csv(scores, out / "metrics.csv")
            report.index(out, outcomes)
    return {name: str(outcome) for name, outcome in outcomes.items() if name not in folders}


def demo(out: str | Path) -> Path:
    """Run everything on four simulated sections, which are turned, bent and torn."""
    adata = datasets.layered_tissue(bend=0.03, tear=0.12)
    with TemporaryDirectory() as folder:
        io.save(adata, path := Path(folder, "simulated.h5ad"))
        return run(io.sources([path]), out, name="Simulated cortex")


def rebuild_report(
    folder: str | Path, *, template: str | Path = "dataset", parameters: Mapping[str, Any] | None = None
) -> Path:
    """`report.build` in a run's folder, under its lock and without replacing anyone else's files."""
    folder = io.results_file(folder).parent
    stem = "report" if template == "dataset" else f"report_{report.find_template(template).stem}"
    with Workspace.open(folder) as workspace, workspace.writing("", f"{stem}.ipynb", f"{stem}.html"):
        return report.build(folder, template=template, parameters=parameters, name=stem)


def _check(options: Options) -> None:
    """Refuse wrong options before any work."""
    _settings(options)
    if options.template is not None:
        report.check_parameters(report.find_template(options.template), options.parameters)


def _settings(options: Options) -> Settings:
    return check_settings(
        options.alpha,
        None,
        None,
        options.overlap,
        options.warp,
        options.scale,
        options.allow_mirror,
        options.rng,
    )


def _attempt(sources: Sequence[io.Source], out: Path, options: Options, name: str, pool: Pool) -> Path | str:
    try:
        return _run(sources, out, options, name, pool)
    except (InputError, SolverError) as error:
        return str(error)
    except Exception as error:  # even a fault of ours must not stop the other datasets
        logger.exception("Dataset %r failed.", name)
        return f"{type(error).__name__}: {error}"


def _run(sources: Sequence[io.Source], out: Path, options: Options, name: str | None, pool: Pool) -> Path:
    for source in sources:
        source.files()  # a mistyped path leaves no folder behind
    with Workspace.open(out) as workspace:
        workspace.check_free(*_RESULTS, *_REPORT)
        slices = Slices(sources, workspace)
        options = _with_label_key(slices.adata, options)
        parameters = {
            key: value for key, value in asdict(options).items() if key not in ("template", "parameters")
        }
        key = fingerprint(slices.keys, parameters, name := name or out.name)
        if not workspace.is_current(key, *_RESULTS):
            tables, skipped = _analyse(slices, workspace, options, pool)
            centre = tables.pop("center", None)
            _access.record(slices.adata).update(
                tables=tables,
                run={
                    "name": name,
                    "parameters": parameters | {"steps": ",".join(options.steps)},
                    "versions": versions(),
                    "skipped": pd.DataFrame(
                        {"step": list(skipped), "reason": list(skipped.values())}, dtype="category"
                    ),
                },
            )
            with workspace.writing("", *_REPORT):
                pass  # an older report must not stand beside newer results
            with workspace.writing(key, *_RESULTS):
                _write(slices, centre, tables, out)
            workspace.prune()
        del slices  # the report's kernel loads its own copy
        if options.template is not None:
            key = fingerprint(
                key, file_hash(report.find_template(options.template)), dict(options.parameters)
            )
            if not workspace.is_current(key, *_REPORT):
                logger.info("Writing the report")
                with workspace.writing(key, *_REPORT):
                    report.build(out, template=options.template, parameters=options.parameters, name="report")
    return out


def _with_label_key(adata: AnnData, options: Options) -> Options:
    """Settle the label column, and move aside whatever the input holds under a name that results take."""
    label_key = options.label_key or (keys.LABEL if keys.LABEL in adata.obs else None)
    if label_key and _access.lookup(adata.obs, label_key, "The slices' obs").isna().all():
        label_key = None
    taken = {key: f"{key}_input" for key in (keys.DOMAIN, keys.CENTER_CLUSTER) if key in adata.obs}
    adata.obs = adata.obs.drop(columns=list(taken.values()), errors="ignore").rename(columns=taken)
    for key in {keys.EMBEDDING, keys.EMBEDDING + keys.UNAVERAGED, keys.UMAP, keys.DECODER_CODE} & set(
        adata.obsm
    ):
        adata.obsm[f"{key}_input"] = adata.obsm.pop(key)
    return replace(options, label_key=taken.get(label_key or "", label_key))


def _analyse(
    slices: Slices, workspace: Workspace, options: Options, pool: Pool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Annotate `slices.adata`. Returns the tables, and the reason for each step that was left out."""
    adata, steps = slices.adata, set(options.steps)
    if steps - {"align"}:
        slices.check_memory()
    skipped = {step: "it was not asked for" for step in STEPS if step not in steps}
    specimens = _access.specimens(adata)
    if max(map(len, specimens.values())) < 2:
        reason = "there is only one slice" if len(specimens) == 1 else "each specimen has only one slice"
        skipped |= dict.fromkeys(sorted(steps & {"align", "center"}), reason)
        steps -= {"align", "center"}

    def column(name: str | None) -> Any:
        return name in adata.obs and (
            name,
            pd.util.hash_pandas_object(adata.obs[name], index=False).to_numpy(),
        )

    state = {
        "slices": (slices.parked, specimens),
        "align": None,
        "n_domains": options.n_domains,
        "device": options.device,
    }
    state |= {"labels": column(options.label_key), "conditions": column(keys.CONDITION)}
    if "align" in steps:
        logger.info("Running align")
        settings = _settings(options)
        inputs = Inputs(settings.cost, None, None, keys.SPATIAL, keys.SLICE)
        align_loaded(adata, slices.parked, settings, inputs, partial(resumable, pool, workspace))
        tl.stack(adata)
        state["align"] = fingerprint(state["slices"], settings)

    tables: dict[str, Any] = {"quality": slices.quality}
    for step in PLAN:
        if steps.issuperset(step.asked_by):
            state[step.name] = key = fingerprint(
                step.name, [state[name] for name in step.inputs], options.rng
            )
            if (result := recall(path := workspace.entry(step.name, key))) is None:
                keep(path, _compute(step, slices, options))
                result = recall(path) or {}  # so that a resumed run sees exactly what a fresh one does
            _apply(adata, result)
            for name, table in result["tables"].items():
                tables[name] = (
                    pd.concat([tables[name], table], ignore_index=True) if name in tables else table
                )
            if "skipped" in result:
                skipped[step.name] = result["skipped"]
    return tables, skipped


def _parts(adata: AnnData) -> dict[str, Any]:
    return {"obs": adata.obs, "obsm": adata.obsm, "obsp": adata.obsp, "record": _access.record(adata)}


def _compute(step: Step, slices: Slices, options: Options) -> dict[str, Any]:
    """A step's tables, and all that it added to the data."""
    if step.name in STEPS:
        logger.info("Running %s", step.name)
    if step.needs_counts:
        slices.load_counts()
    before = {part: set(container) for part, container in _parts(slices.adata).items()}
    try:
        result: dict[str, Any] = {"tables": step.compute(slices.adata, options)}
    except Skip as reason:
        result = {"tables": {}, "skipped": str(reason)}
    for part, container in _parts(slices.adata).items():
        added = [key for key in container if key not in before[part]]
        result[part] = {key: container[key].values if part == "obs" else container[key] for key in added}
    return result


def _apply(adata: AnnData, result: dict[str, Any]) -> None:
    for part, container in _parts(adata).items():
        for key, value in result[part].items():
            container[key] = value


def _write(slices: Slices, centre: AnnData | None, tables: dict[str, Any], out: Path) -> None:
    adata = slices.adata
    slices.save(out / "results.h5ad")
    if centre is not None:
        centre.obs = adata.obs.loc[centre.obs_names].assign(**centre.obs)
        io.save(centre, out / "center.h5ad")
    pairs = adata.uns[keys.UNS].get(keys.ALIGNMENT, {}).get("pairs")
    io.write_csv(_tables.metrics(tables, pairs), out / "metrics.csv")
    io.write_csv(_tables.markers(tables), out / "markers.csv")

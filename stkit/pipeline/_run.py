"""One dataset, from files to a report."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from anndata import AnnData

from stkit import _access, datasets, io, keys, pl
from stkit.pipeline import _reports
from stkit.pipeline._analysis import analyse, set_inputs_aside
from stkit.pipeline._cache import fingerprint, versions
from stkit.pipeline._landmarks import add_landmarks
from stkit.pipeline._options import Options
from stkit.pipeline._slices import Slices, source_key
from stkit.pipeline._steps import Context
from stkit.pipeline._tables import CSV_FILES, csv_tables
from stkit.pipeline._workers import Pool, connect, resumable
from stkit.pipeline._workspace import Workspace
from stkit.report import Kernel

RESULTS = ("results.h5ad", "center.h5ad", *CSV_FILES)
DEFAULTS = Options()


def run(
    sources: Sequence[io.Source],
    out: str | Path,
    options: Options = DEFAULTS,
    *,
    name: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    kernel: Kernel | None = None,
) -> Path:
    """Analyse one dataset into the folder `out`, reusing whatever an earlier run there still has right.

    `sources` comes from `stkit.io.sources` or `read_sheet`. With `workers` or a Dask `scheduler`, pairs of slices
    are aligned in parallel. `kernel` is as for `stkit.report.build`.
    """
    _reports.check(options)
    with connect(workers, scheduler) as pool:
        return run_dataset(sources, Path(out).absolute(), options, name, pool, kernel)


def demo(out: str | Path, *, kernel: Kernel | None = None) -> Path:
    """Run everything on four simulated sections, which are turned, bent and torn."""
    adata = datasets.layered_tissue(bend=0.03, tear=0.12)
    with TemporaryDirectory() as folder:
        io.save(adata, path := Path(folder, "simulated.h5ad"))
        return run(io.sources([path]), out, name="Simulated cortex", kernel=kernel)


def run_dataset(
    sources: Sequence[io.Source],
    out: Path,
    options: Options,
    name: str | None,
    pool: Pool,
    kernel: Kernel | None = None,
) -> Path:
    """`run`, on a pool that is already connected."""
    for source in sources:
        source.files()  # a mistyped path leaves no folder behind
    name = name or out.name
    with Workspace.open(out) as workspace, ExitStack() as stack:
        workspace.check_free(*RESULTS, *_reports.MAIN)
        inputs = [source_key(source) for source in sources], _parameters(options), name
        is_current = workspace.is_current(fingerprint(inputs, _reports.edits_hash(out)), *RESULTS)
        if options.landmarks or not is_current:
            if options.template and not kernel:
                kernel = stack.enter_context(Kernel())  # it imports while the analysis runs
            allow_disjoint = "X" not in options.representations
            slices = Slices(sources, workspace, min_slices=options.min_slices, allow_disjoint=allow_disjoint)
            _write_results(slices, workspace, options, name, pool, inputs)
            del slices  # the report's kernel loads its own copy
        _reports.write_all(workspace, options, kernel)
    return out


def _parameters(options: Options) -> dict[str, object]:
    """The options that shape the results, as h5ad can hold them."""
    given = asdict(options).items()
    values = {key: ",".join(value) if isinstance(value, list | tuple) else value for key, value in given}
    return {key: value for key, value in values.items() if key not in ("template", "parameters", "landmarks")}


def _write_results(
    slices: Slices, workspace: Workspace, options: Options, name: str, pool: Pool, inputs: object
) -> None:
    adata, out = slices.adata, workspace.folder
    options = _settle_keys(adata, options)
    if options.landmarks:
        add_landmarks(adata, out, Path(options.landmarks))
    edits = _reports.edits_hash(out)
    context = Context(options, out, partial(resumable, pool, workspace, slices.at_once))
    tables, skipped = analyse(slices, workspace, context, edits)
    centre, files = tables.pop("center", None), csv_tables(tables)
    tables.pop("pairs", None)  # the alignment's record has them
    reasons = pd.DataFrame({"step": list(skipped), "reason": list(skipped.values())}, dtype="category")
    about = {"name": name, "parameters": _parameters(options), "versions": versions(), "skipped": reasons}
    about["edits"] = len(_access.record(adata).get("edits", ()))
    _access.record(adata).update(tables=tables, run=about)
    pl.store_colors(adata)

    _reports.set_strays_aside(workspace)
    workspace.withdraw(but=RESULTS)  # no older page may stand beside newer results
    with workspace.writing(fingerprint(inputs, edits), *RESULTS):
        slices.save(out / "results.h5ad")
        if centre is not None:
            centre.obs = adata.obs.loc[centre.obs_names].assign(**centre.obs)
            io.save(centre, out / "center.h5ad")
        for file, table in files.items():
            io.write_csv(table, out / file)
    workspace.prune()


def _settle_keys(adata: AnnData, options: Options) -> Options:
    """Check the options that name parts of the data before any work, and follow inputs that are set aside."""
    label_key = options.label_key or (keys.LABEL if keys.LABEL in adata.obs else None)
    if label_key and _access.lookup(adata.obs, label_key, "The slices' obs").isna().all():
        label_key = None
    if options.embedding_key:
        _access.lookup({**adata.obsm, **adata.obs}, options.embedding_key, "The slices' obsm or obs")
    if options.batch_key:
        _access.lookup(adata.obs, options.batch_key, "The slices' obs")
    conditions = dict.fromkeys(map(str, adata.obs.get(keys.CONDITION, pd.Series()).dropna().unique()))
    if options.reference is not None and len(conditions) != 1:
        _access.lookup(conditions, options.reference, "The list of conditions")
    renamed = set_inputs_aside(adata)
    named = {"label_key": label_key, "embedding_key": options.embedding_key, "batch_key": options.batch_key}
    return replace(options, **{option: renamed.get(key or "", key) for option, key in named.items()})  # type: ignore[arg-type]

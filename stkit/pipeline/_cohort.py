"""Several datasets, each in a folder of its own, with an index across them."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from stkit import io, report
from stkit.errors import InputError, SolverError
from stkit.pipeline import _reports
from stkit.pipeline._options import Options
from stkit.pipeline._run import DEFAULTS, run_dataset
from stkit.pipeline._workers import ClusterError, Pool, connect
from stkit.pipeline._workspace import Workspace

logger = logging.getLogger(__name__)

_FILES = ("index.html", "metrics.csv")


def run_cohort(
    cohort: Mapping[str, Sequence[io.Source]],
    out: str | Path,
    options: Options = DEFAULTS,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, str]:
    """`run` each dataset into its own folder, and write `index.html` and `metrics.csv` across them.

    Returns the error of each dataset that failed; the others finish regardless. Earlier results of a dataset
    that failed, or is no longer in the cohort, are removed.
    """
    from stkit.pl import read_scores

    _reports.check(options)
    if clashes := set(cohort) & set(_FILES):
        raise InputError(
            f"A dataset cannot be called {clashes.pop()!r}, like a file of the cohort. Rename it."
        )
    out = Path(out).absolute()
    with connect(workers, scheduler) as pool, Workspace.open(out) as workspace:
        workspace.check_free(*_FILES)
        pool.check(workspace.folder)
        workspace.withdraw(but=cohort)
        for name in cohort:
            workspace.add_dataset(name)
        outcomes = _outcomes(cohort, out, options, pool)
        folders = {name: folder for name, folder in outcomes.items() if isinstance(folder, Path)}
        for name in outcomes.keys() - folders.keys():
            with suppress(InputError):  # another run holds that folder, which is then why it failed
                workspace.withdraw_dataset(name)
        with workspace.writing("", *_FILES):
            io.write_csv(read_scores(folders), out / "metrics.csv")
            report.index(out, outcomes)
    return {name: str(outcome) for name, outcome in outcomes.items() if name not in folders}


def _outcomes(
    cohort: Mapping[str, Sequence[io.Source]], out: Path, options: Options, pool: Pool
) -> dict[str, Path | str]:
    """Each dataset's folder, or its error. Several datasets go to the workers whole; a single one sends its pairs."""
    outer, inner = (pool, Pool()) if len(cohort) > 1 else (Pool(), pool)
    tasks = (partial(_attempt, sources, out / name, options, name, inner) for name, sources in cohort.items())
    names, outcomes = list(cohort), {}
    try:
        for number, outcome in outer.finished(tasks):
            outcomes[names[number]] = outcome if isinstance(outcome, Path) else str(outcome)
    except ClusterError as error:
        return {name: outcomes.get(name, str(error)) for name in names}
    return {name: outcomes[name] for name in names}


def _attempt(sources: Sequence[io.Source], out: Path, options: Options, name: str, pool: Pool) -> Path | str:
    try:
        return run_dataset(sources, out, options, name, pool)
    except (InputError, SolverError) as error:
        return str(error)
    except Exception as error:  # even a fault of ours must not stop the other datasets
        logger.exception("Dataset %r failed.", name)
        return f"{type(error).__name__}: {error}"

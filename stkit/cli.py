"""The `stkit` command: arguments only."""

import gc
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

import stkit
from stkit.errors import InputError, SolverError

_READING = ("z", "um_per_unit", "bin_size", "slice_key", "spatial_key", "barcode_key", "not_genes")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser, commands = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        command = commands[arguments.command]
        flags = [word.strip("[]") for word in command.format_usage().split() if "--" in word]
        close = get_close_matches(unknown[0].split("=")[0], flags, n=1)
        hint = f". Did you mean {close[0]}?" if close else ""
        command.error(f"unrecognised argument {unknown[0]}{hint}")
    logger, handler = logging.getLogger("stkit"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        arguments.action(arguments)
    except (InputError, SolverError) as error:
        print(f"stkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("stkit: stopped. Finished steps are kept, and the same command resumes.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0


def _parser() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    parser = ArgumentParser(prog="stkit", description=stkit.__doc__)
    parser.add_argument("--version", action="version", version=stkit.__version__)
    group, commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND"), {}
    for action in (_demo, _run, _report, _serve, _export):
        name, summary = action.__name__.lstrip("_"), action.__doc__
        commands[name] = group.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        commands[name].set_defaults(action=action)

    add = commands["demo"].add_argument
    add("--out", type=Path, default="stkit-demo", metavar="DIR", help="default: stkit-demo")

    _add_run_options(commands["run"])
    for name in ("report", "export"):
        commands[name].add_argument("folder", type=Path, metavar="DIR", help="a run's folder")
    for name in ("report", "run"):
        add = commands[name].add_argument_group("report").add_argument
        add("--template", default="dataset", help="dataset, alignment, integration, benchmarks or a notebook")
        add(
            "-p", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="a template parameter"
        )
        if name == "run":
            add("--no-report", action="store_true", help="write results only")

    add = commands["export"].add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")

    add = commands["serve"].add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="folders of runs or cohorts")
    add("--port", type=int, default=5006, metavar="N", help="default: 5006")
    add("--address", default="127.0.0.1", help="any but the default, 127.0.0.1, needs a login")
    add("--users", type=Path, metavar="FILE", help="JSON of user names and passwords")
    add("--origin", action="append", default=[], metavar="HOST[:PORT]", help="that of a proxy or tunnel")
    add("--edit", action="store_true", help="let visitors name, merge, split and draw domains")
    add("--show", action="store_true", help="open a browser")
    return parser, commands


def _add_run_options(command: ArgumentParser) -> None:
    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(",") if name.strip()]

    def words(text: str) -> list[str]:
        return text.replace(",", " ").split()

    def number_or_auto(text: str) -> float | str:
        return text if text == "auto" else float(text)

    add = command.add_argument
    add("slices", nargs="*", metavar="SLICE", help="files or vendors' folders, in section order")
    add("--sheet", metavar="CSV", help="a sample sheet, in place of SLICE")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for results")
    add("--steps", type=words, help="such as align,center; by default all. What they need is added")
    add("--label-key", metavar="KEY", help="the obs column to score against; never used to fit")
    add("--reference", metavar="CONDITION", help="what the others are compared with (default: the first)")
    add("--rng", type=int, metavar="N", help="the random seed (default: 0)")

    add = command.add_argument_group("domains").add_argument
    add("--n-domains", type=int, metavar="N", help="default: chosen from the data")
    add("--domain-method", metavar="NAME", help="consensus (the default), mixture, leiden or louvain")
    add("--embedding-key", metavar="KEY", help="your own components or cell types, in place of the embedding")
    add("--batch-key", metavar="KEY", help="the obs column of batches, such as donor (default: slice)")
    add("--device", help="auto, cpu or cuda, for training the network")

    add = command.add_argument_group("reading").add_argument
    add("--z", type=float, nargs="+", metavar="Z", help="each slice's height in micrometres")
    add("--um-per-unit", type=float, metavar="U", help="micrometres in one coordinate unit")
    add("--bin-size", type=int, metavar="N", help="for Visium HD and Stereo-seq")
    add("--slice-key", metavar="KEYS", help="the columns that tell apart the slices in one file")
    add("--spatial-key", metavar="KEYS", help="the two columns of positions, or their key in obsm")
    add("--barcode-key", metavar="KEY", help="the column that names the spots")
    add("--not-genes", metavar="KEYS", help="a table's columns that are not genes")
    add("--min-slices", type=int, metavar="N", help="leave out genes that fewer slices measured (default: 2)")

    add = command.add_argument_group("alignment").add_argument
    add("--alpha", type=float, help="weight of geometry, from 0 to 1 (default: 0.1)")
    add("--overlap", type=number_or_auto, help="the share of each slice to match (default: auto)")
    add("--scale", type=number_or_auto, help="between consecutive slices (default: auto)")
    add("--use-rep", type=names, metavar="KEYS", help="align on X_image, X,X_image or a column of labels")
    add("--landmarks", type=Path, metavar="CSV", help="columns a, b, x_a, y_a, x_b, y_b; kept for later runs")
    add("--no-warp", dest="warp", action="store_false", help="move slices rigidly")
    add("--no-mirror", dest="allow_mirror", action="store_false", help="never turn a slice face down")

    add = command.add_argument_group("cluster").add_argument
    add("--workers", type=int, metavar="N", help="start a local Dask cluster")
    add("--scheduler", metavar="ADDRESS", help="join a Dask cluster that sees the same files")


@contextmanager
def _start(*, with_kernel: bool = True) -> Iterator["stkit.report.Kernel | None"]:
    """Import the pipeline, while the report's kernel makes its own imports on another core."""
    with stkit.report.Kernel() if with_kernel else nullcontext() as kernel:
        if "stkit.pipeline" not in sys.modules:
            gc.disable()  # imports leave no garbage, and looking for it takes a fifth of their time
            import_module("stkit.pipeline")
            gc.freeze()
            gc.enable()
        yield kernel


def _demo(arguments: Namespace) -> None:
    """Run everything on simulated slices; needs no network."""
    with _start() as kernel:
        print(stkit.pipeline.demo(arguments.out, kernel=kernel) / "report.html")


def _run(arguments: Namespace) -> None:
    """Analyse slices and write a report."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    given |= {
        "template": None if arguments.no_report else arguments.template,
        "parameters": dict(arguments.p),
    }
    reading = {name: given[name] for name in _READING if name in given}
    cluster = {"workers": arguments.workers, "scheduler": arguments.scheduler}
    if bool(arguments.slices) == bool(arguments.sheet):
        raise InputError("Name either some slices or a sample sheet with --sheet.")
    if arguments.sheet and reading:
        flag = next(iter(reading)).replace("_", "-")
        raise InputError(f"--{flag} does not go with --sheet. Use the sheet's columns.")

    with _start(with_kernel=not arguments.no_report) as kernel:
        pipeline, io = stkit.pipeline, stkit.io
        names = given.keys() & {field.name for field in fields(pipeline.Options)}
        options = pipeline.Options(**{name: given[name] for name in names})
        if arguments.sheet:
            cohort = io.read_sheet(arguments.sheet, defer=True)
        else:
            cohort = {"": io.sources(arguments.slices, **reading)}
        if "" in cohort:
            folder = pipeline.run(cohort[""], arguments.out, options, kernel=kernel, **cluster)
            print(folder / ("results.h5ad" if arguments.no_report else "report.html"))
            return
    failures = pipeline.run_cohort(cohort, arguments.out, options, **cluster)
    print(arguments.out / "index.html")
    if failures:
        lines = (f"\n  {name}: {error}" for name, error in failures.items())
        raise InputError(f"{len(failures)} of {len(cohort)} datasets failed:{''.join(lines)}")


def _report(arguments: Namespace) -> None:
    """Make a report from saved results, without computing them again."""
    options = {"template": arguments.template, "parameters": dict(arguments.p)}
    with _start() as kernel:
        print(stkit.pipeline.rebuild_report(arguments.folder, kernel=kernel, **options))


def _serve(arguments: Namespace) -> None:
    """Open dashboards on saved results."""
    options = {name: getattr(arguments, name) for name in ("port", "address", "users", "edit", "show")}
    stkit.serve.serve(arguments.folders, origins=arguments.origin, **options)


def _export(arguments: Namespace) -> None:
    """Write coordinates, matches and domains as CSV, with files for Loupe Browser."""
    if arguments.out.exists() and (arguments.out.is_file() or any(arguments.out.iterdir())):
        raise InputError(f"{arguments.out} is in use. Name a new or empty folder.")
    adata = stkit.io.load(stkit.io.results_file(arguments.folder))
    stkit.io.apply_edits(adata, arguments.folder)
    print(*stkit.io.export_csv(adata, arguments.out), sep="\n")

"""Go through the table of steps, and compute those that no earlier run has left in the folder."""

import logging
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from graphlib import TopologicalSorter
from typing import Any

import pandas as pd
from anndata import AnnData

from stkit import _access, io, keys
from stkit._core.threads import one_blas_thread
from stkit.errors import InputError
from stkit.pipeline._cache import fingerprint, keep, recall
from stkit.pipeline._options import STEPS, Options
from stkit.pipeline._slices import Slices
from stkit.pipeline._steps import PLAN, Context, Skip, Tables
from stkit.pipeline._workspace import Workspace

logger = logging.getLogger(__name__)


def analyse(
    slices: Slices, workspace: Workspace, context: Context, edits: str
) -> tuple[Tables, dict[str, str]]:
    """Annotate `slices.adata`. Returns the tables, and the reason for each step that was left out."""
    adata, skipped = slices.adata, _left_out(slices.adata, context.options)
    steps = set(STEPS) - set(skipped)
    if in_memory := bool(steps - {"align"}):
        slices.check_memory()
    steps |= {"labels"} if context.options.label_key else set()
    plan = [name for name, step in PLAN.items() if steps.issuperset(step.needs)]
    order = TopologicalSorter({name: set(plan) & set(PLAN[name].inputs) for name in plan})
    known: dict[str, Any] = dict.fromkeys(PLAN)
    known |= {"edits_file": edits, "landmarks": list(io.read_landmarks(adata, context.folder).items())}
    results: dict[str, dict[str, Any]] = {}
    running: dict[Future, str] = {}

    def start(name: str) -> None:
        """Recall a step, compute it here, or leave it running on a thread."""
        inputs = [known[key] if key in known else _input(adata, context, key) for key in PLAN[name].inputs]
        known[name] = fingerprint(name, slices.content, inputs, context.options.rng)
        if (result := recall(workspace.entry(name, known[name]))) is not None:
            return finish(name, result, is_new=False)
        with slices.counts(in_memory=in_memory):
            # Alignment is alone anyway, and may await a cluster.
            if not in_memory or slices.at_once == 1 or name == "align":
                return finish(name, _compute(name, adata, context))
            running[threads.submit(_compute, name, _shallow_copy(adata), context)] = name

    def finish(name: str, result: dict[str, Any], *, is_new: bool = True) -> None:
        if is_new:
            keep(workspace.entry(name, known[name]), result)
        results[name] = result
        for part, values in result["outputs"].items():
            for key, value in values.items():
                _container(adata, part)[key] = value
        order.done(name)

    order.prepare()
    with one_blas_thread, ExitStack() as stack:
        threads = ThreadPoolExecutor(slices.at_once)
        stack.callback(threads.shutdown, cancel_futures=True)
        while order.is_active():
            for name in (ready := sorted(order.get_ready(), key=plan.index)):
                start(name)
            for future in () if ready else wait(running, return_when=FIRST_COMPLETED).done:
                finish(running.pop(future), future.result())

    tables: Tables = {"quality": slices.quality}
    for name in plan:
        for key in results[name]["outputs"].get("obs", {}):
            adata.obs[key] = adata.obs.pop(key)  # the plan's order, whichever step ended first
        for key, table in results[name]["tables"].items():
            tables[key] = pd.concat([tables[key], table], ignore_index=True) if key in tables else table
    return tables, skipped | {name: results[name]["skipped"] for name in plan if "skipped" in results[name]}


def _compute(name: str, adata: AnnData, context: Context) -> dict[str, Any]:
    """A step's tables and the outputs that it wrote."""
    if name in STEPS:
        logger.info("Running %s", name)
    try:
        result: dict[str, Any] = {"tables": PLAN[name].compute(adata, context) or {}, "outputs": {}}
    except Skip as reason:
        return {"tables": {}, "outputs": {}, "skipped": str(reason)}
    for part, key in PLAN[name].outputs:
        if (value := _container(adata, part).get(key)) is not None:
            result["outputs"].setdefault(part, {})[key] = value.values if part == "obs" else value
    return result


def _shallow_copy(adata: AnnData) -> AnnData:
    """The same arrays in containers of their own, which one step may annotate while others run."""
    uns = adata.uns | {keys.UNS: dict(_access.record(adata))}
    parts = {name: dict(getattr(adata, name)) for name in ("obsm", "obsp", "varm")}
    return AnnData(adata.X, adata.obs.copy(), adata.var.copy(), uns, **parts)


def _left_out(adata: AnnData, options: Options) -> dict[str, str]:
    """The steps that cannot run, or were not asked for, with the reasons."""
    skipped, specimens = dict[str, str](), _access.specimens(adata)
    if not len(_access.common_genes(adata)):
        able = {"align": "X" not in options.representations, "domains": options.embedding_key}
        if not any(able.values()):
            raise InputError("The slices hold no genes. Name what to use with --use-rep or --embedding-key.")
        skipped |= {step: "no gene is measured in every slice" for step in STEPS if not able.get(step)}
    if max(map(len, specimens.values())) < 2:
        reason = "there is only one slice" if len(specimens) == 1 else "each specimen has only one slice"
        skipped |= dict.fromkeys(["align", "center"], reason)
    return skipped | {step: "it was not asked for" for step in STEPS if step not in options.steps}


def set_inputs_aside(adata: AnnData) -> dict[str, str]:
    """Add "_input" to whatever the inputs hold under the name of a result. Returns the new names."""
    renamed = {}
    for part, key in (place for step in PLAN.values() for place in step.outputs):
        if part in ("obs", "obsm") and key != keys.IMAGE and key in (container := _container(adata, part)):
            renamed[key] = f"{key}_input"
            container[renamed[key]] = container.pop(key)
    return renamed


def _container(adata: AnnData, part: str) -> Any:
    return _access.record(adata) if part == "record" else getattr(adata, part)


def _input(adata: AnnData, context: Context, name: str) -> Any:
    """What is at a place in the data; or an option's value, with any columns and arrays that it names."""
    if "/" in name:
        part, key = name.split("/")
        return _container(adata, part).get(key)
    value = getattr(context.options, name)
    named = [key for key in (value if isinstance(value, list | tuple) else [value]) if isinstance(key, str)]
    return value, [(adata.obs.get(key), adata.obsm.get(key)) for key in named]

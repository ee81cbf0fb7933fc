"""The parts of a report. Each takes `Results`, and returns items for `pl.show` or says what is missing."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from stkit import __version__, _access, keys
from stkit.errors import InputError
from stkit.pl import Results, page
from stkit.report import _alignment, _center, _conditions, _domains, _markers, _quality, _scores
from stkit.report._parts import Concern, Items, heading, listed, table

quality, pairs, stack, center = _quality.quality, _alignment.pairs, _alignment.stack, _center.center
domains, embedding = _domains.domains, _domains.embedding
markers, conditions = _markers.markers, _conditions.conditions
alignment_scores, integration_scores = _scores.alignment_scores, _scores.integration_scores
denoising, coherence = _scores.denoising, _scores.coherence

_TOPICS: dict[str, list[Any]] = {"quality": [_quality], "alignment": [_alignment], "center": [_center]}
_TOPICS |= {"domains": [_domains, _markers, _conditions], "benchmarks": [_scores]}
_MODULES = [module for modules in _TOPICS.values() for module in modules]
_PAPERS = {
    "Zeira et al. (2022)": "PASTE. Nature Methods, doi:10.1038/s41592-022-01459-6.",
    "Tu and Zhang (2025)": "Tacos. PLOS Computational Biology, doi:10.1371/journal.pcbi.1012948.",
}
# The stored tables that the sections above show. Any other appears in `others`.
_SHOWN = {"quality", "alignment_scores", "alignment_benchmark", "center_check", "center_markers", "coherence"}
_SHOWN |= {"markers", "edited_markers", "conditions", "composition_test", "paga", "label_flows", "denoising"}
_SHOWN |= {"domain_sharing", "domain_scores", "integration_benchmark"}


def _sentences(write: Callable[[Results], Items], results: Results) -> list[str]:
    sentences: list[str] = []
    with suppress(InputError):  # a step that did not run has nothing more to say
        sentences.extend(write(results))
    return sentences


def concerns(results: Results) -> list[str]:
    """Everything that needs a look, on any topic."""
    findings = (finding for module in _MODULES for finding in _sentences(module.findings, results))
    return [finding for finding in findings if isinstance(finding, Concern)]


def summary(results: Results, *, topics: Sequence[str] = tuple(_TOPICS)) -> list[Any]:
    """The dataset's name and size, what was found on `topics`, and what needs a look on any topic."""
    modules = [module for topic in topics for module in _access.lookup(_TOPICS, topic, "The list of topics")]
    sizes = {"slice": len(results.slices), "spot": results.adata.n_obs, "gene": results.adata.n_vars}
    groups = filter(results.has, (keys.SPECIMEN, keys.DONOR, keys.CONDITION, keys.DOMAIN))
    sizes |= {key: results.adata.obs[key].nunique() for key in groups}
    said = {module: _sentences(module.findings, results) for module in _MODULES}
    flagged = [finding for own in said.values() for finding in own if isinstance(finding, Concern)]
    findings = [finding for module in modules for finding in said[module]]
    found = [finding for finding in findings if finding not in flagged]
    nothing = "Only what is listed below." if findings else "Nothing on this topic was run."
    all_clear = ["None of the built-in checks raised a concern."]
    items = [
        page.text(results.name, "dataset", "h1"),
        page.tiles({name + "s" * (count > 1): f"{count:,}" for name, count in sizes.items() if count}),
        page.bullets("What was found", found or [nothing], "plain"),
        page.bullets("What needs a look", flagged or all_clear, "warn" if flagged else "good"),
    ]
    if len(skipped := results.run.get("skipped", ())):
        for reason, steps in skipped.astype(str).groupby("reason", sort=False)["step"]:
            items.append(page.text(f"Not run: {listed(steps)} ({reason.rstrip('.')}).", "note"))
    return items


def others(results: Results) -> list[Any]:
    """The stored tables that have no section of their own, so that a new step needs no new code here."""
    items: list[Any] = []
    for name, found in results.record.get("tables", {}).items():
        if name not in _SHOWN and len(found):
            items += [heading(name.replace("_", " ").capitalize()), *table(found, name)]
    return items


def methods(results: Results) -> list[Any]:
    """A methods paragraph, citations, and the parameters, versions and inputs of the run."""
    opening = f"Data were analysed with stkit {results.record.get('written_by', __version__)}."
    sentences = [sentence for module in _MODULES for sentence in _sentences(module.methods, results)]
    paragraph = " ".join([opening, *sentences])
    citations = [f"{authors}. {source}" for authors, source in _PAPERS.items() if authors in paragraph]
    stored = {"parameter": results.run.get("parameters"), "package": results.run.get("versions")}
    provenance = [
        pd.Series(own, name="value", dtype=object).map(str).rename_axis(kind)
        for kind, own in stored.items()
        if own
    ]
    inputs = table(results.record["inputs"], "inputs") if "inputs" in results.record else ()
    return [page.text(paragraph, "prose"), *citations, heading("Provenance"), provenance, *inputs]

"""The two CSV files of a run."""

from typing import Any

import pandas as pd

_METRIC_COLUMNS = ["step", "subject", "method", "metric", "value"]
_MARKER_SOURCES = {"markers": "domain", "center_markers": "center_cluster"}
# Table: its step in metrics.csv, and the columns that name a row's subject.
_SCORED = {
    "quality": ("quality", ["slice"]),
    "pairs": ("alignment", ["a", "b"]),
    "alignment_scores": ("alignment", ["a", "b"]),
    "alignment_benchmark": ("alignment", ["a", "b"]),
    "center_check": ("center", ["specimen"]),
    "coherence": ("coherence", ["slice"]),
    "domain_scores": ("domains", []),
    "integration_benchmark": ("integration", []),
    "denoising": ("denoising", []),
}


def metrics(tables: dict[str, Any], pairs: pd.DataFrame | None) -> pd.DataFrame:
    """Every score in one tidy table."""
    if pairs is not None:
        tables = tables | {"pairs": pairs[["a", "b", "overlap", "evidence"]]}
    parts = []
    for name, (step, naming) in _SCORED.items():
        if not len(table := tables.get(name, pd.DataFrame())):
            continue
        subject = table[naming].astype(str).agg(" / ".join, axis=1) if naming else "all"
        method = table.get("method", table.get("labels", "stkit"))
        scores = table.select_dtypes("number").assign(step=step, subject=subject, method=method)
        parts.append(scores.melt(_METRIC_COLUMNS[:3], var_name="metric"))
    return pd.concat(parts).dropna().drop_duplicates(_METRIC_COLUMNS[:4])[_METRIC_COLUMNS]


def markers(tables: dict[str, Any]) -> pd.DataFrame:
    """Markers of the domains and of the centre's clusters, told apart by `grouping`."""
    parts = [
        tables[name].assign(grouping=source) for name, source in _MARKER_SOURCES.items() if name in tables
    ]
    return pd.concat(parts) if parts else pd.DataFrame(columns=["group", "gene", "grouping"])

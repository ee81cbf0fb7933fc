"""The CSV files of a run."""

from typing import Any

import pandas as pd

from stkit import keys

_WHOLE = {"conditions.csv": "conditions", "composition.csv": "composition_test"}
CSV_FILES = ("metrics.csv", "markers.csv", *_WHOLE)
_METRIC_COLUMNS = ["step", "subject", "method", "metric", "value"]
_SCORED = {  # the tables that go into metrics.csv: their `step` there, then the columns that name a subject
    "quality": "quality slice",
    "pairs": "alignment a b",
    "alignment_scores": "alignment a b",
    "center_check": "center specimen",
    "coherence": "coherence slice",
    "domain_scores": "domains",
    "denoising": "denoising",
    "alignment_benchmark": "alignment a b",
    "integration_benchmark": "integration",
}
_GROUPINGS = {"markers": keys.DOMAIN, "edited_markers": keys.EDITED, "center_markers": keys.CENTER_CLUSTER}


def csv_tables(tables: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """The content of those `CSV_FILES` that these tables fill."""
    files = {"metrics.csv": _metrics(tables), "markers.csv": _markers(tables)}
    return files | {file: tables[name] for file, name in _WHOLE.items() if name in tables}


def _metrics(tables: dict[str, Any]) -> pd.DataFrame:
    """Every score in one tidy table."""
    parts = []
    for name, how in _SCORED.items():
        if not len(table := tables.get(name, pd.DataFrame())):
            continue
        step, *naming = how.split()
        subject = table[naming].astype(str).agg(" / ".join, axis=1) if naming else "all"
        method = table.get("method", table.get("labels", "stkit"))
        scores = table.select_dtypes("number").assign(step=step, subject=subject, method=method)
        parts.append(scores.melt(_METRIC_COLUMNS[:3], var_name="metric"))
    return pd.concat(parts).dropna().drop_duplicates(_METRIC_COLUMNS[:4])[_METRIC_COLUMNS]


def _markers(tables: dict[str, Any]) -> pd.DataFrame:
    """Markers of the domains and of the centre's clusters, told apart by `grouping`."""
    parts = [tables[name].assign(grouping=column) for name, column in _GROUPINGS.items() if name in tables]
    return pd.concat(parts) if parts else pd.DataFrame(columns=["group", "gene", "grouping"])

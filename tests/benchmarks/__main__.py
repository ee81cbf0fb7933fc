"""Print the figures of docs/benchmarks.md: python -m tests.benchmarks [TOPIC | TOPIC.PART]...

Each bench_TOPIC.py lists its PARTS. A part gets a scratch folder, and yields the rows of one table.
"""

import logging
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

TOPICS = [path.stem.removeprefix("bench_") for path in sorted(Path(__file__).parent.glob("bench_*.py"))]


def cell(value):
    if pd.isna(value) or not pd.api.types.is_float(value):
        return "" if pd.isna(value) else str(value)
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 3}f}"


def show(rows):
    table = pd.DataFrame(rows, dtype=object)
    for line in (table.columns, ["---"] * table.shape[1], *table.to_numpy()):
        print(f"| {' | '.join(map(cell, line))} |", flush=True)


logging.disable(logging.WARNING)
for wanted in sys.argv[1:] or TOPICS:
    topic, _, chosen = wanted.partition(".")
    parts = {part.__name__: part for part in import_module(f"tests.benchmarks.bench_{topic}").PARTS}
    for name in [chosen] if chosen else parts:
        print(f"\n### {topic}.{name}\n", flush=True)
        with TemporaryDirectory() as scratch:
            show(list(parts[name](Path(scratch))))

"""Print every figure of docs/benchmarks.md: python -m tests.benchmarks"""

import subprocess
import sys

EMBEDDING = (
    "dlpfc",
    "pair",
    "paper --seeds 0",
    "cells",
    "platforms",
    "denoising",
    "ablation",
    "speed",
    "scale",
)
SCRIPTS = (
    "alignment_speed",
    "alignment_quality",
    "center",
    *(f"embedding {part}" for part in EMBEDDING),
    "readers",
    "views",
    "run",
)

for script in SCRIPTS:
    name, *arguments = script.split()
    print(f"\n## {script}", flush=True)
    subprocess.run([sys.executable, "-m", f"tests.benchmarks.bench_{name}", *arguments], check=True)

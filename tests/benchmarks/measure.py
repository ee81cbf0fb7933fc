"""Time code in fresh processes, ours and paste-bio's."""

import json
import logging
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import stkit
from tests import cases

DATA = Path(os.environ["STKIT_DATA"])


def seconds(work, *arguments, **options):
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def peak_gb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def fresh(work, *arguments):
    """What `work` returns in a new process."""
    with ProcessPoolExecutor(1, get_context("spawn"), logging.disable, (logging.WARNING,)) as pool:
        return pool.submit(work, *arguments).result()


def saved(folder, slices):
    paths = [Path(folder, f"s{number:03}.h5ad") for number in range(len(slices))]
    for side, path in zip(slices, paths, strict=True):
        stkit.io.save(side, path)
    return paths


def paste(mode, slices):
    """Seconds and peak GB of paste-bio, in the interpreter that STKIT_PEER_PYTHON names."""
    with TemporaryDirectory() as folder:
        peer = os.environ["STKIT_PEER_PYTHON"], Path(__file__).with_name("paste_peer.py")
        printed = subprocess.check_output([*peer, mode, *saved(folder, slices)], text=True)
    return json.loads(printed.splitlines()[-1])


@cache
def paste_on_dlpfc(pair):
    """The yardstick of most timings, taken once in a run. Pairs count from 1."""
    return paste("pair", cases.dlpfc(DATA)[pair - 1 : pair + 1])


def command(*arguments):
    """Seconds and peak GB of a stkit command, its child processes included."""
    start, peak, quiet = time.perf_counter(), 0, subprocess.DEVNULL
    process = psutil.Popen([sys.executable, "-m", "stkit", *map(str, arguments)], stdout=quiet, stderr=quiet)
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"stkit {arguments} failed")
    return {"Seconds": time.perf_counter() - start, "Peak GB": peak / 2**30}

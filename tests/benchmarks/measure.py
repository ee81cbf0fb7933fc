"""Time code in fresh processes, ours and paste-bio's."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil


def json_from(*command):
    """The last line that a command prints."""
    done = subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def paste(mode, *paths):
    """Seconds and peak GB of paste-bio, in the interpreter that STKIT_PEER_PYTHON names."""
    return json_from(os.environ["STKIT_PEER_PYTHON"], Path(__file__).with_name("paste_peer.py"), mode, *paths)


def command(*arguments):
    """Seconds and peak GB of a stkit command, its child processes included."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "stkit", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None:
        try:
            peak = max(
                peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
            )
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"stkit {arguments} failed")
    return {"seconds": time.perf_counter() - start, "gb": peak / 2**30}

"""What must work however the package is installed."""

import os
import subprocess
import sys

import pytest

COMPILE = """
from stkit._core.jit import jit

@jit()
def double(value):
    return 2 * value

print(double(21))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="blocks the cache through POSIX paths")
def test_loops_compile_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "loops.py").write_text(COMPILE)
    (blocked := tmp_path / "__pycache__").touch()  # a file in place of each folder, which stops root too
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "below"))
    printed = subprocess.check_output(
        [sys.executable, tmp_path / "loops.py"], env=os.environ | places, text=True
    )
    assert printed.split() == ["42"]

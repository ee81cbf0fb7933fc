"""The process in which a template runs."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from jupyter_client import AsyncKernelClient, KernelManager
from jupyter_client.kernelspec import KernelSpecManager

_LONGEST_SOCKET_FOLDER = 80
# Bokeh makes many small objects, so the collector is told to run less often. A first figure loads its back end.
_WARM_UP = """
import gc; gc.set_threshold(100_000)
import numpy, stkit.report.sections
from stkit.pl import Pair, dotplot, maps, page, sankey, save, stack
page.to_html(maps(numpy.eye(2), {"": [0, 1]}))
"""


class Kernel(KernelManager):
    """A context with a kernel for one report on `folder`: this interpreter, whatever kernels are registered.

    With `warm_up`, the kernel imports the plotting libraries at once, while the caller goes on with the analysis.
    """

    def __init__(self, folder: str | Path, *, warm_up: bool = True) -> None:
        # Only an asynchronous client notices that a kernel has died.
        specs = KernelSpecManager(kernel_dirs=[])
        super().__init__(kernel_spec_manager=specs, client_factory=AsyncKernelClient)
        self._folder, self._options = str(folder), ["--HistoryManager.enabled=False"]
        self._options += [f"--IPKernelApp.exec_lines=exec({_WARM_UP!r}, {{}})"] * warm_up

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            private = cleanup.enter_context(TemporaryDirectory(prefix="stkit-"))
            if os.name == "posix" and len(private) < _LONGEST_SOCKET_FOLDER:
                self.transport, self.ip = "ipc", f"{private}/kernel"
            # Validation is a twentieth of the drawing, for warnings that a report drops.
            environment = os.environ | {"BOKEH_VALIDATE_DOC": "false"}
            self.start_kernel(cwd=self._folder, extra_arguments=self._options, env=environment)
            cleanup.callback(self.shutdown_kernel, now=True)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_error: object) -> None:
        self._cleanup.close()

    def client(self, **options: Any) -> Any:
        """A client that is closed with the kernel, since papermill closes only those of its own kernels."""
        client = super().client(**options)
        self._cleanup.callback(client.stop_channels)
        return client

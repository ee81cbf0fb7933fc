"""The process in which a template runs."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from jupyter_client import AsyncKernelClient, KernelManager
from jupyter_client.kernelspec import KernelSpecManager

_LONGEST_SOCKET_FOLDER = 80
# Imports make many objects and free none, so the collector is told to run less often.
_WARM_UP = """
import gc; gc.set_threshold(100_000)
import stkit.report.sections
from stkit.tl import decode, pair_transforms
from stkit.pl import Pair, dotplot, sankey, stack, to_bytes
"""


class Kernel(KernelManager):
    """A context with a kernel for one report: this interpreter, whatever kernels are registered.

    With `warm_up`, the kernel imports the plotting libraries at once, while the caller goes on with the analysis.
    The template runs in `folder`, which need not exist until then.
    """

    def __init__(self, folder: str | Path = ".", *, warm_up: bool = True) -> None:
        # Only an asynchronous client notices that a kernel has died.
        specs = KernelSpecManager(kernel_dirs=[])
        super().__init__(kernel_spec_manager=specs, client_factory=AsyncKernelClient)
        self.folder = folder
        self._options = ["--HistoryManager.enabled=False"]
        self._options += [f"--IPKernelApp.exec_lines=exec({_WARM_UP!r}, {{}})"] * warm_up

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            private = cleanup.enter_context(TemporaryDirectory(prefix="stkit-"))
            if os.name == "posix" and len(private) < _LONGEST_SOCKET_FOLDER:
                self.transport, self.ip = "ipc", f"{private}/kernel"
            self.start_kernel(cwd=private, extra_arguments=self._options)
            cleanup.callback(self.shutdown_kernel, now=True)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_error: object) -> None:
        self._cleanup.close()

    def client(self, **options: Any) -> Any:
        """A client whose first request is to enter `folder`."""
        client = super().client(**options)
        self._cleanup.callback(client.stop_channels)  # papermill closes only the clients of its own kernels
        client.execute(f"__import__('os').chdir({str(Path(self.folder).resolve())!r})", silent=True)
        return client

"""The process in which a template runs."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from jupyter_client import AsyncKernelClient, KernelManager
from jupyter_client.kernelspec import KernelSpecManager

_LONGEST_SOCKET_FOLDER = 80
# Bokeh makes many small objects, which the default threshold has the collector scan again and again.
_WARM_UP = "import gc; gc.set_threshold(100_000); import stkit.report.sections; del gc, stkit"


class Kernel(KernelManager):
    """A kernel for one report on `folder`: this interpreter, whatever kernels are registered.

    Entering it starts the process, which imports the plotting libraries while the caller goes on. Leaving ends it.

    >>> with Kernel(folder) as kernel:
    ...     analyse()
    ...     build(folder, kernel=kernel)
    """

    def __init__(self, folder: str | Path) -> None:
        # Only an asynchronous client notices that a kernel has died.
        super().__init__(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), client_factory=AsyncKernelClient
        )
        self._folder, self._cleanup = str(folder), ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            private = cleanup.enter_context(TemporaryDirectory(prefix="stkit-"))
            if os.name == "posix" and len(private) < _LONGEST_SOCKET_FOLDER:
                self.transport, self.ip = "ipc", f"{private}/kernel"
            options = ["--HistoryManager.enabled=False", f"--IPKernelApp.exec_lines={_WARM_UP}"]
            self.start_kernel(cwd=self._folder, extra_arguments=options)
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

"""The process in which a template runs."""

import gc
import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from jupyter_client import AsyncKernelClient, KernelManager
from jupyter_client.kernelspec import KernelSpecManager

_LONGEST_SOCKET_FOLDER = 80
_WARM_UP = "from stkit.report._kernel import warm_up; warm_up(); del warm_up"


class Kernel(KernelManager):
    """A kernel for one report on `folder`: this interpreter, whatever kernels are registered.

    Entering starts the process, and leaving ends it. With `warm_up`, it imports the plotting libraries meanwhile.

    >>> with Kernel(folder) as kernel:
    ...     analyse()
    ...     build(folder, kernel=kernel)
    """

    def __init__(self, folder: str | Path, *, warm_up: bool = True) -> None:
        # Only an asynchronous client notices that a kernel has died.
        super().__init__(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), client_factory=AsyncKernelClient
        )
        self._folder, self._cleanup = str(folder), ExitStack()
        self._options = ["--HistoryManager.enabled=False"] + [
            f"--IPKernelApp.exec_lines={_WARM_UP}"
        ] * warm_up

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            private = cleanup.enter_context(TemporaryDirectory(prefix="stkit-"))
            if os.name == "posix" and len(private) < _LONGEST_SOCKET_FOLDER:
                self.transport, self.ip = "ipc", f"{private}/kernel"
            self.start_kernel(cwd=self._folder, extra_arguments=self._options)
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


def warm_up() -> None:
    """Inside a kernel: import what a report draws with, and fill the caches that a first figure fills."""
    # Bokeh makes many small objects, which the default threshold has the collector scan again and again.
    gc.set_threshold(100_000)
    import numpy as np
    from bokeh.settings import settings

    import stkit.report.sections  # noqa: F401
    from stkit import pl

    settings.perform_document_validation = False  # a tenth of the drawing, for warnings that a report drops
    for name in dir(pl):
        getattr(pl, name)
    pl.page.to_html(pl.maps(np.eye(2), {"": np.arange(2)}))

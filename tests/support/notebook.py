"""A real Jupyter kernel, to which tests send cells."""

import os
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from jupyter_client import KernelManager

ROOT = Path(__file__).parents[2]
PATIENCE = 60


class CellFailed(Exception):
    """Its text is the name and the message of the cell's error."""


class Notebook:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def cell(self, source, interrupt_at=None):
        """Gives what the cell has printed. The kernel is interrupted once that includes `interrupt_at`."""
        id = self._client.execute(textwrap.dedent(source), stop_on_error=False)
        printed, error = "", None
        while True:
            message = self._client.get_iopub_msg(timeout=PATIENCE)
            content = message["content"]
            if message["parent_header"].get("msg_id") != id:
                continue
            if message["msg_type"] == "stream":
                printed += content["text"]
                if interrupt_at and interrupt_at in printed:
                    self._manager.interrupt_kernel()
                    interrupt_at = None
            elif message["msg_type"] == "error":
                error = CellFailed(f"{content['ename']}: {content['evalue']}")
                error.add_note("\n".join(content["traceback"]))
            elif content.get("execution_state") == "idle":
                if error:
                    raise error
                return printed


@contextmanager
def notebook(folder):
    """A kernel of this Python, which works in the folder and keeps its own files there."""
    manager = KernelManager(connection_file=str(folder / "kernel.json"), ip="127.0.0.1")
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PERDURE_", "OTEL_"))
    }
    inherited.pop("PYTEST_CURRENT_TEST", None)  # with it, the kernel behaves as under its own tests
    own = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    manager.start_kernel(cwd=folder, env=inherited | own)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        yield Notebook(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

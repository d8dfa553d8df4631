"""A real Jupyter kernel."""

import contextlib

import pytest


@contextlib.contextmanager
def notebook(box, monkeypatch):
    """Gives the kernel, and a function that runs a cell and returns its error and its output."""
    manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    monkeypatch.setenv("IPYTHONDIR", str(box.folder))
    kernel = manager.KernelManager(transport="ipc", ip=str(box.runtime / "kernel"))
    kernel.start_kernel()
    client = kernel.client()

    def cell(code, interrupt_at=None):
        shown = []

        def collect(message):
            shown.append(message["content"].get("text", ""))
            if interrupt_at and interrupt_at in shown[-1]:
                kernel.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=collect, timeout=60)
        return reply["content"].get("ename"), "".join(shown).strip()

    try:
        client.start_channels()
        client.wait_for_ready(60)
        yield kernel, cell
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)

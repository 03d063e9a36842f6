"""One fork server, which imports the frameworks once, starts the ranks of all these tests."""

import http.server
import multiprocessing.forkserver
import threading

import pytest

from tests.launch import ROOT

_PRELOADED = ["gradcomp_lightning.cli.trial.rank", "lightning", "transformers.trainer", "torch.utils.tensorboard"]


@pytest.fixture(scope="session")
def hub_requests():
    """The requests that have reached a stand-in for the Hugging Face Hub, to which the ranks are pointed."""
    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return super().parse_request()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.fixture
def hub(hub_requests, monkeypatch, tmp_path):
    """Have ranks start quickly and in an empty folder, and return the requests that they make of the Hub."""
    address, requests = hub_requests
    for name, value in {"HF_ENDPOINT": address, "PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    multiprocessing.set_forkserver_preload(_PRELOADED)
    multiprocessing.forkserver.ensure_running()
    return requests

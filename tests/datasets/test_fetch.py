import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from jettag import JettagError
from jettag.datasets import fetch

CONTENT = bytes(range(256)) * 100


@pytest.fixture
def server(monkeypatch):
    """Serves CONTENT on loopback as the only data set, after injecting the faults in `server.faults`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = http.faults.pop(0) if http.faults else None
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * (fault != "no ranges")
            http.range_starts.append(start)
            if isinstance(fault, int):
                return self.send_error(fault)
            body = b"<html>" if fault == "html" else CONTENT[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:1000] if fault == "truncated" else body)

        def log_message(self, *arguments):
            pass

    http = HTTPServer(("127.0.0.1", 0), Handler)
    http.faults = []
    http.range_starts = []
    url = f"http://127.0.0.1:{http.server_port}"
    dataset = fetch.Dataset(url, "credit", "md5", {"a.h5": hashlib.md5(CONTENT).hexdigest()})
    monkeypatch.setattr(fetch, "DATASETS", {"toy": dataset})
    monkeypatch.setattr(fetch, "RETRY_DELAYS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=http.serve_forever, args=(0.01,)).start()
    yield http
    http.shutdown()
    http.server_close()


@pytest.mark.parametrize(
    ("faults", "range_starts"),
    [([], [0]), ([503, "truncated"], [0, 0, 1000]), (["html"], [0, 0]), (["truncated", "no ranges"], [0, 0])],
)
def test_fetch_after_transient_faults_downloads_once(server, tmp_path, faults, range_starts):
    server.faults += faults
    for _ in range(2):
        assert fetch.fetch_dataset("toy", tmp_path) == list(tmp_path.iterdir())
    assert (tmp_path / "a.h5").read_bytes() == CONTENT
    assert server.range_starts == range_starts


@pytest.mark.parametrize(
    ("faults", "message"), [(["html"] * 3, "checksum"), ([404], "404"), ([503] * 3, "503")]
)
def test_fetch_after_persistent_fault_leaves_no_file(server, tmp_path, faults, message):
    server.faults += faults
    with pytest.raises(JettagError, match=message):
        fetch.fetch_dataset("toy", tmp_path)
    assert not list(tmp_path.iterdir())
    assert len(server.range_starts) == len(faults)


def test_fetch_over_different_file_requires_overwrite(server, tmp_path):
    (tmp_path / "a.h5").write_bytes(b"my own jets")
    with pytest.raises(JettagError, match="overwrite=True"):
        fetch.fetch_dataset("toy", tmp_path)
    assert (tmp_path / "a.h5").read_bytes() == b"my own jets"
    assert fetch.fetch_dataset("toy", tmp_path, overwrite=True)[0].read_bytes() == CONTENT

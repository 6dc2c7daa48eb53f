import gzip
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from jettag.errors import JettagError
from jettag.io import remote
from jettag.io.sources import find_sources
from jettag.io.writers import open_writer
from tests.io import servers
from tests.io.helpers import read_values
from tests.io.servers import HOST, FaultyProxy, run_server, run_web_server

X = np.random.default_rng(0).random(40_000)
WIDE = np.random.default_rng(1).random((40_000, 10))
RETRY_COUNT = len(remote.RETRY_DELAYS)  # before any fixture patches it
NAMES = ["a.csv", "a.h5", "a.npz", "a.parquet", "a.root", "more/b.h5.gz"]


@pytest.fixture(scope="module")
def directory():
    """Not under pytest's tmp_path, which xrootd cannot enter after it drops root privileges."""
    with tempfile.TemporaryDirectory() as name:
        (data := Path(name, "jets/data/more")).mkdir(parents=True)
        for suffix in ("csv", "h5", "parquet", "root"):
            with open_writer(data.parent / f"a.{suffix}") as write:
                write({"x": X} | ({} if suffix in ("csv", "h5") else {"wide": WIDE}))
        np.savez(data.parent / "a.npz", x=X)
        (data / "b.h5.gz").write_bytes(gzip.compress((data.parent / "a.h5").read_bytes(), 1))
        Path(name).chmod(0o777)
        yield Path(name)


def find_program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


@contextmanager
def serve_https(directory, _):
    connector = pytest.importorskip("aiohttp.connector")
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    request = f"req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}".split()
    subprocess.run(
        [find_program("openssl"), *request, "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    connector._SSL_CONTEXT_VERIFIED.load_verify_locations(certificate)  # SSL_CERT_FILE is read only on import
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with (
        run_web_server(servers.RangeHandler, directory, tls) as server,
        run_server(FaultyProxy(server.server_port)) as proxy,
    ):
        yield f"https://{HOST}:{proxy.port}/jets/data/", proxy


@contextmanager
def serve_http(directory, _):
    """This server does not support byte ranges."""
    pytest.importorskip("aiohttp")
    with (
        run_web_server(servers.WholeFileHandler, directory) as server,
        run_server(FaultyProxy(server.server_port)) as proxy,
    ):
        yield f"http://{HOST}:{proxy.port}/jets/data/", proxy


@contextmanager
def serve_s3(directory, patch, handler=servers.S3Handler):
    fsspec, _ = map(pytest.importorskip, ("fsspec", "s3fs"))
    with run_web_server(handler, directory) as server, run_server(FaultyProxy(server.server_port)) as proxy:
        settings = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://{HOST}:{proxy.port}"}
        patch.setitem(fsspec.config.conf, "s3", settings | {"client_kwargs": {"region_name": "us-east-1"}})
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        yield "s3://jets/data/", proxy


@contextmanager
def serve_root(directory, patch):
    patch.setenv("XRD_CONNECTIONWINDOW", "1")  # seconds between the client's own attempts
    patch.setenv("XRD_TIMEOUTRESOLUTION", "1")
    pytest.importorskip("fsspec_xrootd")
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    (config := directory / "xrootd.cfg").write_text(
        f"all.export /jets r/o\noss.localroot {directory}\nall.adminpath {directory}\n"
        f"all.pidpath {directory}\nxrd.allow host localhost\nxrd.allow host {HOST}\n"
    )
    command = [find_program("xrootd"), "-p", str(port), "-c", config, *["-R", "nobody"] * (os.getuid() == 0)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=directory) as server:
        try:
            assert any(f":{port} initialization completed" in line for line in server.stderr)
            with run_server(FaultyProxy(port)) as proxy:
                yield f"root://{HOST}:{proxy.port}//jets/data/", proxy
        finally:
            server.kill()


@pytest.fixture(scope="module", params=[serve_https, serve_root, serve_s3, serve_http])
def remote_server(request, directory):
    """The URL of the data directory, and the proxy in front of its server."""
    with pytest.MonkeyPatch.context() as patch, request.param(directory, patch) as server:
        patch.setenv("no_proxy", HOST)
        patch.setattr(remote, "RETRY_DELAYS", (0, 0, 0.1))
        yield server


@pytest.mark.parametrize("name", NAMES)
def test_remote_read_after_dropped_connection_returns_all_values(remote_server, name):
    address, proxy = remote_server
    proxy.drop_offsets = [proxy.sent_bytes + 200_000]
    assert read_values(address + name, "x", 10_000) == X.tolist()
    assert not proxy.drop_offsets


def test_find_sources_with_urls_expands_directories_and_globs(remote_server):
    address, _ = remote_server
    for pattern in (address, f"top={address}"):
        assert [str(source).removeprefix(address) for source in find_sources(pattern)] == NAMES
    assert [source.name for source in find_sources(f"{address}*.[hn]*")] == ["a.h5", "a.npz"]
    (source,) = find_sources([f"top={address}a.root:scores", f"{address}*.root:scores"])
    assert (source.name, source.table_name, source.label, source.path) == ("a.root", "scores", "top", None)
    with pytest.raises(JettagError, match=r"absent\.root: no such file"):
        find_sources(f"{address}absent.root")


def test_signature_after_remote_change_differs(remote_server, directory):
    (source,) = find_sources(f"{remote_server[0]}a.root")
    path = directory / "jets/data/a.root"
    before = source.get_signature()
    assert before[:2] == (str(source), path.stat().st_size) and source.get_signature() == before
    os.utime(path, (0, path.stat().st_mtime - 10))
    assert source.get_signature() != before


@pytest.mark.parametrize("name", ["a.root", "a.parquet"])
def test_remote_read_of_one_column_transfers_part_of_file(remote_server, directory, name):
    address, proxy = remote_server
    if address.startswith("http:"):
        pytest.skip("this server sends only whole files")
    before = proxy.sent_bytes
    read_values(address + name, "x", 10_000)
    assert proxy.sent_bytes - before < (directory / "jets/data" / name).stat().st_size / 3


@pytest.mark.parametrize("name", ["a.h5", "a.parquet", "a.root"])
def test_remote_read_from_dead_server_reports_connection_failure(directory, monkeypatch, name):
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0))
    with serve_https(directory, monkeypatch) as (address, proxy):
        (source,) = find_sources(address + name)
        with (
            pytest.raises(JettagError, match=f"{name}: cannot be read: the connection"),
            source.open_tables() as tables,
        ):
            proxy.drop_offsets = [0] * 1000
            list(next(iter(tables.values())).iter_blocks(["x"], 10_000))
        remaining_drops = len(proxy.drop_offsets)
        with pytest.raises(JettagError, match=f"{name}: cannot be read: the connection"):
            find_sources(address + name)
        assert remaining_drops - len(proxy.drop_offsets) <= 3 * 2  # attempts, each a HEAD and a GET


def test_find_sources_with_unknown_protocol_raises():
    with pytest.raises(JettagError, match=r"htps://a/b\.root: is not an address"):
        find_sources("htps://a/b.root")


@pytest.mark.parametrize(("failure", "expected"), [("slow down", 6), ("truncated", 6), ("no response", 12)])
def test_s3_read_that_always_fails_makes_six_attempts(directory, monkeypatch, failure, expected):
    """aiohttp itself repeats a request once if the connection closes before any response."""
    requests = []

    class FailingHandler(servers.S3Handler):
        def do_GET(self):
            requests.append(self.path)
            if failure == "slow down":
                self.send_reply(503, b"<Error><Code>SlowDown</Code></Error>")
            elif failure == "truncated":
                self.wfile.write(b"HTTP/1.0 206 Partial Content\r\nContent-Length: 1\r\n\r\n")

    monkeypatch.setenv("no_proxy", HOST)
    monkeypatch.setattr(remote, "RETRY_DELAYS", [0] * RETRY_COUNT)
    with (
        serve_s3(directory, monkeypatch, FailingHandler) as (address, _),
        pytest.raises(JettagError, match="the connection to the server failed"),
    ):
        read_values(address + "a.parquet", "x")
    assert len(requests) == expected


@pytest.mark.parametrize("name", ["a.root", "more/b.h5.gz"])
def test_file_cache_on_second_open_transfers_no_copy(remote_server, name):
    address, proxy = remote_server
    source = find_sources(address + name)[0].with_file_cache()
    with source.open_tables() as first_tables:
        pass
    before = proxy.sent_bytes
    with source.open_tables() as second_tables:
        assert list(second_tables) == list(first_tables)
    assert proxy.sent_bytes - before < X.nbytes * 0.9
    assert read_values(source, "x", 10_000) == X.tolist()

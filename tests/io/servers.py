"""Servers on loopback, and a TCP proxy that drops their connections."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

HOST = "127.0.0.1"


class WholeFileHandler(SimpleHTTPRequestHandler):
    """Like `python -m http.server`, which ignores the Range header."""

    def log_message(self, *_):
        pass


class RangeHandler(WholeFileHandler):
    def do_GET(self):
        path = Path(self.translate_path(self.path))
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (byte_range and path.is_file()):
            return super().do_GET()
        with path.open("rb") as file:
            file.seek(int(byte_range[1]))
            return self.send_reply(206, file.read(int(byte_range[2]) + 1 - int(byte_range[1])))

    def send_reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


class S3Handler(RangeHandler):
    """The part of S3 that listing and reading need. The top-level directories are the buckets."""

    def do_HEAD(self):
        return (
            super().do_HEAD() if Path(self.translate_path(self.path)).is_file() else self.send_reply(404, b"")
        )

    def do_GET(self):
        query = parse_qs(urlsplit(self.path).query)
        bucket = Path(self.translate_path(self.path))
        if "list-type" not in query:
            return super().do_GET()
        prefix = query.get("prefix", [""])[0]
        sizes = {
            str(path.relative_to(bucket)): path.stat().st_size for path in bucket.rglob("*") if path.is_file()
        }
        entries = set()
        for key in (key for key in sizes if key.startswith(prefix)):
            directory, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                entries.add(f"<CommonPrefixes><Prefix>{prefix}{directory}/</Prefix></CommonPrefixes>")
            else:
                entries.add(f"<Contents><Key>{key}</Key><Size>{sizes[key]}</Size></Contents>")
        listing = (
            f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>"
        )
        return self.send_reply(200, listing.encode())


@contextmanager
def run_server(server):
    server.daemon_threads = True
    server.handle_error = lambda *_: None  # clients disconnect early
    threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def run_web_server(handler, directory, tls=None):
    server = ThreadingHTTPServer((HOST, 0), partial(handler, directory=directory))
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    return run_server(server)


class FaultyProxy(socketserver.ThreadingTCPServer):
    """Forwards a server's bytes, and drops the connection when `sent_bytes` exceeds `drop_offsets[0]`."""

    def __init__(self, port):
        super().__init__((HOST, 0), None)
        self.target = (HOST, port)
        self.port = self.server_address[1]
        self.sent_bytes = 0
        self.drop_offsets = []

    def finish_request(self, client, _):
        with socket.create_connection(self.target) as server:
            threading.Thread(target=self._forward_bytes, args=(client, server, False), daemon=True).start()
            self._forward_bytes(server, client, True)

    def _forward_bytes(self, source, sink, is_response):
        with suppress(OSError):
            while chunk := source.recv(1 << 14):
                self.sent_bytes += is_response * len(chunk)
                if is_response and self.drop_offsets and self.sent_bytes > self.drop_offsets[0]:
                    del self.drop_offsets[0]
                    break
                sink.sendall(chunk)
        for endpoint in (source, sink):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)

"""A MinIO server on localhost, behind a proxy that can fail or repeat its requests."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import fsspec
import pytest

HOST, USER, PASSWORD = "127.0.0.1", "shardwise", "for-tests-only"


@contextmanager
def minio(folder):
    """Yield the port of a new server."""
    pytest.importorskip("s3fs")
    if (program := shutil.which("minio")) is None:
        pytest.skip("this needs minio on the PATH; conda-forge has it as minio-server")
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD, "UPDATE": "off", "BROWSER": "off"}
    command = [program, "server", "--quiet", f"--address={HOST}:{port}"]
    command += [f"--certs-dir={folder / 'certs'}", str(folder / "data")]
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline, "minio did not start"
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def _is_ready(port):
    with suppress(OSError):
        return send(port, "GET", "/minio/health/cluster", {}, b"")[0] == 200
    return False


def send(port, method, path, headers, body):
    """Return the status, the headers and the body of the server's answer."""
    connection = http.client.HTTPConnection(HOST, port, timeout=60)
    try:
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.getheaders(), answer.read()
    finally:
        connection.close()


def environment(port):
    """Return the variables that make `s3://` the server at a port, and nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_RETRY_MODE": "standard",
        "AWS_MAX_ATTEMPTS": "2",
        "NO_PROXY": HOST,
    }


@contextmanager
def connected(port):
    """Yield the file system that `s3://` stands for in this process, while the block lasts."""
    kind = fsspec.get_filesystem_class("s3")
    with mock.patch.dict(os.environ, environment(port)), mock.patch.object(kind, "retries", 1):
        kind.clear_instance_cache()
        try:
            yield fsspec.filesystem("s3")
        finally:
            kind.clear_instance_cache()


class Proxy(ThreadingHTTPServer):
    """Passes requests on, as `fault(method, path)` says.

    It returns `None`; an S3 error code to answer with; "repeat" to send the request twice; "lose"
    to send it and hang up; or "hold" to keep it in `held` and hang up.
    """

    def __init__(self, target):
        super().__init__((HOST, 0), _Handler)
        self.target, self.port = target, self.server_address[1]
        self.fault, self.requests, self.held = lambda method, path: None, [], []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *arguments):
        self.shutdown()
        super().__exit__(*arguments)

    def handle_error(self, request, client_address):
        """A client that has been killed is no error."""


_STATUS = {"AccessDenied": 403, "InternalError": 500, "NotImplemented": 501}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request, proxy = (self.command, self.path, dict(self.headers), body), self.server
        proxy.requests.append(request[:3])
        if (fault := proxy.fault(self.command, self.path)) in _STATUS:
            body = f"<Error><Code>{fault}</Code><Message>{fault}</Message></Error>".encode()
            status, headers = _STATUS[fault], []
        elif fault == "hold":
            proxy.held.append(request)
        else:
            for _ in range(1 + (fault == "repeat")):
                status, headers, body = send(proxy.target, *request)
        if fault in ("hold", "lose"):
            self.close_connection = True
            return
        self.send_response_only(status)
        lengths = [value for name, value in headers if name == "Content-Length"]
        for name, value in headers:
            if name not in ("Transfer-Encoding", "Connection", "Content-Length"):
                self.send_header(name, value)
        self.send_header("Content-Length", lengths[0] if lengths else len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass

"""A mock of S3 on the loopback interface. Nothing here can reach a real store."""

import contextlib
import logging
import os
import threading
from unittest import mock

import fsspec

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


STATUS = {"ExpiredToken": "400 Bad Request", "SlowDown": "503 Slow Down"}


@contextlib.contextmanager
def connected(endpoint):
    """The client's own retries are off, so that each error reaches kerasx at once."""
    import s3fs

    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch.dict(fsspec.config.conf, s3=options),
        mock.patch.object(s3fs.S3FileSystem, "retries", 1),
    ):
        yield


def kind_of(request):
    if request["REQUEST_METHOD"] == "GET" and "list-type" in request["QUERY_STRING"]:
        return "LIST"
    return "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in request else request["REQUEST_METHOD"]


@contextlib.contextmanager
def server(fault=lambda kind, path: None):
    """Yields the address of a new store with the bucket "runs", to which `s3://` then leads.

    `fault` is asked before each request for a key of `STATUS` to answer it with.
    """
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    store, is_open = DomainDispatcherApplication(create_backend_app), False

    def answer(request, start):
        if not (code := is_open and fault(kind_of(request), request["PATH_INFO"])):
            return store(request, start)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start(STATUS[code], [("Content-Type", "application/xml")])
        body = f"<Error><Code>{code}</Code><Message>Not now.</Message></Error>"
        return [body.encode()] * (request["REQUEST_METHOD"] != "HEAD")

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    running = make_server("127.0.0.1", 0, answer, threaded=True)
    threading.Thread(target=running.serve_forever, args=[0.05], daemon=True).start()
    endpoint = f"http://127.0.0.1:{running.port}"
    try:
        with connected(endpoint):
            fsspec.filesystem("s3").makedirs("runs", exist_ok=True)
            is_open = True
            yield endpoint
    finally:
        running.shutdown()

"""A mock of S3 on the loopback interface. Nothing here can reach a real store."""

import contextlib
import logging
import os
from unittest import mock

import fsspec

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


@contextlib.contextmanager
def connected(endpoint):
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    with mock.patch.dict(os.environ, ENVIRONMENT), mock.patch.dict(fsspec.config.conf, s3=options):
        yield


@contextlib.contextmanager
def server():
    """Yields the address of a new store with the bucket "runs", to which `s3://` then leads."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (store := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{store.get_host_and_port()[1]}"
    try:
        with connected(endpoint):
            fsspec.filesystem("s3").makedirs("runs", exist_ok=True)
            yield endpoint
    finally:
        store.stop()

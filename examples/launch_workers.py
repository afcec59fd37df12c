"""Runs a Python script as several workers on this machine.

python launch_workers.py --workers=2 -- train_classifier.py --strategy=multi_worker
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

from absl import app, flags


def start(arguments: list[str], count: int, **options: object) -> list[subprocess.Popen]:
    """Starts `python ARGUMENTS` once for each worker of a cluster on loopback."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(count)]
    return [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | {"TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"},
            **options,
        )
        for config in configs
    ]


def main(argv: list[str]) -> int:
    if len(argv) < 2:
        raise app.UsageError("Name the script to run, after `--`.")
    workers = start(argv[1:], flags.FLAGS.workers)
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    flags.DEFINE_integer("workers", 2, "How many processes.", 1)
    app.run(main)

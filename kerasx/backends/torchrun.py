"""Passes a text from the chief to the other workers, through the store that `torchrun` keeps.

The store outlives a restart, and holds all that earlier workers wrote. Their number of restarts
cannot tell the attempts apart, since each machine counts its own.

This file imports nothing of kerasx, because JAX's workers run it as a script. That keeps torch,
which brings CUDA libraries of its own, out of their processes.
"""

import datetime
import json
import subprocess
import sys
import time
import uuid
from typing import Any


def connect(address: str, timeout: float) -> Any:
    """A client of the store at `host:port`."""
    from torch.distributed import TCPStore

    host, _, port = address.rpartition(":")
    return TCPStore(host, int(port), timeout=datetime.timedelta(seconds=timeout))


def broadcast(text: str, address: str, processes: int, rank: int, timeout: float) -> str:
    """Returns the chief's `text`. All workers must call it."""
    store = connect(address, timeout)
    if rank:
        store.delete_key(f"kerasx/to/{rank}")  # So that only a living chief's text is read.
        receipts, text = json.loads(store.get(f"kerasx/to/{rank}"))
        store.add(receipts, 1)
        return text
    receipts, deadline = f"kerasx/read/{uuid.uuid4()}", time.monotonic() + timeout
    while (joined := 1 + store.add(receipts, 0)) < processes:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{joined} of {processes} workers joined in {timeout} seconds.")
        for other in range(1, processes):
            store.set(f"kerasx/to/{other}", json.dumps([receipts, text]))
        time.sleep(0.1)
    return text


def broadcast_from_child(text: str, address: str, processes: int, rank: int, timeout: float) -> str:
    """Runs `broadcast` in a child process."""
    arguments = json.dumps([text, address, processes, rank, timeout])
    # Without -P, `torch` would be the folder beside this file.
    command = [sys.executable, "-P", __file__, arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(
            f"The workers could not meet at torchrun's store, {address}. They must all start, and "
            f"be able to import torch.\n{done.stderr[-2000:]}"
        )
    return done.stdout.splitlines()[-1]


if __name__ == "__main__":
    print(broadcast(*json.loads(sys.argv[1])))

"""A worker of a job in which only the second worker's data stalls."""

import json
import sys
from pathlib import Path

import kerasx
from tests import quick, signalled

if __name__ == "__main__":
    quick.speed_up_tracing(optimizes=False)
    stage, folder = sys.argv[1], Path(sys.argv[2])
    with kerasx.distribute.get_strategy().scope():
        index = int(not kerasx.distribute.is_chief())

        def train(stalls=None, resume=True):
            return signalled.train(folder, "generator", stalls, 1, kerasx.Model, resume)

        found = [train(stage if index else None)]
        found.append(train(resume=False))
    (folder / f"{stage}-{index}.json").write_text(json.dumps(found))

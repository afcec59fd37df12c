"""Reads and compares the runs that `Resume` keeps, on a disk or in an object store.

These rules hold for the disks and stores that kerasx writes to:

- A file is written under a temporary name, and renamed once it is complete. On a file system that
  cannot flush, a power cut may lose the newest checkpoint. On one without locks, kerasx warns that
  it would not notice a second run.
- A request that fails is tried up to five more times over 15 seconds, unless the error is
  permanent, as with a missing bucket or a full disk. The `OSError` that follows never makes
  `Resume` use an older checkpoint. HDF5 may crash if the disk fills up inside a `.weights.h5` file.
- `Resume` skips a checkpoint that fails its checksum or lacks a file. If none can be read, as when
  a file that they share is damaged, it raises an error. It also refuses a newer format. It refuses
  a folder before `CSVLogger` or `TensorBoard` opens a file.
- At a URL, a run that another has taken the folder from can complete one more file at most. If the
  folder is deleted, `fit` raises `FileNotFoundError` at the next checkpoint.
- Callbacks other than `Resume` write to a temporary file first, and training waits for its upload.
  At a URL, TensorBoard's events go in a new file for each epoch and each checkpoint.
- Characters such as `[`, `*`, `?` and `#` in a URL are part of the name. A password or token in it
  appears in no message, `repr` or checkpoint. A callback's `get_config()` and its pickle do hold
  it.
"""

from kerasx.runs.comparing import compare
from kerasx.runs.loading import load

__all__ = ["compare", "load"]

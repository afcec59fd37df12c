"""Requests to the fsspec file system of a URL. No character of its path has a special meaning."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from kerasx._util import _retries
from kerasx._util._types import T

PARTIAL = ".partial-"
# fsspec would take these for a chain of file systems, a query and a fragment.
_STAND_INS = {"::": "\U000f0000", "?": "\U000f0001", "#": "\U000f0002"}


def why_unknown(url: str) -> str | None:
    """Why fsspec cannot open this kind of URL, or None if it can. It connects to nothing."""
    try:
        import fsspec

        fsspec.get_filesystem_class(url.partition("://")[0].rpartition("::")[2])
    except (ImportError, ValueError) as error:
        return str(error)
    return None


def resolve(url: str) -> tuple[Any, str]:
    """The file system of `url`, and the path in it."""
    import fsspec

    protocols, _, rest = url.rpartition("://")
    for text, stand_in in _STAND_INS.items():
        rest = rest.replace(text, stand_in)
    system, path = fsspec.url_to_fs(f"{protocols}://{rest}")
    for text, stand_in in _STAND_INS.items():
        path = path.replace(stand_in, text)
    system.invalidate_cache()  # Another process may have written since.
    return system, path


def request(verb: str, url: str, action: Callable[[Any, str], T]) -> T:
    """The result of `action(file system, path)`. See `_retries.retried`."""

    def attempt() -> T:
        with _retries.as_os_errors():
            return action(*resolve(url))

    return _retries.retried(verb, url, attempt)


def names(url: str) -> list[str]:
    """The names in a folder, which are none if it does not exist."""
    try:
        paths = request("list", url, lambda system, path: system.ls(path, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [path.rstrip("/").rpartition("/")[2] for path in paths]


def delete(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        request("delete", url, lambda system, path: system.rm_file(path))


def make_folder_of(system: Any, path: str) -> None:
    """Creates the parent folder of `path`, if the file system has folders."""
    # On an object store, `makedirs` would create a bucket if the name were misspelt.
    if path.startswith("/"):
        system.makedirs(path.rpartition("/")[0], exist_ok=True)


@contextlib.contextmanager
def uploading(url: str) -> Iterator[str]:
    """Yields a path to write to in the file system of `url`. That file is then moved to `url`.

    Otherwise an error during the upload would leave a truncated file under the final name.
    """
    folder, _, name = url.rpartition("/")
    partial = f"{folder}/{PARTIAL}{name}"
    request("write", url, make_folder_of)
    try:
        yield request("write", partial, lambda _, path: path)
        request("write", url, functools.partial(_rename, partial))
    except Exception:
        with contextlib.suppress(Exception):  # The original error is the one to report.
            system, path = resolve(partial)
            system.rm_file(path)
        raise


def _rename(partial: str, system: Any, path: str) -> None:
    import fsspec

    source = resolve(partial)[1]
    if type(system).mv is not fsspec.AbstractFileSystem.mv and not system.async_impl:
        system.mv(source, path)
    else:  # fsspec's own `mv` does the same, but reads brackets and stars as patterns.
        system.cp_file(source, path)
        delete(partial)

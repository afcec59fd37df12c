"""Requests to a disk or a store, which are retried if their error may pass."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator

from kerasx._util import _secrets
from kerasx._util._types import T

# The seconds between the tries. A client that retries by itself may use up `_MOST_SECONDS` first.
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
_MOST_SECONDS = 30
# What a network file system reports while its server is away.
_PASSING_ON_DISK = {errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, errno.ETIMEDOUT}
_PASSING_ON_DISK |= {errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTUNREACH, errno.ENOTCONN}
# Stores report their troubles in many ways, so at a URL all but these count as passing.
_LASTING_AT_URL = {errno.EDQUOT, errno.EFBIG, errno.ENAMETOOLONG, errno.ENOSPC, errno.EROFS}
_WRONG_PLACE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_WRONG_REQUEST = (ImportError, NotImplementedError, TypeError, ValueError)


def retried(verb: str, path: str, request: Callable[[], T]) -> T:
    """The result of `request()`. Its last `OSError` is raised as "Could not `verb` `path`".

    The request must be safe to repeat. It may make further requests of this kind.
    """
    deadline, pauses = time.monotonic() + _MOST_SECONDS, list(PAUSES)
    while True:
        try:
            with _secrets.hiding(path):
                return request()
        except OSError as error:
            if is_final(error):
                raise
            if not (pauses and _may_pass(error, path) and time.monotonic() < deadline):
                message = f"Could not {verb} {_secrets.hidden(path)}: {_cause(error)}"
                raise reworded(error, message) from error
        time.sleep(pauses.pop(0))


def reworded(error: OSError, message: str) -> OSError:
    """An error of the same kind and number with another message, which `retried` lets through."""
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
    found: OSError = kind(error.errno, message) if error.errno else kind(message)
    vars(found)["was_retried"] = True
    return found


def is_final(error: BaseException) -> bool:
    """Whether `retried` has given up on this error."""
    return hasattr(error, "was_retried")


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """A context for calls of a store's client, which may raise errors of classes of its own."""
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


def _may_pass(error: OSError, path: str) -> bool:
    if isinstance(error, _WRONG_PLACE) or isinstance(error.__cause__, _WRONG_REQUEST):
        return False
    return error.errno not in _LASTING_AT_URL if "://" in path else error.errno in _PASSING_ON_DISK


def _cause(error: OSError) -> str:
    """The error's text, or the fuller one of the client's error that it was made from."""
    text, fuller = error.strerror or str(error), str(error.__cause__ or "")
    if isinstance(error, FileNotFoundError) and not (error.errno or fuller):
        return "there is no such file or folder"  # Stores give only the path.
    kind = "" if error.errno or (text and type(error) is OSError) else f"{type(error).__name__}: "
    return kind + _secrets.hidden(fuller if text in fuller else text).rstrip(".")

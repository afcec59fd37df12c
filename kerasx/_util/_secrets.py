"""Keeps the passwords and tokens in URLs out of messages and stored files."""

import contextlib
import re
import traceback
from collections.abc import Iterator

# A password may hold "/" and "@", as the keys of object stores do.
_LOGIN = re.compile(r"(?<=://)([^/\s:]*:[^@\n]*@(?:\S*@)?|[^/\s]*@)")
_QUERY = re.compile(r"(://[^\s?]*)\?([^\s'\"]*=[^\s'\"]*)")
_SHORTEST = 3  # A shorter piece of a secret would match ordinary words.


def hidden(text: str) -> str:
    """`text` with stars in place of the login and the query of each URL in it."""
    return _QUERY.sub(r"\1?***", _LOGIN.sub("***@", text)) if "://" in text else text


def split_login(url: str) -> tuple[str, str]:
    """A URL up to the end of its login, or of "://" if it has none, and the rest."""
    end = login.end() if (login := _LOGIN.search(url)) else url.index("://") + 3
    return url[:end], url[end:]


@contextlib.contextmanager
def hiding(url: str) -> Iterator[None]:
    """A context that takes the secrets of `url` out of errors. File systems quote any part."""
    try:
        yield
    except Exception as error:
        logins = [login.partition(":")[2] or login for login in _LOGIN.findall(url)]
        values = [v for _, query in _QUERY.findall(url) for v in re.findall("=([^&]*)", query)]
        whole = [login[:-1] for login in logins if login != "@"]
        pieces = [piece for text in (*logins, *values) for piece in re.split("[/@:?#]", text)]
        secrets = whole + [piece for piece in pieces if len(piece) >= _SHORTEST]
        shown = "".join(traceback.format_exception(error))
        if not any(secret in shown for secret in secrets):
            raise
        message = re.sub("|".join(map(re.escape, secrets)), "***", hidden(str(error)))
        if isinstance(error, OSError) and type(error).__module__ == "builtins":
            raise type(error)(message) from None
        raise OSError(f"{type(error).__name__}: {message}") from None

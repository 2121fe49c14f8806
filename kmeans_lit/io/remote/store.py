"""Requests to the store behind a URL: repeated when they fail, and reported without credentials.

Waiting for an answer costs as much as many bytes, so parts of a file are read in few requests, side by side.
"""

import errno
import io
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import fsspec

from kmeans_lit.errors import StoreOutage, StoreRefusal, UserError, redacted

T = TypeVar("T")

AT_ONCE = 32  # requests
PAUSES = (0.1, 0.3, 1, 3, 6)  # seconds before each further attempt
PATIENCE = 60  # seconds after which no attempt begins, since most stores' packages have repeated each one already
PACKAGES = {"s3fs": ("s3", "s3a"), "gcsfs": ("gs", "gcs"), "adlfs": ("az", "abfs", "abfss"), "huggingface_hub": ("hf",)}
_FINAL_ERRNOS = (errno.EACCES, errno.EPERM, errno.EEXIST, errno.EINVAL, errno.ENOSYS, errno.ENOSPC)
# Some packages tell a refusal only by the error's name, and gcsfs a 403 only by its first word.
_FINAL_WORDS = re.compile(r"\w*(Credential|Auth|Validation|Offline|error_perm)|OSError: Forbidden")
_SCHEMES = re.compile(r"(?:^|(?<=::))([a-z][a-z0-9+.-]*)(?=://|::)")

PIECE_BYTES = 8 << 20  # the most that one request asks for
GAP_BYTES = 256 << 10  # ranges that are nearer than this share a request
FIRST_BYTES, AHEAD_BYTES = 64 << 10, 64 << 20  # how far a stream reads ahead at first, and at most
HELD_BYTES = 128 << 20

Range = tuple[int, int, int]  # where it starts and ends in the file, and where it goes in the result


def require_stores(url: str) -> None:
    """A URL may chain several, as in zip://a.npy::s3://bucket/b.zip."""
    for scheme in _SCHEMES.findall(re.sub(r"\[.*?\]", "", url)):  # an IPv6 host has colons too
        try:
            fsspec.get_filesystem_class(scheme)
        except ValueError:
            raise UserError(
                f"No store is known as {scheme}://, in {url}. Use s3://, gs://, az://, hf://, https:// or another "
                "scheme of fsspec's, or a local path."
            ) from None
        except ImportError as error:
            package = next((package for package, schemes in PACKAGES.items() if scheme in schemes), None)
            mend = f"Install it with: pip install {package}" if package else f"{error}."
            raise UserError(f"{scheme}:// needs a package that is missing. {mend}") from None


def several_at_a_time(work: Callable[[Any], T], items: Iterable[Any], most: int = AT_ONCE) -> list[T]:
    """Return the results in order. After a failure no further work begins."""
    if len(items := list(items)) < 2 or most < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(most, "kmeans-lit-store") as pool:
        return list(pool.map(work, items))


def request(root: str, url: str, ask: Callable[[fsspec.AbstractFileSystem, str], T], version: Any = None) -> T:
    """Return `ask(file system, path in it)` for a `url` in the store at `root`. An absent file is no failure."""
    began = time.monotonic()
    for pause in (*PAUSES, None):
        try:
            system = _file_system(root, version, os.getpid(), threading.get_ident())
            if url.startswith("hf://buckets/"):  # which has no commits, and whose client never forgets a listing
                system.invalidate_cache()
            return ask(system, _path_in(system, url))
        except UserError:
            raise
        except Exception as error:  # each store has errors of its own
            cause = _underlying(error)
        if isinstance(cause, FileNotFoundError) or _status(cause) == 404:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", redacted(url))
        if _is_final(cause):
            raise StoreRefusal(
                f"Cannot use {redacted(url)}: {_reason(cause, url)}. Check the URL, and the store's credentials."
            )
        if pause is None or time.monotonic() - began > PATIENCE:
            break
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))  # or many threads would return at once
    raise StoreOutage(
        f"The store keeps failing for {redacted(url)}: {_reason(cause, url)}. "
        "Once it is back, run the command again; with resume=true, training goes on from its last checkpoint."
    )


@cache
def _file_system(root: str, version: Any, process: int, thread: int) -> fsspec.AbstractFileSystem:
    """Return a client for each process and thread, which fsspec shares between threads where that is safe.

    A forked worker needs its own. It must also keep its parent's alive, or it would close their shared sockets.
    An archive's client reads its directory once, so each `version` of the archive needs its own too.
    """
    options = {scheme: _client_options(scheme) for scheme in _SCHEMES.findall(root)}
    return fsspec.url_to_fs(_quoted(root), use_listings_cache=False, **options)[0]


def _client_options(scheme: str) -> dict[str, Any]:
    given = fsspec.config.conf.get("http" if scheme == "https" else scheme, {})
    if scheme == "s3":  # whose client would hold only ten connections
        return {"config_kwargs": {"max_pool_connections": AT_ONCE} | given.get("config_kwargs", {})}
    if scheme not in ("http", "https"):
        return {}
    from aiohttp import ClientTimeout

    client = {
        "timeout": ClientTimeout(sock_connect=30, sock_read=PATIENCE),  # in place of five minutes for a whole download
        "trust_env": True,  # for the proxy variables
        "headers": {"Accept-Encoding": "identity"},  # or sizes and ranges would be those of packed bytes
        "requote_redirect_url": False,  # a signature holds only for a URL as it is spelt
    }
    return {"encoded": True, "client_kwargs": client | given.get("client_kwargs", {})}


def _quoted(url: str) -> str:
    """Escape only what a request for a web address cannot hold, such as a space or a lone percent sign."""
    if not (web := re.fullmatch(r"((?:.*?::)?https?://[^/]*)(.*)", url)):
        return url
    return web[1] + re.sub(r"[^!-~]|%(?![0-9A-Fa-f]{2})", lambda found: quote(found[0]), web[2])


def _path_in(system: fsspec.AbstractFileSystem, url: str) -> str:
    first = re.sub(r"^(\w+::)+", "", _quoted(url))
    return system._strip_protocol(re.split(r"::(?=\w+(?:://|::))", first)[0])


def _underlying(error: BaseException) -> BaseException:
    """fsspec's HTTP client reports any failure as a missing file, and the Hub's a closed repository."""
    cause = error.__cause__ or error
    hidden = type(cause).__module__.startswith("aiohttp") or _status(cause)
    return cause if isinstance(error, FileNotFoundError) and hidden else error


def _status(error: BaseException) -> int:
    """Return the HTTP status, or 0. aiohttp, Azure, gcsfs and the Hub each keep it in another place."""
    places = (error, "status"), (error, "status_code"), (error, "code"), (getattr(error, "response", 0), "status_code")
    return next((status for holder, name in places if isinstance(status := getattr(holder, name, None), int)), 0)


def _is_final(error: BaseException) -> bool:
    if 400 <= (status := _status(error)) < 600:
        return status < 500 and status not in (408, 429)  # a timeout, and too many requests
    mistake = isinstance(error, PermissionError | FileExistsError | NotImplementedError | ValueError | TypeError)
    named = _FINAL_WORDS.match(f"{type(error).__name__}: {error}")
    return bool(mistake or named or getattr(error, "errno", None) in _FINAL_ERRNOS)


def _reason(error: BaseException, url: str) -> str:
    """Return the error's text without the URL's secrets, which libraries also quote outside a whole URL."""
    text = redacted(getattr(error, "strerror", None) or str(error) or type(error).__name__)
    words = re.compile(r"[^:/@?&=]{3,}").findall
    for secret in sorted(set(words(url)) - set(words(redacted(url))), key=len, reverse=True):
        text = text.replace(secret, "***")
    return " ".join(text.split())[:200].rstrip(".")


def read_ranges(
    read: Callable[[int, int], bytes], firsts: list[int], lengths: list[int], out: memoryview, at_once: int
) -> None:
    """Fill `out` with the ranges, which ascend. `read` makes one request."""

    def fill(parts: list[Range]) -> None:
        top = parts[0][0]
        found = memoryview(read(top, parts[-1][1]))
        for first, end, place in parts:
            out[place : place + end - first] = found[first - top : end - top]

    several_at_a_time(fill, _requests(firsts, lengths), at_once)


def _requests(firsts: list[int], lengths: list[int]) -> Iterator[list[Range]]:
    parts: list[Range] = []
    place = 0
    for start, length in zip(firsts, lengths, strict=True):
        for first in range(start, start + length, PIECE_BYTES):
            end = min(first + PIECE_BYTES, start + length)
            if parts and (first - parts[-1][1] > GAP_BYTES or end - parts[0][0] > PIECE_BYTES):
                yield parts
                parts = []
            parts.append((first, end, place))
            place += end - first
    if parts:
        yield parts


class _Fetched(NamedTuple):
    kept: memoryview  # the end of what was fetched, or all of it
    length: int


class RangeStream(io.RawIOBase):
    """A remote file to read and seek in. Wherever reading is sequential, as in a column, it doubles its read-ahead."""

    def __init__(self, size: int, fill: Callable[[list[int], list[int], memoryview], None], ahead: int = 0) -> None:
        self.size, self.fill, self.ahead, self.place = size, fill, ahead or AHEAD_BYTES, 0
        self.held: dict[int, _Fetched] = {}  # by where they end, oldest first

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (place := offset + (0, self.place, self.size)[whence]) < 0:
            raise OSError("The file is shorter than its format allows")
        self.place = place
        return place

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self.place)) or b""

    def readinto(self, buffer: Any) -> int:
        unfilled, top = memoryview(buffer).cast("B")[: max(0, self.size - self.place)], self.place
        while unfilled:
            holding = (end for end, (kept, _) in self.held.items() if 0 < end - self.place <= len(kept))
            kept, length = self.held[end := next(holding, None) or self._fetch(len(unfilled))]
            found = kept[self.place - end :][: len(unfilled)]
            unfilled[: len(found)] = found
            unfilled, self.place = unfilled[len(found) :], self.place + len(found)
            if end - self.place <= FIRST_BYTES and len(kept) > 4 * FIRST_BYTES:  # the caller has its own copy now
                self.held[end] = _Fetched(memoryview(bytes(kept[-FIRST_BYTES:])), length)
        return self.place - top

    def _fetch(self, wanted: int) -> int:
        """Fetch a little more than is `wanted`, since a buffered reader asks for its last bytes separately."""
        before = self.held.pop(self.place).length if self.place in self.held else 0
        length = min(max(wanted + FIRST_BYTES, min(2 * before, self.ahead)), AHEAD_BYTES, self.size - self.place)
        while sum(len(kept) for kept, _ in self.held.values()) + length > HELD_BYTES:
            del self.held[next(iter(self.held))]
        self.fill([self.place], [length], found := memoryview(bytearray(length)))
        self.held[self.place + length] = _Fetched(found, length)
        return self.place + length

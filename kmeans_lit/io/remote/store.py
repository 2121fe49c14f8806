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

import fsspec

from kmeans_lit.errors import StoreOutage, StoreRefusal, UserError, redacted

T = TypeVar("T")

AT_ONCE = 32  # requests
PAUSES = (0.1, 0.3, 1, 3, 6)  # seconds before each further attempt
PATIENCE = 60  # seconds after which no attempt begins, since most stores' packages have repeated each one already
PACKAGES = {"s3fs": ("s3", "s3a"), "gcsfs": ("gs", "gcs"), "adlfs": ("az", "abfs", "abfss"), "huggingface_hub": ("hf",)}
_FINAL_ERRNOS = (errno.EACCES, errno.EPERM, errno.EEXIST, errno.EINVAL, errno.ENOSYS, errno.ENOSPC)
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


def request(root: str, url: str, ask: Callable[[fsspec.AbstractFileSystem, str], T]) -> T:
    """Return `ask(file system, path in it)` for a `url` in the store at `root`. An absent file is no failure."""
    began = time.monotonic()
    for pause in (*PAUSES, None):
        try:
            system = _file_system(root, os.getpid(), threading.get_ident())
            return ask(system, _path_in(system, url))
        except UserError:
            raise
        except Exception as error:  # each store has errors of its own
            cause = _underlying(error)
        status = getattr(cause, "status", None) or 0
        if isinstance(cause, FileNotFoundError) or status == 404:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", redacted(url))
        if _is_final(cause) or status in (400, 401, 403, 405):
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
def _file_system(root: str, process: int, thread: int) -> fsspec.AbstractFileSystem:
    """Return a client for each process and thread, which fsspec shares between threads where that is safe.

    A forked worker needs its own. It must also keep its parent's alive, or it would close their shared sockets.
    """
    options: dict[str, Any] = {"use_listings_cache": False}
    if root.startswith("s3://"):  # whose client would hold only ten connections
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": AT_ONCE} | given
    if root.startswith(("http://", "https://")):  # whose client would give a download five minutes in all
        from aiohttp import ClientTimeout

        given = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
        options["client_kwargs"] = {"timeout": ClientTimeout(sock_connect=30, sock_read=PATIENCE)} | given
    return fsspec.url_to_fs(root, **options)[0]


def _path_in(system: fsspec.AbstractFileSystem, url: str) -> str:
    first = re.sub(r"^(\w+::)+", "", url)
    return system._strip_protocol(re.split(r"::(?=\w+(?:://|::))", first)[0])


def _underlying(error: BaseException) -> BaseException:
    """fsspec's HTTP client reports any failure as a missing file."""
    cause = error.__cause__ or error
    return cause if isinstance(error, FileNotFoundError) and type(cause).__module__.startswith("aiohttp") else error


def _is_final(error: BaseException) -> bool:
    mistake = isinstance(error, PermissionError | FileExistsError | NotImplementedError | ValueError | TypeError)
    named = re.search("Credential|Auth|Validation", type(error).__name__)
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

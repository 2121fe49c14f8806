"""One way to name a file or a folder: `locate` gives a `Path` for what is local, and a `Url` for all else."""

import io
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any, TypeVar, cast

import fsspec

from kmeans_lit.config import URL_SCHEME
from kmeans_lit.errors import StoreRefusal, UserError, redacted
from kmeans_lit.io.remote import versions
from kmeans_lit.io.remote.store import AT_ONCE, RangeStream, read_ranges, request, require_stores, several_at_a_time

T = TypeVar("T")

_TAIL = re.compile(r"::\w+(://|::)|\?[\w.%-]+=|$")  # the next link of a chain, or a query
CHANGED = (
    "The input changed while it was in use: {} was written to, replaced or moved. "
    "Run again, and leave it as it is until the run ends."
)


def locate(given: Any) -> Path:
    """Return the place that a user's text names. A `Url` stands in wherever a `Path` is annotated."""
    if isinstance(given, Url):
        return cast(Path, given)
    if not (scheme := URL_SCHEME.match(text := os.fspath(given))):
        if (lost := re.match(r"(\w+):/", text)) and lost[1] in fsspec.available_protocols():
            raise UserError(f"{text.replace(':/', '://', 1)} needs both slashes. In Python, give a URL as a string.")
        return Path(text).expanduser()
    start, rest = scheme[0].lower(), text[scheme.end() :]
    if start in ("file://", "local://"):
        return Path(rest).expanduser()
    require_stores(start + rest)
    cut = next((re.compile(r"\?|$") if start.endswith(("http://", "https://")) else _TAIL).finditer(rest)).start()
    host, _, path = rest[:cut].partition("/")
    if rest[cut:].startswith("::"):  # inside an archive there is no host
        return cast(Path, Url(start, rest[:cut].strip("/"), rest[cut:]))
    return cast(Path, Url(f"{start}{host}/", path.rstrip("/"), rest[cut:]))


def in_full(place: Path) -> str:
    """Return the text that `locate` takes. It may hold credentials, which `str` never does."""
    return place.address if isinstance(place, Url) else str(place)


@dataclass(frozen=True, order=True, repr=False)
class Url:
    """What we use of `Path`, for a store. It holds no connection, so it pickles and serves in a forked worker."""

    head: str  # up to the bucket or the host
    inside: str
    tail: str = ""
    commit: str = field(default="", compare=False)  # on the Hub: the one at which it or its folder was found
    archive: "Url | None" = field(default=None, compare=False)  # that holds it, as that was then
    info: dict[str, Any] | None = field(default=None, compare=False)  # as the store described it; None asks each time
    copy: Path | None = field(default=None, compare=False)  # a local copy, which is read instead
    lease: Any = field(default=None, compare=False)  # keeps the copy in the cache

    @property
    def address(self) -> str:
        return self.head + self.inside + self.tail

    def __repr__(self) -> str:
        return redacted(self.head + self.inside) + (redacted(self.tail) if self.tail.startswith("::") else "")

    def __fspath__(self) -> str:
        if self.copy is None:
            raise UserError(
                f"{self} can be read only from a local copy. Make room with data.cache_gb or data.cache_dir."
            )
        return str(self.copy)

    def __truediv__(self, name: Any) -> "Url":
        return self._at(f"{self.inside}/{name}" if self.inside else str(name))

    def _at(self, inside: str) -> "Url":
        return Url(self.head, inside, self.tail, self.commit, self.archive)

    name = property(lambda self: PurePosixPath(self.inside).name)
    suffix = property(lambda self: PurePosixPath(self.inside).suffix)
    parts = property(lambda self: (redacted(self.head), *PurePosixPath(self.inside).parts))
    parent = property(lambda self: self._at(self.inside.rpartition("/")[0]))
    parents = property(lambda self: (self.parent, *self.parent.parents) if self.inside else ())

    def resolve(self) -> "Url":
        return self

    absolute = resolve

    def relative_to(self, folder: "Url") -> PurePosixPath:
        return PurePosixPath(self.inside).relative_to(folder.inside)

    @property
    def is_web(self) -> bool:
        return self.head.startswith(("http://", "https://"))

    @property
    def at_once(self) -> int:
        """How many requests to make at once. A synchronous client opens a connection for each, so it gets few."""
        return AT_ONCE if self.ask(lambda system, _: system.async_impl or self.head.startswith("hf:")) else 4

    def ask(self, question: Callable[[fsspec.AbstractFileSystem, str], T]) -> T:
        root, address = (versions.at_commit(url, self.commit) for url in (self.head + self.tail, self.address))
        return request(root, address, question, self.archive and self.archive.version)

    def pinned(self, *others: object) -> "Url":
        """Hold on to the present version of its archive or its branch, or to the commit at which `others` read that."""
        if self.commit or self.archive:
            return self
        branch = versions.hub_branch(self.address)
        known = [url.commit for url in others if isinstance(url, Url) and versions.hub_branch(url.address) == branch]
        commit = known[0] if known else versions.hub_commit(self.address)
        if not self.tail.startswith("::"):
            return replace(self, commit=commit)
        outermost = re.split(r"::(?=\w+://)", self.tail)[-1]
        return replace(self, commit=commit, archive=Url(outermost, "", commit=commit).described())

    def described(self) -> "Url":
        """Return the file as it is now, unless it has been described before."""
        if self.info:
            return self
        file = self.pinned()
        try:
            return replace(file, info=file.ask(versions.describe))
        except StoreRefusal:  # credentials for one prefix may be refused a name that is no file's, and yet list it
            if self.is_web or not file._listed():
                raise
            return replace(file, info={"type": "directory", "size": 0})

    @property
    def _description(self) -> versions.Info:
        return self.described().info or {}

    def stat(self) -> SimpleNamespace:
        when = versions.first_of(info := self._description, versions.TIMES)
        size = self.copy.stat().st_size if self.copy else info["size"]
        return SimpleNamespace(st_size=size, st_mtime=when if isinstance(when, float | int) else 0)

    @property
    def version(self) -> tuple[int, str]:
        return versions.version_of(self._description)

    def require_unchanged(self) -> None:
        file = self.archive or self
        with suppress(FileNotFoundError):
            if versions.is_unchanged(file._description, replace(file, info=None)._description):
                return
        raise StoreRefusal(CHANGED.format(file))

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() not in (None, "directory")

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError):
            info = self._description
            return "directory" if self.is_web and info.get("mimetype") == "text/html" else info["type"]
        return None

    def iterdir(self) -> list["Url"]:
        """Return what is in the folder, described. A store may know no empty folder, so an absent one is empty."""
        with suppress(FileNotFoundError):
            return self.pinned()._listed()
        return []

    def _listed(self) -> list["Url"]:
        top, listed = self.ask(lambda system, path: (path.strip("/"), system.ls(path, detail=True)))
        named = ((info["name"].strip("/").rpartition("/"), info) for info in listed)
        entries = [replace(self / name, info=info) for (above, _, name), info in named if above == top and name]
        if self.is_web:  # a page of links gives no sizes
            return several_at_a_time(
                lambda entry: entry if entry.is_dir() else (self / entry.name).described(), entries
            )
        return entries

    def glob(self, pattern: str) -> list["Url"]:
        """fsspec's own glob passes over a folder whose listing fails, which would lose its files unsaid."""
        listed = cache(Url.iterdir)

        def inside(places: list[Url]) -> list[Url]:
            folders = [place for place in places if place is self or place.is_dir()]
            return [entry for entries in several_at_a_time(listed, folders, self.at_once) for entry in entries]

        found = [self]
        for part in re.sub(r"\*\*$", "**/*", pattern).split("/"):
            if part == "**":
                below = found
                while below := [entry for entry in inside(below) if entry.is_dir()]:
                    found = found + below
            else:
                found = [entry for entry in inside(found) if fnmatchcase(entry.name, part)]
        return sorted(set(found))

    def open(self, mode: str = "rb", buffering: int = -1) -> IO[bytes]:
        """`buffering` limits how far a read from the store goes ahead."""
        assert mode == "rb"
        if self.copy:
            return self.copy.open(mode, buffering)
        file = self.described()
        return io.BufferedReader(RangeStream(file.stat().st_size, file.read_ranges, max(0, buffering)))

    def read_ranges(self, firsts: list[int], lengths: list[int], out: memoryview) -> None:
        """Fill `out` with the given bytes of a described file, as they were then."""
        read_ranges(self.read_range, firsts, lengths, out, self.at_once)
        self.require_unchanged()

    def read_range(self, first: int, end: int) -> bytes:
        try:
            found = self.ask(lambda system, path: system.cat_file(path, start=first, end=end, **self._read_options))
            if len(found) == end - first:
                return found
            raise StoreRefusal(f"{self} cannot be read in parts. Make room with data.cache_gb or data.cache_dir.")
        except (StoreRefusal, FileNotFoundError):
            self.require_unchanged()  # the likelier cause
            raise

    @property
    def _read_options(self) -> dict[str, Any]:
        """Without them the web's client would unpack a .gz before we do, and the Hub's would read 5 MB ahead."""
        if self.is_web and self.suffix.lower() == ".gz":
            return {"auto_decompress": False}
        return {"cache_type": "none"} if self.head.startswith("hf:") else {}

    def read_bytes(self) -> bytes:
        return self.pinned().ask(lambda system, path: system.cat_file(path, **self._read_options))

    def read_text(self) -> str:
        """On S3 a download takes one request and a read two. Elsewhere we read, as FTP's download hides absence."""
        if not self.head.startswith("s3"):
            return self.read_bytes().decode()
        with tempfile.TemporaryDirectory() as folder:
            try:
                self.download(file := Path(folder, "text"))
            except StoreRefusal:
                self._listed()  # S3 tells credentials for one prefix that a file is absent only if they list it
                raise
            return file.read_bytes().decode()

    def download(self, file: Path) -> None:
        self.ask(lambda system, path: system.get_file(path, str(file), **self._read_options))

    def upload(self, file: Path, new: bool = False) -> None:
        """With `new`, a store that can do so refuses to replace a file."""
        self.ask(lambda system, path: system.put_file(str(file), path, **({"mode": "create"} if new else {})))

    def write_text(self, text: str, new: bool = False) -> None:
        with tempfile.NamedTemporaryFile() as file:  # unlike other writes, an upload makes the folders that it needs
            Path(file.name).write_bytes(text.encode())
            self.upload(Path(file.name), new)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self.ask(lambda system, path: system.rm_file(path))


def is_streamed(file: Path) -> bool:
    return isinstance(file, Url) and file.copy is None


def for_each(files: list[Path], work: Callable[[Path], T]) -> list[T]:
    """Return `work(file)` for each file, computed in parallel if the files are streamed from a store."""
    return several_at_a_time(work, files, AT_ONCE if is_streamed(files[0]) else 1)

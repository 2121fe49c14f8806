"""Which version of a remote file is being read: by a checksum, a time that can be trusted, or the Hub's commit."""

import math
import re
import secrets
import time
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote

from fsspec import AbstractFileSystem

from kmeans_lit.io.remote.store import request

Info = dict[str, Any]

# What stores call a file's checksum and its time.
CHECKSUMS = ("ETag", "etag", "blob_id", "sha", "CRC")
TIMES = ("LastModified", "last_modified", "Last-Modified", "mtime", "modify", "modificationTime", "created")
SETTLED_SECONDS = 60  # a file whose time is in whole seconds and more recent may change and keep it (RFC 7232, 2.2.2)
PRESENT_SECONDS = 2  # a time more recent than this may be only that of the answer

_HUB_REPOSITORY = re.compile(
    r"hf://(?!buckets/)(?:(?P<type>dataset|model|space)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?"
)


def describe(system: AbstractFileSystem, path: str) -> Info:
    """A web server's answer also gets the file's `age` by that server's clock, whose reading fsspec drops."""
    if "http" not in system.protocol:
        return dict(system.info(path))

    async def note_clock(response: Any) -> None:
        clock.append(response.headers.get("Date"))

    clock: list[str | None] = []
    info = system.info(path, raise_for_status=note_clock)
    try:
        age = parsedate_to_datetime(clock[-1] or "") - parsedate_to_datetime(info.get("Last-Modified", ""))
        return info | {"age": age.total_seconds()}
    except (TypeError, ValueError):
        return info | {"age": 0}


def first_of(info: Info, keys: tuple[str, ...]) -> Any:
    value = next((info[key] for key in keys if info.get(key)), None)
    return value.timestamp() if isinstance(value, datetime) else value


def version_of(info: Info) -> tuple[int, str]:
    """Return the size, and a checksum or a settled time. Without either it is random, so no earlier copy is trusted."""
    if "version" not in info:  # it is kept, so that one description has one version
        when = first_of(info, TIMES)
        age = time.time() - when if isinstance(when, float | int) and when % 1 == 0 else info.get("age", math.inf)
        info["version"] = first_of(info, CHECKSUMS) or (age >= SETTLED_SECONDS and when) or secrets.token_hex()
    return info["size"], str(info["version"]).strip('"')


def is_unchanged(before: Info, now: Info) -> bool:
    stamped_now = all(info.get("age", math.inf) < PRESENT_SECONDS for info in (before, now))
    keys = CHECKSUMS if stamped_now else CHECKSUMS + TIMES
    return (before["size"], first_of(before, keys)) == (now["size"], first_of(now, keys))


def hub_branch(url: str) -> tuple[str, str | None, str] | None:
    """Return the name, the kind and the revision of the repository in a URL of the Hub."""
    found = _HUB_REPOSITORY.search(url)
    return found and (found["name"], found["type"], unquote(found["revision"] or "main"))


def hub_commit(url: str) -> str:
    """Return the commit that the branch in a URL of the Hub is at now, and for any other URL nothing."""
    if not (branch := hub_branch(url)):
        return ""
    name, kind, revision = branch
    return request("hf://", url, lambda hub, _: hub._api.repo_info(name, repo_type=kind, revision=revision).sha)


def at_commit(url: str, commit: str) -> str:
    return _HUB_REPOSITORY.sub(lambda found: f"{found[0].partition('@')[0]}@{commit}", url) if commit else url

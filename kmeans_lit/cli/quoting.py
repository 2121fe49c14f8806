"""Quote the paths and column names of a command line.

Hydra's grammar takes `a=b.csv` and `身高` for errors, `Income (k$)` for a function call, and `2026_01` for a number.
"""

import re
import shlex
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from kmeans_lit.errors import redacted

_WHOLE_TEXTS = {"out", "ckpt", "data.cache_dir", "data.delimiter", "data.decimal"}  # a comma in these is no sweep
_PATHS = {"data.path", "data.ids", "data.key", "model.init"}
_NAMES_OR_POSITIONS = {"data.label", "data.weight", "data.sheet", "results.keep_by", "results.describe"}
_LISTS = {"data.columns", "data.categories", "data.log", "data.missing_values", "results.columns", "results.taken"}

_QUOTED_TEXT = r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*\""""
_TOKEN = re.compile(rf"(?<![^,\[])\s*(?:{_QUOTED_TEXT})|[][(){{}},]")  # a quote counts only where an item starts


def for_shell(key: str, value: str) -> str:
    """Quote twice: for Hydra, and for the shell."""
    return shlex.quote(f"{key}={QuotedString(value, Quote.double).with_quotes()}")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_override(override: str) -> str:
    """Return the override with its text values quoted. Sweeps, positions, `null` and users' own quotes stand."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if not equals or value == "null" or re.fullmatch(rf"{_QUOTED_TEXT}|(choice|range)\(.*\)", value):
        return override
    if name in _WHOLE_TEXTS or (name in _PATHS and _exists(value)):
        return f"{key}={_text(value)}"
    if name in _PATHS:
        return f"{key}={','.join(map(_text, _split(value)))}"
    if name in _NAMES_OR_POSITIONS:
        return f"{key}={_names(value)}"
    if name in _LISTS and (name, value) != ("results.columns", "all"):
        items = _split(value)
        lists = [item[1:-1] for item in items] if all(item[:1] + item[-1:] == "[]" for item in items) else [value]
        return f"{key}={','.join(f'[{_names(names)}]' for names in lists)}"
    return override


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # too long for a name, as a sweep's list may be; or no such user
        return False


def _split(value: str) -> list[str]:
    """Split at the commas that lie outside quotes and brackets."""
    if redacted(value) != value and value[0] not in "'\"":  # a comma in a credential must not set a part of it free
        return re.split(r",(?=\w+://)", value)
    cuts, depth = [-1], 0
    for token in _TOKEN.finditer(value):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if token[0] == "," and depth <= 0:
            cuts.append(token.start())
    return [value[start + 1 : end].strip() for start, end in zip(cuts, [*cuts[1:], len(value)], strict=True)]


def _names(value: str) -> str:
    return ",".join(item if re.fullmatch("0|-?[1-9][0-9]*", item) else _text(item) for item in _split(value))


def _text(item: str) -> str:
    return item if re.fullmatch(f"null|{_QUOTED_TEXT}", item) else quote(item)

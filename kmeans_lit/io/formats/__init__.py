"""The file formats. To add one, write its reader in this folder and give it a line in `FORMATS`.

A file may be remote, so a reader opens it with `path.open("rb")`, and never hands a library its name.
"""

import pkgutil
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.wording import listing


class FileFormat(NamedTuple):
    reader: str  # "module:name", called with a path and the options, and imported only then
    is_table: bool  # whether the reader returns a `Table` of cells, or a `Source` of numbers
    suffixes: tuple[str, ...]
    signature: bytes | None = None  # a pattern for the first bytes, which overrules the suffix
    has_keys: bool = False

    def open(self, path: Path, config: DataConfig) -> Any:
        if config.key is not None and not self.has_keys:
            raise UserError(f"{path} holds no named arrays, so leave data.key out. For columns, see data.columns.")
        return pkgutil.resolve_name(f"{__name__}.{self.reader}")(path, config)


class SparseArchive(NamedTuple):
    """A sparse matrix, not yet read: how to read it depends on the size of all the shards."""

    path: Path
    shape: tuple[int, int]
    layout: str
    size: int  # in bytes, unpacked
    group: str | None = None  # of an HDF5 file, in which its vectors lie


HEAD_BYTES = 4096
IMAGE = rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|(?s:RIFF....WEBP|BM....\0{4})"
LIBSVM_LINE = re.compile(rb"\s*([-+\d.,e]+(\s+(qid|\d+):[-+\d.eE]+)*\s*)?")  # a label, and pairs such as 3:0.5
CLOCK = re.compile(rb"\d\d?:[0-5]\d")  # a time of day or a duration, which looks like such a pair

FORMATS = {
    "npy": FileFormat("binary:open_npy", False, (".npy",), b"\x93NUM"),
    "vecs": FileFormat("binary:open_vecs", False, (".fvecs", ".bvecs", ".ivecs")),
    "bin": FileFormat("binary:open_counted", False, (".fbin", ".f16bin", ".u8bin", ".i8bin", ".ibin")),
    "raw": FileFormat("binary:open_raw", False, ()),
    "npz": FileFormat("npz:open_npz", False, (".npz",), has_keys=True),
    "torch": FileFormat("tensors:open_torch", False, (".pt", ".pth"), has_keys=True),
    "safetensors": FileFormat("tensors:open_safetensors", False, (".safetensors",), has_keys=True),
    "hdf5": FileFormat("hdf5:open_hdf5", False, (".h5", ".hdf5", ".hdf", ".h5ad"), b"\x89HDF", has_keys=True),
    "mtx": FileFormat("sparse:open_matrix_market", False, (".mtx",), b"(?i)%%MatrixMarket"),
    "libsvm": FileFormat("sparse:open_libsvm", False, (".libsvm", ".svm", ".svmlight")),
    "image": FileFormat("image:open_image", False, (), IMAGE),  # no suffixes: a plot beside shards is not one of them
    "parquet": FileFormat("parquet:ParquetTable", True, (".parquet", ".pq"), rb"PAR1[^\s!-~]"),
    "arrow": FileFormat("arrow:ArrowTable", True, (".arrow", ".arrows", ".feather", ".ipc"), b"ARROW1\0"),
    "jsonl": FileFormat("json_lines:JsonTable", True, (".jsonl", ".ndjson")),
    "words": FileFormat("text:WordTable", True, (".vec",)),
    "arff": FileFormat("text:ArffTable", True, (".arff",)),
    "xlsx": FileFormat("excel:SheetTable", True, (".xlsx", ".xlsm")),
    "text": FileFormat("text:open_text", True, (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".gz")),
}
BY_SUFFIX = {suffix: known for known in FORMATS.values() for suffix in known.suffixes}
# In a folder, a .json file is more often a description of the shards than one of them.
MAY_BE_GZIPPED = {".json": FORMATS["jsonl"]} | {
    suffix: FORMATS[name]
    for name in ("mtx", "libsvm", "jsonl", "words", "arff", "text")
    for suffix in FORMATS[name].suffixes
}
UNREAD_SUFFIXES = re.compile(r"\.(ckpt|pkl|pickle|mat|xls|ods|zip|tar|bz2|xz|zst)(\.gz)?$", re.IGNORECASE)
RAW_SUFFIXES = (".bin", ".raw", ".f16", ".f32", ".f64", ".mmap", ".memmap")
CROP = re.compile(r"(?<=bin)\.crop_nb_(\d+)$")  # as the Big ANN benchmarks name the first rows of a set


def suffix_of(file: Path) -> str:
    return Path(CROP.sub("", file.name.lower().removesuffix(".gz"))).suffix


def format_of(file: Path, config: DataConfig) -> FileFormat:
    if unread := UNREAD_SUFFIXES.search(file.name):
        raise UserError(f"{file}: {unread[0]} files are not read. Save the rows as .npy, Parquet, CSV or .xlsx.")
    suffix, head, is_gzipped = suffix_of(file), first_bytes(file), file.suffix.lower() == ".gz"
    signed = (known for known in FORMATS.values() if known.signature and re.match(known.signature, head))
    known = next(signed, None) or (MAY_BE_GZIPPED | BY_SUFFIX).get(suffix)
    if is_gzipped and (suffix in RAW_SUFFIXES or known not in (None, *MAY_BE_GZIPPED.values())):
        raise UserError(f"{file}: {suffix}.gz files are not read, unless they hold text. Unpack it with gunzip.")
    if known in (None, FORMATS["text"]) and config.delimiter is None and _is_libsvm(file, head):
        known = FORMATS["libsvm"]
    if config.dtype is None and (config.width is None or known == FORMATS["libsvm"]):
        return known or FORMATS["raw" if suffix in RAW_SUFFIXES else "text"]
    if is_gzipped or (known and (known != FORMATS["text"] or suffix not in (".dat", ".data"))):
        raise UserError(f"data.dtype and data.width are for headerless binary files, not for {file}. Leave them out.")
    return FORMATS["raw"]


def _is_libsvm(file: Path, head: bytes) -> bool:
    whole = head.rpartition(b" ")[0] if len(head) == HEAD_BYTES else head  # less a pair that may be cut short
    lines = re.sub(rb"#.*", b"", whole).splitlines()
    pairs = [word for line in lines for word in line.split() if b":" in word]
    if not pairs or not all(map(LIBSVM_LINE.fullmatch, lines)):
        return False
    if (are_times := all(map(CLOCK.fullmatch, pairs))) and not any(re.search(rb"\b0\d", pair) for pair in pairs):
        raise UserError(f"{file} may be libsvm or a table of times. Name it *.libsvm, or set data.delimiter=space.")
    return not are_times  # only a clock pads with zeros


def first_bytes(file: Path) -> bytes:
    """They are unpacked if the file is gzipped."""
    with file.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
    with suppress(zlib.error):
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, HEAD_BYTES) or head
    return head


def choose_member(path: Path, shapes: dict[str, tuple[int, ...]], key: str | None) -> tuple[str, list[str]]:
    """Return the array that `key` names, or else the only one that can be meant, and what to tell the user."""
    held = listing([f"'{name}' ({' x '.join(map(str, shape)) or 'one value'})" for name, shape in shapes.items()])
    if not shapes:
        raise UserError(f"{path} holds no array. Save the rows as one array of rows x columns.")
    if key is not None:
        if (name := key if key in shapes else key.lstrip("/")) not in shapes:
            raise UserError(f"data.key: {path} has no array '{key}'. It has: {held}.")
        return name, []
    if len(shapes) == 1:
        return next(iter(shapes)), []
    tables = [name for name, shape in shapes.items() if len(shape) > 1]
    # The parts of a sparse matrix are vectors, so a table beside them may not be what is wanted.
    if len(tables) != 1 or any(name.endswith("indptr") for name in shapes):
        raise UserError(
            f"{path} holds several arrays: {held}. Choose one with data.key, or save all rows as one array."
        )
    others = listing([f"'{name}'" for name in shapes if name != tables[0]])
    return tables[0], [f"Read the array '{tables[0]}', not {others}; see data.key."]


def damaged(path: Path | str, kind: str, cause: object) -> UserError:
    reason = (str(cause).splitlines() or [type(cause).__name__])[0][:120]
    return UserError(f"{path} is truncated or is not {kind} ({reason}). Copy or write it again.")


@contextmanager
def parsing(path: Path | str, kind: str) -> Iterator[None]:
    """Report an error of a library's reader as damage to the file, which can surface as nearly any exception."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:  # it could not be opened, which says nothing of its content
            raise
        raise damaged(path, kind, error) from error

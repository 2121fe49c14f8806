"""Tensors saved by torch.save and as safetensors. Only their layout is read on opening."""

import json
import math
import pickle
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, ZipFile, is_zipfile

import numpy as np
import torch

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.formats import choose_member, damaged, parsing
from kmeans_lit.io.formats.binary import laid_out, matrix_shape, require_bytes
from kmeans_lit.io.formats.npz import data_offset
from kmeans_lit.io.matrix import ArrayMatrix, DerivedMatrix, FileMatrix, Matrix
from kmeans_lit.io.source import Source

LOADED_BYTES = 1 << 28  # the limit for a tensor that cannot be read in place
MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
SAFETENSORS_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool,
    **{f"{sign}{bits}": getattr(torch, f"{name}{bits}")
       for sign, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}  # fmt: skip


def open_torch(path: Path, config: DataConfig) -> Source:
    storages = _stored_sizes(path)
    tensors = _load(path, "meta" if storages else "cpu")
    key, notes = choose_member(path, {name: tuple(tensor.shape) for name, tensor in tensors.items()}, config.key)
    tensor, name = tensors[key], f"'{key}' of {path}" if key else str(path)
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
        raise UserError(f"{name} is sparse, quantized or complex. Save a dense tensor of real numbers.")
    shape, storage = matrix_shape(name, tuple(tensor.shape)), tensor.untyped_storage()
    start = getattr(storage, "_checkpoint_offset", -1)
    if storages.get(start) == storage.nbytes() and (tensor.is_contiguous() or tensor.t().is_contiguous()):
        start += int(tensor.storage_offset()) * tensor.element_size()
        return Source(
            laid_out(partial(_in_place, path, start, tensor.dtype), shape, not tensor.is_contiguous()), notes=notes
        )
    tensor = _load(path, "cpu")[key] if storages else tensor
    return Source(ArrayMatrix(as_numpy(tensor.reshape(shape).contiguous())), notes=notes)


def open_safetensors(path: Path, config: DataConfig) -> Source:
    """Parse the header, which is a length and then JSON. The library would open only local files, and map them."""
    with path.open("rb") as file, parsing(path, "a .safetensors file"):
        if (length := int.from_bytes(file.read(8), "little")) > MOST_HEADER_BYTES:
            raise ValueError("it has no header")
        entries = {name: entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"}
        shapes = {name: tuple(map(int, entry["shape"])) for name, entry in entries.items()}
        spans = {name: range(*entry["data_offsets"]) for name, entry in entries.items()}
        kinds = {name: str(entry["dtype"]) for name, entry in entries.items()}
    key, notes = choose_member(path, shapes, config.key)
    require_bytes(path, 8 + length + max(span.stop for span in spans.values()))
    if (dtype := SAFETENSORS_DTYPES.get(kinds[key])) is None:
        raise UserError(f"'{key}' of {path} holds {kinds[key]} values. Convert them to a float or integer type.")
    shape = matrix_shape(f"'{key}' of {path}", shapes[key])
    if min(*shape, spans[key].start) < 0 or len(spans[key]) != math.prod(shape) * dtype.itemsize:
        raise damaged(path, "a .safetensors file", f"'{key}' has another size than its shape needs")
    return Source(_in_place(path, 8 + length + spans[key].start, dtype, shape), notes=notes)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if _is_foreign(tensor.dtype) else tensor).numpy(force=True)


def _stored_sizes(path: Path) -> dict[int, int]:
    """Return the size of each uncompressed entry by its offset. Files from before torch 1.6 have none."""
    with path.open("rb") as file, parsing(path, "a file of torch.save"):
        if not is_zipfile(file):
            file.seek(0)
            if file.read(2) == b"PK":
                raise damaged(path, "a file of torch.save", "its end is missing")
            return {}
        entries = (entry for entry in ZipFile(file).infolist() if entry.compress_type == ZIP_STORED)
        return {data_offset(file, entry): entry.file_size for entry in entries}


def _load(path: Path, device: str) -> dict[str, torch.Tensor]:
    if device == "cpu" and path.stat().st_size > LOADED_BYTES:
        raise UserError(
            f"{path} is over {LOADED_BYTES >> 20} MB, and its rows cannot be read in place. "
            "Save them again with torch.save(x.contiguous(), path)."
        )
    with path.open("rb") as file, parsing(path, "a file of dense tensors from torch.save"):
        try:
            content = torch.load(file, map_location=device, weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(
                f"{path} is damaged, or holds other objects than tensors, which are never loaded. "
                "Save a tensor, or a dict of tensors, with torch.save."
            ) from error
    return dict(_tensors_in(content, ()))


def _tensors_in(content: Any, names: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor):
        yield "/".join(names), content
    elif isinstance(content, Mapping | list | tuple):
        for name, part in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors_in(part, (*names, str(name)))


def _is_foreign(dtype: torch.dtype) -> bool:
    """NumPy has neither bfloat16 nor the 8-bit floats."""
    return dtype.is_floating_point and dtype.itemsize < 4 and dtype != torch.float16


def _in_place(path: Path, offset: int, dtype: torch.dtype, shape: tuple[int, int]) -> Matrix:
    if not _is_foreign(dtype):
        return FileMatrix(path.absolute(), shape, torch.empty(0, dtype=dtype).numpy().dtype, offset)
    bits = FileMatrix(path.absolute(), shape, np.dtype(f"i{dtype.itemsize}"), offset)
    return DerivedMatrix(bits, partial(_as_float32, dtype), shape, np.dtype(np.float32))


def _as_float32(dtype: torch.dtype, bits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(bits).view(dtype).float().numpy()

"""A fitted model in plain torch operations, for `torch.export` and for use inside another network."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from kmeans_lit.core.model import Model
from kmeans_lit.core.scaler import careful_directions
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import rounding_slack
from kmeans_lit.variants.codebooks import Codebooks, books_of

FLOAT32_BLUR = 1e-5  # of the rows' spread: centers that float32 would move farther are decoded in float64


class Buffers(nn.Module):
    """A module whose buffers keep the precision that the data needs, however the network around it is cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the moves of the network around it, but not its casts: `half()` would change the labels."""

        def move(buffer: Tensor) -> Tensor:
            return moved if (moved := fn(buffer)).dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(move, recurse)

    def _load_from_state_dict(self, stored: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False):  # only widen: a checkpoint may have been cast to half
            if (key := prefix + name) in stored:
                stored[key] = stored[key].to(dtype := torch.promote_types(buffer.dtype, stored[key].dtype))
                setattr(self, name, buffer.to(dtype))
        super()._load_from_state_dict(stored, prefix, *args)


class PlainModel(Buffers):
    """Maps ... x D rows to ... labels or ... x M codes, which are -1 for a row with NaN or an infinity."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.coded, self.fills = isinstance(model, Codebooks), model.missing == "mean"
        self.residual = isinstance(model, Codebooks) and model.residual
        self.books = nn.ModuleList(map(_Book, books_of(model)))
        self.decoder = _Decoder(model, self.coded, self.residual)
        self.fill = nn.Buffer(model.scaler.mean.clone())
        self.normalizes = self.coded and model.scaler.cosine  # once, for all the books
        if self.normalizes:
            self.offset = nn.Buffer(model.scaler.offset.clone())
            self.factor = nn.Buffer(model.scaler.factor.clone())

    def forward(self, rows: Tensor) -> Tensor:
        if rows.shape[-1] != len(self.fill):
            raise UserError(f"The model has {len(self.fill)} columns, but these rows have {rows.shape[-1]}.")
        if self.fills and rows.is_floating_point():
            rows = torch.where(rows.isnan(), self.fill.to(rows.dtype), rows)
        if self.normalizes:
            rows = careful_directions((rows.detach().double() - self.offset) * self.factor)
        codes, parts = [], rows.detach().chunk(1 if self.residual else len(self.books), -1)
        for number, book in enumerate(self.books):
            labels, residuals = book(parts[0 if self.residual else number])
            codes.append(labels)
            parts = (residuals,) if self.residual else parts
        found = torch.stack(codes, -1).where(rows.isfinite().all(-1, keepdim=True), -1)
        return found if self.coded else found[..., 0]

    def decode(self, codes: Tensor) -> Tensor:
        """Return the rows that labels or codes stand for. To export this, export `decoder`."""
        return self.decoder(codes)


class _Book(Buffers):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.cosine = model.scaler.cosine
        self.offset = nn.Buffer(model.scaler.offset.clone())
        self.factor = nn.Buffer(model.scaler.factor.clone())
        self.centers = nn.Buffer(model.state.centers.to("cpu", copy=True))

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's nearest center, and what that leaves of its point."""
        points = (rows.double() - self.offset) * self.factor
        points = careful_directions(points) if self.cosine else points  # a graph cannot branch on the rows
        points = points.to(self.centers.dtype)
        labels = nearest(points, self.centers)
        labels = labels * points.any(-1) if self.cosine else labels
        return labels, points - self.centers[labels]


class _Decoder(Buffers):
    def __init__(self, model: Model, coded: bool, residual: bool) -> None:
        super().__init__()
        self.coded, self.residual, entries = coded, residual, model.centers
        blur = (entries - entries.float()).norm(dim=-1).max()
        keeps = model.state.centers.dtype == torch.float32 and blur <= FLOAT32_BLUR * model.scaler.deviation.norm()
        self.entries = nn.Buffer(entries.float() if keeps else entries)

    def forward(self, codes: Tensor) -> Tensor:
        codes, k = codes.long(), self.entries.shape[-2]
        if torch.compiler.is_compiling():  # a graph cannot branch on values, but an index past the end fails in it
            codes = codes.where(codes >= 0, k)
        elif ((codes < 0) | (codes >= k)).any():
            raise UserError(f"Labels and codes go from 0 to {k - 1}. A row without one has -1, and cannot be decoded.")
        return decoded(self.entries, codes, self.residual) if self.coded else self.entries[codes]


def nearest(points: Tensor, centers: Tensor) -> Tensor:
    """Return each point's nearest center, and the first of several that tie. This holds all N x K scores."""
    exact = points.double()
    if centers.dtype == torch.float64:  # no wider type could take up the cancellation in a product
        return torch.cdist(exact[None], centers, compute_mode="donot_use_mm_for_euclid_dist")[0].argmin(-1)
    norms = centers.double().square().sum(1)
    best, labels = (scores := norms - 2 * exact @ centers.double().T).min(-1)
    slack = rounding_slack(centers.shape[1], torch.float64) * (exact.square().sum(-1) + norms[labels])
    return (scores <= (best + slack)[..., None]).byte().argmax(-1)


def decoded(codebooks: Any, codes: Any, residual: bool) -> Any:
    """Return the rows that ... x M `codes` stand for. They and the M x K x width `codebooks` are tensors or arrays."""
    count, _, width = codebooks.shape
    if codes.shape[-1] != count:
        raise UserError(f"The model has {count} codebooks, but these rows have {codes.shape[-1]} codes.")
    if residual:
        return sum(codebooks[book][codes[..., book]] for book in range(count))
    return codebooks[list(range(count)), codes].reshape(*codes.shape[:-1], count * width)

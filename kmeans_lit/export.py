"""A fitted model in plain torch operations, for `torch.export` and for use inside another network."""

from typing import Any

import torch
from torch import Tensor, nn

from kmeans_lit.core.model import Model
from kmeans_lit.core.scaler import directions
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import rounding_slack
from kmeans_lit.variants.codebooks import Codebooks, books_of

FLOAT32_BLUR = 1e-5  # of the rows' spread: centers that float32 would move farther are decoded in float64


class PlainModel(nn.Module):
    """Maps ... x D rows to ... labels, or to ... x M codes. It has buffers and no parameters."""

    fill: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.coded, self.fills = isinstance(model, Codebooks), model.missing == "mean"
        self.residual = isinstance(model, Codebooks) and model.residual
        self.books = nn.ModuleList(map(_Book, books_of(model)))
        self.decoder = _Decoder(model, self.coded, self.residual)
        self.register_buffer("fill", model.scaler.mean.clone())

    def forward(self, rows: Tensor) -> Tensor:
        if rows.shape[-1] != len(self.fill):
            raise UserError(f"The model has {len(self.fill)} columns, but these rows have {rows.shape[-1]}.")
        if self.fills and rows.is_floating_point():
            rows = torch.where(rows.isnan(), self.fill.to(rows.dtype), rows)
        codes, parts = [], rows.detach().chunk(1 if self.residual else len(self.books), -1)
        for number, book in enumerate(self.books):
            labels, residuals = book(parts[0 if self.residual else number])
            codes.append(labels)
            parts = (residuals,) if self.residual else parts
        return torch.stack(codes, -1) if self.coded else codes[0]

    def decode(self, codes: Tensor) -> Tensor:
        """Return the rows that labels or codes stand for. To export this, export `decoder`."""
        return self.decoder(codes)


class _Buffers(nn.Module):
    def _load_from_state_dict(self, stored: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take on the stored precision, which depends on the data that was fitted."""
        for name, buffer in self.named_buffers(recurse=False):
            setattr(self, name, buffer.to(stored.get(prefix + name, buffer).dtype))
        super()._load_from_state_dict(stored, prefix, *args)


class _Book(_Buffers):
    offset: Tensor
    factor: Tensor
    centers: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.cosine = model.scaler.cosine
        self.register_buffer("offset", model.scaler.offset.clone())
        self.register_buffer("factor", model.scaler.factor.clone())
        self.register_buffer("centers", model.state.centers.to("cpu", copy=True))

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's nearest center, the first of several that tie, and what that leaves of its point."""
        points = (rows.double() - self.offset) * self.factor
        points = directions(points) if self.cosine else points
        points = points.to(self.centers.dtype)
        exact, centers = points.double(), self.centers.double()
        if self.centers.dtype == torch.float64:  # no wider type could take up the cancellation in a product
            gaps = torch.cdist(exact[None], centers, compute_mode="donot_use_mm_for_euclid_dist")
            labels = gaps[0].argmin(-1)
        else:
            norms = centers.square().sum(1)
            best, nearest = (scores := norms - 2 * exact @ centers.T).min(-1)
            slack = rounding_slack(len(self.offset), torch.float64) * (exact.square().sum(-1) + norms[nearest])
            labels = (scores <= (best + slack)[..., None]).byte().argmax(-1)
        labels = labels * points.any(-1) if self.cosine else labels
        return labels, points - self.centers[labels]


class _Decoder(_Buffers):
    entries: Tensor

    def __init__(self, model: Model, coded: bool, residual: bool) -> None:
        super().__init__()
        self.coded, self.residual, entries = coded, residual, model.centers
        blur = (entries - entries.float()).norm(dim=-1).max()
        keeps = model.state.centers.dtype == torch.float32 and blur <= FLOAT32_BLUR * model.scaler.deviation.norm()
        self.register_buffer("entries", entries.float() if keeps else entries)

    def forward(self, codes: Tensor) -> Tensor:
        return decoded(self.entries, codes.long(), self.residual) if self.coded else self.entries[codes.long()]


def decoded(codebooks: Any, codes: Any, residual: bool) -> Any:
    """Return the rows that ... x M `codes` stand for. They and the M x K x width `codebooks` are tensors or arrays."""
    count, _, width = codebooks.shape
    if codes.shape[-1] != count:
        raise UserError(f"The model has {count} codebooks, but these rows have {codes.shape[-1]} codes.")
    if residual:
        return sum(codebooks[book][codes[..., book]] for book in range(count))
    return codebooks[list(range(count)), codes].reshape(*codes.shape[:-1], count * width)

"""Residual and product codebooks: several ordinary models that together give a row its codes."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.model import Model
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.totals import residuals
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.sparse import is_sparse


def code_type(k: int) -> np.dtype:
    return np.min_scalar_type(k - 1)


class Codebooks(Model):
    """A model with M labels and M squared distances per row, one from each of its `books`.

    A book's rows are its slice of the columns or, if they are `residual`, what the book before left of its points.
    Under cosine a `scaler` first turns the rows into directions. The books are Euclidean even then, since entries
    that must lie on the sphere leave more error.
    """

    def __init__(
        self, books: list[Model], residual: bool, columns: list[str] | None, missing: str, scaler: Scaler | None = None
    ) -> None:
        self.books, self.residual = books, residual
        if scaler is None:  # this one only describes the whole input. The books scale their rows themselves.
            parts = [book.scaler for book in (books[:1] if residual else books)]
            mean, deviation = torch.cat([part.mean for part in parts]), torch.cat([part.deviation for part in parts])
            scaler = Scaler(mean, deviation, torch.zeros_like(mean), 1.0, parts[0].standardized, cosine=False)
        super().__init__(scaler, books[0].state, books[0].kernel, columns, missing)
        self.follow_books()

    def follow_books(self) -> None:
        """Take as `state` that of the book which decides how the rows are read next, or else of the last to stop."""
        states = [book.state for book in self.books]
        learning = [state for state in states if not state.stopped]
        self.state = max(learning or states, key=lambda state: (state.shuffled, state.passes))

    @property
    def centers(self) -> Tensor:
        """M x K x width, in the input's units or, under cosine, among the directions."""
        scales = self._beneath([book.scaler.scale for book in self.books])
        return torch.stack([book.centers * scale for book, scale in zip(self.books, scales, strict=True)])

    def to(self, device: torch.device) -> Self:
        for book in self.books:
            book.to(device)
        self.follow_books()
        return self

    def points(self, rows: Tensor) -> Tensor:
        if is_sparse(rows):
            raise UserError("Codebooks need dense rows, and these are sparse. Pass them dense.")
        rows = self.filled(rows)
        return self.scaler.transform(rows, self.device, torch.float64) if self.scaler.cosine else rows

    def share(self, rows: Tensor, number: int) -> Tensor:
        return rows if self.residual else rows.chunk(len(self.books), 1)[number]

    def nearest(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The squared distances are in float64, and in the units that users are told."""
        codes, squares, units = [], [], self._beneath([book.scaler.unit for book in self.books])
        for number, (book, unit) in enumerate(zip(self.books, units, strict=True)):
            mine = book.points(self.share(points, number))
            labels, errors = book.nearest(mine)
            codes.append(labels.to(self.device))
            squares.append(errors.cpu().double() * (unit * book.scaler.unit) ** 2)
            if self.residual and book is not self.books[-1]:
                points = residuals(mine, book.state.centers, labels)
        return torch.stack(codes, 1), torch.stack(squares, 1)

    def distances(self, squares: Tensor) -> Tensor:
        return self.error(squares).sqrt().to(self.state.centers.dtype)

    def error(self, squares: Tensor) -> Tensor:
        """Return the error of a whole reconstruction, from that of each book."""
        return squares[..., -1] if self.residual else squares.sum(-1)

    def _beneath(self, factors: list) -> Iterator:
        """Yield for each book what the books before it have scaled its rows by."""
        product = 1.0
        for factor in factors:
            yield product
            product = product * factor if self.residual else product


def books_of(model: Model) -> list[Model]:
    """A plain model is its own one book."""
    return model.books if isinstance(model, Codebooks) else [model]

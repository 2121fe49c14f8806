"""The model's options, checked."""

import math
from dataclasses import dataclass
from numbers import Real

from torch import Tensor

from kmeans_lit.config import FitConfig
from kmeans_lit.core.init.seeding import SEEDINGS
from kmeans_lit.core.schedule import DEFAULT_TOL
from kmeans_lit.errors import UserError, plain, require_choice, require_whole
from kmeans_lit.kernels import KERNELS
from kmeans_lit.parallel.host import memory_bytes

CODEBOOK_TOL = 1e-3  # a pass is paid for once per book
MOST_CELLS = 2**30  # K x D
MOST_LEVELS = 256  # each is a fit of its own, and quantizers have a few dozen at most
BYTES_PER_CELL = 100  # the totals of the step, the pass and the recent batches, all in float64 and in halves


@dataclass
class Hyperparameters(FitConfig):
    """The `model.*` options with `k` and `seed`, in types that a weights-only checkpoint can hold."""

    init: str | Tensor = "k-means++"  # type: ignore[assignment]  # the centers themselves, in place of their file
    tol: float = None  # type: ignore[assignment]  # which becomes the default
    k: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        vars(self).update({name: plain(value) for name, value in vars(self).items()})
        self.k, self.seed = require_whole("k", self.k, 1), require_whole("seed", self.seed, 0)
        require_choice("model.algorithm", self.algorithm, ("minibatch", "lloyd"))
        require_choice("model.distance", self.distance, ("euclidean", "cosine"))
        require_choice("model.kernel", self.kernel, KERNELS)
        self.routing = "off" if self.routing is False else self.routing  # YAML reads a bare `off` so
        require_choice("model.routing", self.routing, ("auto", "off"))
        require_choice("model.relocate", str(self.relocate).lower(), ("auto", "true", "false"))
        self.relocate = {"true": True, "false": False}.get(str(self.relocate).lower(), "auto")
        if self.sample_size is not None:
            self.sample_size = require_whole("model.sample_size", self.sample_size, self.k)
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= float(self.tol) < math.inf):
            raise UserError(f"model.tol must be a number of 0 or more, not {self.tol!r}.")
        self.tol = (CODEBOOK_TOL if self.levels or self.parts else DEFAULT_TOL) if self.tol is None else float(self.tol)
        self._check_kind()
        lead = (self.books, self.k) if self.books else (self.k,)
        if not isinstance(self.init, Tensor):
            require_choice("model.init", self.init, SEEDINGS)
        elif self.init.shape[:-1] != lead or not self.init.isfinite().all():
            books, shape = f"{self.books} codebooks of " if self.books else "", tuple(self.init.shape)
            raise UserError(
                f"model.init must hold {books}k={self.k} rows of finite numbers, and has the shape {shape}."
            )

    @property
    def bounded(self) -> bool:
        return self.min_size is not None or self.max_size is not None

    @property
    def books(self) -> int:
        """The number of codebooks, or 0 for a plain clustering."""
        return self.levels or self.parts or 0

    @property
    def code_cells(self) -> int:
        """The cells of four bytes that labelling holds for a row's codes, their errors and the copies of both."""
        return 12 * self.books

    @property
    def book_tol(self) -> float:
        """The `tol` of each clustering in the model. Levels share theirs, since what each leaves undone adds up."""
        return self.tol / (self.levels or 1)

    def _check_kind(self) -> None:
        for name, least in (("min_size", 0), ("max_size", 1), ("levels", 1), ("parts", 1)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, require_whole(f"model.{name}", value, least))
        if (self.min_size or 0) > (self.max_size or math.inf):
            raise UserError(f"model.min_size={self.min_size:,} is above model.max_size={self.max_size:,}.")
        if (self.levels or 0) > MOST_LEVELS:
            raise UserError(f"model.levels may be at most {MOST_LEVELS}, not {self.levels:,}.")
        if self.levels and self.parts:
            raise UserError("Codebooks are either residual or a product. Give model.levels or model.parts, not both.")
        if self.books and self.bounded:
            raise UserError("Size bounds are for a single clustering. Leave them out, or model.levels and model.parts.")
        if not isinstance(self.balance, bool):
            raise UserError(f"model.balance must be true or false, not {self.balance!r}.")
        if self.bounded and self.balance:
            raise UserError(
                "Give size bounds or model.balance, not both. If one comes from the model in model.init, "
                "lift it with model.balance=false, or with model.min_size=null model.max_size=null."
            )
        if (self.bounded or self.balance) and self.algorithm == "lloyd":
            lacks = "size bounds" if self.bounded else "balance"
            raise UserError(f"model.algorithm=lloyd is the textbook algorithm, which has no {lacks}. Leave it out.")

    def require_dense(self) -> None:
        """Refuse, for sparse rows, the kinds of fit that need dense ones."""
        if self.bounded or self.books:
            kind = "Size bounds" if self.bounded else "Codebooks"
            raise UserError(f"{kind} need dense rows, and these are sparse. Reduce them first, as TruncatedSVD does.")

    def require_room(self, width: int, bytes_per_cell: int = BYTES_PER_CELL) -> None:
        """Refuse a model that would not fit in memory."""
        most = int(min(MOST_CELLS, memory_bytes() / bytes_per_cell))
        if self.k * width > most:
            raise UserError(f"k={self.k:,} times {width:,} columns is over the limit here, {most:,}. Lower either.")

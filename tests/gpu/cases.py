"""Awkward inputs and their float64 answers, for a kernel on a GPU, in Triton's interpreter or in the CUDA branch."""

from typing import NamedTuple

import torch
from torch import Tensor

from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT, rounding_slack


class Case(NamedTuple):
    rows: Tensor
    centers: Tensor
    weights: Tensor | None = None
    axes: Tensor | None = None
    tally: bool = True

    def to(self, device):
        return Case(*(part.to(device) if isinstance(part, Tensor) else part for part in self))


def assign(assigner, rows, centers, weights=None, axes=None, tally=True):
    return assigner(centers, axes).assign(rows, weights, tally)


def gaussian(count, width, k, dtype=torch.float32, weights=False, axes=False, tally=True, scale=1.0, offset=0.0):
    generator = torch.Generator().manual_seed(width + k)
    rows, centers, directions = (torch.randn(n, width, generator=generator) for n in (count, k, k))
    return Case(
        (rows * scale + offset).to(dtype),
        centers * scale + offset,
        torch.rand(count, generator=generator, dtype=torch.float64) if weights else None,
        directions if axes else None,
        tally,
    )


def tight_clusters_far_out():
    centers = torch.tensor([[0.0], [100_000.0], [100_001.0]]).expand(3, 3).contiguous()
    return Case(centers.repeat(200, 1) + gaussian(600, 3, 3, scale=0.1).rows, centers)


def repeated_centers():
    rows, centers, *_ = gaussian(200, 5, 70)
    return Case(torch.cat([rows, centers]), centers.repeat(2, 1), tally=False)


def one_cluster_has_most_rows():
    case = gaussian(3000, 4, 5, weights=True)
    case.rows[20:] = case.centers[3] + 0.01 * case.rows[20:]
    return case


def rows_of_zeros():
    case = gaussian(50, 3, 4)
    case.rows[::2] = case.centers[2] = 0
    return case


CASES = {
    "one column": gaussian(300, 1, 9, weights=True),
    "one center": gaussian(300, 3, 1, axes=True),
    "one row": gaussian(1, 3, 2),
    "no rows": gaussian(0, 3, 2, weights=True, axes=True),
    "partial last tiles": gaussian(2101, 130, 257, weights=True),
    "many narrow centers": gaussian(300, 1, 257, tally=False),
    "totals straddle two column blocks": gaussian(300, 127, 6, weights=True, axes=True),
    "wide": gaussian(150, 1000, 7, weights=True, axes=True),
    "float16": gaussian(300, 130, 5, torch.float16, axes=True),
    "bfloat16": gaussian(300, 3, 5, torch.bfloat16, weights=True),
    "above the range of float16": gaussian(300, 3, 5, scale=1e12),
    "below the range of float16": gaussian(300, 3, 5, scale=1e-12),
    "offset": gaussian(300, 40, 20, offset=1000.0),
    "tight clusters far out": tight_clusters_far_out(),
    "repeated centers": repeated_centers(),
    "one cluster has most rows": one_cluster_has_most_rows(),
    "rows of zeros": rows_of_zeros(),
}


def squared_distances(case):
    return torch.cdist(case.rows.double(), case.centers.double(), compute_mode="donot_use_mm_for_euclid_dist") ** 2


def assert_matches_float64(case, assignment):
    labels, distances, totals = (part.cpu() for part in assignment)
    (k, width), rows = case.centers.shape, case.rows.double()
    squares = squared_distances(case)
    nearest = squares.argmin(1)
    ranked = squares.sort(1).values
    assert labels.dtype == torch.int32
    assert labels.tolist() == nearest.tolist()
    torch.testing.assert_close(distances, ranked[:, 0].float(), rtol=1e-5, atol=0)
    if not case.tally:
        assert totals.shape == (k, 0, width + EXTRAS)
        return

    slots, sides = nearest, 1
    if case.axes is not None:
        slots, sides = 2 * nearest + (((rows - case.centers[nearest]) * case.axes[nearest]).sum(1) > 0), 2
    weights = torch.ones(len(rows), dtype=torch.float64) if case.weights is None else case.weights
    members = (slots == torch.arange(k * sides).view(k, sides, 1)) * weights
    torch.testing.assert_close(totals[..., :WEIGHT], members @ rows, rtol=1e-10, atol=0)
    torch.testing.assert_close(totals[..., WEIGHT], members.sum(2), rtol=1e-12, atol=0)
    torch.testing.assert_close(totals[..., ERROR], members @ ranked[:, 0], rtol=1e-5, atol=0)
    margins = ranked[:, min(1, k - 1)] - ranked[:, 0]
    slack = 2 * rounding_slack(width) * (rows.square().sum(1) + case.centers[nearest].square().sum(1))
    allowed = members @ (torch.minimum(slack, margins) + 1e-5 * margins)
    assert ((totals[..., UTILITY] - members @ margins).abs() <= allowed).all()


def assert_bad_rows_stay_apart(kernel, device="cpu"):
    case = gaussian(40, 3, 70, tally=False)
    clean = kernel(*case.to(device))
    case.rows[:3, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    labels, distances, _ = kernel(*case.to(device))
    assert ((labels >= 0) & (labels < 70)).all()
    assert not distances[:3].isfinite().any()
    assert torch.equal(labels[3:], clean.labels[3:])
    assert torch.equal(distances[3:], clean.distances[3:])


def assert_errs_only_within_tf32(kernel, device="cpu"):
    case = gaussian(2000, 16, 100, tally=False, offset=4.0)
    squares = squared_distances(case)
    excess = squares.gather(1, kernel(*case.to(device)).labels.cpu().long()[:, None])[:, 0] - squares.amin(1)
    # Two scores, each twice a product whose two operands are off by up to 2^-11.
    assert (excess <= 2**-8 * case.rows.norm(dim=1) * case.centers.norm(dim=1).max()).all()
    assert 0 < excess.count_nonzero() < 0.05 * len(excess)

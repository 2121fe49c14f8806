"""Awkward inputs and their float64 answers, for a kernel on a GPU, in Triton's interpreter or in the CUDA branch."""

from typing import NamedTuple

import torch
from torch import Tensor

from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT, Routes, rounding_slack

FLOAT16_ERROR = 2e-3  # of a margin, as a share of the second-nearest distance


class Case(NamedTuple):
    rows: Tensor
    centers: Tensor
    weights: Tensor | None = None
    axes: Tensor | None = None  # for a step
    tally: bool = True
    routes: Routes | None = None
    prices: Tensor | None = None

    def to(self, device):
        return self.map(lambda part: part.to(device))

    def map(self, change):
        def changed(parts):
            return [change(part) if isinstance(part, Tensor) else part for part in parts]

        return Case(*changed(self))._replace(routes=self.routes and Routes(*changed(self.routes)))


def assign(assigner, rows, centers, weights=None, axes=None, tally=True, routes=None, prices=None):
    return assigner(centers, routes, prices).assign(rows, weights, tally)


def step(assigner, rows, centers, weights=None, axes=None, tally=True, routes=None, prices=None):
    axes = torch.zeros_like(centers) if axes is None else axes
    return assigner(centers, routes, prices).step_totals(rows, weights, axes)


def update(assigner, centers, pulls, spreads, extras, counts, axes, averages, *options):
    centers, counts, axes, averages = (part.clone() for part in (centers, counts, axes, averages))
    assigner.ema_update(centers, pulls, spreads, extras, counts, axes, averages, *options)
    return centers, counts, axes, averages


def assert_update_follows_the_formulas(run, k, width, rate, averaging, cosine):
    """`run` is `update` with a kernel. Some clusters have no rows, some no past, and some neither."""
    draw = torch.Generator().manual_seed(0)
    centers, pulls, spreads, axes = torch.randn(4, k, width, generator=draw)
    extras, averages = torch.rand(2, k, 3, generator=draw, dtype=torch.float64)
    counts = 10 * torch.rand(k, generator=draw, dtype=torch.float64)
    extras[1::3], pulls[1::3], counts[1::2], averages[0] = 0, 0, 0, 1e30
    centers[1:2] = 0  # which has no direction to go by
    found = run(centers, pulls, spreads, extras, counts, axes, averages, 50, rate, averaging, cosine)
    kept = 1 - (2 * extras[:, 0] / counts).nan_to_num(0).clamp(max=rate)
    new_counts = kept * counts + extras[:, 0]
    moved = centers + (pulls / new_counts[:, None]).nan_to_num(0)
    new_axes = kept[:, None] * axes + spreads
    if cosine:
        moved = torch.nn.functional.normalize(moved)
        new_axes -= moved * (moved * new_axes).sum(1, keepdim=True)
    expected = moved, new_counts, new_axes, (1 - averaging) * averages + averaging * extras / 50
    for part, wanted, dtype in zip(found, expected, (torch.float32, torch.float64) * 2, strict=True):
        torch.testing.assert_close(part.cpu(), wanted.to(dtype), rtol=1e-6, atol=1e-6)


_UPDATES = [(1, 1, 0, 1), (300, 3, 0.3, 0.1), (70, 100, 1, 1), (5, 2100, 0.5, 0)]  # K, D, the rate, and averaging
UPDATES = [(*case, cosine) for case in _UPDATES for cosine in (False, True)]


def priced(case, scale=1.0):
    """Give the centers prices of both signs, of about `scale` times a row's squared distance to its nearest."""
    size = squared_distances(case).amin(1).mean().nan_to_num()
    draws = torch.randn(len(case.centers), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return case._replace(prices=(scale * size * draws).to(case.centers.dtype))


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


def axes_of_any_length():
    case = gaussian(100, 11, 4, axes=True)
    return case._replace(axes=case.axes * torch.tensor([[0], [1e-30], [1], [1e30]]))


CASES = {
    "one column": gaussian(300, 1, 9, weights=True),
    "one center": gaussian(300, 3, 1, axes=True),
    "one row": gaussian(1, 3, 2),
    "no rows": gaussian(0, 3, 2, weights=True, axes=True),
    "partial last tiles": gaussian(2101, 130, 257, weights=True),
    "many narrow centers": gaussian(300, 1, 257, tally=False),
    "totals straddle two column blocks": gaussian(300, 127, 6, weights=True, axes=True),
    "wide": gaussian(150, 1000, 7, weights=True, axes=True),
    "wider than a program": gaussian(140, 2100, 2, weights=True, axes=True),
    "float16": gaussian(300, 130, 5, torch.float16, axes=True),
    "bfloat16": gaussian(300, 3, 5, torch.bfloat16, weights=True),
    "above the range of float16": gaussian(300, 3, 5, scale=1e12),
    "below the range of float16": gaussian(300, 3, 5, scale=1e-12),
    "offset": gaussian(300, 40, 20, offset=1000.0),
    "tight clusters far out": tight_clusters_far_out(),
    "repeated centers": repeated_centers(),
    "one cluster has most rows": one_cluster_has_most_rows(),
    "rows of zeros": rows_of_zeros(),
    "axes of any length": axes_of_any_length(),
}


def squared_distances(case):
    """Return N x K, with any prices added, and infinity for the centers that a row is not routed to."""
    squares = torch.cdist(case.rows.double(), case.centers.double(), compute_mode="donot_use_mm_for_euclid_dist") ** 2
    if case.prices is not None:
        squares += case.prices
    if case.routes:
        anchors, members, probes = case.routes
        scored = members[squared_distances(Case(case.rows, anchors)).argsort(1)[:, :probes]].flatten(1).long()
        barred = torch.ones(len(squares), len(case.centers) + 1, dtype=torch.bool).scatter_(1, scored + 1, False)
        squares[barred[:, 1:]] = torch.inf
    return squares


def routed(case, groups, probes):
    """Give each center to the nearest of the first `groups` centers, which are the anchors."""
    anchors = case.centers[:groups].clone()
    owners = squared_distances(Case(case.centers, anchors)).argmin(1)
    owners[:groups] = torch.arange(len(anchors))
    members = [(owners == group).nonzero()[:, 0].int() for group in range(len(anchors))]
    return case._replace(routes=Routes(anchors, torch.nn.utils.rnn.pad_sequence(members, True, -1), probes))


def timestamps(width):
    """Tight groups that float32 could not even store apart, beside one at 0."""
    centers = torch.tensor([0, *(1.7e9 + 30 * i for i in range(8))], dtype=torch.float64)[:, None].repeat(1, width)
    noise = gaussian(360, width, 9, scale=5.0, weights=True, axes=True)
    return Case(centers.repeat(40, 1) + noise.rows, centers, noise.weights, noise.axes.double())


ROUTED_CASES = {
    "one center": routed(CASES["one center"], 1, 1),
    "no rows": routed(CASES["no rows"], 2, 1),
    "groups of one": routed(gaussian(300, 3, 9, weights=True), 9, 1),
    "more probes than groups": routed(gaussian(300, 9, 40, axes=True), 3, 5),
    "partial last tiles": routed(gaussian(701, 20, 157, weights=True, axes=True), 13, 3),
    "bfloat16": routed(gaussian(300, 3, 50, torch.bfloat16), 7, 2),
    "offset": routed(gaussian(300, 8, 60, offset=10_000.0), 8, 2),
    "tight clusters far out": routed(CASES["tight clusters far out"], 3, 1),
    "repeated centers": routed(CASES["repeated centers"], 10, 2),
}
CASES |= {
    f"{name}, with prices": priced(CASES[name], 0.2)
    for name in ["one center", "no rows", "partial last tiles", "bfloat16", "offset", "tight clusters far out"]
}
CASES["prices far above the distances"] = priced(gaussian(300, 40, 70, axes=True), 1000)
ROUTED_CASES |= {f"{name}, with prices": priced(ROUTED_CASES[name], 0.2) for name in ["partial last tiles", "offset"]}
FLOAT64_CASES = {
    "prices": priced(timestamps(3), 3),
    "one column": timestamps(1),
    "five columns": timestamps(5),
    "one center": timestamps(2)._replace(centers=torch.ones(1, 2, dtype=torch.float64), axes=None),
    "routed": routed(timestamps(2), 5, 2),
}


def hostile(kind, width=48, k=300, seed=0):
    """Return noisy copies of the centers, the centers themselves, and points midway between two."""
    draw = torch.Generator().manual_seed(seed)
    centers, noise = torch.randn(2, k, width, generator=draw)
    match kind:
        case "lattice":
            centers, noise = centers.round(), noise.round()
        case "near duplicates":
            centers = centers[torch.arange(k) % 5] + 1e-6 * centers
        case "repeats":
            centers = centers[torch.arange(k) % 5]
        case "huge column":
            centers[:, 0] = 1e6 * centers[:, 0].sign()
        case "offset":
            centers += 1e5
        case "far groups":
            centers += 1e4 * centers[torch.arange(k) % 3]
        case "heavy tails":
            centers *= (3 * noise[:, :1]).exp()
        case "far rows":
            noise *= 1000
    return Case(torch.cat([centers + noise, centers, (centers + centers.roll(1, 0)) / 2]), centers)


GROUPED = ["plain", "near duplicates", "huge column", "offset", "far groups", "heavy tails"]
HOSTILE = [*GROUPED, "lattice", "repeats", "far rows"]


def assert_labels_are_exact(kernel, case, device="cpu"):
    labels, squares = kernel(*case.to(device)).labels.cpu().long(), squared_distances(case)
    nearest = squares.argmin(1)
    squares -= 0 if case.prices is None else case.prices.min()  # so that no sum is near 0 by cancelling
    # The order of a float64 sum may break a tie either way, but not one between equal centers or whole numbers.
    torch.testing.assert_close(*squares.gather(1, torch.stack([labels, nearest], 1)).T, rtol=1e-14, atol=0)
    must_agree = (case.centers[labels] == case.centers[nearest]).all(1) | torch.equal(
        case.centers, case.centers.round()
    )
    assert torch.equal(labels[must_agree], nearest[must_agree])


def assert_loses_only_rounding(kernel, case, device="cpu"):
    """A label may be wrong only where float32 differences cannot tell."""
    labels, squares = kernel(*case.to(device)).labels.cpu().long(), squared_distances(case)
    torch.testing.assert_close(squares.gather(1, labels[:, None])[:, 0], squares.amin(1), rtol=1e-5, atol=0)


def assert_matches_float64(case, assignment, margin_error=0.0):
    """`margin_error` allows each margin to be off by that share of the second-nearest distance."""
    labels, distances, totals = (part.cpu() for part in assignment)
    (k, width), rows = case.centers.shape, case.rows.double()
    squares = squared_distances(case)
    nearest = squares.argmin(1)
    ranked = squares.sort(1).values
    assert labels.dtype == torch.int32
    assert labels.tolist() == nearest.tolist()
    errors = (rows - case.centers[nearest]).square().sum(1)
    torch.testing.assert_close(distances, errors.to(case.centers.dtype), rtol=1e-5, atol=0)
    if not case.tally:
        assert totals.shape == (0, width + EXTRAS)
        return

    weights = torch.ones(len(rows), dtype=torch.float64) if case.weights is None else case.weights
    members = (nearest == torch.arange(k)[:, None]) * weights
    torch.testing.assert_close(totals[..., :WEIGHT], members @ rows, rtol=1e-10, atol=0)
    torch.testing.assert_close(totals[..., WEIGHT], members.sum(1), rtol=1e-12, atol=0)
    torch.testing.assert_close(totals[..., ERROR], members @ errors, rtol=1e-5, atol=0)
    _assert_utility(case, totals[..., UTILITY], members, ranked, nearest, margin_error)


def _assert_utility(case, utility, members, ranked, nearest, margin_error):
    (k, width), rows = case.centers.shape, case.rows.double()
    margins = (ranked[:, min(1, k - 1)] - ranked[:, 0]).nan_to_num(posinf=0)
    lift = 0 if case.prices is None else 2 * case.prices.abs().max()
    magnitudes = rows.square().sum(1) + case.centers[nearest].square().sum(1) + lift
    slack = torch.minimum(2 * rounding_slack(width, case.centers.dtype) * magnitudes, margins)
    allowed = members @ (slack + 1e-5 * margins + margin_error * (ranked[:, 0] + lift + margins))
    assert ((utility - members @ margins).abs() <= allowed).all()


def assert_step_matches_float64(case, found, margin_error=0.0, label_error=0.0):
    """A label may be farther than the nearest by `label_error`, as a share. The sums must be those of the labels."""
    labels, distances, pulls, spreads, extras = (part.cpu() for part in found)
    assert (labels.dtype, extras.dtype) == (torch.int32, torch.float64)
    assert distances.dtype == pulls.dtype == spreads.dtype == case.centers.dtype
    squares, labels = squared_distances(case), labels.long()
    residuals = case.rows.double() - case.centers[labels]
    errors = residuals.square().sum(1)
    assert (squares.gather(1, labels[:, None])[:, 0] - squares.amin(1) <= label_error * errors).all()
    torch.testing.assert_close(distances.double(), errors, rtol=1e-5, atol=0)

    weights = torch.ones(len(labels), dtype=torch.float64) if case.weights is None else case.weights
    members = (labels == torch.arange(len(case.centers))[:, None]) * weights
    axes = torch.zeros_like(case.centers) if case.axes is None else case.axes
    along = (residuals * torch.nn.functional.normalize(axes.double(), eps=1e-300)[labels]).sum(1, keepdim=True)
    assert ((pulls - members @ residuals).abs() <= 1e-5 * members @ residuals.abs()).all()
    assert ((spreads - members @ (along * residuals)).abs() <= 1e-5 * members @ errors[:, None]).all()
    assert not spreads[~axes.any(1)].any()
    torch.testing.assert_close(extras[:, WEIGHT], members.sum(1), rtol=1e-12, atol=0)
    torch.testing.assert_close(extras[:, ERROR], members @ errors, rtol=1e-5, atol=0)
    _assert_utility(case, extras[:, UTILITY], members, squares.sort(1).values, labels, margin_error)


def assert_float16_step_matches_float64(case, found):
    # Hundreds of centers in one column are only a few roundings apart, which blurs the margins but not the labels.
    crowded = case.centers.shape[1] == 1 and len(case.centers) > 100
    assert_step_matches_float64(case, found, 0.5 if crowded else FLOAT16_ERROR, FLOAT16_ERROR)


def assert_bad_rows_stay_apart(kernel, device="cpu", case=None):
    case = case.map(torch.clone) if case else gaussian(40, 3, 70, tally=False)
    clean = kernel(*case.to(device))
    case.rows[:3, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    labels, distances, _ = kernel(*case.to(device))
    assert ((labels >= 0) & (labels < len(case.centers))).all()
    assert not distances[:3].isfinite().any()
    assert torch.equal(labels[3:], clean.labels[3:])
    assert torch.equal(distances[3:], clean.distances[3:])


def assert_errs_only_within_tf32(kernel, device="cpu"):
    case = gaussian(8000, 16, 100, tally=False, offset=4.0)
    squares = squared_distances(case)
    excess = squares.gather(1, kernel(*case.to(device)).labels.cpu().long()[:, None])[:, 0] - squares.amin(1)
    # Two scores, each twice a product whose two operands are off by up to 2^-11.
    assert (excess <= 2**-8 * case.rows.norm(dim=1) * case.centers.norm(dim=1).max()).all()
    assert 0 < excess.count_nonzero() < 0.05 * len(excess)

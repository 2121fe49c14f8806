"""The cheapest way to send rows to clusters of bounded size: a min-cost flow, by an auction after Bertsekas.

Every row is where its cost plus the cluster's *price* is least, to within a *step*. A cluster with too many rows raises
its price until enough have left. Long steps end that quickly, and ever shorter ones then make it exact. A cluster talks
only to those that share a row with it, so the work follows the rows that move, and not K.

In the end a cluster with a positive price is full, and one with a negative price is at its least.
"""

import heapq
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from kmeans_lit.kernels.cpu.jit import compiled

TIE = 1e-9  # of a cost: a row starts at its first option unless another is cheaper by more
FIRST_STEP, LAST_STEP = 0.3, 1e-11  # of the mean cost. From 0.01 a flow takes twice as long.
FINE_STEP = 1e-5  # of the median cost. The last step is no longer, since one far row can make the mean.
STEP_RATIO = 8
PATIENCE = 16  # bids per row, after which the first step grows: rows may have to cross a wide gap
ROUNDING = 1e-14  # of the highest price. A shorter step would be lost in it.
DISTINCT = 0.9  # with a larger share of distinct rows, their copies are not worth merging
HASH = 1_000_003  # only brings copies together: rows that collide are still compared


def transport(
    options: np.ndarray, costs: np.ndarray, masses: np.ndarray, least: int, most: int, prices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return how much of each row's whole `masses` goes to each of its M x C `options`, and the clusters' prices.

    The options must allow the bounds to be met. The nearer `prices` are to the result, the quicker it is found.
    """
    # Copies of a row bid as one. Each alone would have to bid again whenever a rival's price rose.
    keys = np.ascontiguousarray(costs[:, 0], np.float64).view(np.int64) + options @ HASH ** np.arange(options.shape[1])
    if np.count_nonzero(np.diff(np.sort(keys))) > DISTINCT * len(keys):
        return _auction(options, costs, masses, least, most, prices)
    order = keys.argsort(kind="stable")
    options, costs, masses = options[order], costs[order], masses[order]
    new = np.append(True, ((options[1:] != options[:-1]) | (costs[1:] != costs[:-1])).any(1))
    merged, prices = _auction(options[new], costs[new], np.add.reduceat(masses, new.nonzero()[0]), least, most, prices)
    # Laid end to end, the copies take the parts of their shares that they overlap.
    ends, reach = masses.cumsum()[:, None], merged.cumsum().reshape(merged.shape)[new.cumsum() - 1]
    sent = np.empty_like(reach)
    sent[order] = np.diff(reach.clip(starts := ends - masses[:, None], ends), prepend=starts)
    return sent, prices


def _auction(
    options: np.ndarray, costs: np.ndarray, masses: np.ndarray, least: int, most: int, prices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    k, (rows, width) = len(prices), options.shape
    priced = costs + prices[options]
    priced[:, 0] -= TIE * (costs[:, 0] + abs(prices[options[:, 0]]))
    chosen = np.arange(rows), priced.argmin(1)
    sizes, usual = np.bincount(options[chosen], masses, k).astype(np.int64), costs[chosen].mean() or costs.mean() or 1
    last_step = min(LAST_STEP * usual, FINE_STEP * (np.median(costs[chosen]) or usual))
    taken = np.where(prices > 0, most, np.where(prices < 0, least, sizes.clip(least, most)))
    # Each cluster has a row of filler, which takes up its room for free. The rest of it is in a hub, node K.
    options = np.vstack([options, np.column_stack([np.arange(k), np.full((k, width - 1), k)])], dtype=np.int32)
    costs = np.vstack([costs - costs.min(1, keepdims=True), np.zeros((k, width))])  # a far row keeps its digits
    sent = np.zeros(options.shape, np.int64)
    sent[chosen], sent[rows:, 0], sent[rows:, 1] = masses, most - taken, taken - least
    excess, prices = np.append(sizes - taken, taken.sum() - sizes.sum()), np.append(prices, 0) - min(0, prices.min())
    prices = _settle_fully(options, costs, sent, excess, prices, FIRST_STEP * usual, last_step)
    prices = _mildest(options, costs, sent, prices)
    inside = (sent[rows:, 0] > 0) & sent[rows:, 1:].any(1)
    return sent[:rows], np.where(inside, 0, prices[:k] - prices[k])  # exactly, not to within a step


def _settle_fully(
    options: np.ndarray,
    costs: np.ndarray,
    sent: np.ndarray,
    excess: np.ndarray,
    prices: np.ndarray,
    step: float,
    last_step: float,
) -> np.ndarray:
    """Change `sent`, and return the prices. Those that run out of digits go into the costs, and new ones start at 0."""
    folded, patience = np.zeros_like(prices), PATIENCE * len(options)
    while True:
        table = options.ravel(), costs.ravel(), sent.ravel(), options.shape[1]  # cell i x C + j is row i's option j
        if not (step := _settle(table, excess, prices, step, last_step, patience)) > last_step:
            return folded + prices
        nearest = np.take_along_axis(options, costs.argmin(1, keepdims=True), 1)
        costs = costs + (prices[options] - prices[nearest])
        costs -= costs.min(1, keepdims=True)
        folded, prices, patience = folded + (prices - np.median(prices)), np.zeros_like(prices), 2**62


def _mildest(options: np.ndarray, costs: np.ndarray, sent: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Return the prices nearest to one another under which no row would move.

    An auction leaves each as high as it can be, so that far centers would tie with a row's own.
    """
    (rows, slots), nodes, every = sent.nonzero(), len(prices), np.arange(len(prices))
    homes, others = options[rows, slots, None].astype(np.int64), options[rows]
    slack = costs[rows] + prices[others] - costs[rows, slots, None] - prices[homes]
    binding = (slack <= np.ptp(prices)) & (homes != others)
    pairs, edges = np.unique((homes * nodes + others)[binding], return_inverse=True)
    np.minimum.at(lengths := np.full(len(pairs), np.inf), edges, slack[binding].clip(0))

    def allowed(wanted: np.ndarray, *ends: np.ndarray) -> np.ndarray:
        """Return each node's `wanted` change, or less where an edge ties it to one that changes less."""
        places = np.append(ends[0], np.full(nodes, nodes)), np.append(ends[1], every)
        graph = csr_array((np.append(lengths, wanted), np.array(places, np.int32)), (nodes + 1, nodes + 1))
        return dijkstra(graph, indices=nodes)[:-1]

    homes, others = np.divmod(pairs, nodes)
    return prices + (allowed(prices.max() - prices, others, homes) - allowed(prices - prices.min(), homes, others)) / 2


@compiled()
def _settle(table: Any, excess: np.ndarray, prices: np.ndarray, step: float, last_step: float, patience: int) -> float:
    """Hold an auction at each step, down to the last or to rounding. Return the step that would be next."""
    options, _, sent, _ = table
    # Each node's cells, by the price at which they leave. Prices only rise, so an old bid is never too high.
    heaps, first, bids = [[(0.0, 0) for _ in range(0)] for _ in prices], True, 0
    for cell in range(len(sent)):
        if sent[cell]:
            heapq.heappush(heaps[options[cell]], (_bid(table, prices, cell)[0], cell))
    while first or step > max(last_step, ROUNDING * prices.max()):
        nodes = list(range(len(prices)))
        while nodes:
            crowded = [0 for _ in range(0)]
            for node in nodes:
                bids += _shed(table, heaps, node, excess, prices, step, crowded)
            if first and bids > patience:
                step, bids = step * STEP_RATIO, 0
            nodes = crowded
        step, first = step / STEP_RATIO, False
    return step


@compiled()
def _shed(table: Any, heaps: Any, node: int, excess: np.ndarray, prices: np.ndarray, step: float, crowded: Any) -> int:
    """Send away the node's excess, and the rows that gain over a step by leaving. Return the number of bids.

    The nodes that this gives an excess are added to `crowded`.
    """
    options, _, sent, _ = table
    heap, bids = heaps[node], 0
    while heap:
        known, cell = heap[0]
        price = known + step
        if excess[node] <= 0 and price >= prices[node]:
            break
        (bid, target), bids = _bid(table, prices, cell), bids + 1
        if bid > known:
            heapq.heapreplace(heap, (bid, cell))
            continue
        if not price < np.inf:
            raise ValueError("The options do not allow the bounds to be met.")
        amount = sent[cell] if price < prices[node] else min(excess[node], sent[cell])
        other, prices[node] = options[target], max(price, prices[node])
        if amount == sent[cell]:
            heapq.heappop(heap)
        if not sent[target]:
            heapq.heappush(heaps[other], (_bid(table, prices, target)[0], target))
        if excess[other] <= 0 < excess[other] + amount:
            crowded.append(np.int64(other))
        sent[cell], sent[target] = sent[cell] - amount, sent[target] + amount
        excess[node], excess[other] = excess[node] - amount, excess[other] + amount
    return bids


@compiled()
def _bid(table: Any, prices: np.ndarray, cell: int) -> tuple[float, int]:
    """Return the price at which a cell's row would as soon be elsewhere, and the cell that it would go to."""
    options, costs, _, width = table
    rival, target = np.inf, cell
    for other in range(cell - cell % width, cell - cell % width + width):
        if options[other] != options[cell] and costs[other] + prices[options[other]] < rival:
            rival, target = costs[other] + prices[options[other]], other
    return rival - costs[cell], target

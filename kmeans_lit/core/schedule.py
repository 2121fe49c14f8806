"""The plan of a mini-batch fit: how large its steps are, how fast they forget, and how many there are.

The *window* is the number of recent rows that the centers are the means of. It sets the scale of everything here.
scripts/benchmarks/schedule.py shows what each constant is worth.
"""

import math
from dataclasses import dataclass

DEFAULT_TOL = 1e-4
WINDOW = 1.2  # times sqrt(N K), at the start
STEPS_PER_WINDOW = 1.5
COLDEST = 0.1  # the last step's rate of forgetting, as a share of the first's
RELOCATION_INTERVAL = 0.5  # in windows
LONGEST_WAIT = 4  # in such intervals, or in steps if those are longer
LAST_RELOCATION = 0.9  # as a share of the steps. Later moves would have no time to settle.
MEMORY_PASSES, MEMORY_ROWS = 0.5, 20  # see `Schedule.memory`. The rows are per cluster.

# At the default `tol`, a fit plans so many passes. A local search on the sample leaves less to do.
PLANNED_PASSES, SEARCHED_PASSES = 6, 4
# The plan stays within so many windows. So few rows per cluster get more passes, and very many get fewer.
LEAST_WINDOWS, MOST_WINDOWS = 24, 200
LONGEST_PLAN = 8  # the most by which a smaller `tol` multiplies the passes


@dataclass(frozen=True)
class Budget:
    """What the caller of a step knows of the input, and of the limits on the fit. The default is an endless stream."""

    pass_steps: float = math.inf  # the batches of a pass, if that is known
    passes_left: float = math.inf  # after the one under way
    steps_left: float = math.inf  # after this one
    pass_ends: bool = False  # whether the pass can be counted on to end
    pass_is_whole: bool = True  # False if a loader that cannot resume has given some rows twice, and others never
    pass_is_stretch: bool = False  # whether a pass is only the next so many batches of a stream


def window_rows(rows: float, k: int) -> float:
    """A short window lets centers travel, and a long one takes the noise out of them. This balances the two."""
    return WINDOW * math.sqrt(rows * k)


@dataclass
class Schedule:
    """The clock of a fit. The plan follows from it and the budget at every step, so a limit may change on resuming."""

    k: int
    sampled: int  # the rows that the first centers were chosen from
    searched: bool  # whether a local search chose them
    rows: int = 0  # so far, in all passes
    steps: int = 0  # likewise
    pass_steps: float = math.inf
    since_relocation: float = 0.0  # in windows

    @property
    def pass_rows(self) -> float:
        """The rows of a pass or, until that is known, those seen so far."""
        if self.pass_steps == math.inf or not self.rows:
            return max(self.sampled, self.rows)
        return self.pass_steps * self.rows / self.steps

    @property
    def window(self) -> float:
        """The rows that the centers remember before any cooling."""
        window = window_rows(self.pass_rows, self.k)
        # A stream may stop at any step, so it cools as it goes.
        return max(window, self.rows) if self.pass_steps == math.inf else window

    @property
    def memory(self) -> float:
        """The rows that the clusters' averages remember. With too few, a cluster between two of its rows looks idle."""
        return max(MEMORY_PASSES * self.pass_rows, min(self.pass_rows, MEMORY_ROWS * self.k))

    def advance(self, rows: int, budget: Budget) -> None:
        self.rows, self.steps = self.rows + rows, self.steps + 1
        if budget.pass_steps < math.inf:
            self.pass_steps = budget.pass_steps
        self.since_relocation += rows / self.window

    def planned_passes(self, tol: float) -> float:
        windows_per_pass = self.pass_rows / self.window
        planned = max(PLANNED_PASSES, LEAST_WINDOWS / windows_per_pass)
        planned = min(planned, MOST_WINDOWS / min(windows_per_pass, self.pass_steps))  # a batch counts as one at most
        if self.searched:
            planned = min(planned, SEARCHED_PASSES)
        # The inertia still to gain falls as 1 / passes, so the gain of one more pass falls as 1 / passes^2.
        return planned * math.sqrt(DEFAULT_TOL / max(tol, DEFAULT_TOL / LONGEST_PLAN**2))

    def passes_to_come(self, passes_done: int, tol: float, budget: Budget) -> float:
        """Return how many passes of mini-batches follow the one under way. Of three or more, the last is Lloyd's."""
        for_lloyd = passes_done + 1 + budget.passes_left >= 3
        return max(0, min(math.ceil(self.planned_passes(tol)) - passes_done - 1, budget.passes_left - for_lloyd))

    def progress(self, steps_into_pass: int, passes_to_come: float, budget: Budget) -> float:
        """Return the share of all planned steps that are done, which is 0 for a stream with no limit."""
        planned = max(0, self.pass_steps * (passes_to_come + 1) - steps_into_pass)
        return self.steps / (self.steps + min(planned, budget.steps_left))

    def rate(self, rows: int, progress: float) -> float:
        """Return the share of their past that the centers forget for a batch. It cools along half a cosine."""
        cooling = COLDEST + (1 - COLDEST) * (1 + math.cos(math.pi * progress)) / 2
        return min(1, cooling * rows / self.window)

    def take_relocation_turn(self, progress: float, can_wait: bool) -> bool:
        """Tell whether this step relocates centers. If so, begin the interval until the next."""
        interval = RELOCATION_INTERVAL
        if can_wait:
            interval = LONGEST_WAIT * max(interval, self.rows / self.steps / self.window)
        due = self.since_relocation >= interval and progress <= LAST_RELOCATION
        if due:
            self.since_relocation = 0.0
        return due

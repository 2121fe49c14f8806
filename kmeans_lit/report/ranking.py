"""From a sweep's jobs to the chosen K, the doubts that go with it, and the table of its scores."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple, Self, TypeVar

from kmeans_lit.report.notes import Table, outlier_notes
from kmeans_lit.wording import Formatter, column_format, counted, listed, printable

T = TypeVar("T")


class Score(NamedTuple):
    title: str
    sign: int  # 1 where higher is better, -1 where lower is
    tie: float | None = None  # the share of the best value within which another nearly ties, or else within _TIE_GAP


SCORES = {
    "elbow": Score("Elbow", 1, 0.1),
    "inertia": Score("Inertia", -1, 0.02),
    "holdout_inertia": Score("Held-out inertia", -1, 0.02),
    "collisions": Score("Collisions", -1, 0.02),
    "calinski_harabasz": Score("Calinski-Harabasz", 1, 0.02),
    "davies_bouldin": Score("Davies-Bouldin", -1, 0.02),
    "silhouette": Score("Silhouette", 1),
    "accuracy": Score("Accuracy", 1),
    "adjusted_rand": Score("Adjusted Rand", 1),
}
INERTIAS = {"inertia", "holdout_inertia"}
CODEBOOK_SCORES = ("inertia", "holdout_inertia", "collisions")
_FAVOR_LARGE_K = {*CODEBOOK_SCORES, "accuracy"}  # smaller clusters are tighter and purer, whatever the true K
_UNBOUNDED = {*CODEBOOK_SCORES, "calinski_harabasz"}
_TIE_GAP, MOST_TIES = 0.01, 3
_FAINT_ELBOW, _CLEAR_ELBOW = 2, 3  # a mere outline, such as a square's at K=4, gives elbows in between
_TIGHTNESS_NEEDED = {_FAINT_ELBOW: 1.15, _CLEAR_ELBOW: 1}  # for such an elbow to show clusters
_HEXAGONS = 1.04  # are this much tighter than the boxes that `tightness` compares with
_NEARLY = 0.8  # as tight as the tightest
_FEWEST_ROWS = 10  # per cluster, for tightness alone to show them


def score_format(score: str, values: Iterable[float]) -> Formatter:
    return column_format(values, digits=5, grouped=True) if score in _UNBOUNDED else "{:z.3f}".format


@dataclass(frozen=True)
class JobResult:
    """One job of a sweep. It has a summary if it finished, and an error if not."""

    name: str  # of its folder, inside the sweep's
    k: int
    seed: int
    options: dict[str, Any]  # the swept options other than k and seed
    summary: dict[str, Any]
    error: str | None = None
    input: str = ""  # what it clustered, without credentials
    files: Sequence[str] = ()  # that the report draws on, and so must not replace or be more readable than

    @property
    def variant(self) -> str:
        return " ".join(f"{key}={printable(value)}" for key, value in self.options.items())


@dataclass(frozen=True)
class Setting:
    """Finished jobs that differ in nothing but their seeds."""

    k: int
    variant: str
    jobs: list[JobResult]

    @property
    def label(self) -> str:
        return f"K={self.k} {self.variant}".strip()

    def scored(self, score: str) -> list[JobResult]:
        return [job for job in self.jobs if job.summary.get(score) is not None]

    def spread(self, score: str) -> dict[str, float] | None:
        values = [job.summary[score] for job in self.scored(score)]
        return {"min": min(values), "median": median(values), "max": max(values)} if values else None

    def median(self, score: str) -> float:
        return median(job.summary[score] for job in self.scored(score))

    def best_job(self, score: str) -> JobResult:
        score = "inertia" if score == "elbow" else score  # an elbow judges K, and not one fit against another
        return max(self.scored(score), key=lambda job: SCORES[score].sign * job.summary[score], default=self.jobs[0])

    @property
    def beyond_chance(self) -> float:
        """Its tightness over what rows without clusters may reach, which is more when each cluster has few."""
        rows = self.jobs[0].summary["silhouette_rows"] / self.k
        return self.median("tightness") * (1 - rows**-0.5) / _HEXAGONS if rows >= _FEWEST_ROWS else 0


@dataclass(frozen=True)
class Group:
    """Settings whose scores can be compared, in the order of K."""

    settings: list[Setting]

    @classmethod
    def of(cls, jobs: list[JobResult]) -> Self:
        alike = grouped(jobs, lambda job: (job.k, job.variant))
        return cls([Setting(k, variant, seeds) for (k, variant), seeds in alike.items()])

    def best(self, score: str) -> Setting | None:
        """Return the setting with the best median over seeds; a tie goes to the smaller K."""
        scored = [setting for setting in self.settings if setting.scored(score)]
        best = max(scored, key=lambda setting: SCORES[score].sign * setting.median(score), default=None)
        if best is None or score != "elbow":
            return best
        if best.median(score) < _FAINT_ELBOW and (tightest := self.tightest):  # tightness rises toward an untried K
            least = _NEARLY * tightest.beyond_chance
            close = (setting for setting in scored if setting.k <= tightest.k and setting.beyond_chance >= least)
            best = max(close, key=lambda setting: setting.median(score))
        return Group([setting for setting in scored if setting.k == best.k]).best("inertia")

    @property
    def tightest(self) -> Setting | None:
        """The setting whose clusters are the farthest beyond chance, if any are."""
        found = [setting for setting in self.settings if setting.scored("tightness") and setting.beyond_chance > 1]
        return max(found, key=lambda setting: setting.beyond_chance, default=None)

    def finds_no_clusters(self, score: str) -> bool:
        if score != "elbow" or self.tightest or (best := self.best(score)) is None:
            return False
        elbow, tightness = best.median(score), best.median("tightness")
        return not any(elbow >= least and tightness >= needed for least, needed in _TIGHTNESS_NEEDED.items())

    def ties(self, score: str) -> list[Setting]:
        """Return the best setting of each other K that scores about as well as the best, the closest first."""
        if (best := self.best(score)) is None or (score == "elbow" and best.median(score) < _FAINT_ELBOW):
            return []
        (_, sign, share), top = SCORES[score], best.median(score)
        margin = share * top if share else _TIE_GAP
        others = grouped((setting for setting in self.settings if setting.k != best.k), lambda setting: setting.k)
        rivals = [rival for settings in others.values() if (rival := Group(settings).best(score))]
        close = [rival for rival in rivals if abs(top - rival.median(score)) <= margin]
        return sorted(close, key=lambda rival: -sign * rival.median(score))

    def verdict(self, score: str) -> str:
        best = self.best(score)
        variant = (best or self.settings[0]).variant
        choice = f"Best K by {SCORES[score].title}: {best.k if best else 'none'}{variant and f' with {variant}'}"
        return f"No clear clusters. {choice}" if self.finds_no_clusters(score) else choice

    def doubts(self, score: str) -> list[str]:
        title, best = SCORES[score].title, self.best(score)
        if best is None:
            return [f"No job has a value for {title}, so no K is chosen. Choose another with score=."]
        if "errors" in best.jobs[0].summary:  # of codebooks, which have no right K
            return ["More codes tend to leave less error and fewer collisions. Take the fewest that are good enough."]
        tried = sorted({setting.k for setting in self.settings if setting.scored(score)})
        if len(tried) == 1:
            return [f"Only K={best.k} was scored, so there is no other K to compare it with."]
        if self.finds_no_clusters(score):
            return [
                "At each K that was tried, rows with no clusters at all would be divided about as well. "
                f"K={best.k} cuts one cloud into parts, unless there are more clusters than {tried[-1]}."
            ]
        doubts = []
        if ties := self.ties(score):
            values = [setting.median(score) for setting in (best, *ties)]
            texts = list(map(score_format(score, values), values))[: 1 + MOST_TIES]
            doubts.append(
                f"{listed([f'K={setting.k}' for setting in (best, *ties)], 2 + MOST_TIES)} nearly tie, at "
                f"{listed(texts)}{' or about that' if len(ties) > MOST_TIES else ''}. "
                "Compare their profiles, and take the one that is easier to act on."
            )
        if score in _FAVOR_LARGE_K:
            doubts.append(f"{title} tends to improve with K whatever the data, so it is a poor guide to K.")
        if score == "elbow":  # it has looked to both sides of each K, so the range's edges do not matter
            if best.median(score) < _CLEAR_ELBOW and (tightest := self.tightest):
                doubts.append(
                    f"No K that was tried has a clear elbow, of {_CLEAR_ELBOW} or more. "
                    f"The clusters are tightest at K={tightest.k}: try any K around it that was left out."
                )
        elif best.k == tried[-1]:
            doubts.append(f"K={best.k} is at the upper edge of the range: a larger K may score better.")
        elif best.k == tried[0]:
            beyond = "a smaller K may score better"
            if best.k <= 2:
                beyond = "the data may as well be one cluster, which these scores cannot judge"
            doubts.append(f"K={best.k} is at the lower edge of the range: {beyond}.")
        dissent = [
            f"{SCORES[other].title} prefers K={choice.k}"
            for other in SCORES
            if other not in _FAVOR_LARGE_K and (choice := self.best(other)) and choice.k != best.k
        ]
        return [*doubts, f"The scores disagree: {', '.join(dissent)}."] if dissent else doubts


class Ranking:
    """A sweep's jobs, of which at least one finished, ranked by `score` wherever they can be compared."""

    def __init__(self, jobs: list[JobResult], score: str) -> None:
        self.jobs = sorted(jobs, key=lambda job: (job.k, job.variant, job.seed))
        self.finished = [job for job in self.jobs if not job.error]
        self.scores = [name for name in SCORES if any(job.summary.get(name) is not None for job in self.finished)]
        # An earlier release's jobs have no elbow, and nor has a K that is large for its sample. Either may be the best.
        elbows = [job.summary.get("elbow") for job in self.finished if job.k > 1]
        self.lacks_elbows = score == "elbow" and None in elbows and max(filter(None, elbows), default=0) < _CLEAR_ELBOW
        self.score = score = "calinski_harabasz" if self.lacks_elbows else score

        bases = [job.summary["basis"] for job in self.finished]
        self.differences = [key for key in ChainMap(*bases) if any(one.get(key) != bases[0].get(key) for one in bases)]
        comparable = grouped(self.finished, lambda job: str(sorted(job.summary["basis"].items())))
        self.groups = [Group.of(jobs) for jobs in comparable.values()]
        self.settings = [setting for group in self.groups for setting in group.settings]
        self.has_seeds = any(len(setting.jobs) > 1 for setting in self.settings)
        self.verdict = "No single best K" if self.differences else self.groups[0].verdict(score)
        self.best = None if self.differences else self.groups[0].best(score)
        self.winners = [best for group in self.groups if (best := group.best(score))]
        self.ties = [tie for group in self.groups for tie in group.ties(score)]
        # The winners, each before the closest of its ties.
        self.featured = [
            one for group in self.groups for one in (group.best(score), *group.ties(score)[:MOST_TIES]) if one
        ]

    @property
    def notes(self) -> list[str]:
        remarks = [
            note
            for setting in self.featured
            for note in outlier_notes(setting.best_job(self.score).summary, f" at {setting.label}")
        ]
        if self.lacks_elbows:
            remarks.append("Some jobs have no elbow, as they are from an earlier release or their K is too large.")
        if not self.differences:
            return self.groups[0].doubts(self.score) + remarks
        return [
            f"The jobs differ in {' and '.join(self.differences)}, so they are ranked only among their like.",
            *(" ".join([f"{group.verdict(self.score)}.", *group.doubts(self.score)]) for group in self.groups),
            *remarks,
        ]


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def scoreboard(ranking: Ranking) -> Table:
    """Give each setting a row of medians and, if it has several seeds, a row of ranges below.

    A row begins with * for a chosen K, and with = for one that nearly ties.
    """
    options = list(ranking.finished[0].options)
    titles = [SCORES[score].title for score in ranking.scores]
    formats: dict[str, Formatter] = {
        score: score_format(score, [value for one in ranking.settings for value in (one.spread(score) or {}).values()])
        for score in ranking.scores
    }
    formats["seconds"] = "{:.2f}".format
    rows = []
    for setting in ranking.settings:
        medians, ranges = zip(*(_score_cells(setting, score, write) for score, write in formats.items()), strict=True)
        values = [str(setting.jobs[0].options[key]) for key in options]
        tie = "=" if setting in ranking.ties else ""
        rows.append(["*" if setting in ranking.winners else tie, str(setting.k), *values, *medians])
        if len(setting.jobs) > 1:
            rows.append(["", "", *("" for _ in options), *ranges])
    return Table(["", "K", *options, *titles, "Seconds"], rows, _caption(ranking))


def _score_cells(setting: Setting, score: str, write: Formatter) -> tuple[str, str]:
    spread = setting.spread(score)
    if spread is None:
        return "-", ""
    low, middle, high = map(write, spread.values())
    if score == "seconds":
        return middle, ""
    return middle, f"{low} to {high}" if low != high else "no spread"


def _caption(ranking: Ranking) -> str:
    sentences = ["Medians over seeds, with their ranges below."] if ranking.has_seeds else []
    summaries = [job.summary for job in ranking.finished]
    if sizes := sorted({one["silhouette_rows"] for one in summaries if one.get("silhouette") is not None}):
        sentences.append(f"Silhouette is measured on {' or '.join(counted(size, 'row') for size in sizes)}.")
    if "accuracy" in ranking.scores and all(summary["rows_held_out"] for summary in summaries):
        sentences.append("Accuracy and adjusted Rand are measured on the held-out rows.")
    return " ".join(sentences)

"""Whole fits on a simulated CUDA device: they mix no devices, agree with the CPU, and seldom wait."""

import math
import pickle
from collections import Counter
from functools import partial
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.core import routing, stream
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.init.seeding import two_level_seeds
from kmeans_lit.core.lloyd import Textbook
from kmeans_lit.data import loader
from kmeans_lit.data.batch_plan import BatchPlan
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import TiledAssigner
from kmeans_lit.kernels.base import Assigner, Routes
from kmeans_lit.kernels.cpu import NumbaAssigner
from kmeans_lit.parallel.distributed import World
from kmeans_lit.runs.labelling import label_and_score
from kmeans_lit.runs.results.label_files import label_files
from kmeans_lit.runs.results.outputs import Stage
from tests.gpu.simulated_cuda import CUDA, OnCuda, on_the_card, simulated_cuda
from tests.support import blobs, inertia, stock_trainer, topics

SORTED, CLASSES = blobs(2400, 4, 12)
ORDER = np.random.default_rng(0).permutation(len(SORTED))
ROWS, WEIGHTS = SORTED[ORDER].astype(np.float32), np.arange(2400.0) % 3
GAPS = np.where(np.arange(2400)[:, None] % 50 == np.arange(4), np.nan, ROWS)
FAR = np.concatenate([ROWS[:8], ROWS[:4] + 1000])
# With a sample of 40 rows or so there is no search.
FITS = {
    "one level": ({"k": 12, "sample_size": 40}, {}),
    "two levels": ({"k": 130, "sample_size": 700}, {}),
    "random": ({"k": 12, "sample_size": 40, "init": "random"}, {}),
    "given": ({"k": 12, "sample_size": 40, "init": FAR}, {}),
    "routed": ({"k": 520, "sample_size": 1200}, {}),
    "lloyd": ({"k": 12, "algorithm": "lloyd"}, {}),
    "lloyd with empty clusters": ({"k": 12, "algorithm": "lloyd", "init": FAR}, {}),
    "cosine and weights": ({"k": 12, "sample_size": 40, "distance": "cosine"}, {"weight": WEIGHTS}),
    "scaled, with gaps": ({"k": 12, "sample_size": 40}, {"data": GAPS, "scale": "standard", "missing": "mean"}),
    "float64": ({"k": 12, "sample_size": 40}, {"data": ROWS + 1e9 * (np.arange(2400)[:, None] % 2)}),
}
MOST_PER_PASS, MOST_TO_START, MOST_PER_RELOCATION = 30, 30, 4
STEP_WAIT, OUTLIER_WAIT = "core/step.py:summed", "core/minibatch.py:_give_outliers_centers"
RELOCATION_WAITS = "core/running_stats.py:on_host", "core/relocation.py", "core/minibatch.py"


class Waits(lightning.Callback):
    """Sorts the waits into those of the start, of each pass's first and last steps, and of the steps in between."""

    def __init__(self, card):
        self.card, self.start, self.ends, self.inside = card, [], [], []

    def take(self):
        taken, self.card.waits = self.card.waits, []
        return taken

    def on_train_start(self, trainer, module):
        self.start = self.take()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 0:
            self.ends.append([])
        if index == 0 or trainer.is_last_batch:
            self.ends[-1] += self.take()
        else:
            self.inside.append(self.take())


@pytest.fixture(autouse=True)
def _route_small_models(monkeypatch):
    monkeypatch.setattr(routing, "LEAST_ROUTED_K", 500)
    monkeypatch.setattr(routing, "LEAST_ROUTED_WORK", 0)
    monkeypatch.setattr(routing, "MOST_SCORED", 0.5)


@pytest.fixture(autouse=True)
def _as_strict_as_triton(monkeypatch):
    """Triton takes bare pointers, so a view or another dtype would give it wrong values and no error."""

    def checked(kernel, rows, weights=None, *args, **options):
        assert rows.is_contiguous() and kernel.centers.is_contiguous()
        assert torch.promote_types(rows.dtype, kernel.centers.dtype) == kernel.centers.dtype
        assert weights is None or (weights.dtype, weights.device) == (torch.float64, rows.device)
        return assign(kernel, rows, weights, *args, **options)

    assign = TiledAssigner.assign
    monkeypatch.setattr(TiledAssigner, "assign", checked)


def fit(model, data, card=None, **options):
    module, waits = KMeansModule(**{"kernel": "torch"} | model), Waits(card)
    if isinstance(data, dict):
        data = KMeansDataModule(**{"data": ROWS, "batch_size": 240} | data)
    placement = {} if card is None else on_the_card() | {"callbacks": [waits]}
    stock_trainer(**{"max_epochs": 4} | placement | options).fit(module, data)
    return module, waits


def test_the_simulation_notices_what_cuda_would():
    with simulated_cuda() as card:
        values, host = torch.arange(4.0, device=CUDA), torch.tensor([1, 0])
        places = host.pin_memory().to(CUDA, non_blocking=True)
        assert (values[places] * torch.tensor(2)).device == CUDA and not card.waits
        for waiting in (
            *(values.cpu, values.tolist, values.nonzero, values.unique, places.bincount, values[0].item),
            lambda: values[values > 1],
            lambda: values[host],
            lambda: values[[0, 1]],
            lambda: values.new_tensor([1]),
            lambda: host.to(CUDA, non_blocking=True),
        ):
            card.waits.clear()
            waiting()
            assert card.waits, waiting
        for mixed in (lambda: places + host, lambda: host[places], lambda: torch.cat([host, places])):
            with pytest.raises(RuntimeError, match="same device"):
                mixed()
        for refused in (values.prod, lambda: values.cumsum(0), lambda: values.index_add(0, places, values[:2])):
            with pytest.raises(AssertionError):
                refused()


@pytest.mark.parametrize("name", FITS)
def test_a_fit_agrees_with_the_cpu_and_waits_once_in_an_ordinary_step(name):
    expected = fit(*FITS[name])[0]
    with simulated_cuda() as card:
        module, waits = fit(*FITS[name], card)
    rows = expected.model.points(torch.from_numpy(FITS[name][1].get("data", ROWS)))
    found, wanted = (inertia(rows, each.model.state.centers) for each in (module, expected))
    assert found == pytest.approx(wanted, rel=0.01 if name == "routed" else 1e-4)
    assert (module.model.state.router is not None) == (name == "routed")
    assert (module.model.state.centers.dtype == torch.float64) == (name == "float64")
    assert len(waits.inside) >= 16 and all(step[0] == STEP_WAIT for step in waits.inside)
    if name != "routed":  # whose groups are made again now and then
        others = Counter(place for step in waits.inside for place in step[1:])
        assert all(place.startswith(RELOCATION_WAITS) for place in others), others
        assert max(map(len, waits.inside)) <= 1 + MOST_PER_RELOCATION
        assert others[OUTLIER_WAIT] <= len(waits.inside) / 4  # only where one cluster's error stands out
    assert max(map(len, waits.ends)) <= MOST_PER_PASS, waits.ends
    assert len(waits.start) <= MOST_TO_START, Counter(waits.start)


@pytest.mark.parametrize(("few", "many"), [(4, 100), (128, 480)])
def test_the_waits_of_a_start_do_not_grow_with_k_or_rows(few, many, monkeypatch):
    monkeypatch.setattr(loader, "KEPT_SHARE", 0)  # streamed
    counts = []
    for k, rows in ((few, ROWS[:720]), (many, ROWS)):
        with simulated_cuda() as card:
            counts.append(Counter(fit({"k": k, "sample_size": 2 * k}, {"data": rows}, card, max_epochs=1)[1].start))
    assert max(count.pop("core/routing.py:halve", 0) for count in counts) <= 1  # if a group has too many seeds
    assert counts[0] == counts[1]


def charged_as_triton(card):
    """Numba finds the values, since the interpreter would take minutes. Its calls are charged Triton's launches."""

    def run(launches, function, *arguments, **options):
        card.launches += [("a kernel's", [])] * launches
        with _disable_current_modes():
            found = function(*(getattr(part, "held", part) for part in arguments), **options)
        return type(found)(*map(OnCuda, found)) if isinstance(found, tuple) else found

    class StandIn(Assigner):
        def __init__(self, centers, routes=None, prices=None, subspace=None):
            self.centers, self.routes, self.search = centers, routes, 3 if routes is None else 5
            routes = routes and Routes(routes.anchors.held, routes.members.held, routes.probes)
            self.kernel = run(2, NumbaAssigner, centers, routes, prices)

        def assign(self, rows, weights=None, tally=True):
            return run(self.search + (4 if tally else 2), self.kernel.assign, rows, weights, tally)

        def step_totals(self, *arguments):
            return run(self.search + 3, self.kernel.step_totals, *arguments)

        ema_update = staticmethod(partial(run, 1, NumbaAssigner.ema_update))

    return StandIn


def unequal_topics(count, width, unevenness):
    rng = np.random.default_rng(0)
    homes = rng.choice(200, count, p=rng.dirichlet(np.ones(200) / unevenness))
    return torch.from_numpy(3 * rng.normal(size=(200, width))[homes] + rng.normal(size=(count, width))).float()


def one_topic_among_far_rows():
    rows = unequal_topics(60_000, 16, 1e6)
    rows[:127] = 3000 * torch.randn(127, 16, generator=torch.Generator().manual_seed(0))  # each takes a coarse center
    return rows


SEEDED = {
    "unequal topics": lambda: unequal_topics(60_000, 32, 10),
    "one topic": one_topic_among_far_rows,
    "few rows to spare": lambda: unequal_topics(17_000, 16, 10),
}


@pytest.mark.parametrize(("name", "most_trials"), [*zip(SEEDED, [math.inf, 2, math.inf], strict=True)])
def test_seeding_16384_centers_takes_at_most_5000_launches(name, most_trials):
    rows, rng = SEEDED[name](), np.random.default_rng(0)
    with simulated_cuda() as card:
        weights = torch.ones(len(rows), dtype=torch.float64, device=CUDA)
        centers = two_level_seeds(
            rows.to(CUDA), weights, 16_384, charged_as_triton(card), False, rng, most_trials
        ).cpu()
    assert len(centers) == 16_384 and len(centers.unique(dim=0)) > 16_370 and 1000 < len(card.launches) <= 5000


@pytest.mark.parametrize(("distance", "most"), [("euclidean", 35), ("cosine", 40)])
def test_the_mean_launches_of_a_step_over_a_whole_default_fit(distance, most, monkeypatch):
    """With 61 rows to a cluster, its plan is that of a million rows at K=16,384."""

    def counted(*arguments):
        card.launches.clear()
        found = learn(*arguments)
        counts.append(len(card.launches))
        return found

    learn, counts, data = Fitter.learn, [], {"data": unequal_topics(61 * 1024, 8, 1), "batch_size": None}
    monkeypatch.setattr(Fitter, "learn", counted)
    with simulated_cuda() as card:
        kernel = charged_as_triton(card)
        monkeypatch.setattr("kmeans_lit.core.fitter.kernel_for", lambda *_: kernel)
        state = fit({"k": 1024, "distance": distance}, data, card, max_epochs=100)[0].model.state
    assert state.stopped and state.router is not None and len(counts) >= 96 and np.mean(counts) <= most


def test_a_search_reads_one_figure_per_pass_over_its_sample(monkeypatch):
    model, data, passes, assign = {"k": 6, "sample_size": 400}, {}, [], TiledAssigner.assign
    expected = fit(model, data, max_steps=1)[0]
    monkeypatch.setattr(TiledAssigner, "assign", lambda *args, **kw: passes.append(1) or assign(*args, **kw))
    with simulated_cuda() as card:
        module, waits = fit(model, data, card, max_steps=1)
    assert module.model.state.method.schedule.searched and torch.allclose(module.centers, expected.centers, atol=1e-4)
    counts = Counter(waits.start)
    assert counts.pop("core/init/local_search.py:descend") < len(passes)
    assert counts.pop("core/relocation.py:expendable") <= 8 and counts.total() <= MOST_TO_START


@pytest.mark.parametrize("drifts", [False, True])
def test_a_users_stream_is_measured_once_per_step_or_twice_per_round_of_relocation(drifts):
    batches = torch.from_numpy(SORTED if drifts else ROWS).split(200)
    batches, model = [{"rows": rows, "weights": torch.ones(200)} for rows in batches], {"k": 12, "sample_size": 600}
    expected = fit(model, iter(batches), max_epochs=1)[0]
    with simulated_cuda() as card:
        module, waits = fit(model, iter(batches), card, max_epochs=1)
    assert inertia(ROWS, module.centers) == pytest.approx(inertia(ROWS, expected.centers), rel=1e-4)
    held, _, *steps = map(Counter, waits.inside)
    assert not held
    if drifts:  # a round measures twice
        assert max(step[STEP_WAIT] for step in steps) <= 1 + 2 * stream.ROUNDS
    else:
        assert all(step[STEP_WAIT] == 1 and step.total() <= 5 + MOST_PER_RELOCATION for step in steps)


def test_a_request_is_granted_once_and_in_the_next_step():
    granted = []

    class Asking(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            granted.extend([index] * len(module.fitter.requests.granted))
            if index == 1:
                module.fitter.requests.pending.add("save")

    with simulated_cuda() as card:
        fit(*FITS["one level"], card, max_epochs=1, callbacks=[Asking()])
    assert granted == [2]


@pytest.mark.parametrize("steps", [5, 10])
def test_nan_is_refused_even_in_the_last_steps_before_a_limit(steps):
    batches = list(torch.from_numpy(ROWS).clone().split(200))
    batches[4][7, 1] = torch.nan
    with simulated_cuda() as card, pytest.raises(UserError, match="Batch 4 holds NaN"):
        fit({"k": 12, "sample_size": 40, "init": FAR}, iter(batches), card, max_steps=steps)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_labelling_repairs_and_scores_as_on_the_cpu_with_a_fixed_count_of_waits_per_batch(
    distance, tmp_path, monkeypatch
):
    def label(device, size):
        module = KMeansModule(12, "lloyd", np.concatenate([ROWS[:9], ROWS[:3]]), distance, kernel="torch")
        module.fills_empty_clusters = False
        data = KMeansDataModule(ROWS, batch_size=240, label=CLASSES[ORDER], weight=WEIGHTS, holdout=0.2)
        stock_trainer(max_steps=1, limit_val_batches=0).fit(module, data)
        assert type(module.model.state.method) is Textbook and len(module(ROWS).unique()) < 12
        monkeypatch.setattr(BatchPlan, "in_order", lambda rows, *_: BatchPlan(rows, size))
        model = module.model.to(device)
        stage = Stage(tmp_path, model, data.dataset().as_fitted(model), World(), False)
        results = SimpleNamespace(observers=lambda stage: [label_files(stage)])
        label_and_score(module.fitter, stage, results)
        card.waits.clear()
        return label_and_score(module.fitter, stage, results), np.load(tmp_path / "labels.npy")

    with simulated_cuda() as card:
        expected, labels = label(torch.device("cpu"), 400)
        counts = []
        for size in (1200, 400):
            summary, found = label(CUDA, size)
            counts.append(Counter(card.waits))
    assert all(summary["sizes"]) and (found == labels).all()
    assert summary == {
        name: pytest.approx(value) if type(value) is float else value for name, value in expected.items()
    }
    per_batch = (counts[1] - counts[0]).total() / 4
    assert 0 < per_batch <= (9 if distance == "euclidean" else 11), counts[1] - counts[0]


@pytest.mark.parametrize(
    "model",
    [{}, {"k": 520, "sample_size": 1200}, {"max_size": 200, "sample_size": 120}, {"levels": 2}, {"parts": 2}],
    ids=["plain", "routed", "bounds", "levels", "parts"],
)
def test_processes_reduce_on_the_device_and_pickle_on_the_host(model, tmp_path, monkeypatch):
    """NCCL refuses a tensor of the host's, and a pickled one of the device's would land on the sender's GPU."""

    def run(device, card=None):
        data = KMeansDataModule(ROWS, batch_size=800, weight=WEIGHTS, holdout=0.2)
        module = fit({"k": 12, "sample_size": 40} | model, data, card, max_epochs=2, limit_val_batches=0)[0]
        fitted = module.model.to(device)
        stage = Stage(tmp_path, fitted, data.dataset().as_fitted(fitted), World(), False)
        return label_and_score(module.fitter, stage, SimpleNamespace(observers=lambda stage: [label_files(stage)]))

    def all_reduce(world, *tensors, op="SUM"):
        assert all(tensor.is_cuda for tensor in tensors)
        return list(tensors)

    monkeypatch.setattr("kmeans_lit.variants.bounds.start.FREE_ROWS", 0)
    expected = run(torch.device("cpu"))
    monkeypatch.setattr(World, "all_reduce", all_reduce)
    monkeypatch.setattr(World, "broadcast", lambda world, mine: pickle.loads(pickle.dumps(mine)))
    for name in ("gather", "all_gather"):
        monkeypatch.setattr(World, name, lambda world, mine: [world.broadcast(mine)])
    with simulated_cuda() as card:
        assert run(CUDA, card)["inertia"] == pytest.approx(expected["inertia"], rel=0.02)


def test_lightnings_validation_and_prediction_agree_with_the_cpu():
    def run(**placement):
        module, data = KMeansModule(12, sample_size=40, kernel="torch"), KMeansDataModule(ROWS, holdout=0.2)
        trainer = stock_trainer(max_epochs=2, **placement)
        trainer.fit(module, data)
        return trainer.test(module, data, verbose=False)[0], torch.cat(trainer.predict(module, data))

    expected, labels = run()
    with simulated_cuda():
        scores, found = run(**on_the_card())
    assert scores == pytest.approx(expected, rel=1e-5) and torch.equal(found, labels)


@pytest.mark.parametrize("k", [6, 17])
def test_a_whole_input_is_read_once_to_be_searched_or_polished_on_the_host(k):
    model, data = {"k": k}, {"data": ROWS[:200]}
    expected = fit(model, data, max_steps=1)[0]
    with simulated_cuda() as card:
        module, waits = fit(model, data, card, max_steps=1)
    assert torch.allclose(module.centers, expected.centers, atol=1e-4)
    assert sum(place.startswith("core/init/small_search.py") for place in waits.start) == 1


@pytest.mark.parametrize("model", [{"sample_size": 40}, {"distance": "cosine"}, {"algorithm": "lloyd"}], ids=str)
def test_sparse_rows_stay_on_the_host_and_give_the_same_clusters(model):
    rows = topics()[0]
    rows.resize(600, 20_000)
    expected = fit({"k": 5} | model, {"data": rows})[0]
    with simulated_cuda() as card:
        module = fit({"k": 5} | model, {"data": rows}, card)[0]
        np.testing.assert_array_equal(module.to(CUDA)(rows).cpu(), expected(rows))

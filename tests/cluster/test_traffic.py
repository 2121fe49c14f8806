"""What the processes of a user's own Trainer send each other."""

import json
from pathlib import Path

import pytest

from tests.processes import finish

STOCK = """
import json, signal, sys
import lightning, numpy, torch
from kmeans_lit import KMeansDataModule, KMeansModule
from tests.support import stock_trainer

rows, module = numpy.load("rows.npy"), KMeansModule(10, "lloyd")
data, options = KMeansDataModule(rows, batch_size=200), {"devices": int(sys.argv[1][-1]), "strategy": "ddp"}

def traffic(profile):
    '''List the collectives that reached Gloo, whoever asked for them, with the cells that went in.'''
    calls = [event for event in profile.events() if event.name.startswith("gloo:")]
    return [(event.name, sum(map(lambda shape: int(numpy.prod(shape)), event.input_shapes))) for event in calls]
"""

STEPS = """
profile = torch.profiler.profile(record_shapes=True)

class Count(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        {2: profile.start, 7: profile.stop}.get(trainer.global_step, int)()

from kmeans_lit.lightning.trainer import make_timer
trainer = stock_trainer(**options, max_steps=8, callbacks=[Count(), make_timer(1000)])
trainer.fit(module, data)
json.dump(traffic(profile), open(f"{trainer.global_rank}.json", "w"))
"""

SCORES = """
import torch.distributed as dist
from kmeans_lit.core.evaluate.labelling import evaluate
from kmeans_lit.core.evaluate.metrics import CalinskiHarabasz, DaviesBouldin, Inertia
from kmeans_lit.core.evaluate.labelling import Representatives
from kmeans_lit.parallel.distributed import World

trainer = stock_trainer(**options, max_steps=1)
trainer.fit(module, data)
world, centers = World.of(trainer), module.model.state.centers
scores = [kind(world, centers) for kind in (CalinskiHarabasz, DaviesBouldin, Representatives)]
scores.append(Inertia(world, centers, 1.0))
evaluate(module.model, data.predict_dataloader(), scores)

held = []
for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "gather", "broadcast", "reduce"):
    def counted(*arguments, collective=getattr(dist, name), **options):
        held.extend(part.nbytes for part in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(part))
        return collective(*arguments, **options)
    for place in (dist, dist.distributed_c10d):
        setattr(place, name, counted)
for score in scores:
    score.compute()
json.dump(sum(held), open(f"{world.size}-{world.rank}.json", "w"))
"""

SIGTERM = """
class Signal(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (1, int(sys.argv[2])):
            signal.raise_signal(signal.SIGTERM)

trainer = stock_trainer(**options, max_steps=8, callbacks=[Signal()])
try:
    trainer.fit(module, data)
except SystemExit as stop:
    json.dump([type(stop).__name__, trainer.global_step], open(f"{trainer.global_rank}.json", "w"))
"""


@pytest.fixture
def run(start):
    def run(script, devices, *arguments):
        Path("user.py").write_text(STOCK + script)
        finish(start("user.py", f"trainer.devices={devices}", *arguments))
        return {file.stem: json.loads(file.read_text()) for file in Path().glob("*.json")}

    return run


def test_a_step_is_one_collective(run):
    calls = run(STEPS, 2)
    assert [[name for name, cells in calls[rank]] for rank in "01"] == [["gloo:all_reduce"] * 5] * 2


def test_the_bytes_of_scores_do_not_grow_with_the_processes(run):
    run(SCORES, 2)
    held = run(SCORES, 4)
    assert len(held) == 6 and len(set(held.values())) == 1
    assert 8 * 10 * 4 < held["4-3"] < 3 * 8 * 10 * (4 + 3)  # a few times the K x D sums


@pytest.mark.parametrize("step", [3, 7])
def test_sigterm_in_one_process_ends_a_stock_trainer_at_one_step(run, step):
    assert run(SIGTERM, 2, step) == {rank: ["SIGTERMException", step + 1] for rank in "01"}

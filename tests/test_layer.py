"""`VectorQuantizer`, as a layer of a user's own network."""

import copy
import io
import re

import lightning
import numpy as np
import pytest
import safetensors.torch
import sklearn.cluster
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansModule, Quantizer, VectorQuantizer
from kmeans_lit.errors import UserError
from tests.processes import finish
from tests.support import ROOT, blobs, greedy_codes, inertia, stock_trainer, train

ROWS = torch.from_numpy(np.random.default_rng(0).permutation(blobs(6000, 8, 24)[0])).float()
KINDS = [{}, {"levels": 3}, {"parts": 2}, {"distance": "cosine"}, {"levels": 2, "distance": "cosine", "balance": True}]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


def batches(steps, size=200, rows=ROWS):
    return rows[np.random.default_rng(1).integers(len(rows), size=(steps, size))]


def trained(k=24, steps=30, size=200, rows=ROWS, **options):
    layer = VectorQuantizer(k, rows.shape[1], **options)
    for batch in batches(steps, size, rows):
        layer(batch)
    return layer


def same_state(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def error(layer, rows=ROWS):
    return float((copy.deepcopy(layer).eval()(rows)[0] - rows).square().sum())


@every_kind
@pytest.mark.parametrize("training", [True, False])
def test_it_gives_the_nearest_entries_and_learns_only_in_training(kind, training):
    layer = trained(**kind).train(training)
    before, x = copy.deepcopy(layer), ROWS[:600].view(6, 100, 8)
    quantized, codes, loss = layer(x)
    points = x / x.norm(dim=-1, keepdim=True) if "distance" in kind else x
    expected, _ = greedy_codes(
        points.view(600, 8).numpy(), before.codebooks.numpy(), "parts" if "parts" in kind else "levels"
    )
    assert codes.shape == (6, 100, *[kind[name] for name in ("levels", "parts") if name in kind])
    np.testing.assert_array_equal(codes.view(600, -1), expected)
    assert torch.equal(quantized, before.decode(codes)) and same_state(layer, before) != training
    torch.testing.assert_close(loss, 0.25 * (points - quantized).square().mean())


@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
def test_gradients_pass_straight_through_and_commit(kind):
    x, slopes = ROWS[:50].clone().requires_grad_(), torch.randn(50, 8)
    quantized, _, loss = (layer := trained(**kind, commitment=2))(x)
    layer(ROWS[50:100])  # which changes the codebooks before the backward pass
    ((quantized * slopes).sum() + loss).backward()
    torch.testing.assert_close(x.grad, slopes + 2 * 2 * (x - quantized) / x.numel())
    assert not list(layer.parameters())


@pytest.mark.parametrize(("k", "size", "steps"), [(24, 1000, 20), (24, 5, 600), (300, 150, 100)])
def test_it_comes_near_a_fit_from_batches_of_any_size(k, size, steps):
    best = sklearn.cluster.KMeans(k, n_init=2, random_state=0).fit(ROWS.numpy()).inertia_
    assert inertia(ROWS, trained(k, steps, size).codebooks[0]) < 1.2 * best


@pytest.mark.parametrize("size", [8, 200])
def test_every_level_lowers_the_error(size):
    layer = trained(32, 2000 // size + 40, size, levels=4)
    codes, errors = greedy_codes(ROWS.numpy(), layer.codebooks.numpy(), "levels")
    assert (np.divide(errors[1:], errors[:-1]) < 0.7).all() and all(len(set(level)) == 32 for level in codes.T)


def test_later_levels_keep_their_codes_in_use_when_a_batch_is_smaller_than_k():
    rows = torch.randn(30_000, 32, generator=torch.Generator().manual_seed(0))
    shares = trained(512, 200, 128, rows, levels=2).eval()(rows)[1][:, 1].bincount(minlength=512) / len(rows)
    assert 512 * shares.min() > 0.1 and 512 * shares.square().sum() < 1.2  # both are 1 for even use


@pytest.mark.parametrize("size", [32, 500])
def test_balance_evens_the_use_of_the_codes(size):
    rows = torch.randn(20_000, 4) * torch.randn(20_000, 1).mul(0.7).exp()
    plain, even = (trained(64, 200, size, rows, balance=balance).eval()(rows)[1] for balance in (False, True))
    plain, even = (64 * (codes.bincount() / len(rows)).square().sum() for codes in (plain, even))
    assert even < 1.3 and plain > 1.7


@pytest.mark.parametrize("change", ["grows", "turns", "jumps", "shrinks", "begins_constant"])
def test_it_follows_an_encoder_that_keeps_changing(change):
    def encode(rows, time):
        turned = rows * np.cos(3 * time) + rows.roll(1, 1) * np.sin(3 * time)
        moved = {"grows": rows * 20**time, "turns": turned, "jumps": rows + 300 * (time > 0.7)}
        return (moved | {"shrinks": rows / 20**time, "begins_constant": rows * (time > 0.2)})[change]

    layer = VectorQuantizer(64, 8)
    for step, batch in enumerate(batches(400)):
        layer(encode(batch, step / 400))
    rows = encode(ROWS, 1)
    assert error(layer, rows) < 1.3 * sklearn.cluster.KMeans(64, random_state=0).fit(rows.numpy()).inertia_
    assert len(layer.eval()(rows)[1].unique()) == 64


@pytest.mark.parametrize("wild", [0, 7])
def test_an_outlier_in_every_batch_does_not_keep_codes_dead(wild):
    layer = VectorQuantizer(64, 8, parts=2)
    for step in range(300):
        batch = torch.randn(512, 8) if step < 20 else 1.5 + torch.randn(512, 8) / 5
        batch[0, wild] = 100 * torch.randn(())
        layer(batch)
    codes = layer.eval()(1.5 + torch.randn(5000, 8) / 5)[1]
    assert len(codes[:, int(not wild)].unique()) == 64 and len(codes[:, int(bool(wild))].unique()) >= 48


@every_kind
@pytest.mark.parametrize("steps", [0, 1, 30], ids=["fresh", "seeding", "learning"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_batch_with_nan_or_no_rows_leaves_it_as_it_was(kind, steps, bad):
    before = copy.deepcopy(layer := trained(steps=steps, size=16, **kind))
    x = ROWS[:100].clone()
    x[3, -1] = bad
    quantized, codes, loss = layer(x)
    assert loss.isnan() or loss.isinf()
    assert (codes[3] == -1).all() and (codes[4:] >= 0).all() and quantized[3].isnan().any()
    quantized, codes, loss = layer(torch.zeros(0, 5, 8, requires_grad=True))
    assert quantized.shape == (0, 5, 8) and codes.shape[:2] == (0, 5) and loss == 0 and loss.requires_grad
    assert same_state(layer, before)


@every_kind
def test_padding_counts_for_nothing(kind):
    padded, plain = VectorQuantizer(24, 8, **kind), VectorQuantizer(24, 8, **kind)
    for batch in batches(12, 60).view(12, 3, 20, 8):
        mask = torch.arange(20) < torch.tensor([[20], [0], [7]])
        x = batch.where(mask[..., None], torch.nan).requires_grad_()
        (quantized, codes, loss), expected = padded(x, mask=mask), plain(batch[mask])
        torch.testing.assert_close((quantized[mask], codes[mask], loss), expected)
    (quantized.sum() + loss).backward()
    assert same_state(padded, plain) and (codes[~mask] == -1).all()
    assert not (quantized[~mask].any() or x.grad[~mask].any() or padded.decode(codes)[~mask].any())


@every_kind
@pytest.mark.parametrize("saved_at", [0, 1, 25], ids=["fresh", "seeding", "learning"])
def test_the_state_dict_is_all_of_it(kind, saved_at):
    layer, resumed = trained(steps=saved_at, size=16, **kind), VectorQuantizer(24, 8, **kind)
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    torch.save(layer, file := io.BytesIO())
    others = [resumed, copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for batch in batches(30, 40):
        for each in [layer, *others]:
            each(batch)
    assert all(same_state(layer, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_learns_on_from_a_state_dict_that_was_cast(dtype):
    layer, loaded = trained(), VectorQuantizer(24, 8)
    stored = layer.state_dict().items()
    loaded.load_state_dict({name: value.to(dtype) if value.is_floating_point() else value for name, value in stored})
    for batch in batches(10):
        loaded(batch)
    assert loaded.codebooks.dtype == torch.float32 and error(loaded) < 1.1 * error(layer)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_right_when_frozen_and_refused_in_training(reentrant):
    layer, x = trained().eval(), ROWS[:200].clone().requires_grad_()

    def block(x):
        return layer(x)[0].square().sum()

    checkpoint(block, x, use_reentrant=reentrant).backward()
    torch.testing.assert_close(x.grad, 2 * layer(x)[0])
    layer.train()
    with pytest.raises(UserError, match="activation checkpointing"):
        checkpoint(block, x, use_reentrant=reentrant).backward()


def test_under_cosine_the_length_of_a_vector_does_not_matter():
    layer = trained(distance="cosine", levels=2).eval()
    torch.testing.assert_close(layer(ROWS * 2.0**80), layer(ROWS))


class Tokenizer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.quantizer, self.decoder = nn.Linear(8, 4), VectorQuantizer(48, 4, levels=2), nn.Linear(4, 8)

    def training_step(self, batch):
        quantized, _, loss = self.quantizer(self.encoder(batch))
        return (self.decoder(quantized) - batch).square().mean() + loss

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_users_lightning_run_resumes_with_the_same_bits(tmp_path, precision):
    loaders = DataLoader(ROWS[:640], 32), DataLoader(ROWS[-64:], 32)
    stock_trainer(max_epochs=3, precision=precision).fit(whole := Tokenizer(), *loaders)
    (trainer := stock_trainer(max_epochs=1, precision=precision)).fit(first := Tokenizer(), *loaders)
    trainer.save_checkpoint(path := tmp_path / "theirs.ckpt")
    stock_trainer(max_epochs=3, precision=precision).fit(resumed := Tokenizer(), *loaders, ckpt_path=path)
    assert same_state(resumed, whole) and not same_state(first.quantizer, whole.quantizer)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_casts_leave_the_codebook_in_float32(dtype):
    plain, cast = VectorQuantizer(24, 8, levels=2), VectorQuantizer(24, 8, levels=2).to(dtype)
    for batch in (100 * batches(10)).to(dtype):  # whose squares float16 cannot hold
        with torch.autocast("cpu", dtype):
            quantized, codes, loss = cast(batch)
        expected = plain(batch.float())
        assert quantized.equal(expected[0].to(dtype)) and codes.equal(expected[1]) and loss.equal(expected[2])
    assert same_state(plain, cast) and {buffer.device.type for buffer in cast.to("meta").buffers()} == {"meta"}


@pytest.mark.parametrize("kind", KINDS[1:4], ids=str)
def test_it_is_one_graph_when_frozen(kind):
    layer, x, mask = trained(**kind).eval(), ROWS[:300].view(3, 100, 8).clone().requires_grad_(), ROWS[:300, 0] > -5
    found, expected = (
        each(x, mask.view(3, 100)) for each in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out[0].square().sum() + out[2], x) for out in (found, expected)))


def test_it_learns_inside_a_compiled_network():
    compiled = torch.compile(layer := VectorQuantizer(24, 8), backend="aot_eager")
    for batch in batches(30):
        compiled(batch)
    assert same_state(layer, trained())


DDP = """
import sys, torch, torch.distributed as dist
from torch import nn
from kmeans_lit import VectorQuantizer

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
histories = []
for kind, broadcasts in ({"levels": 2}, True), ({"parts": 2, "balance": True}, False), ({"distance": "cosine"}, False):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 8), VectorQuantizer(24, 8, **kind))
    shared = nn.parallel.DistributedDataParallel(network, broadcast_buffers=broadcasts)
    optimizer, history = torch.optim.SGD(network.parameters(), 1e-6), []
    for parts in torch.load("batches.pt"):
        sum(loss + quantized.sum() / 1000 for quantized, _, loss in map(shared, parts[rank])).backward()
        if network[0].weight.grad.isfinite().all():
            optimizer.step()
        optimizer.zero_grad()
        history.append({name: value.clone() for name, value in network.state_dict().items()})
    if rank == 0:  # alone
        network.eval()(torch.ones(3, 8))
    histories.append(history)
torch.save(histories, f"{rank}.pt")
dist.destroy_process_group()
"""


def test_two_processes_hold_the_same_codebook_after_every_step(start, tmp_path, monkeypatch):
    """Each has half of the clusters, and a step is two forward passes."""
    monkeypatch.chdir(tmp_path)
    sides = ROWS[ROWS[:, 0] < 0], ROWS[ROWS[:, 0] >= 0]
    sizes = [(0, 0), (0, 3), (5, 0), (4, 4), *[(200, 150), (0, 100), (1, 60), (3000, 0), (0, 0), (150, 200)] * 4]
    steps = [
        [side[torch.randint(len(side), (2, size))] for side, size in zip(sides, both, strict=True)] for both in sizes
    ]
    steps[3][1][:, 0, 0] = steps[9][0][:, 0, 7] = torch.nan
    steps[10][1][0, 0] = 300  # an outlier that only one of them sees
    torch.save(steps, "batches.pt")
    for process in [start("-c", DDP, rank, (tmp_path / "meeting").as_uri()) for rank in range(2)]:
        finish(process)
    first, second = torch.load("0.pt"), torch.load("1.pt")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for history in first:
        torch.testing.assert_close((history[3], history[9]), (history[2], history[8]), rtol=0, atol=0)
    (network := nn.Sequential(nn.Linear(8, 8), VectorQuantizer(24, 8, levels=2))).load_state_dict(first[0][-1])
    rows = network[0](ROWS).detach()
    assert error(network[1], rows) < 1.2 * error(trained(rows=rows, levels=2), rows)


@pytest.mark.parametrize(
    ("data", "model"),
    [
        ({}, {"levels": 2}),
        ({"scale": "standard"}, {}),
        ({"scale": "standard"}, {"levels": 3}),
        ({"scale": "standard"}, {"parts": 2}),
        ({"scale": "standard"}, {"distance": "cosine"}),
        ({"scale": "standard"}, {"distance": "cosine", "levels": 2}),
    ],
    ids=str,
)
def test_from_a_checkpoint_it_gives_the_runs_codes(tmp_path, data, model):
    rows = blobs(600, 4, 9)[0] * [1, 1e3, 0, 1] + [0, 0, 3, 1e9]
    train(run := tmp_path / "run", data | {"path": rows}, model, k=9)
    layer, kind = VectorQuantizer.from_fitted(run / "model.ckpt"), model.keys() & {"levels", "parts"}
    (fresh := VectorQuantizer(9, 4, **model).eval()).load_state_dict(layer.state_dict())
    quantized, codes, _ = fresh(torch.from_numpy(rows))
    np.testing.assert_array_equal(codes, np.load(run / ("codes.npy" if kind else "labels.npy")))
    if len(model) < 2:
        expected = KMeansModule.load_from_checkpoint(run / "model.ckpt").export().decode(codes)
        np.testing.assert_allclose(quantized.numpy() - rows.mean(0), expected.numpy() - rows.mean(0), atol=1e-3)
    assert same_state(layer, fresh) and not layer.training


@pytest.mark.parametrize(
    "estimator", [KMeans(24), KMeans(24, distance="cosine"), Quantizer(24), Quantizer(24, levels=2)], ids=repr
)
def test_from_an_estimator_it_gives_its_codes_and_goes_on_from_them(estimator):
    rows = torch.cat([ROWS, torch.zeros(1, 8)])
    layer = VectorQuantizer.from_fitted(estimator.fit(rows.numpy()))
    expected = (estimator.predict if isinstance(estimator, KMeans) else estimator.transform)(rows.numpy())
    np.testing.assert_array_equal(layer(rows)[1], expected)
    assert layer.decode(expected).equal(layer(rows)[0])
    assert same_state(layer, VectorQuantizer.from_fitted(estimator.module_))
    before = copy.deepcopy(layer.train())
    for batch in batches(40, 8):
        layer(batch)
    assert not same_state(layer, before) and error(layer) < 1.3 * error(before)
    first_codes = layer.eval()(rows)[1].view(len(rows), -1)[:, 0].numpy()
    assert np.mean(first_codes == expected.reshape(len(rows), -1)[:, 0]) > 0.9


def test_mistakes_are_named():
    for options, message in [
        ({"k": 0}, "k must be a whole number"),
        ({"width": 2.5}, "width must be a whole number"),
        ({"parts": 3}, "equal slices"),
        ({"parts": 2, "levels": 2}, "not both"),
        ({"distance": "l1"}, "one of euclidean, cosine"),
        ({"commitment": -1}, "commitment must be"),
        ({"k": 10**9}, "over the limit"),
    ]:
        with pytest.raises(UserError, match=message):
            VectorQuantizer(**{"k": 4, "width": 8} | options)
    layer = VectorQuantizer(4, 8)
    for arguments in [ROWS.T], [ROWS.long()], [ROWS, torch.ones(6000, 8)]:
        with pytest.raises(UserError, match="shape"):
            layer(*arguments)
    with pytest.raises(UserError, match="from_fitted takes"):
        VectorQuantizer.from_fitted(ROWS)


def test_a_printed_network_shows_its_shape():
    assert "VectorQuantizer(4, 8, levels=2, distance='euclidean'" in repr(VectorQuantizer(4, 8, levels=2))


def test_the_manuals_example_prints_what_it_shows(capsys):
    program, shown = re.findall(r"```\w*\n(.*?)```", (ROOT / "docs/vector-quantizer.md").read_text(), re.DOTALL)[:2]
    exec(program, {})
    printed, expected = (list(map(float, re.findall(r"[\d.]+", text))) for text in (capsys.readouterr().out, shown))
    assert printed == pytest.approx(expected, rel=0.1)

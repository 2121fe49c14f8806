"""Rows from the user's network, and a fitted model inside it."""

import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule, Quantizer
from kmeans_lit.errors import UserError
from tests.processes import finish
from tests.support import blobs, brute_force, inertia, stock_trainer, train

ON_TWO_PROCESSES = """
import torch
from tests.support import stock_trainer
from tests.test_features import clips, network
from kmeans_lit import KMeansModule

net = network().eval()
module = KMeansModule(k=12, sample_size=2000, encoder=lambda batch: net(batch["audio"]).flatten(0, 1))
trainer = stock_trainer(devices=2, strategy="ddp")
trainer.fit(module, torch.utils.data.DataLoader([{"audio": clip} for clip in clips()], 16, shuffle=True))
torch.save(module.centers, f"centers-{trainer.global_rank}.pt")
"""
WITHOUT_THE_PACKAGE = """
import pathlib, sys
sys.modules["kmeans_lit"] = None
import numpy as np, torch

for file in pathlib.Path().glob("*.pt2"):
    rows = torch.from_numpy(np.load(file.with_suffix(".in.npy")))
    np.save(file.with_suffix(".out.npy"), torch.export.load(file).module()(rows).numpy())
"""


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(25), nn.Dropout(), nn.Tanh()).requires_grad_(False)


def clips():
    """B x T x 3."""
    return torch.from_numpy(np.random.default_rng(0).permutation(blobs(8000, k=12)[0] / 5)).float().view(-1, 25, 3)


def test_frames_on_two_processes_cluster_like_the_saved_features(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(ON_TWO_PROCESSES)
    finish(start("script.py"))
    features, centers = network().eval()(clips()).flatten(0, 1).numpy(), torch.load("centers-0.pt")
    assert centers.equal(torch.load("centers-1.pt"))
    assert inertia(features, centers) == pytest.approx(KMeans(12, random_state=0).fit(features).inertia_, rel=0.01)


def test_a_network_is_only_read_and_stays_out_of_the_checkpoint(tmp_path):
    net, loader, trainer = network().requires_grad_(), DataLoader(clips(), 64), stock_trainer(precision="bf16-mixed")
    before, seen = {name: value.clone() for name, value in net.state_dict().items()}, set()
    net.register_forward_hook(lambda net, given, made: seen.add((net.training, made.requires_grad, made.dtype)))
    trainer.fit(module := KMeansModule(12, encoder=net), loader)
    assert seen == {(False, False, torch.bfloat16)} and net.training
    assert all(value.equal(before[name]) for name, value in net.state_dict().items())
    trainer.save_checkpoint(saved := tmp_path / "model.ckpt")
    assert set(torch.load(saved)["state_dict"]) == {"anchor", "_extra_state"}
    labels = torch.cat(stock_trainer().predict(KMeansModule.load_from_checkpoint(saved, encoder=net), loader))
    features = net.eval()(clips()).detach().flatten(0, 1)
    np.testing.assert_array_equal(labels, brute_force(features, module.centers)[0])
    np.testing.assert_array_equal(labels, KMeansModule.load_from_checkpoint(saved)(features))


@pytest.mark.parametrize("form", ["array", "tuple", "masked"])
def test_frames_may_come_in_any_wrapping(form):
    def encoder(batch):
        padded, mask = torch.cat([batch, batch + 100], 1), torch.arange(50).expand(len(batch), 50) < 25
        return {"array": batch.numpy(), "tuple": (batch, None), "masked": {"rows": padded, "weights": mask}}[form]

    stock_trainer().fit(module := KMeansModule(1, encoder=encoder), DataLoader(clips(), 64))
    np.testing.assert_allclose(module.centers[0], clips().mean((0, 1)), atol=1e-5)


def test_a_loaded_state_keeps_its_precision():
    tight, loose = (torch.from_numpy(blobs(600, 3, 3, spread)[0]) for spread in (1e-7, 1))
    exact, plain = KMeans(9, random_state=0).fit(tight).export(), KMeans(9, random_state=0).fit(loose.float()).export()
    plain.load_state_dict(exact.state_dict())
    assert plain(tight).equal(exact(tight)) and plain(tight[7]) == exact(tight)[7] and len(plain(tight).unique()) == 9
    with pytest.raises(UserError, match="has 3 columns"):
        plain(tight[:, :1])


def test_features_that_could_be_read_two_ways_are_refused():
    with pytest.raises(UserError, match=r"not torch.Size\(\[4, 25, 3, 1"):
        stock_trainer().fit(KMeansModule(encoder=lambda batch: batch[..., None]), DataLoader(clips(), 4))
    with pytest.raises(UserError, match="your own loader"):
        stock_trainer().fit(KMeansModule(encoder=torch.tanh), KMeansDataModule(blobs()[0]))


def test_an_exported_model_lives_in_a_users_module(tmp_path):
    class Tokenizer(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            stock_trainer().fit(fitted := KMeansModule(4, levels=2, seed=seed), DataLoader(clips()[seed], 25))
            self.codebooks, self.head = fitted.export(), nn.Linear(3, 3)

        def training_step(self, batch):
            return (self.head(batch) - self.codebooks.decode(self.codebooks(batch))).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    (trainer := stock_trainer(max_epochs=1)).fit(theirs := Tokenizer(0), DataLoader(clips(), 64))
    trainer.save_checkpoint(tmp_path / "theirs.ckpt")
    loaded = Tokenizer.load_from_checkpoint(tmp_path / "theirs.ckpt", seed=1)
    assert not list(theirs.codebooks.parameters()) and theirs.codebooks(clips()).shape == (320, 25, 2)
    assert loaded.codebooks(clips()).equal(theirs.codebooks(clips()))


@pytest.mark.parametrize(("kind", "width"), [("levels", 4), ("parts", 1)])
def test_an_exported_model_refuses_codes_of_another_width(kind, width):
    with pytest.raises(UserError, match="has 3 codebooks"):
        Quantizer(4, **{kind: 3}).fit(blobs()[0]).export().decode(torch.zeros(5, width, dtype=torch.long))


def test_exported_files_give_the_runs_results_without_the_package(tmp_path):
    rows = blobs(900, 4, 9)[0]
    gappy, far = np.where(np.arange(3600).reshape(900, 4) % 37, rows, np.nan), rows + 1.7e9 * (rows[:, :1] > 0)
    cases = {
        "plain": (rows.astype(np.float32), {}, {}),
        "ties": (rows.round().astype(np.int16), {}, {}),
        "cosine": (rows * (np.arange(900) % 50 > 0)[:, None], {}, {"distance": "cosine"}),
        "far": (far, {}, {}),
        "levels": (gappy * [1, 1e3, 0, 1], {"scale": "standard", "missing": "mean"}, {"levels": 3}),
        "parts": (rows + 1e6, {}, {"parts": 2}),
    }
    expected = {}
    for name, (values, data, model) in cases.items():
        train(tmp_path / name, data | {"path": values}, model, k=9)
        module = KMeansModule.load_from_checkpoint(tmp_path / name / "model.ckpt")
        expected[name] = np.load(tmp_path / name / ("codes.npy" if name in ("levels", "parts") else "labels.npy"))
        exports = {name: (module.export(), values)}
        if name == "parts":
            exports["decoder"] = module.export().decoder, expected[name]
            expected["decoder"] = np.hstack([module.centers.numpy()[part][expected[name][:, part]] for part in (0, 1)])
        for file, (plain, given) in exports.items():
            program = torch.export.export(
                plain, (torch.from_numpy(given[:5]),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
            )
            torch.export.save(program, tmp_path / f"{file}.pt2")
            np.save(tmp_path / f"{file}.in.npy", given)
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    for name, results in expected.items():
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.out.npy"), results, name)


@pytest.mark.parametrize("kind", [{}, {"levels": 2}, {"parts": 2}])
def test_an_exported_model_gives_no_label_to_nan_and_decodes_none(kind):
    rows = torch.from_numpy(blobs(60, 4, 3)[0])
    plain = (Quantizer if kind else KMeans)(3, **kind).fit(rows).export()
    good, rows[0, 0], rows[1, 3] = plain(rows), torch.nan, torch.inf
    codes = plain(rows)
    assert (codes[:2] == -1).all() and torch.equal(codes[2:], good[2:])
    for wrong in (codes, good + 1):
        with pytest.raises(UserError, match="from 0 to 2"):
            plain.decode(wrong)
    with pytest.raises(IndexError):
        torch.export.export(plain.decoder, (good,)).module()(codes)


def test_an_exported_model_keeps_its_precision_in_a_network_that_is_cast():
    rows = torch.from_numpy(blobs(300, 2, 5)[0]) + 5000
    plain = (fitted := KMeans(5).fit(rows)).export()
    nn.Sequential(nn.Linear(2, 2), plain).half()
    assert (plain(rows).numpy() == brute_force(rows, fitted.cluster_centers_)[0]).all()
    assert np.allclose(plain.decode(torch.arange(5)), fitted.cluster_centers_, rtol=1e-7)
    assert {buffer.device.type for buffer in plain.to("meta", torch.bfloat16).buffers()} == {"meta"}

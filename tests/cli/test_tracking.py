"""Loggers, callbacks and config.yaml, read back with the tools' own readers."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from kmeans_lit import KMeansModule
from kmeans_lit.config import without_credentials
from tests.processes import TRAIN, finish
from tests.support import blobs, inertia

SECRETS = "pass-4711", "signature-0815", "key-1234"
LOGGERS = """
from lightning.pytorch.loggers import CSVLogger

class Keyed(CSVLogger):
    def __init__(self, save_dir, api_key, url):
        assert api_key == "key-1234"
        super().__init__(save_dir, "keyed")
"""


@pytest.fixture(autouse=True)
def _trackers_stay_on_this_machine(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    off = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    folders = {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (off | folders).items():
        monkeypatch.setenv(name, value)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def leaks(folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return [file for file in files if any(secret.encode() in file.read_bytes() for secret in SECRETS)]


def test_a_sweep_gives_mlflow_and_tensorboard_a_run_for_each_job(cli):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    store = f"sqlite:///{Path('store.db').absolute()}"
    options = ["data=iris", "data.holdout=0.3", "seed=7", "model.algorithm=lloyd", "out=a"]
    result = cli("train", "-m", "k=2,3", *options, "logger=[mlflow,tensorboard]", f"logger.mlflow.tracking_uri={store}")
    assert result.status == 0, result.err
    client = MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("kmeans-lit").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["a/k-2", "a/k-3"]
    for run in runs:
        found, params, scores = summary(run.info.run_name), run.data.params, run.data.metrics
        assert (params["k"], params["seed"], params["data/holdout"]) == (str(found["k"]), "7", "0.3")
        assert run.info.status == "FINISHED"
        assert scores["final_inertia"] == found["inertia"]
        assert all(scores[name] == found[name] for name in ("elbow", "accuracy", "holdout_inertia"))
        assert scores["val_inertia"] == pytest.approx(found["holdout_inertia"], rel=1e-5)
        assert len(client.get_metric_history(run.info.run_id, "val_inertia")) == found["epochs"]
        assert len(client.get_metric_history(run.info.run_id, "inertia")) == found["epochs"]
        assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["clusters.png"]

        events = EventAccumulator(f"{run.info.run_name}/logs/version_0").Reload()
        start = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        assert parse_session_start_info_plugin_data(start).hparams["k"].number_value == found["k"]
        assert len(events.Scalars("inertia")) == len(events.Scalars("val_inertia")) == found["epochs"]
        assert events.Scalars("hp_metric")[-1].value == pytest.approx(found["elbow"])
        assert events.Images("clusters")[0].width > 500


def test_parallel_jobs_find_their_mlflow_experiment_made(cli, recorded):
    from mlflow import MlflowClient

    store = f"sqlite:///{Path('store.db').absolute()}"
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=1"
    assert cli("train", "-m", "k=2", "logger=mlflow", f"logger.mlflow.tracking_uri={store}", *launcher).status == 0
    assert MlflowClient(store).get_experiment_by_name("kmeans-lit")


def test_wandb_gets_a_run_for_each_job_and_no_credential(start):
    login = f"https://me:{SECRETS[0]}@tracker.invalid/x?sig={SECRETS[1]}"
    finish(start(TRAIN, "-m", "k=2,3", "logger=wandb", "out=a", f"+hydra.job.env_set.PLACE='{login}'"))
    for job in ("a/k-2", "a/k-3"):
        (run,) = Path(job, "logs/wandb").glob("offline-run-*")
        (records,) = run.glob("*.wandb")
        assert all(word.encode() in records.read_bytes() for word in (job, "final_inertia", "elbow", "minibatch"))
        assert list(run.glob("files/media/images/clusters*.png"))
    assert not leaks(".")


def test_a_logger_of_the_users_own_gets_its_secrets_and_no_file_does(cli, monkeypatch):
    Path("conf/logger").mkdir(parents=True)
    Path("conf/keyed_loggers.py").write_text(LOGGERS)
    url = f"https://me:{SECRETS[0]}@tracker.invalid/x?sig={SECRETS[1]}"
    entry = {"_target_": "keyed_loggers.Keyed", "save_dir": "${hydra:runtime.output_dir}", "api_key": SECRETS[2]}
    Path("conf/logger/keyed.yaml").write_text(yaml.dump(entry | {"url": url}))
    assert cli("train", "-m", "k=3", "logger=keyed", "--config-dir", "conf", "out=a").status == 0
    logged = yaml.safe_load(Path("a/k-3/keyed/version_0/hparams.yaml").read_text())
    assert (logged["k"], logged["logger"]["url"]) == (3, "https://tracker.invalid/x")
    assert not leaks("a")
    assert SECRETS[2] not in cli("train", "logger=keyed", "--config-dir", "conf", "--cfg", "job").out

    assert "api_key" in cli("train", "--config-path", "a/k-3", "out=b").err
    monkeypatch.setenv("KEY", SECRETS[2])
    assert cli("train", "--config-path", "a/k-3", "logger.api_key=${oc.env:KEY}", "out=b").status == 0
    assert cli("train", "--config-path", "b", "out=c").status == 0
    assert not leaks("b") and not leaks("c")


def test_a_saved_config_repeats_a_sweeps_job_and_a_prediction_to_the_bit(cli):
    pd.DataFrame(blobs(500, 3, 6, spread=3)[0], columns=["身高", "b", "c"]).to_csv("my rows.csv", index=False)
    options = ["data.path=my rows.csv", "data.columns=[身高,c]", "data.scale=standard", "data.holdout=0.2"]
    cli("train", "-m", "k=7", "seed=3,4", *options, "data.batch_size=64", "trainer.max_epochs=2", "out=a")
    job = "a/k-7_seed-4"
    assert yaml.safe_load(Path(job, "config.yaml").read_text("utf-8"))["data"]["path"] == "my rows.csv"
    logs = sorted(Path("a").rglob("metrics.csv"))
    assert cli("train", "--config-path", job, "--config-name", "config", "out=b").status == 0
    assert cli("train", "-cp", job, "logger=none", "trainer=cpu", "trainer.max_epochs=1", "k=2", "out=c").status == 0
    cli("predict", f"ckpt={job}/model.ckpt", "data.path=my rows.csv", "results.nearest=2", "out=d")
    assert cli("predict", "--config-path", "d", "out=e").status == 0
    for name in ("centers.npy", "labels.npy", "distances.npy", "config.yaml"):
        assert Path("b", name).read_bytes() == Path(job, name).read_bytes()
    assert sorted(Path("a").rglob("metrics.csv")) == logs and Path("b/logs/version_0/metrics.csv").exists()
    assert (summary("c")["k"], summary("c")["rows"], Path("c/logs").exists()) == (2, 400, False)
    assert summary("d") == summary("e") and Path("e/nearest.npy").exists()


def test_a_primary_config_may_have_its_own_defaults(cli, recorded):
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/ours.yaml").write_text("path: x.npy")
    Path("conf/mine.yaml").write_text("defaults: [train, _self_, override data: ours]\nk: 9\nlogger: none")
    assert cli("train", "-cp", "conf", "-cn", "mine", "seed=2", "hydra.run.dir=${k}-${data.missing}").status == 0
    assert (recorded[0].data.path, recorded[0].seed, recorded[0].out) == ("x.npy", 2, "9-error")
    Path("conf/config.yaml").write_text("k: 9\nseed: 3\ndata: {path: x.npy}")
    assert cli("train", "-cp", "conf", "experiment=cloud").status == 0
    assert (recorded[1].k, recorded[1].seed, recorded[1].data.path) == (50, 3, None)


@pytest.mark.parametrize(("holdout", "watched"), [(0.3, "val_inertia"), (0, "inertia")])
def test_early_stopping_ends_a_run_for_good(cli, holdout, watched):
    options = ["data=cloud", "k=50", "model.algorithm=lloyd", "model.tol=0", f"data.holdout={holdout}", "out=a"]
    options += ["callbacks=early_stopping", "callbacks.early_stopping.min_delta=0.1"]
    assert cli("train", *options).status == 0
    history, found = pd.read_csv("a/logs/version_0/metrics.csv")[watched].dropna().tolist(), summary("a")
    best, waited = history[0], 0
    for value in history[1:]:
        best, waited = (value, 0) if value < best - 0.1 else (best, waited + 1)
    assert (found["stopped"], waited, found["epochs"]) == ("a callback", 3, len(history))
    cli("train", *options, "resume=true")
    assert summary("a") == found


def test_lightnings_own_checkpoints_are_written_beside_ours(cli):
    np.save("rows.npy", rows := blobs(300)[0])
    saver = "+callbacks.best={_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:val_inertia,filename:best}"
    assert cli("train", "k=5", "data.path=rows.npy", "data.holdout=0.2", saver, "out=a").status == 0
    assert cli("predict", "ckpt=a/logs/version_0/checkpoints/best.ckpt", "data.path=rows.npy", "out=b").status == 0
    assert summary("b")["inertia"] == pytest.approx(inertia(rows, np.load("a/centers.npy")), rel=0.05)


def test_loading_a_checkpoint_instantiates_nothing(cli):
    cli("train", "out=a")
    stored = torch.load("a/model.ckpt")
    call = {"_target_": "os.mkdir", "path": "made"}
    stored["hyper_parameters"] |= {"encoder": call, "_target_": "os.mkdir", "_instantiator": "os.mkdir"}
    stored["options"] |= {"data": call, "logger": call}
    torch.save(stored, "changed.ckpt")
    assert cli("predict", "ckpt=changed.ckpt", "out=b").status == 0
    assert cli("train", "model.init=changed.ckpt", "out=c").status == 0
    assert not Path("made").exists()


@pytest.mark.parametrize(("preset", "devices"), [("gpu", ("gpu", 1, None)), ("ddp", ("auto", "auto", "ddp"))])
def test_trainer_presets(cli, recorded, preset, devices):
    cli("train", f"trainer={preset}")
    assert tuple(map(recorded[0].trainer.get, ("accelerator", "devices", "strategy"))) == devices


@pytest.mark.parametrize(
    "entry",
    [
        {"headers": {"Cookie": "4711"}},
        {"headers": ["Authorization: Bearer 4711"]},
        {"db": "host=x user=me password=4711"},
        {"db": "Password=4711;Server=x"},
        {"store": "AccountName=a;AccountKey=4711=="},
        {"wandb_key": "0123456789abcdef4711abcdef"},
        {"password": 4711},
        {"credentials": {"me": ["4711"]}},
        {"token": "${oc.env:KEY,4711}"},
    ],
    ids=str,
)
def test_a_credential_in_any_usual_form_is_left_out(entry):
    assert "4711" not in str(without_credentials({"data": entry}))


def test_what_only_looks_like_a_credential_stays():
    options = {"key": "text_embedding_3_large", "path": "a/token=5/x.npy", "tokenizer": "bert", "use_auth_token": True}
    options |= {"columns": ["monkey", "key"], "api_key": "${oc.env:KEY}", "k": 4}
    assert without_credentials({"data": options}) == {"data": options}


def test_the_templates_paths_and_tags_reach_the_input_and_the_logger(cli):
    np.save("rows.npy", blobs(100)[0])
    files = {
        "paths/default": "data_dir: .\nlog_dir: ${paths.output_dir}/mine\noutput_dir: ${hydra:runtime.output_dir}",
        "experiment/mine": "# @package _global_\ntags: [x]\ntask_name: t\ndata:\n  path: ${paths.data_dir}/rows.npy",
    }
    for name, text in files.items():
        Path("conf", name).parent.mkdir(parents=True)
        Path(f"conf/{name}.yaml").write_text(text)
    options = "+paths=default", "experiment=mine", "logger.csv.save_dir=${paths.log_dir}", "seed=${now:%f}"
    assert cli("train", "-cd", "conf", *options, "out=a").status == 0
    assert yaml.safe_load(Path("a/mine/logs/version_0/hparams.yaml").read_text())["tags"] == ["x"]
    assert cli("train", "-cp", "a", "logger=null", "callbacks=null", "out=b").status == 0
    assert (summary("b")["rows"], summary("b")["seed"], Path("b/mine").exists()) == (100, summary("a")["seed"], False)


@pytest.mark.parametrize(
    ("options", "large", "validates"),
    [
        ("logger=csv", False, True),
        ("logger=csv", True, False),
        ("logger=none", False, False),
        ("logger=tensorboard", True, True),
        ("logger=none callbacks=early_stopping", True, True),
        ("+trainer.check_val_every_n_epoch=1", True, True),
    ],
)
def test_a_large_input_is_read_for_validation_only_on_request(cli, monkeypatch, options, large, validates):
    ended = []
    monkeypatch.setattr(KMeansModule, "on_validation_end", lambda module: ended.append(True))
    monkeypatch.setattr("kmeans_lit.runs.training.MOST_VALIDATED_CELLS", 799 if large else 800)
    assert cli("train", "data.holdout=0.2", *options.split(), "out=a").status == 0
    assert bool(ended) == validates and summary("a")["holdout_inertia"] > 0

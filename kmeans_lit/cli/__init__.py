"""The `kmeans-lit` command: its flags and help, and how a failure becomes a message and an exit status."""

import io
import os
import re
import signal
import sys
import time
import traceback
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from typing import NoReturn

from kmeans_lit.errors import Interrupted, UserError
from kmeans_lit.parallel import lifeline, ranks, stopping
from kmeans_lit.wording import printable

_INTERRUPTED = 128 + signal.SIGINT
_GRACE_SECONDS = 15
_INTERRUPTED_GRACE_SECONDS = 5  # a launcher that passes a signal on waits for all, so this delays the end
# Gloo raises a plain RuntimeError, so only the words tell.
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")

_TRAIN = """\
Cluster a data set, or with -m compare several K and recommend one.

examples:
  kmeans-lit train k=4
  kmeans-lit train k=3 data=iris data.holdout=0.3
  kmeans-lit train k=1024 data.path=embeddings/ model.distance=cosine trainer.devices=4 out=runs/a resume=true
  kmeans-lit train -m 'k=range(2,21)' data.path=customers.csv data.scale=auto data.missing=mean

main options (the first value is the default; --cfg job lists all):
  k=4  seed=0            number of clusters; seed of the fit and of the hold-out split
  out=FOLDER             where results go; a fresh dated folder under runs/ by default
                         it and every other path may be a URL, such as s3://bucket/runs/a
  resume=false|true      go on from the newest checkpoint in out
  data=blobs|two_blobs|cloud|iris    a built-in set
  data.path=PATH         a file, a folder of shards or a glob, in place of the built-in set
  data.columns=[A,B]     the feature columns, by name or 0-based position
  data.label=COLUMN      true classes, for scoring only
  data.weight=COLUMN     row weights
  data.holdout=0         share of rows kept out of the fit and scored afterwards
  data.scale=none|standard|auto    auto also prepares categories, dates and skewed amounts
  data.missing=error|drop|mean
  model.algorithm=minibatch|lloyd
  model.init=k-means++|random|FILE.npy|model.ckpt
  model.relocate=auto|true|false    auto keeps the numbers of centers that you give
  model.distance=euclidean|cosine
  model.balance=false|true              clusters of about equal size, for an index
  model.min_size=N  model.max_size=N    bounds on every cluster's rows
  model.levels=M  model.parts=M         residual or product codebooks
  model.tree=[N,M]  results.sample=N    levels above the K clusters; an even sample of the rows
  results.duplicates=0.95  results.keep_by=COLUMN    mark near copies; which of them to keep
  results.describe=COLUMN               the words that set each cluster apart
  results.unique=false|true  results.taken=[A.npy,B.npy]    a last code that makes each row's codes unique
  results.table=auto|csv|parquet|none  results.columns=[A,B]  results.members=false|true  results.nearest=N
  trainer.accelerator=cpu|gpu  trainer.devices=1  trainer.max_epochs=N  +trainer.ANY=VALUE
  score=elbow|calinski_harabasz|davies_bouldin|silhouette|accuracy|adjusted_rand|inertia|holdout_inertia|collisions
                         what a sweep ranks by
  logger=csv|tensorboard|mlflow|wandb|none|[A,B]  callbacks=none|early_stopping  trainer=cpu|gpu|ddp
  data=YOURS  model.encoder._target_=CLASS    your own DataModule, from --config-dir, and your own network
  hparams_search=optuna  hydra/launcher=joblib|submitit_slurm|submitit_local
  experiment=blobs_sweep|iris_holdout|cloud    a ready set of options
"""

_PREDICT = """\
Label rows with a trained model. Columns, scaling and fill values come from the checkpoint.

example:
  kmeans-lit predict ckpt=runs/a/model.ckpt data.path=new.npy out=runs/new

main options (--cfg job lists all):
  ckpt=FILE              a run's model.ckpt
  data.path=PATH         a file, a folder of shards or a glob; or data=NAME for a built-in set
  data.label=COLUMN      true classes, to report accuracy
  out=FOLDER             where results go; a fresh dated folder under runs/ by default
  trainer.accelerator=cpu|gpu  trainer.devices=1
"""


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure
    if ranks.is_child():
        lifeline.follow(os.getppid())
    ranks.made_up_folders.clear()
    stopping.requeues, stopping.has_saved = ranks.is_main(), False
    with stopping.raising(KeyboardInterrupt):
        status = _run(arguments)
        if status and (ranks.joined() or stopping.left_waiting()):
            _abort(status)
    return status


def _run(arguments: Namespace) -> int:
    try:
        try:
            from kmeans_lit.cli.commands import run_command  # imports Hydra, which --help does without

            run_command(arguments)
            lifeline.leave()
        finally:
            stopping.call_on_signals(lambda: None)  # the command is ending anyway
            lifeline.let_go()
    except UserError as error:
        _report_error(f"Error: {error}")
    except (Interrupted, KeyboardInterrupt) as stop:
        _stop(" ".join(["Interrupted.", *getattr(stop, "__notes__", [])]))
        return _INTERRUPTED
    except OSError as error:
        _report_error(f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}")
    except Exception as error:
        if not ranks.joined():
            raise
        if not (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))):
            traceback.print_exc()
        elif stopping.received:  # the peer was only quicker to obey
            _stop("Interrupted.")
            return _INTERRUPTED
        else:
            _say(lifeline.LOST)
    else:
        return 0
    return 1


def _stop(message: str) -> None:
    """End after a signal, and requeue if it asked for that. By now the run is saved and its folder is unlocked."""
    if stopping.wants_requeue():
        if stopping.requeues:
            _requeue(message)
        else:
            _give_way(stopping.REQUEUE_SECONDS)
    elif ranks.is_first_on_node():
        _say(message)
    else:
        _give_way(_INTERRUPTED_GRACE_SECONDS)
        if ranks.is_child():  # its parent lives on, so had no signal, and Lightning will kill it without a word
            _say(message)


def _requeue(message: str) -> None:
    if ranks.made_up_folders:
        _say(f"{message}\nJob {ranks.slurm_job()} is not requeued, since without out=FOLDER it would only start over.")
    elif int(os.environ.get("SLURM_RESTART_COUNT", 0)) and not stopping.has_saved:
        _say(f"{message}\nJob {ranks.slurm_job()} is not requeued again, since it saved nothing. Give it more time.")
    else:
        _say(f"Interrupted. Requeueing job {ranks.slurm_job()}.")
        try:
            ranks.requeue()
        except UserError as error:
            _say(f"Error: {error}")


def _report_error(message: str) -> None:
    """Report an error once per node. Other ranks speak only if the first has not failed within the grace time."""
    if not ranks.is_first_on_node():
        _give_way(_GRACE_SECONDS)
    _say(message)


def _give_way(seconds: float) -> None:
    """Let the node's first process speak and fail first, since a launcher kills all as soon as one fails."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    time.sleep(seconds)


def _say(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def _abort(status: int) -> NoReturn:
    """Skip the exit handlers: Lightning's destroys the NCCL group, which waits for ranks that wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def parse_arguments(argv: list[str]) -> Namespace:
    parser = ArgumentParser(prog="kmeans-lit", description="K-means clustering on PyTorch Lightning.")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, text in {"train": _TRAIN, "predict": _PREDICT}.items():
        summary, _, details = text.partition("\n\n")
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=details, formatter_class=RawDescriptionHelpFormatter
        )
        command.set_defaults(multirun=False)
        command.add_argument("overrides", nargs="*", metavar="option=value", help="in Hydra's override syntax")
        if name == "train":
            command.add_argument("-m", "--multirun", action="store_true", help="sweep, as in -m k=2,3,4 seed=0,1")
        command.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="show the options and stop")
        command.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with config groups of your own")
        command.add_argument("-cp", "--config-path", metavar="DIR", help="a run to repeat, or a config's folder")
        command.add_argument("-cn", "--config-name", metavar="NAME", help="the file there (default: config)")
    if argv and argv[0] in commands.choices:
        # Only a parser without subcommands takes flags between its positional arguments, as in `k=2,3 -m seed=1`.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:], Namespace(command=argv[0]))
    return parser.parse_args(argv)

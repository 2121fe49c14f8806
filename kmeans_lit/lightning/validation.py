"""Lightning's validation and test loops, as an evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kmeans_lit.core.evaluate.labelling import Observer, evaluate
from kmeans_lit.core.evaluate.metrics import Agreement, CalinskiHarabasz, Inertia, Summed
from kmeans_lit.core.model import Model
from kmeans_lit.data.user_values import classes_in
from kmeans_lit.lightning.batches import ReadingModule
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants import fitter_for
from kmeans_lit.variants.codebooks import Codebooks
from kmeans_lit.variants.codebooks.errors import BookErrors


class ValidatingModule(ReadingModule):
    observers: Sequence[Observer] = ()  # fed in place of the scores, by a command that writes results
    _draft: Model | None = None

    def _model_so_far(self) -> Model | None:
        """While batches are held back for the sample, this is a draft from those, on which the fit does not build."""
        params, held = self.fitter.params, self.fitter.held
        if self.fitter.model is None and self._draft is None and held.count:
            k = min(params.k, held.count) if isinstance(params.init, str) else params.k
            fitter = fitter_for(replace(params, k=k))
            fitter.held, fitter.device = held, self.device
            fitter.finish()
            self._draft = fitter.model
        return self.fitter.model or self._draft

    def on_validation_epoch_start(self) -> None:
        self._scores: dict[int, tuple[dict[str, Summed], Agreement]] = {}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if (model := self._model_so_far()) is None:  # Lightning's sanity check comes before any training
            return
        model, world, observers = model.to(self.device), World.of(self.trainer), self.observers
        if not observers:
            if dataloader_idx not in self._scores:
                self._scores[dataloader_idx] = _scores_of(model, world), Agreement(world, model.k)
            scores, agreement = self._scores[dataloader_idx]
            observers = [*scores.values(), agreement]
        taken = self.rows_of(batch)
        if taken is not batch:
            taken.classes = classes_in(batch, len(taken.rows))
        evaluate(model, [taken], observers)

    def on_validation_epoch_end(self) -> None:
        stage, loaders, self._scores = "test" if self.trainer.testing else "val", self._scores, {}
        for index, (scores, agreement) in loaders.items():
            suffix = f"/{index}" if len(loaders) > 1 else ""
            values = {name: float(score.compute()) for name, score in scores.items()} | agreement.compute()
            self.log_dict({f"{stage}_{name}{suffix}": value for name, value in values.items()}, sync_dist=True)
            for score in scores.values():
                score.discard()

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end


def _scores_of(model: Model, world: World) -> dict[str, Summed]:
    if isinstance(model, Codebooks):
        return {"inertia": BookErrors(world, model)}
    centers = model.state.centers
    return {
        "inertia": Inertia(world, centers, model.scaler.unit),
        "calinski_harabasz": CalinskiHarabasz(world, centers),
    }

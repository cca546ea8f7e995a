"""How the token detector joins a run."""

from typing import Any

import torch
from detectron2.config import CfgNode
from torch.nn.utils.rnn import pad_sequence

from svdfsod import extensions
from svdfsod.common.logs import logger
from svdfsod.config.defaults.tokens import is_token_detector
from svdfsod.data import Dataset
from svdfsod.data.loading.token_mapping import training_scale
from svdfsod.layers.tokens.episodes import Examples
from svdfsod.weights.checkpoints import Checkpoint
from svdfsod.weights.seen import as_pairs, box_key

from ..tasks import Task
from .examples import ExampleReader, choose_examples
from .mining import mine

_MOST_EXAMPLES, _MOST_FOR_EPISODES = 30, 100  # of a class, in one run


class TokenTask(Task):
    def loss_names(self, model: Any) -> list[str]:
        names = ["box", "iou", "cls"]
        names += [f"any_{name}" for name in names] * _learns(model.head.general)
        names += ["verify", "move"] * _learns(model.head.verifier)
        dictionary = model.method and model.method.dictionary
        names += ["kl"] * bool(dictionary and dictionary.kl_weight)
        return [f"loss_{name}" for name in names]

    @torch.no_grad()
    def start_model(
        self, model: Any, datasets: list[Dataset], start: Checkpoint | None, is_resumed: bool
    ) -> None:
        """Set the resolution and the metric where they are open, and add the new examples."""
        cfg, head = self.cfg, model.head
        has_steps, is_first = cfg.SOLVER.MAX_ITER > 0, not head.classes.counts.any()
        if not is_resumed and (has_steps or is_first):
            records = [record for dataset in datasets for record in dataset.records]
            model.count.fill_(training_scale(cfg, records)[0].tokens)
        logger.info("Each image is resized to about %d tokens", model.tokens_per_image)

        has_episodes = has_steps and _learns(head.verifier)
        most = _MOST_FOR_EPISODES if has_episodes else _MOST_EXAMPLES
        everything = ExampleReader(model, choose_examples(datasets, most))
        if is_first:
            is_unfitted = not head.metric.centre.any()
            head.metric.centre.copy_(everything.centre())
            if is_unfitted:
                head.metric.fit(*everything.described(), everything.moments())
        vectors = labels = None
        if has_episodes:
            vectors, labels = everything.embedded()
            rows = [vectors[labels == label] for label in range(len(head.classes.counts))]
            sizes = labels.bincount(minlength=len(rows))
            model.examples = Examples(pad_sequence(rows, batch_first=True), sizes)
        if is_resumed:
            return

        fresh = datasets if is_first else [_uncounted(x, start, head.classes) for x in datasets]
        if is_first and vectors is not None:
            head.classes.add(vectors, labels)
        elif records := choose_examples(fresh, most):
            # With no step to come, all rests on the prototype, which a second view steadies.
            reader, views = ExampleReader(model, records), [False] if has_steps else [False, True]
            for close_up in views:
                head.classes.add(*reader.embedded(close_up), weight=1 / len(views))
        if has_steps:
            present = {x["category_id"] for y in everything.records for x in y["annotations"]}
            head.classes.start_teaching(torch.tensor(sorted(present), device=model.device))

    def finish_model(self, model: Any, training_set: Dataset, unlabelled: Dataset | None) -> None:
        counts = training_set.counts()
        labels = [training_set.classes.index(name) for name in training_set.novel if counts[name]]
        if unlabelled is not None and labels:
            mine(self.cfg, model, unlabelled, labels)


def _learns(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _uncounted(dataset: Dataset, start: Checkpoint | None, classes: Any) -> Dataset:
    """Without the objects that the starting model's prototypes were made from."""
    counted = {
        (name, *pair)
        for entry in (start["seen"] if start else ())
        for name, keys in entry["objects"].items()
        if keys is not None and name in dataset.classes
        if classes.counts[dataset.classes.index(name)]
        for pair in as_pairs(keys)
    }
    return dataset.with_objects(
        lambda image, obj: (dataset.classes[obj["category_id"]], image, box_key(obj)) not in counted
    )


@extensions.task
def _build_task(cfg: CfgNode) -> TokenTask | None:
    return TokenTask(cfg) if is_token_detector(cfg) else None

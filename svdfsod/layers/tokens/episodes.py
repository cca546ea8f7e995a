"""Training the verifier on base classes, a few of which play novel classes in each episode."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from .geometry import iou
from .losses import IGNORED, Truth
from .proposals import Seen, cosines_with, likeliest
from .verifier import Verifier

_SHOTS = (1, 1, 2, 3, 5, 10, 10, 30)  # that the playing classes may get
_PLAYERS = 4
_IN_IMAGE = 0.55  # the head start in the draw of a class that the image shows
_EPISODES, _PAIRS = 2, 48  # for each image, and in each of those


class Examples(NamedTuple):
    """Objects of each class, to draw shots from."""

    vectors: Tensor  # (classes, most, m), in the metric
    sizes: Tensor  # (classes,): how many of those rows are filled

    def draw(self, players: Tensor) -> tuple[Tensor, Tensor]:
        """Random prototypes, and the number of shots behind each.

        ``players`` get a few shots. Each other class is their rival with all it has, or is absent.
        """
        (count, most, _), device = self.vectors.shape, self.vectors.device
        is_rival = torch.rand(count, device=device) < 2 * torch.rand(1, device=device) + 0.1
        few = self.sizes.clamp(max=_SHOTS[torch.randint(len(_SHOTS), ())])
        shots = (self.sizes * is_rival).scatter(0, players, few[players])
        is_empty = torch.arange(most, device=device) >= self.sizes[:, None]
        ranks = (torch.rand(count, most, device=device) + is_empty).argsort(1).argsort(1)
        chosen = (ranks < shots[:, None]).to(self.vectors)
        return F.normalize((chosen[:, None] @ self.vectors)[:, 0].float()), shots


def episode_losses(
    verifier: Verifier, seen: Seen, truth: Truth, examples: Examples
) -> dict[str, Tensor]:
    """The losses on one image. The verifier is asked about the pairs that a test would pick."""
    labels = torch.arange(len(examples.sizes), device=truth.labels.device)
    is_shown = (labels[:, None] == truth.labels).any(1)
    episodes = []
    for _ in range(_EPISODES):
        lots = torch.rand_like(is_shown.float()) + _IN_IMAGE * is_shown - 2 * (examples.sizes == 0)
        players = lots.topk(min(_PLAYERS, len(lots))).indices
        prototypes, shots = examples.draw(players)
        pairs = likeliest(seen, cosines_with(seen, prototypes, shots), players, _PAIRS)
        answers = verifier(seen, prototypes, shots, pairs)
        episodes.append((*answers, *pairs, shots[pairs.classes] > 0))
    logits, boxes, proposals, classes, has_shots = map(torch.cat, zip(*episodes, strict=True))

    overlaps = iou(seen.boxes[proposals, None], truth.boxes)
    is_of_class = truth.labels == classes[:, None]
    before, which = (overlaps * is_of_class).max(1)
    after = (iou(boxes.detach()[:, None], truth.boxes) * is_of_class).amax(1)
    asked = has_shots & ((overlaps * (truth.labels == IGNORED)).amax(1) <= 0.3)
    wanted = ((after - 0.35) / 0.4).clamp(0, 1)
    errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    misses = generalized_box_iou_loss(boxes, truth.boxes[which]) * (asked & (before > 0.25))
    return {"verify": (errors * asked).mean() * 2, "move": misses.mean() * 4}

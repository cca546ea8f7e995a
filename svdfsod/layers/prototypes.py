"""Class prototypes in an encoder's patch features, and how well a box matches them.

Boxes are (x1, y1, x2, y2) as shares of the image's width and height.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

# These were chosen on VOC2007 val, with a detector and shots from train.
_SHRINKAGE = 1.0  # added to the covariance's eigenvalues, in units of their mean
_BACKGROUND = 0.25  # the cosine at which a class and background are equally likely
_LEAST_PEAK = 0.2  # a class's map is scaled by its highest cosine, or by this
_CUT, _SHARPNESS = 0.55, 12.0  # of the step that turns that map into a mask
_MARGIN = 0.5  # of a box's sides, added all round to see whether the object goes on
_VOTE_OVERLAP, _VOTE_POWER = 0.4, 8


def coverage(boxes: Tensor, height: int, width: int) -> Tensor:
    """(z, height * width): the share of each cell of a map that lies in each box."""

    def along(low: Tensor, high: Tensor, cells: int) -> Tensor:
        edges = torch.arange(cells, device=boxes.device)
        inside = torch.minimum(high * cells, edges + 1) - torch.maximum(low * cells, edges)
        return inside.clamp(min=0)

    x1, y1, x2, y2 = boxes.split(1, 1)
    return (along(y1, y2, height)[:, :, None] * along(x1, x2, width)[:, None]).flatten(1)


def box_means(features: Tensor, boxes: Tensor) -> Tensor:
    """(z, m): the mean of a map (m, H, W) over each box."""
    return F.normalize(coverage(boxes, *features.shape[1:]), p=1) @ features.flatten(1).T


@dataclass
class Prototypes:
    """Sums over the shots and over all patches of their images, so that more can be added."""

    sums: Tensor  # (classes, m)
    counts: Tensor  # (classes,); 0 for a class with no prototype
    moments: Tensor  # (m + 1, m + 1): the sum over patches of [f, 1]^T [f, 1]

    @classmethod
    def empty(cls, classes: int, width: int) -> "Prototypes":
        shapes = ((classes, width), (classes,), (width + 1, width + 1))
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes))

    def add(self, shots: Tensor, labels: Tensor, features: Tensor | None = None) -> None:
        """Count the shots (z, m) of one image, and the patches of its map (m, H, W)."""
        self.sums.index_add_(0, labels, shots.to(self.sums))
        self.counts += labels.bincount(minlength=len(self.counts))
        if features is not None:
            patches = F.pad(features.flatten(1), (0, 0, 0, 1), value=1).to(self.moments)
            self.moments += patches @ patches.T
        vars(self).pop("_whitened", None)

    @property
    def means(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1)[:, None]

    @cached_property
    def _whitened(self) -> tuple[Tensor, Tensor, Tensor]:
        """The centre, the whitening matrix and the prototypes of length 1 that they give."""
        moments = self.moments / self.moments[-1, -1]
        centre = moments[-1, :-1]
        values, vectors = torch.linalg.eigh(moments[:-1, :-1] - centre.outer(centre))
        values = values.clamp(min=1e-12)
        whitening = vectors * (values / values.mean() + _SHRINKAGE).rsqrt()
        directions = F.normalize((self.means - centre) @ whitening)
        return centre.float(), whitening.float(), directions.float()

    def match(self, features: Tensor, boxes: Tensor, temperature: float) -> Tensor:
        """(z, classes), in [0, 1]: how far each box holds one whole object of each class.

        The mean over a box tells the class, but is purest for a part of an object. So it is
        weighted by how much of the box the class fills, and by how little of the class lies just
        outside it.
        """
        centre, whitening, directions = (x.to(features.device) for x in self._whitened)
        patches = (features.flatten(1).T - centre) @ whitening
        inside = coverage(boxes, *features.shape[1:])
        cosines = F.normalize(inside @ patches) @ directions.T
        cosines = cosines.masked_fill(self.counts.to(cosines.device) == 0, -torch.inf)
        classes = (temperature * F.pad(cosines, (0, 1), value=_BACKGROUND)).softmax(1)[:, :-1]

        heat = F.normalize(patches) @ directions.T
        mask = ((heat / heat.amax(0).clamp(min=_LEAST_PEAK) - _CUT) * _SHARPNESS).sigmoid()
        margin = (boxes[:, 2:] - boxes[:, :2]) * _MARGIN
        around = coverage(boxes + torch.cat([-margin, margin], 1), *features.shape[1:])
        held = inside @ mask
        filled = held / inside.sum(1, keepdim=True).clamp(min=1e-12)
        whole = held / (around @ mask).clamp(min=1e-12)
        return (classes * filled * whole.square()).clamp(max=1)


def vote(boxes: Tensor, overlaps: Tensor, scores: Tensor) -> Tensor:
    """Each box as a mean of those that overlap it, weighted by their scores for its best class."""
    support = scores[:, scores.argmax(1)].T * (overlaps > _VOTE_OVERLAP)
    weights = (support / support.amax(1, keepdim=True).clamp(min=1e-30)) ** _VOTE_POWER
    total = weights.sum(1, keepdim=True)
    return torch.where(total > 0, weights @ boxes / total, boxes)

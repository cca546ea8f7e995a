"""How alike two objects are: one vector for each box, and the metric that compares those."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .geometry import grown, token_weights

# These were chosen on VOC2007 val, with shots from train.
_BELL = (1.0, 2.5, 3.0, 2.5, 1.0)  # the weights across a box
_RING = 0.3  # of a box's sides: the width of its surroundings, which also get one more token
_SHARPNESS = 6.0  # of the step between the object's tokens and those like the surroundings
_CONTEXT = 0.25  # how much of the surroundings is taken away, since tokens soak some of it up
# A covariance's eigenvalues, in units of their mean, get an offset and then a power.
_WITHIN_CLASSES, _AMONG_TOKENS = (0.5, -0.5), (0.3, 0.2)
_NO_CLASS = 0.15  # the cosine that stands in for a rival where there is none


def describe(tokens: Tensor, boxes: Tensor) -> Tensor:
    """(z, m): for each box on a map (H, W, m), a mean over the tokens that are the object's own."""
    height, width, _ = tokens.shape
    flat = tokens.flatten(0, 1)
    inside = token_weights(boxes, height, width, _BELL)
    around = grown(boxes, _RING) + boxes.new_tensor([-1, -1, 1, 1])
    ring = token_weights(around, height, width, (1.0,)) * (inside == 0)
    ring = F.normalize(ring + 1e-6 * inside, p=1)  # a box that fills the map is its own ring
    middle, outside = (inside @ flat).float(), (ring @ flat).float()

    axis = middle - outside
    axis = axis / (axis.square() + 1e-3 * middle.square() + 1e-12).sum(1, keepdim=True)
    along = (axis @ flat.T).float() - (axis * (middle + outside)).sum(1, keepdim=True) / 2
    own = F.normalize(inside * (_SHARPNESS * along).sigmoid().square(), p=1)
    return ((own @ flat).float() - _CONTEXT * outside) / (1 - _CONTEXT)


def embed(unit: Tensor, boxes: Tensor) -> Tensor:
    """Each box's unit vector, from tokens that are in the metric already."""
    return F.normalize(describe(unit, boxes))


def lead(cosines: Tensor) -> Tensor:
    """By how much each class, along the last axis, beats the best of the others."""
    first, second = F.pad(cosines, (0, 2), value=_NO_CLASS).topk(2, 1).values.split(1, 1)
    return cosines - torch.where(cosines >= first, second, first)


class Metric(nn.Module):
    """Maps tokens or boxes to unit vectors, and shrinks the directions that vary within a class.

    Those directions, such as pose and size, are much the same for every class. So they can be
    measured on base classes, and serve a class of which there is one example. Of the other
    directions, it favours those in which tokens differ most, as the rest hold more noise.
    """

    centre: Tensor
    matrix: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("matrix", torch.eye(channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(((x - self.centre) @ self.matrix).float(), dim=-1)

    def moments(self, tokens: Tensor) -> Tensor:
        """(m, m): how the tokens of a map spread about the centre, which must be set already."""
        unit = F.normalize(tokens.flatten(0, -2) - self.centre)
        return unit.T @ unit

    def fit(self, vectors: Tensor, labels: Tensor, moments: Tensor) -> None:
        """Set the matrix from objects' vectors (z, m), and a sum of ``moments`` over images."""
        unit = F.normalize(vectors - self.centre).double()
        members = F.one_hot(labels).to(unit)
        residuals = unit - members @ (F.normalize(members, p=1, dim=0).T @ unit)
        first = _powered(residuals.T @ residuals, *_WITHIN_CLASSES)
        self.matrix.copy_(first @ _powered(first @ moments.double() @ first, *_AMONG_TOKENS))


def _powered(covariance: Tensor, offset: float, power: float) -> Tensor:
    values, directions = torch.linalg.eigh(covariance)
    return directions * (values / values.mean().clamp(min=1e-12) + offset) ** power @ directions.T

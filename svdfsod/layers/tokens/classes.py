"""Everything in the token detector that has a row for each class."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Classes(nn.Module):
    """Each class's prototype, and its row in the special tower's classifier.

    A class with examples can be detected at once. It is *taught* once its row has been trained.
    """

    sums: Tensor  # of the examples' vectors, in the metric
    counts: Tensor
    is_taught: Tensor

    def __init__(self, count: int, features: int, channels: int) -> None:
        super().__init__()
        # With a third axis, Muon does not take the rows for one matrix, and mix their steps.
        self.weight = nn.Parameter(torch.zeros(count, 1, channels + features))
        self.bias = nn.Parameter(torch.zeros(count))
        self.register_buffer("sums", torch.zeros(count, channels))
        self.register_buffer("counts", torch.zeros(count))
        self.register_buffer("is_taught", torch.zeros(count, dtype=torch.bool))

    @property
    def prototypes(self) -> Tensor:
        """Of length 1, or 0 for a class with no example."""
        return F.normalize(self.sums)

    def add(self, vectors: Tensor, labels: Tensor, weight: float = 1.0) -> None:
        self.sums.index_add_(0, labels, vectors, alpha=weight)
        self.counts += weight * labels.bincount(minlength=len(self.counts))

    @torch.no_grad()
    def start_teaching(self, labels: Tensor) -> None:
        """A row that is new to the special tower starts as the cosine with its prototype."""
        labels = labels[~self.is_taught[labels]]
        self.weight[labels, 0, : self.sums.shape[1]] = self.prototypes[labels]
        self.is_taught[labels] = True

    @torch.no_grad()
    def follow_prototypes(self, before: Tensor) -> None:
        """Move each taught row as far as its prototype has moved from ``before``."""
        change = (self.prototypes - before) * self.is_taught[:, None]
        self.weight[:, 0, : self.sums.shape[1]] += change

    def forward(self, features: Tensor, unit: Tensor) -> Tensor:
        """The logits of tokens, from the tower's features and from the tokens in the metric."""
        both = torch.cat([8 * unit, features], -1)
        return F.linear(both, self.weight[:, 0], self.bias).float() - 5

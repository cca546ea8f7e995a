"""The SVD split and the dictionary, on a map of tokens."""

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from svdfsod.layers import svd_split_levels
from svdfsod.layers.tokens.head import WIDTH, TokenHead
from svdfsod.layers.tokens.towers import Maps

from ..backbones.svd import ENERGY, D
from ..heads.dictionary import Dictionary
from ..parts import Losses

_LEVEL = "tokens"
_ROIS = 16  # of each image, for the KL term


class TokenMethod(nn.Module):
    """The towers read E = (F + G) / 2, and the encoding of D adds to the special tower's scores.

    An RoI of Eq. 3 to 5 is one token here. phi(P) is that token's features in the special tower.
    """

    def __init__(self, cfg: CfgNode, channels: int, classes: int) -> None:
        super().__init__()
        self.proportion, settings = cfg.MODEL.SVD.PROPORTION, cfg.MODEL.DICTIONARY
        self.dictionary: Dictionary | None = None
        if cfg.MODEL.SVD.DICTIONARY:
            self.dictionary = Dictionary(
                levels=[_LEVEL],
                channels=channels,
                width=WIDTH,
                num_codewords=settings.NUM_CODEWORDS,
                kl_weight=settings.KL_WEIGHT,
                preset=settings.PRESET,
            )
            self.phi = nn.Sequential(nn.Flatten(), nn.Linear(channels, WIDTH))
            # The classifier's second half starts at zero, so that trained heads lose nothing.
            self.class_rows = nn.Parameter(torch.zeros(classes, 1, WIDTH))

    def forward(self, head: TokenHead, middle: Tensor, last: Tensor) -> tuple[Maps, Losses]:
        (split,) = svd_split_levels([last.permute(0, 3, 1, 2)], self.proportion, gain=0.5)
        enhanced = split.enhanced.permute(0, 2, 3, 1)
        maps = head(middle, last, enhanced)
        if self.dictionary is None:
            return maps, {}
        wX = self.dictionary({_LEVEL + D: split.discrimination, _LEVEL + ENERGY: split.energy})
        own = maps.special.logits
        losses: Losses = {}
        if self.training:
            best = own.detach().amax(2).topk(min(_ROIS, own.shape[1])).indices
            images = torch.arange(len(best), device=best.device)[:, None].expand_as(best)
            first_half = own[images, best].flatten(0, 1)
            P = enhanced.flatten(1, 2)[images, best].flatten(0, 1)[..., None, None]

            def cls(_: Tensor, second: Tensor) -> Tensor:
                """Background has the logit 0."""
                return F.pad(first_half + self._score(second), (0, 1))

            phi_Rep = self.dictionary.phi_of_rep(P, self.phi)
            each = wX[images].flatten(0, 1)
            _, losses = self.dictionary.classify(cls, each, each, phi_Rep)
        special = maps.special._replace(logits=own + self._score(wX)[:, None])
        return maps._replace(special=special), losses

    def _score(self, x: Tensor) -> Tensor:
        return F.linear(F.layer_norm(x, (WIDTH,)), self.class_rows[:, 0]).float() / 8

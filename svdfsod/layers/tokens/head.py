"""All that is learned on top of the tokens."""

from torch import Tensor, nn

from .affinity import CUES, affinity
from .classes import Classes
from .likeness import Metric
from .towers import Dense, Maps, TokenReader, Tower
from .verifier import Verifier

WIDTH = 128


class TokenHead(nn.Module):
    """A general tower, a special tower and a verifier.

    A tower that reads tokens finds the classes that it was taught, and little else. The general
    tower therefore reads only cosines between tokens, and finds objects of any class.
    """

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.metric = Metric(channels)
        self.cues = nn.Sequential(
            nn.Linear(CUES, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.general, self.is_object = Tower(WIDTH, 3), nn.Linear(WIDTH, 1)
        self.reader, self.special = TokenReader(channels, WIDTH), Tower(WIDTH, 2)
        self.fits = nn.Linear(WIDTH, 1)
        self.classes = Classes(classes, WIDTH, channels)
        self.verifier = Verifier()

    def forward(self, middle: Tensor, last: Tensor, enhanced: Tensor | None = None) -> Maps:
        """``enhanced`` is what the towers read in place of the last layer, if anything."""
        read = last if enhanced is None else enhanced
        cues, kernels = affinity(middle, read)
        shape = (*last.shape[:3], WIDTH)
        features, boxes, quality = self.general(self.cues(cues).reshape(shape), kernels)
        general = Dense(boxes, quality, self.is_object(features).float() - 2)
        both = features.reshape(shape) + self.reader(middle, read)
        own, boxes, quality = self.special(both, kernels)
        unit = self.metric(last).to(last.dtype)
        logits = self.classes(own, unit.flatten(1, 2)) + self.fits(own).float()
        return Maps(general, Dense(boxes, quality, logits), unit)

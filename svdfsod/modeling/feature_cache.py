"""Computing a frozen trunk's features once per view."""

import hashlib

import torch
from detectron2.modeling import Backbone
from torch import Tensor
from torch.nn import functional as F

from .wrapper import BackboneWrapper, ceil_div, image_extents


class CachedTrunk(BackboneWrapper):
    """Runs a frozen trunk on each training image alone, and keeps the features in host memory.

    An image is run alone whether or not it is kept, so results are the same for any bound. The
    key is a hash of the pixels, and any change to the weights, the device or autocast empties the
    cache. Once full, it keeps what it has: views come round in random order, so evicting one for
    another would gain nothing.
    """

    def __init__(self, trunk: Backbone, max_bytes: int, size_divisibility: int = 0) -> None:
        """``size_divisibility`` is what the detector pads a lone image to."""
        super().__init__(trunk)
        self.max_bytes = max_bytes
        self.step = max(size_divisibility, 1)
        self.strides = {name: shape.stride for name, shape in trunk.output_shape().items()}
        self.views: dict[tuple, dict[str, Tensor]] = {}
        self.bytes = self.hits = self.misses = 0
        self._state: tuple = ()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        thawed = any(parameter.requires_grad for parameter in self.parameters())
        if not self.training or thawed or images.requires_grad:
            return self.wrapped(images)
        if self.max_bytes and (state := self._current_state(images)) != self._state:
            self.views, self.bytes, self._state = {}, 0, state

        alone = [
            self._features(images[i : i + 1, :, : self._padded(h), : self._padded(w)].contiguous())
            for i, (h, w) in enumerate(image_extents(images))
        ]
        batch = {}
        for name, stride in self.strides.items():
            height, width = (ceil_div(side, stride) for side in images.shape[2:])
            maps = [features[name].to(images.device) for features in alone]
            batch[name] = torch.cat(
                [F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2])) for x in maps]
            )
        return batch

    def _padded(self, side: int) -> int:
        return ceil_div(side, self.step) * self.step

    def _current_state(self, images: Tensor) -> tuple:
        tensors = [*self.parameters(), *self.buffers()]
        device = images.device.type
        return (
            images.device,
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            [(tensor.data_ptr(), tensor._version) for tensor in tensors],
            # A write through `.data` leaves the version as it was.
            torch.stack([tensor.sum() for tensor in tensors]).tolist(),
        )

    def _features(self, image: Tensor) -> dict[str, Tensor]:
        if not self.max_bytes:
            return self.wrapped(image)
        pixels = image.cpu().view(torch.uint8).numpy()
        key = (image.shape, image.dtype, hashlib.sha256(pixels.data).digest())
        if key in self.views:
            self.hits += 1
            return self.views[key]
        self.misses += 1
        features = self.wrapped(image)
        size = sum(x.nbytes for x in features.values())
        if self.bytes + size <= self.max_bytes:
            self.views[key] = {name: x.cpu() for name, x in features.items()}
            self.bytes += size
        return features

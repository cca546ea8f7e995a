"""The SVD split of Eq. 1: F = G + D, where G holds the k largest singular components.

G = P F, where P projects onto the top k eigenvectors of the Gram matrix F F^T. That matrix is
m x m whatever the size of the map, so all images and levels share one ``eigh``.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .precision import at_least_float32, matmul_is_reduced, no_autocast
from .products import batch_product


class Split(NamedTuple):
    """One level's maps, and two figures per image that carry no gradient."""

    generalization: Tensor  # G, (B, m, H, W)
    discrimination: Tensor  # D, (B, m, H, W)
    energy: Tensor  # (B,), the mean of |f|^2 over the valid positions of F
    kept_share: Tensor  # (B,), the share of that energy that lies in G


def svd_split(
    features: Tensor, proportion: float = 0.5, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Split each image's map into its generalization map G and its discrimination map D.

    Args:
        features: (B, m, H, W).
        proportion: G keeps k = max(1, floor(proportion * min(m, n))) components, where n counts
            an image's valid positions. At 1.0, G is F exactly.
        mask: (B, H, W), true at the positions that define the subspace. The others are projected
            onto it too, so that G + D = F everywhere.

    Returns:
        G and D, with the shape and type of ``features``.
    """
    (split,) = svd_split_levels([features], proportion, [mask])
    return split.generalization, split.discrimination


def svd_split_levels(
    levels: Sequence[Tensor],
    proportion: float = 0.5,
    masks: Sequence[Tensor | None] | None = None,
) -> list[Split]:
    """:func:`svd_split` for several maps, with one ``eigh`` for all that have equal channels."""
    if not 0 < proportion <= 1:
        raise ValueError(f"proportion must be in (0, 1], not {proportion}")
    if masks is None:
        masks = [None] * len(levels)
    for level, mask in zip(levels, masks, strict=True):
        _check_shapes(level, mask)
    if not levels:
        return []

    with no_autocast(levels[0]):
        maps = [at_least_float32(level).flatten(2) for level in levels]
        valid = [None if mask is None else mask.bool().flatten(1).unsqueeze(1) for mask in masks]
        counts = [_count_positions(f, v) for f, v in zip(maps, valid, strict=True)]
        ranks = [
            # 0.29 * 100 is 28.999..., and must still give 29.
            (proportion * n.clamp(max=f.shape[1]) + 1e-9).floor().clamp(min=1)
            for f, n in zip(maps, counts, strict=True)
        ]
        parts: list[tuple[Tensor, ...]]
        if proportion == 1:
            totals = [
                _hide(f.detach(), v).square().sum((1, 2)) for f, v in zip(maps, valid, strict=True)
            ]
            parts = [(f.clone(), total, total) for f, total in zip(maps, totals, strict=True)]
        elif all(v is None and f.shape[2] < f.shape[1] for f, v in zip(maps, valid, strict=True)):
            # Truncating F^T gives G^T, from an n x n Gram matrix that is the smaller one here.
            parts = [(g.mT, *rest) for g, *rest in _truncate([f.mT for f in maps], valid, ranks)]
        else:
            parts = _truncate(maps, valid, ranks)

        return [
            Split(
                g.reshape(level.shape).to(level.dtype),
                (f - g).reshape(level.shape).to(level.dtype),
                (total / n.clamp(min=1)).to(f.dtype),
                torch.where(total > 0, kept / total, 1).to(f.dtype),
            )
            for level, f, n, (g, total, kept) in zip(levels, maps, counts, parts, strict=True)
        ]


def _check_shapes(features: Tensor, mask: Tensor | None) -> None:
    if features.dim() != 4 or not features.is_floating_point():
        raise ValueError(
            f"features must be floats of shape (B, m, H, W), "
            f"not {features.dtype} of shape {tuple(features.shape)}"
        )
    expected = (features.shape[0], *features.shape[2:])
    if mask is not None and mask.shape != expected:
        raise ValueError(f"mask must have shape (B, H, W) = {expected}, not {tuple(mask.shape)}")


def _count_positions(f: Tensor, valid: Tensor | None) -> Tensor:
    if valid is None:
        return f.new_full(f.shape[:1], f.shape[2], dtype=torch.float64)
    return valid.sum((1, 2), dtype=torch.float64)


def _hide(f: Tensor, valid: Tensor | None) -> Tensor:
    return f if valid is None else torch.where(valid, f, 0)


def _gram(f: Tensor, valid: Tensor | None) -> Tensor:
    # D lives in the small eigenvalues, which TF32 or bfloat16 products would swamp.
    f = _hide(f.double() if matmul_is_reduced(f) else f, valid)
    # `eigh` raises on NaN. Without this error the NaN still reaches G, and then the loss.
    return batch_product(f, f.mT).double().nan_to_num_(0, 0, 0)


def _truncate(
    maps: list[Tensor], valid: list[Tensor | None], ranks: list[Tensor]
) -> list[tuple[Tensor, ...]]:
    """For each (B, m, n) map: G, the energy of F and the energy of G."""
    grams = [_gram(f.detach(), v) for f, v in zip(maps, valid, strict=True)]
    parts: list[tuple[Tensor, ...]] = [()] * len(maps)
    for size in sorted({gram.shape[1] for gram in grams}):
        group = [i for i, gram in enumerate(grams) if gram.shape[1] == size]
        images = [len(grams[i]) for i in group]
        all_values, all_vectors = torch.linalg.eigh(torch.cat([grams[i] for i in group]))
        for i, values, vectors in zip(
            group, all_values.clamp(min=0).split(images), all_vectors.split(images), strict=True
        ):
            kept = torch.arange(size, 0, -1, device=values.device) <= ranks[i][:, None]
            g = _Project.apply(maps[i], valid[i], values, vectors, kept)
            parts[i] = (g, values.sum(1), (values * kept).sum(1))
    return parts


class _Project(torch.autograd.Function):
    """G = P F, with the gradient that also flows through P.

    Rotations inside the kept or the dropped subspace leave P as it is, so only the pairs of
    eigenvalues across the cut count. Autograd through ``svd`` divides by every gap, and gives
    NaN on zero, constant and low-rank maps.
    """

    @staticmethod
    def forward(
        ctx: Any, f: Tensor, valid: Tensor | None, values: Tensor, vectors: Tensor, kept: Tensor
    ) -> Tensor:
        projector = torch.bmm(vectors * kept[:, None], vectors.mT).to(f.dtype)
        ctx.save_for_backward(f, valid, values, vectors, kept, projector)
        return batch_product(projector, f)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        f, valid, values, vectors, kept, projector = ctx.saved_tensors
        with no_autocast(f):
            grad_projector = batch_product(grad, f.mT).double()
            coupling = vectors.mT @ (grad_projector + grad_projector.mT) @ vectors
            half = vectors @ (coupling * _inverse_gaps(values, kept)) @ vectors.mT
            grad_f = batch_product((half + half.mT).to(f.dtype), f)
            if valid is not None:
                grad_f.masked_fill_(~valid, 0)
            return batch_product(projector, grad, add_to=grad_f), None, None, None, None


def _inverse_gaps(values: Tensor, kept: Tensor) -> Tensor:
    """1 / (lambda_i - lambda_j) for i kept and j dropped, damped where the two tie."""
    smallest_kept = torch.where(kept, values, torch.inf).amin(1)
    # The second term covers low-rank maps, whose lambda_k is itself rounding noise.
    damping = (1e-5 * smallest_kept + 1e-8 * values[:, -1] + 1e-30)[:, None, None]
    gaps = values[:, :, None] - values[:, None, :]
    return (kept[:, :, None] & ~kept[:, None, :]) * gaps / (gaps.square() + damping.square())

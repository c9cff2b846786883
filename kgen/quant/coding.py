"""Checks a caller's w4a4 codebooks and rotation, and fills in what is left out."""

from __future__ import annotations

import torch

from kgen.common.checks import FLOATS, INTEGERS, check_finite, check_range, checked_tensor
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import Format, hadamard_size
from kgen.formats.lloyd_max import fit_int8, lloyd_max_levels
from kgen.formats.plain import Coding
from kgen.formats.rotation import seeded_rotation


def checked_coding(
    format: Format,
    k: int,
    device: torch.device,
    *,
    codebook: object = None,
    step: object = None,
    activation_codebook: object = None,
    activation_step: object = None,
    permutation: object = None,
    signs: object = None,
    boundaries: object = None,
) -> Coding:
    """What is left out is as `quantize` has it. These tensors are small, so any device will do."""
    hadamard_size(format, k)
    weight = _checked_codebook("", codebook, step) or fit_int8(lloyd_max_levels(k))
    activation = _checked_codebook("activation_", activation_codebook, activation_step) or weight
    codebooks = torch.tensor([weight[0], activation[0]], dtype=torch.int8, device=device)
    steps = torch.tensor([weight[1], activation[1]], dtype=torch.float32, device=device)
    check_finite("step and activation_step", steps)

    if boundaries is None:
        levels = codebooks[1] * steps[1]
        if (levels[1:] < levels[:-1]).any():
            raise ArgumentError("boundaries must be given, since the activation's codebook does not ascend")
        boundaries = (levels[1:] + levels[:-1]) / 2
    edges = checked_tensor("boundaries", boundaries, FLOATS, (15,)).detach().to(device, torch.float32)
    if not (edges[1:] >= edges[:-1]).all():
        raise ArgumentError(f"boundaries must ascend; got {edges.tolist()}")

    order, flips = _checked_rotation(k, permutation, signs)
    return Coding(codebooks, steps, order.to(device, torch.int32), flips.to(device, torch.int8), edges)


def _checked_codebook(prefix: str, codebook: object, step: object) -> tuple[list[int], float] | None:
    if codebook is None and step is None:
        return None
    if codebook is None or step is None:
        raise ArgumentError(f"{prefix}codebook and {prefix}step must be given together; got only one")
    entries = checked_tensor(f"{prefix}codebook", codebook, INTEGERS, (16,))
    check_range(f"{prefix}codebook", entries, -128, 127)
    if isinstance(step, torch.Tensor) and step.numel() == 1:
        step = step.item()
    if isinstance(step, bool) or not isinstance(step, int | float):
        raise ArgumentTypeError(f"{prefix}step must be a number; got {step!r}")
    return entries.tolist(), float(step)


def _checked_rotation(k: int, permutation: object, signs: object) -> tuple[torch.Tensor, torch.Tensor]:
    if permutation is None and signs is None:
        return seeded_rotation(k)
    if permutation is None or signs is None:
        raise ArgumentError("permutation and signs must be given together; got only one")
    order = checked_tensor("permutation", permutation, INTEGERS, (k,))
    if not torch.equal(order.long().sort().values, torch.arange(k, device=order.device)):
        raise ArgumentError(f"permutation must hold each of 0 to {k - 1} once; got repeats or other values")
    flips = checked_tensor("signs", signs, (*INTEGERS, *FLOATS), (k,)).detach()
    if not (flips.abs() == 1).all():
        raise ArgumentError("signs must all be 1 or -1; got other values")
    return order, flips

"""w4a4's tokens: unit rows, rotated, as 4-bit indices into a codebook.

The rotation is a permutation, signs, and a Sylvester Hadamard transform of each block.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from kgen.common.lazy import torch
from kgen.common.sizes import ceil_div, round_up
from kgen.common.tensors import from_nibbles, to_nibbles
from kgen.errors import ArgumentError
from kgen.formats.activations.base import ActivationFormat
from kgen.formats.format import Format
from kgen.formats.parts import SHARED, Dice, Part, Tensors

NORM_EPS = 1e-12
_TIE = 2e-5  # how near a boundary, as a share of the rotated values' RMS, a kernel's code may go either way
_FLOATS = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class RotatedActivations(ActivationFormat):
    block_size: int | None = None

    prologues = ("rotate", "expand")
    value_dtype = "uint8"
    float_types = ("bf16", "f16", "f32")
    operand_bytes = 1
    mixes_columns = True

    def hadamard_size(self, k: int) -> int:
        """By default the largest power of two that divides K."""
        size = self.block_size or k & -k
        if k % size:
            raise ArgumentError(f"block_size must divide K = {k}; got {size}")
        return size

    def operand(self, dtype: str) -> str:
        return "i8"

    def width(self, k: int) -> int:
        return ceil_div(k, 2)

    def operand_row_bytes(self, k: int) -> int:
        return round_up(k, 128)

    def parts(self, k: int) -> dict[str, Part]:
        return {
            "activation_codebook": Part("int8", (16,), SHARED, bounds=(-128, 127)),
            "activation_step": Part("float32", (), SHARED, from_number=True),  # the value of one int8 unit
            "permutation": Part("int32", (k,), SHARED, bounds=(0, k - 1)),
            "signs": Part("int8", (k,), SHARED, bounds=(-1, 1), raw_dtypes=_FLOATS),
            "boundaries": Part("float32", (15,), SHARED),  # where a code changes
        }

    def completed(self, tensors: Tensors) -> Tensors:
        """The boundaries default to the codebook's midpoints, and the rotation to that of seed 0."""
        k, device = tensors["codes"].shape[1], tensors["codes"].device
        self.hadamard_size(k)
        if (edges := tensors.get("boundaries")) is None:
            levels = tensors["activation_codebook"] * tensors["activation_step"]
            if (levels[1:] < levels[:-1]).any():
                raise ArgumentError(
                    "boundaries must be given, since the activation's codebook does not ascend"
                )
            edges = (levels[1:] + levels[:-1]) / 2
        if not (edges[1:] >= edges[:-1]).all():
            raise ArgumentError(f"boundaries must ascend; got {edges.tolist()}")
        order, signs = given_together(tensors, "permutation", "signs") or seeded_rotation(k)
        if len(order.unique()) < k:
            raise ArgumentError(f"permutation must hold each of 0 to {k - 1} once; got repeats")
        if not (signs.abs() == 1).all():
            raise ArgumentError("signs must all be 1 or -1; got other values")
        rotation = {"permutation": order.to(device), "signs": signs.to(device, torch.int8)}
        return tensors | rotation | {"boundaries": edges}

    def random(self, dice: Dice, k: int) -> Tensors:
        return {
            "activation_codebook": dice.integers(-128, 128, 16, dtype=torch.int8),
            "activation_step": dice.near_one() / 128,
            "permutation": dice.normal(k).argsort().int(),
            "signs": dice.integers(0, 2, k, dtype=torch.int8) * 2 - 1,
            "boundaries": dice.normal(15).sort().values * k**-0.5,
        }

    def arguments(self, packed: Mapping[str, torch.Tensor], k: int) -> dict[str, Any]:
        tables = {name: packed[name] for name in ("permutation", "signs", "boundaries")}
        gain = self.hadamard_size(k) ** -0.5
        return {**tables, "token_codebook": packed["activation_codebook"], "eps": NORM_EPS, "gain": gain}

    def input_key(self, packed: Mapping[str, torch.Tensor], k: int) -> Hashable:
        names = "permutation", "signs", "boundaries", "activation_codebook", "activation_step"
        content = torch.cat([packed[name].reshape(-1).view(torch.uint8) for name in names]).tolist()
        return ("codebook", k, self.hadamard_size(k), hashlib.sha256(bytes(content)).digest())

    def check_input(self, format: Format, key: Hashable | None, own_key: Hashable, k: int) -> None:
        if key is not None:
            if key != own_key:
                raise ArgumentError(
                    "x must be quantized with w's rotation and codebook; got another weight's"
                )
        elif (size := format.options.get("block_size")) and size != (expected := self.hadamard_size(k)):
            raise ArgumentError(f"x must be rotated in blocks of {expected}, as w is; got block_size={size}")

    def codes(
        self, x: torch.Tensor, tensors: Tensors, eps: float = NORM_EPS, shift: float = 0.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rotation = tensors["permutation"], tensors["signs"], tensors["boundaries"] + shift
        return quantize_rotated(x, *rotation, self.hadamard_size(x.shape[-1]), eps=eps)

    def unrotated(self, rows: torch.Tensor, tensors: Tensors) -> torch.Tensor:
        size = self.hadamard_size(rows.shape[-1])
        signed = hadamard(rows, size) * size**-0.5 * tensors["signs"]
        return torch.empty_like(signed).index_copy_(-1, tensors["permutation"].long(), signed)

    def quantize(self, x: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        codes, norms = self.codes(x, tensors)
        return to_nibbles(codes), norms

    def operands(
        self, values: torch.Tensor, scales: torch.Tensor, tensors: Tensors
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        codes = from_nibbles(values, tensors["codes"].shape[1])
        return tensors["activation_codebook"].double()[codes.int()], scales.unsqueeze(-1)

    def disagreeing(
        self, values: torch.Tensor, scales: torch.Tensor, x: torch.Tensor, tensors: Tensors
    ) -> dict[str, tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        k = x.shape[-1]
        (least, norms), (most, _) = (self.codes(x, tensors, shift=side * _TIE * k**-0.5) for side in (1, -1))
        codes = from_nibbles(values, k)
        return {
            "norms": (~torch.isclose(scales, norms, rtol=1e-5, atol=0), scales, norms),
            "codes": ((codes < least) | (codes > most), codes, least),
        }


def given_together(tensors: Tensors, first: str, second: str) -> tuple[torch.Tensor, torch.Tensor] | None:
    if (first in tensors) != (second in tensors):
        raise ArgumentError(f"{first} and {second} must be given together; got only one")
    return (tensors[first], tensors[second]) if first in tensors else None


def seeded_rotation(k: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """The permutation and signs that OrbitQuant derives from a seed, on the CPU."""
    generator = torch.Generator().manual_seed(seed)
    permutation = torch.randperm(k, generator=generator, device="cpu")
    coins = torch.randint(0, 2, (k,), generator=generator, dtype=torch.int8, device="cpu")
    return permutation.int(), 2 * coins - 1


def hadamard(rows: torch.Tensor, size: int) -> torch.Tensor:
    """The unnormalized transform of each run of `size` values, nearest pairs first."""
    shape = rows.shape
    for level in range(size.bit_length() - 1):
        low, high = rows.reshape(rows.numel() >> (level + 1), 2, 1 << level).unbind(1)
        rows = torch.stack((low + high, low - high), dim=1)
    return rows.reshape(shape)


def quantize_rotated(
    x: torch.Tensor,
    permutation: torch.Tensor,
    signs: torch.Tensor,
    boundaries: torch.Tensor,
    size: int,
    inv_sqrt_block: float | None = None,
    eps: float = NORM_EPS,
) -> tuple[torch.Tensor, torch.Tensor]:
    """uint8 codes [..., K] of the rotated unit rows, and the rows' float32 norms."""
    x = x.detach().float()
    norms = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float64).float()
    rotated = hadamard(x.index_select(-1, permutation) * signs, size)
    unit = rotated * (size**-0.5 if inv_sqrt_block is None else inv_sqrt_block) / (norms.unsqueeze(-1) + eps)
    codes = torch.bucketize(unit.contiguous(), boundaries.contiguous(), out_int32=True)
    return codes.masked_fill_(unit.isnan(), 0).to(torch.uint8), norms  # no boundary is below a NaN

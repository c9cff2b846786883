"""nf4 and fp4: 4-bit indices into any 16 floats, which the weight keeps, against 16-bit tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kgen.common.lazy import torch
from kgen.common.tensors import check_finite, from_nibbles, in_groups, to_nibbles
from kgen.errors import ArgumentError
from kgen.formats.parts import SHARED, Dice, Part, Tensors
from kgen.formats.weights.levels import LevelFormat, with_negatives


@dataclass(frozen=True)
class TableFormat(LevelFormat):
    bits = 4
    options = {"group_size": (64, 32, 128)}
    decoder = "formats/decoders/table.cuh"
    decode_instructions = 5.5
    decoder_bytes = 32 << 10

    def arguments(self, packed: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return super().arguments(packed) | {"codebook": packed["levels"]}

    def parts(self, n: int, k: int) -> dict[str, Part]:
        return super().parts(n, k) | {"levels": Part("float32", (16,), SHARED, meaning="table")}

    def completed(self, tensors: Tensors) -> Tensors:
        """A power of two moves between levels and scales, so that the largest level is over 1/2, up to 1."""
        if "levels" not in tensors:
            return tensors | self.shared_tensors(tensors["codes"])
        largest = tensors["levels"].abs().max().item()
        if not 2.0**-64 <= largest <= 2.0**64:
            raise ArgumentError(f"the largest of levels must be from 2^-64 to 2^64 in size; got {largest}")
        power = 2.0 ** math.ceil(math.log2(largest))
        scales = tensors["scales"] * power
        check_finite("scales times the largest level", scales)
        return tensors | {"levels": tensors["levels"] / power, "scales": scales}

    def shared_tensors(self, weight: torch.Tensor) -> Tensors:
        return {"levels": weight.new_tensor(self.levels, dtype=torch.float32)}

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        return super().random(dice, n, k) | {"levels": dice.integers(-64, 65, 16) / 64}

    def values(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return tensors["levels"].double()[tensors["codes"][rows].int()]

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        """Byte f of each word holds two codes of field f."""
        return to_nibbles(in_groups(codes, self.block_k)).unflatten(-1, (self.fields, -1)).mT.flatten(1)

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        by_field = packed.view(len(packed), -1, self.block_bytes // self.fields, self.fields).mT.flatten(1)
        return from_nibbles(by_field, 2 * packed.shape[1])


class Nf4(TableFormat):
    name = "nf4"
    levels = (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    )  # fmt: skip


class Fp4(TableFormat):
    """bitsandbytes' levels, which are not E2M1's."""

    name = "fp4"
    levels = with_negatives(tuple(level / 12 for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)))

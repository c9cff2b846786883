"""What every weight format gives. The defaults are those of unsigned codes with a scale for each row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import lcm
from pathlib import Path
from typing import Any, ClassVar

from kgen.common.forks import cached_property
from kgen.common.lazy import torch
from kgen.common.sizes import ceil_div
from kgen.common.tensors import in_groups
from kgen.formats.activations.base import ActivationFormat, FloatActivations
from kgen.formats.format import Format
from kgen.formats.parts import SHARED, Dice, Part, Tensors
from kgen.formats.weights import lanes
from kgen.formats.weights.lanes import SEGMENT_BYTES


@dataclass(frozen=True)
class WeightFormat:
    """A subclass is a scheme, and an instance is that scheme with its options.

    Methods take a weight as `tensors`: its unpacked "codes" [N, K], and its `parts` by name.
    """

    format: Format

    name: ClassVar[str]
    bits: ClassVar[int]
    options: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # each one's values, the default first
    code_dtype: ClassVar[str] = "uint8"  # a name in torch

    @classmethod
    def variant(cls, format: Format) -> type[WeightFormat]:
        """The class that serves these options, where they change more than a property can."""
        return cls

    @cached_property
    def activations(self) -> ActivationFormat:
        return FloatActivations()

    # Its kernels. A template is a name under kgen/templates, or the path of another package's file.

    decoder: ClassVar[str | Path]
    scale_rule: ClassVar[str | Path] = "formats/scales/rows.cuh"
    loader: ClassVar[str | Path] = "formats/loaders/rows.cuh"
    decodes: ClassVar[bool] = True  # or the tensor cores take its bytes as they are
    decode_instructions: ClassVar[float] = 5.0  # for one operand register
    decoder_bytes: ClassVar[int] = 0  # of shared memory that the decoder keeps: a multiple of 1024
    grouped: ClassVar[bool] = False  # whether each row has scales of its own along K
    promoted: ClassVar[bool] = False  # whether a group's MMA result needs scaling, unless its operands had it

    scaling_decode_instructions: ClassVar[float] = 0.0

    @property
    def scaling_decoder(self) -> str | Path | None:
        """A second decoder, which rounds scaled weights to 8-bit operands and so spares a tile promotion."""
        return None

    @property
    def group_bytes(self) -> int:
        """The size of one `Group`."""
        return 0

    @property
    def scales_channels(self) -> bool:
        """Whether the epilogue has a scale for each row."""
        return True

    @cached_property
    def block_k(self) -> int:
        """The shortest run of a row that decodes on its own: whole segments, and whole swizzle atoms."""
        return lcm(128, lcm(8 * SEGMENT_BYTES, self.bits) // self.bits)

    @cached_property
    def block_bytes(self) -> int:
        return self.block_k * self.bits // 8

    @cached_property
    def fields(self) -> int:
        """The operand segments that one block decodes to."""
        return self.block_k * self.activations.operand_bytes // SEGMENT_BYTES

    @property
    def decoded_ahead(self) -> float:
        """The blocks' worth of registers that ptxas takes to start decoding early."""
        return 0.75 if self.group_bytes else 0

    @property
    def tuned_like(self) -> Format:
        """Options that move the same bytes and do like work share their tuning with this one."""
        return self.format

    def group_k(self, k: int) -> int:
        """The weights along K that one `Group` covers, or 0 where only the epilogue scales."""
        return 0

    def arguments(self, packed: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The fields of the kernels' `Weights` that it uses, beside the codes."""
        return {"scales": packed["scales"]}

    # How it lies in memory. Only the drop-ins' formats, in `borrowed`, differ here.

    borrowed: ClassVar[bool] = False  # whether the kernel ahead may still be writing it
    aligned: ClassVar[bool] = True  # whether it starts on 16 bytes
    multiples: ClassVar[tuple[int, int]] = (1, 1)  # of which N and K must be
    storage: ClassVar[str] = "packed"  # as manifests and tuning tables name it
    tuned_as: ClassVar[tuple[str, ...]] = ()  # other storages whose table entries suit it

    @property
    def tma_ready(self) -> bool:
        """Whether TMA can copy its codes and scales."""
        return True

    @property
    def layout_fields(self) -> dict[str, Any]:
        return {} if self.storage == WeightFormat.storage else {"storage": self.storage}

    def row_bytes(self, k: int) -> int:
        return ceil_div(k, self.block_k) * self.block_bytes

    def loading_rounds(self, depth: int) -> int:
        """The blocks' worth of registers that its loader's addresses take."""
        return 0

    def with_rows(self, n: int) -> WeightFormat:
        return self

    # Its tensors.

    def parts(self, n: int, k: int) -> dict[str, Part]:
        return {"scales": Part("float32", (n,))}

    def all_parts(self, n: int, k: int) -> dict[str, Part]:
        return self.parts(n, k) | self.activations.parts(k)

    def completed(self, tensors: Tensors) -> Tensors:
        """Fills in the parts that a caller may leave out, and checks values. It must round nothing."""
        return tensors

    @property
    def general_format(self) -> Format:
        """The options under which it holds any of its weights, so that unlike ones can be joined."""
        return self.format

    def generalized(self, tensors: Tensors) -> Tensors:
        """The same values in `general_format`."""
        return tensors

    def misfit(self, tensors: Tensors) -> str | None:
        """Why these values need `general_format`, if they do."""
        return None

    @property
    def bounds_scales(self) -> bool:
        """Whether scales can misfit by how far apart they are, whatever their type."""
        return False

    @property
    def wider_format(self) -> Format:
        """What holds the same codes and scales against 16-bit tokens, for a card that cannot run this."""
        return self.format

    # Quantizing.

    def shared_tensors(self, weight: torch.Tensor) -> Tensors:
        """The parts that are made once, from the whole matrix."""
        return {}

    def quantize(self, rows: torch.Tensor, shared: Tensors) -> Tensors:
        """The codes and the other parts, for a run of float32 rows."""
        raise NotImplementedError

    @classmethod
    def swept_options(cls, for_quantizer: bool) -> Mapping[str, tuple[Any, ...]]:
        return cls.options

    def random(self, dice: Dice, n: int, k: int) -> Tensors:
        """A weight for the sweeps. Its scaled values should be exact in bfloat16."""
        dtype, count = getattr(torch, self.code_dtype), 1 << self.bits
        low = -count // 2 if dtype.is_signed else 0
        codes = dice.integers(low, low + count, n, k, dtype=dtype)
        return {"codes": codes, "scales": dice.near_one(*self.parts(n, k)["scales"].shape) / count}

    # The reference. It must not use the packing below, so that a fault in either shows.

    def operands(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        """float64 [rows, K], with every scale that `scaled` does not apply."""
        return tensors["codes"][rows].double()

    def scaled(
        self, products: torch.Tensor, token_scales: torch.Tensor | None, tensors: Tensors, rows: slice
    ) -> torch.Tensor:
        """float32 [..., rows], rounded in the kernels' order."""
        return (products if token_scales is None else products * token_scales) * tensors["scales"][rows]

    def dequantize(self, tensors: Tensors, rows: slice) -> torch.Tensor:
        return self.operands(tensors, rows) * tensors["scales"][rows, None]

    # Packing: the inverse of its decoder and its scale rule. This layout may change with any release.

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        """uint8 [rows, K] to uint8 [rows, row_bytes]."""
        blocks = in_groups(codes, self.block_k)
        return lanes.to_lanes(blocks, self.bits, self.activations.operand_bytes).flatten(1)

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        """The padding comes back too."""
        blocks = packed.view(len(packed), -1, self.block_bytes)
        return lanes.from_lanes(blocks, self.bits, self.activations.operand_bytes).flatten(1)

    def spread_parts(self, parts: Tensors, n: int) -> Tensors:
        """What `pack_parts` takes: with an entry for each row, where kernels want one and rows share it."""
        return parts

    def pack_parts(self, parts: Tensors) -> Tensors:
        """All but the codes. The result may share memory with `parts`."""
        return parts

    def unpack_parts(self, packed: Tensors, k: int) -> Tensors:
        return packed

    # The saved form of all but the codes, which must load for ever.

    def saved_parts(self, n: int, k: int) -> dict[str, Part]:
        return self.all_parts(n, k)

    def to_saved(self, parts: Tensors) -> Tensors:
        return parts

    def from_saved(self, saved: Tensors) -> Tensors:
        return saved

    @cached_property
    def own_names(self) -> frozenset[str]:
        """The packed and saved tensors that each expert has for itself."""
        by_row = (name for name, part in self.parts(1, 1).items() if part.rows != SHARED)
        return frozenset(["codes", "groups", *by_row])


class StoredAsOperands(WeightFormat):
    """8-bit codes that the tensor cores take as they are."""

    bits = 8
    decoder = "formats/decoders/bytes.cuh"
    decodes = False
    decode_instructions = 1.0

    def pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return in_groups(codes, self.block_k).flatten(1)

    def unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        return packed

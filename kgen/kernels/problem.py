"""A problem: everything about a GEMM that is compiled in, apart from how it is tiled."""

from __future__ import annotations

from dataclasses import dataclass

from kgen.common.forks import cached_property
from kgen.errors import ArgumentError, ArgumentTypeError, DeviceError
from kgen.formats import (
    FP8_BLOCK,
    MAX_K,
    MAX_N,
    Format,
    Scheme,
    ceil_div,
    changed_options,
    checked_experts,
    checked_size,
    group_bits,
    round_up,
    scheme_of,
)
from kgen.jit.program import capability, checked_arch

FLOAT_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
_SPELLINGS = {"bfloat16": "bf16", "float16": "f16", "fp16": "f16", "float32": "f32", "fp32": "f32"}

# How weights lie in memory. A Weight's are "packed"; the others are borrowed by the drop-ins.
STORAGES = (
    "packed",  # row-major, each row padded to whole blocks
    "rows",  # row-major with no padding, every row on a multiple of 16 bytes
    "bytes",  # row-major at any address
    "bitnet",  # BitNet's tiles, with its way of scaling
)

# How a launch says which tokens meet which expert: see templates/schedules. The drop-ins use the last two.
ROUTINGS = ("offsets", "counts", "indices")
INDEXED_TOKENS = 128  # under "indices", the expert changes only at multiples of this


def float_name(argument: str, dtype: object) -> str:
    """kgen's name for a torch dtype or for its spelling. This needs no torch."""
    spelled = str(dtype).removeprefix("torch.")
    for name in FLOAT_BYTES:
        if name == _SPELLINGS.get(spelled, spelled):
            return name
    raise ArgumentTypeError(f"{argument} must be bfloat16, float16 or float32; got {dtype!r}")


@dataclass(frozen=True)
class Problem:
    format: Format
    n: int
    k: int
    arch: str
    dtype: str = "bf16"  # of float input
    out_dtype: str = "bf16"
    storage: str = "packed"
    part_starts: tuple[int, ...] = ()  # BitNet: the rows at which the next weight scale takes over
    scale_rows: int = FP8_BLOCK  # fp8: the weight rows that share a block's scale, 128 or 1
    exact: bool = False  # the GPTQ drop-in's: weights are freshly packed, and never rounded to 16 bits
    experts: int = 0  # each with a weight of [N, K]
    routing: str = "offsets"

    def __post_init__(self) -> None:
        checked = {
            "n": checked_size("n", self.n, 1, MAX_N),
            "k": checked_size("k", self.k, 1, MAX_K),
            "arch": checked_arch(self.arch),
            "dtype": float_name("dtype", self.dtype),
            "out_dtype": float_name("out_dtype", self.out_dtype),
            "part_starts": tuple(checked_size("a part's start", row, 0, MAX_N) for row in self.part_starts),
            "scale_rows": checked_size("scale_rows", self.scale_rows, 1, FP8_BLOCK),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.experts != 0:
            object.__setattr__(self, "experts", checked_experts("E", self.experts, self.n))
        if self.routing not in ROUTINGS:
            raise ArgumentError(f"routing must be one of {', '.join(ROUTINGS)}; got {self.routing!r}")
        if self.storage not in STORAGES:
            raise ArgumentError(f"storage must be one of {', '.join(STORAGES)}; got {self.storage!r}")
        if self.scheme.activation == "float" and self.dtype == "f32":
            raise ArgumentTypeError(
                f"dtype must be bfloat16 or float16 for {self.format.scheme}; got float32"
            )
        if self.operand == "e4m3" and capability(self.arch) < 89:
            raise DeviceError(f"fp8 needs FP8 tensor cores (sm_89 or later), which {self.arch} lacks")

    @cached_property
    def scheme(self) -> Scheme:
        return scheme_of(self.format)

    @property
    def label(self) -> str:
        """The format and shape as part of an identifier: w4a16_group_size_64_4096x4096."""
        options = (f"{name}_{value}".lower() for name, value in changed_options(self.format).items())
        return "_".join([self.format.scheme, *options, self.shape_text])

    @property
    def shape_text(self) -> str:
        return "x".join(str(size) for size in (self.experts, self.n, self.k) if size)

    @cached_property
    def schedule(self) -> str:
        return self.routing if self.experts else "dense"

    @cached_property
    def ragged(self) -> bool:
        """Whether each expert's tokens start a tile of their own."""
        return self.schedule in ("offsets", "counts")

    @cached_property
    def schedule_bytes(self) -> int:
        return 16 + 12 * self.experts * self.ragged

    @cached_property
    def preparation(self) -> str | None:
        """The last step between a problem's input and operand B, which a GEMM may take on itself."""
        return {"codebook": "expand", "float": None}.get(self.scheme.activation, "quantize")

    # The weights in memory.

    @property
    def borrowed(self) -> bool:
        """Whether the kernel ahead may still be writing them, as it never is a Weight's."""
        return self.storage != "packed" or self.exact

    @property
    def loader(self) -> str:
        return "bitnet" if self.storage == "bitnet" else "rows"

    @cached_property
    def weight_row_bytes(self) -> int:
        if self.storage == "packed":
            return self.scheme.row_bytes(self.k)
        return ceil_div(self.k * self.scheme.bits, 8)

    @property
    def weights_aligned(self) -> bool:
        return self.storage != "bytes" and self.weight_row_bytes % 16 == 0

    @cached_property
    def blocks(self) -> int:
        return ceil_div(self.k, self.scheme.block_k)

    # The scales.

    @property
    def scale_rule(self) -> str:
        return "parts" if self.storage == "bitnet" else self.scheme.scale_rule

    @cached_property
    def group_k(self) -> int:
        """The weights along K that one `Group` covers, or 0 where only the epilogue scales."""
        if self.scale_rule == "micro":
            return self.scheme.block_k
        if self.scale_rule == "groups":
            return int(self.format.group_size or self.blocks * self.scheme.block_k)
        return FP8_BLOCK if self.scale_rule == "blocks" else 0

    @property
    def groups(self) -> int:
        return ceil_div(self.k, self.group_k) if self.group_k else 1

    @cached_property
    def group_bytes(self) -> int:
        """The size of one `Group`."""
        if self.scheme.grouped:
            return group_bits(self.format) // 8 * (self.group_k // (self.format.group_size or self.group_k))
        return 4 if self.group_k else 0

    @property
    def promoted(self) -> bool:
        """Whether a group's sum needs scaling, unless its operands have been."""
        return self.scale_rule in ("groups", "blocks")

    @cached_property
    def tokens_grouped(self) -> bool:
        return self.format.options.get("activation_scale") == "block"

    @property
    def tokens_scaled(self) -> bool:
        return self.scheme.activation != "float" and not self.tokens_grouped

    # The tensor cores' side.

    @cached_property
    def operand(self) -> str:
        return {"float": self.dtype, "e4m3": "e4m3"}.get(self.scheme.activation, "i8")

    @cached_property
    def operand_row_bytes(self) -> int:
        if self.preparation == "expand":
            return round_up(self.k, self.scheme.block_k)
        return self.k * self.scheme.operand_bytes

    @property
    def step_k(self) -> int:
        return 32 // self.scheme.operand_bytes

    @property
    def sum(self) -> str:
        return "int" if self.operand == "i8" else "float"

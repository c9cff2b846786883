"""A problem: everything about a GEMM that is compiled in, apart from how it is tiled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kgen.common.environment import wants_invariance
from kgen.common.forks import cached_property
from kgen.common.sizes import MAX_EXPERTS, MAX_K, MAX_N, ceil_div, checked_experts, checked_size, float_name
from kgen.errors import ArgumentError, ArgumentTypeError, DeviceError
from kgen.formats import ActivationFormat, Format, WeightFormat, weight_format
from kgen.formats.format import changed_options
from kgen.formats.weights.borrowed import laid_out
from kgen.jit.program import HOPPER, capability, checked_arch
from kgen.kernels.epilogues import IDENTITY, Epilogue, epilogue_of

# How a launch says which tokens meet which expert: see templates/schedules.
OWN_ROUTINGS = ("offsets", "choices")
DROP_IN_ROUTINGS = ("counts", "indices")
ROUTINGS = (*OWN_ROUTINGS, *DROP_IN_ROUTINGS)
INDEXED_TOKENS = 128  # under "indices", the expert changes only at multiples of this

LAYOUT_FIELDS = ("storage", "part_starts", "scale_rows", "exact")


@dataclass(frozen=True, init=False)
class Problem:
    weights: WeightFormat
    n: int
    k: int
    arch: str
    dtype: str  # of float input
    out_dtype: str
    experts: int  # each with a weight of [N, K]
    routing: str
    epilogue: Epilogue
    batch_invariant: bool  # whether its kernels must share one order of additions. Exact sums need none

    def __init__(
        self,
        weights: Format | WeightFormat,
        n: int,
        k: int,
        arch: str,
        dtype: str = "bf16",
        out_dtype: str = "bf16",
        experts: int = 0,
        routing: str = "offsets",
        epilogue: Epilogue = IDENTITY,
        batch_invariant: bool = False,
    ) -> None:
        vars(self).update(
            weights=weight_format(weights) if isinstance(weights, Format) else weights,
            n=checked_size("n", n, 1, MAX_N),
            k=checked_size("k", k, 1, MAX_K),
            arch=checked_arch(arch),
            dtype=float_name("dtype", dtype),
            out_dtype=float_name("out_dtype", out_dtype),
            experts=0 if experts == 0 else checked_experts("E", experts, n),
            routing=routing,
            epilogue=epilogue,
        )
        vars(self).update(batch_invariant=batch_invariant and self.accumulator != "int")
        name = self.format.scheme
        if self.batch_invariant and self.weights.borrowed:
            raise ArgumentError("a drop-in's layout cannot be batch-invariant")
        if self.out_n != self.n and self.weights.borrowed:
            raise ArgumentError("a drop-in's layout takes no activation")
        if routing not in ROUTINGS:
            raise ArgumentError(f"routing must be one of {', '.join(ROUTINGS)}; got {routing!r}")
        if self.dtype not in self.activations.float_types:
            raise ArgumentTypeError(f"dtype must be bfloat16 or float16 for {name}; got float32")
        if capability(self.arch) < (least := self.activations.least_capability):
            raise DeviceError(f"{name} needs FP8 tensor cores (sm_{least} or later), which {self.arch} lacks")

    @classmethod
    def of_shape(cls, format: Format, shape: tuple[int, ...], arch: str, dtype: str) -> Problem:
        """For (N, K) or (E, N, K), in the environment's mode."""
        *experts, n, k = shape
        count = checked_size("E", experts[0], 1, MAX_EXPERTS) if experts else 0
        return cls(format, n, k, arch, dtype, dtype, count, batch_invariant=wants_invariance())

    # As manifests, the sweeps' cases and pickles have it.

    @property
    def stored_fields(self) -> dict[str, Any]:
        stored = {name: getattr(self, name) for name in ("n", "k", "arch", "dtype", "out_dtype")}
        stored |= self.weights.layout_fields | ({"experts": self.experts} if self.experts else {})
        stored |= self.epilogue.stored_fields | ({"batch_invariant": True} if self.batch_invariant else {})
        return stored | ({} if self.routing == ROUTINGS[0] else {"routing": self.routing})

    @classmethod
    def from_stored(cls, format: Format, **fields: Any) -> Problem:
        layout = {name: fields.pop(name) for name in LAYOUT_FIELDS if name in fields}
        epilogue = epilogue_of(fields.pop("activation", None))
        return cls(laid_out(format, **layout), **fields, epilogue=epilogue)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "weights" not in state:  # the first release's
            names = "format", "n", "k", "arch", "dtype", "out_dtype", "experts", "routing", *LAYOUT_FIELDS
            state = vars(self.from_stored(**{name: state[name] for name in names}))
        state = {"batch_invariant": False} | state
        vars(self).update({name: state[name] for name in self.__dataclass_fields__})

    @property
    def format(self) -> Format:
        return self.weights.format

    @cached_property
    def activations(self) -> ActivationFormat:
        return self.weights.activations

    @property
    def surveyed(self) -> bool:
        """Whether select/correction.py knows its kind. Experts and drop-ins cannot load early."""
        return self.arch == HOPPER and not (self.experts or self.weights.borrowed)

    @property
    def label(self) -> str:
        """The format and shape as part of an identifier: w4a16_group_size_64_4096x4096."""
        options = (f"{name}_{value}".lower() for name, value in changed_options(self.format).items())
        uses = self.epilogue.label, "invariant" * self.batch_invariant
        return "_".join(filter(None, [self.format.scheme, *options, self.shape_text, *uses]))

    @property
    def shape_text(self) -> str:
        return "x".join(str(size) for size in (self.experts, self.n, self.k) if size)

    @property
    def out_n(self) -> int:
        return self.epilogue.out_channels(self.n)

    @property
    def gated(self) -> bool:
        return self.epilogue.parts > 1

    # The schedule.

    @cached_property
    def schedule(self) -> str:
        return self.routing if self.experts else "dense"

    @cached_property
    def ragged(self) -> bool:
        """Whether each expert's tokens start a tile of their own."""
        return self.schedule in ("offsets", "counts")

    @property
    def tile_tokens_divide(self) -> int:
        """What a tile's tokens must divide so as not to straddle two experts, or 0."""
        return {"choices": 1, "indices": INDEXED_TOKENS}.get(self.schedule, 0)

    @cached_property
    def schedule_bytes(self) -> int:
        return 16 + 12 * self.experts * self.ragged

    # The weights.

    @cached_property
    def weight_row_bytes(self) -> int:
        return self.weights.row_bytes(self.k)

    @property
    def weights_aligned(self) -> bool:
        return self.weights.aligned and self.weight_row_bytes % 16 == 0

    @cached_property
    def blocks(self) -> int:
        return ceil_div(self.k, self.weights.block_k)

    @cached_property
    def group_k(self) -> int:
        return self.weights.group_k(self.k)

    @property
    def groups(self) -> int:
        return ceil_div(self.k, self.group_k) if self.group_k else 1

    @property
    def rounds_weights(self) -> bool:
        """Whether every kernel rounds scaled weights to int8, as tall tiles do. Their sums are then exact."""
        return self.batch_invariant and bool(self.weights.scaling_decoder)

    # The tokens.

    @cached_property
    def last_prologue(self) -> str | None:
        """The last step between the input and operand B, which a GEMM may take on itself."""
        return self.activations.prologues[-1] if self.activations.quantized else None

    @cached_property
    def expands(self) -> bool:
        """Whether an Activation's values are not yet operands."""
        return len(self.activations.prologues) > 1

    @cached_property
    def tokens_grouped(self) -> bool:
        return bool(self.activations.group_k)

    @property
    def tokens_scaled(self) -> bool:
        return self.activations.quantized and not self.tokens_grouped

    # The tensor cores' side.

    @cached_property
    def operand(self) -> str:
        return self.activations.operand(self.dtype)

    @cached_property
    def operand_row_bytes(self) -> int:
        return self.activations.operand_row_bytes(self.k)

    @property
    def step_k(self) -> int:
        return 32 // self.activations.operand_bytes

    @property
    def mma_result(self) -> str:
        return "int" if self.operand == "i8" else "float"

    @property
    def accumulator(self) -> str:
        return "float" if self.weights.promoted else self.mma_result

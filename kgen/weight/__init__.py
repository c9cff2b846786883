"""A quantized matrix, packed for the kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from kgen.common.checks import refuse_capture
from kgen.common.sizes import MAX_N, checked_experts, checked_size
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import Format, weight_format
from kgen.formats.format import as_format
from kgen.quant import reference, slicing
from kgen.quant.plain import PlainWeight
from kgen.quant.validation import checked_plain
from kgen.weight import packing, saved, stacking, storage
from kgen.weight.operands import Operands


class Weight:
    """A quantized [N, K] matrix, or [E, N, K] experts. `kgen.quantize` and the class methods make one.

    Kernels may read a weight before the kernel ahead of them has finished. So on a GPU, whatever writes
    or adopts its storage waits until that is written, and is refused during CUDA graph capture.
    """

    __slots__ = (
        "__weakref__",
        "_bindings",
        "_device",
        "_experts",
        "_format",
        "_gemm_k",
        "_input_key",
        "_k",
        "_n",
        "_operands",
        "_tensors",
        "_weights",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError(
            "make a Weight with kgen.quantize, Weight.from_codes or Weight.from_state_dict"
        )

    @classmethod
    def _adopting(cls, format: Format, k: int, tensors: dict[str, torch.Tensor]) -> Weight:
        self = object.__new__(cls)
        self._hold(format, k, tensors)
        return self

    def _hold(self, format: Format, k: int, tensors: dict[str, torch.Tensor]) -> None:
        self._format, self._n, self._k = format, tensors["codes"].shape[-2], k
        self._experts = len(tensors["codes"]) if tensors["codes"].dim() == 3 else 0
        self._weights, self._tensors = weight_format(format), tensors
        self._device = tensors["codes"].device
        self._gemm_k = len(tensors["columns"]) if "columns" in tensors else k  # uneven groups are padded
        self._bindings: dict[Any, Any] = {}  # the runtime's caches of addresses
        self._operands = Operands(self)
        storage.await_filling(self._device)
        self._input_key = self._weights.activations.input_key(tensors, k)

    @classmethod
    def _from_plain(cls, plain: PlainWeight) -> Weight:
        refuse_capture("packing a weight", plain.codes.device)
        return cls._adopting(plain.format, plain.codes.shape[1], packing.pack(plain))

    @classmethod
    def _from_experts(cls, count: int, plain_for: Callable[[int], PlainWeight]) -> Weight:
        """Holds one expert at a time beside the result."""
        plain = plain_for(0)
        refuse_capture("packing a weight", plain.codes.device)
        format, k, stack = plain.format, plain.codes.shape[1], stacking.Stack(plain.weights, count)
        for expert in range(count):
            if expert and (plain := plain_for(expert)).format != format:
                del stack, plain
                return cls._from_experts(count, lambda expert: plain_for(expert).generalized())
            stack.add(packing.pack(plain))
            del plain
        return cls._adopting(format, k, stack.tensors)

    def _plain(self, expert: int = 0) -> PlainWeight:
        tensors = stacking.of_expert(self._weights, self._tensors, expert) if self._experts else self._tensors
        return packing.unpack(self._weights, self._k, tensors)

    def _made(self, plain_for: Callable[[int], PlainWeight]) -> Weight:
        """A weight with as many experts as this one, or likewise none."""
        return (
            self._from_experts(self._experts, plain_for) if self._experts else self._from_plain(plain_for(0))
        )

    @classmethod
    def from_codes(
        cls,
        format: str | Format,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
        *,
        g_idx: torch.Tensor | None = None,
        input_scale: torch.Tensor | float | None = None,
        levels: torch.Tensor | None = None,
        global_scale: torch.Tensor | float | None = None,
        codebook: torch.Tensor | None = None,
        step: float | None = None,
        activation_codebook: torch.Tensor | None = None,
        activation_step: float | None = None,
        permutation: torch.Tensor | None = None,
        signs: torch.Tensor | None = None,
        boundaries: torch.Tensor | None = None,
        **options: Any,
    ) -> Weight:
        """Packs [N, K] codes with their scales, on their device. No value is rounded. `stack` makes experts.

        wNa16 takes `scales` and `zeros` as [N, groups]. Given a scheme's name and no `scale_bits`, it picks
        32 if the values need it. `g_idx` gives each column's group, where that is not k // group_size.
        `input_scale` is a static scale for 8-bit activations. `levels` replaces the 16 values of nf4 or fp4.
        `global_scale` divides nvfp4's weights. The keywords from `codebook` to `boundaries` are w4a4's: the
        activation's codebook defaults to the weight's, the boundaries to its midpoints, and the rest to
        `quantize`'s. A registered format's own tensors go under their names.
        """
        if isinstance(codes, torch.Tensor):
            refuse_capture("Weight.from_codes", codes.device)
        given = {
            "scales": scales,
            "zeros": zeros,
            "g_idx": g_idx,
            "input_scale": input_scale,
            "levels": levels,
            "global_scale": global_scale,
            "codebook": codebook,
            "step": step,
            "activation_codebook": activation_codebook,
            "activation_step": activation_step,
            "permutation": permutation,
            "signs": signs,
            "boundaries": boundaries,
        }
        declared = weight_format(as_format(format)).all_parts(1, 1)
        given |= {name: options.pop(name) for name in options.keys() & declared}
        chosen = as_format(format, **options)
        fixed = chosen.options if isinstance(format, Format) else options
        return cls._from_plain(checked_plain(chosen, codes, given, fixed))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._experts, self._n, self._k) if self._experts else (self._n, self._k))

    @property
    def format(self) -> Format:
        return self._format

    @property
    def device(self) -> torch.device:
        return self._device

    def dequantize(self) -> torch.Tensor:
        """The float32 values that the codes stand for, with any rotation undone."""
        if not self._experts:
            return reference.dequantize(self._plain())
        values = torch.empty(self.shape, dtype=torch.float32, device=self._device)
        for expert in range(self._experts):
            values[expert] = reference.dequantize(self._plain(expert))
        return values

    def to(self, device: torch.device | str | int) -> Weight:
        """This weight if it is there already, and otherwise a copy."""
        target = storage.checked_device(device)
        return self if target == self._device else self._copied_to(target)

    def _copied_to(self, device: torch.device) -> Weight:
        for end in (self._device, device):
            refuse_capture("copying a weight", end)
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self._tensors.items()}
        return self._adopting(self._format, self._k, tensors)

    def copy_(self, other: Weight) -> Weight:
        """Takes another weight's values at this one's addresses, so that captured graphs stay valid."""
        if not isinstance(other, Weight):
            raise ArgumentTypeError(f"other must be a kgen.Weight; got {type(other).__name__}")
        if (other._format, other.shape) != (self._format, self.shape):
            raise ArgumentError(
                f"other must be {self._format} of shape {list(self.shape)}; "
                f"got {other._format} of shape {list(other.shape)}"
            )
        storage.check_same_layout(other._tensors, self._tensors)
        for end in (self._device, other._device):
            refuse_capture("Weight.copy_", end)
        storage.await_all_streams(self._device)
        with torch.inference_mode():  # tensors made in inference mode can be written only in it
            for name, tensor in self._tensors.items():
                tensor.copy_(other._tensors[name])
        storage.await_filling(self._device)
        self._input_key = self._weights.activations.input_key(self._tensors, self._k)
        return self

    def shard(self, dim: int, start: int, stop: int) -> Weight:
        """A copy of `start:stop` along a dimension of `shape`, with exactly its values.

        A cut through groups may give a smaller `group_size`. A cut that cannot be exact is refused.
        """
        dims = len(self.shape)
        dim = checked_size("dim", dim, -dims, dims - 1) % dims
        start = checked_size("start", start, 0, self.shape[dim] - 1)
        stop = checked_size("stop", stop, start + 1, self.shape[dim])
        refuse_capture("Weight.shard", self._device)
        if dim == dims - 3:
            return self._from_experts(stop - start, lambda expert: self._plain(start + expert))
        cut = slicing.cut_columns if dim == dims - 1 else slicing.cut_rows
        return self._made(lambda expert: cut(self._plain(expert), start, stop))

    @classmethod
    def cat(cls, weights: Iterable[Weight]) -> Weight:
        """Joins weights along N, so that layers with one input cost one launch."""
        weights = _checked_weights("Weight.cat", weights)
        first = weights[0]
        for index, weight in enumerate(weights):
            if (count := weight._experts) != first._experts:
                raise ArgumentError(f"weights[{index}] must have {first._experts} experts too; got {count}")
        checked_size("the total N of weights", sum(weight._n for weight in weights), 1, MAX_N)
        return first._made(lambda expert: slicing.join_rows([weight._plain(expert) for weight in weights]))

    @classmethod
    def stack(cls, weights: Iterable[Weight]) -> Weight:
        """Makes [E, N, K] experts of [N, K] weights that can take the same quantized input."""
        weights = _checked_weights("Weight.stack", weights)
        checked_experts("E", len(weights), weights[0]._n)
        if len({weight._format for weight in weights}) > 1:
            weights = [weight._generalized() for weight in weights]
        first = weights[0]
        wanted = first._format, [first._n, first._k], first._device
        for index, weight in enumerate(weights):
            if (found := (weight._format, list(weight.shape), weight._device)) != wanted:
                text = "{} of shape {} on {}".format
                raise ArgumentError(f"weights[{index}] must be {text(*wanted)}; got {text(*found)}")
        return cls._adopting(
            first._format, first._k, stacking.stacked(first._weights, [weight._tensors for weight in weights])
        )

    def _generalized(self) -> Weight:
        return self._made(lambda expert: self._plain(expert).generalized())

    def state_dict(self) -> dict[str, torch.Tensor]:
        """A copy in the saved form, which later releases load too. It holds only tensors."""
        refuse_capture("Weight.state_dict", self._device)
        if self._experts:
            return saved.save_experts(self._format, self._experts, self._plain)
        return saved.save(self._plain())

    @classmethod
    def from_state_dict(cls, state: Mapping[str, torch.Tensor]) -> Weight:
        """The weight that `state_dict` saved, on the device of `state["codes"]`."""
        if isinstance(state, Mapping) and isinstance(state.get("codes"), torch.Tensor):
            refuse_capture("Weight.from_state_dict", state["codes"].device)
        if experts := saved.split_experts(state):
            return cls._from_experts(len(experts), lambda expert: saved.load(experts[expert]))
        return cls._from_plain(saved.load(state))

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The live storage, with no copy. Its names and contents are opaque, and not for saving.

        After writing through it, call `with_tensors`, which synchronizes, and use the weight that returns.
        """
        return {name: tensor.detach() for name, tensor in self._tensors.items()}

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Weight:
        """A weight of this format and shape that lives in the caller's tensors, which mirror `tensors`."""
        adopted = storage.checked_storage(tensors, like=self._tensors)
        refuse_capture("Weight.with_tensors", adopted["codes"].device)
        storage.await_all_streams(adopted["codes"].device)
        return self._adopting(self._format, self._k, adopted)

    def __copy__(self) -> Weight:
        return self  # an alias could not follow `copy_`

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        return self._copied_to(self._device)

    # Pickles hold the saved form, so they outlive the packed layout.
    def __getstate__(self) -> dict[str, torch.Tensor]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, torch.Tensor]) -> None:
        loaded = self.from_state_dict(state)
        self._hold(loaded._format, loaded._k, loaded._tensors)

    def __repr__(self) -> str:
        return f"Weight({self._format}, shape={list(self.shape)}, device={str(self._device)!r})"


def _checked_weights(action: str, given: Iterable[Weight]) -> list[Weight]:
    if not isinstance(given, Iterable):
        raise ArgumentTypeError(f"weights must be a list of kgen.Weight; got {type(given).__name__}")
    weights = list(given)
    if not weights:
        raise ArgumentError("weights must hold at least one kgen.Weight; got none")
    for index, weight in enumerate(weights):
        if not isinstance(weight, Weight):
            raise ArgumentTypeError(f"weights[{index}] must be a kgen.Weight; got {type(weight).__name__}")
        refuse_capture(action, weight._device)
    return weights

"""A vLLM quantization method that runs GPTQ and AWQ checkpoints on kgen, through its public names alone.

The plugin knows no file layout. It collects each layer's stored tensors whole, and leaves reading, cutting
and joining to kgen, which can cut inside a group and under act-order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.models.utils import WeightsMapper
from vllm.model_executor.utils import set_weight_attrs

import kgen

STORED = ("qweight", "qzeros", "scales", "g_idx", "weight")  # the last is of a layer that was left in floats
Matrix = kgen.Weight | torch.Tensor


def register() -> None:
    register_quantization_config("kgen")(KgenConfig)


class KgenConfig(QuantizationConfig):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> KgenConfig:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return (
            "kgen" if user_quant == "kgen" and hf_quant_cfg.get("quant_method") in ("gptq", "awq") else None
        )

    def get_name(self) -> str:
        return "kgen"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["quantize_config.json"]

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        return WeightsMapper()  # vLLM's own would drop g_idx

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> KgenLinearMethod | None:
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        names = [parent + dot + part for part in self.packed_modules_mapping.get(leaf, [leaf])]
        return KgenLinearMethod(self.settings, prefix, names)


class KgenLinearMethod(LinearMethodBase):
    """Serves one layer. `names` are the checkpoint's layers that vLLM joins into it."""

    def __init__(self, settings: dict[str, Any], prefix: str, names: list[str]) -> None:
        self.settings, self.prefix, self.names = settings, prefix, names
        self.stored: dict[int | None, dict[str, torch.Tensor]] = defaultdict(dict)

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.rows, self.columns = output_partition_sizes, input_size_per_partition
        for name in STORED:
            inbox = torch.nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
            set_weight_attrs(inbox, {"weight_loader": partial(self.collect, name)})
            layer.register_parameter(name, inbox)

    def collect(self, name: str, inbox: torch.Tensor, tensor: torch.Tensor, part: Any = None) -> None:
        self.stored[{"q": 0, "k": 1, "v": 2}.get(part, part)][name] = tensor

    def process_weights_after_loading(self, layer: Any) -> None:
        inbox = layer.qweight
        parts = zip(self.whole_parts(layer, inbox.device), self.rows, strict=True)
        shards = [self.own_shard(layer, part, rows) for part, rows in parts]
        for name in STORED:
            delattr(layer, name)
        self.stored.clear()
        layer.matrices = []
        for index, matrix in enumerate(joined(shards)):
            if isinstance(matrix, kgen.Weight):  # vLLM owns the memory, and the Weight lives in it
                owned = {name: adopt(layer, f"{name}_{index}", t) for name, t in matrix.tensors.items()}
                layer.matrices.append(matrix.with_tensors(owned))
            else:
                layer.matrices.append(adopt(layer, f"weight_{index}", matrix.to(inbox.dtype).contiguous()))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if len(layer.matrices) == 1:
            return multiply(x, layer.matrices[0], bias)
        y = torch.cat([multiply(x, matrix, None) for matrix in layer.matrices], -1)
        return y if bias is None else y + bias

    def whole_parts(self, layer: Any, device: torch.device) -> Iterator[Matrix]:
        if None not in self.stored:
            for index, name in enumerate(self.names):
                yield self.read(name, self.stored[index], device)
            return
        whole = self.read(self.prefix, self.stored[None], device)  # one part, or several joined in the file
        sizes = layer.output_sizes if len(self.rows) > 1 else [layer.output_size]
        if sum(sizes) != whole.shape[0]:
            raise ValueError(f"{self.prefix} must have {sum(sizes)} rows; got {whole.shape[0]}")
        for size, stop in zip(sizes, accumulate(sizes)):
            yield cut(whole, 0, stop - size, stop)

    def read(self, name: str, tensors: dict[str, torch.Tensor], device: torch.device) -> Matrix:
        tensors = {key: tensor.to(device) for key, tensor in tensors.items()}
        if tensors.keys() == {"weight"}:
            return tensors["weight"]
        return kgen.from_checkpoint(tensors, self.settings, name=name)

    def own_shard(self, layer: Any, part: Matrix, rows: int) -> Matrix:
        for dim, size in enumerate((rows, self.columns)):
            ranks_a_shard = layer.tp_size * size // part.shape[dim]  # several, for key heads or no cut
            start = layer.tp_rank // ranks_a_shard * size
            part = cut(part, dim, start, start + size)
        return part


def cut(matrix: Matrix, dim: int, start: int, stop: int) -> Matrix:
    if stop - start == matrix.shape[dim]:
        return matrix
    if isinstance(matrix, kgen.Weight):
        return matrix.shard(dim, start, stop)
    return matrix.narrow(dim, start, stop - start).clone()


def joined(parts: Sequence[Matrix]) -> Sequence[Matrix]:
    """One Weight, for one launch, unless the parts differ in format or act-order, or one is in floats."""
    try:
        return [kgen.Weight.cat(parts)] if len(parts) > 1 else parts
    except kgen.KgenError:
        return parts


def adopt(layer: torch.nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
    layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return getattr(layer, name)


def multiply(x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    if isinstance(matrix, kgen.Weight):
        return kgen.linear(x, matrix, bias)
    return torch.nn.functional.linear(x, matrix, bias)

"""The linear layers of a decoder model, read from its Hugging Face config.json."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from kgen.checkpoints.limits import check_model_sizes
from kgen.checkpoints.method import Layout, Method
from kgen.checkpoints.methods import method_of
from kgen.checkpoints.settings import HEAD
from kgen.common import jsonfile
from kgen.common.sizes import MAX_EXPERTS, MAX_K, MAX_N, ceil_div, checked_size
from kgen.errors import ArgumentError, KgenError
from kgen.formats import Format, weight_format
from kgen.formats.grouping import cut_counts, fitting_format, gathered_width, needs_padding
from kgen.formats.parts import ALL_ROWS
from kgen.formats.spelling import Shape

Config = Mapping[str, Any]
Shapes = list[Shape]

_NESTS = ("text_config", "llm_config", "language_config")  # where multimodal models keep their decoder
# A config with one of these has layers that the usual sizes do not describe.
_UNSUPPORTED = {
    "kv_lora_rank": "latent attention",
    "linear_num_value_heads": "linear attention",
    "mamba_d_state": "state-space layers",
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERT_WIDTHS = {"qwen3_moe": "moe_intermediate_size", "mixtral": "intermediate_size"}  # by model_type
_INSTEAD = "give its layers with --shape, or record a run with KGEN_RECORD and use --manifest"


class Packed(NamedTuple):
    format: Format
    shape: Shape
    gemm_k: int  # more than K where groups are padded


@dataclass(frozen=True)
class ModelConfig:
    path: Path
    fields: Config  # the decoder's, over the outer model's

    @classmethod
    def read(cls, path: Path) -> ModelConfig:
        path = path / "config.json" if path.is_dir() else path
        if not path.exists():
            raise ArgumentError(f"--model takes a local folder or its config.json; there is no {path}")
        outer = jsonfile.read_object(path)
        check_model_sizes(outer, str(path))
        inner: Config = next((outer[name] for name in _NESTS if isinstance(outer.get(name), dict)), {})
        return cls(path, outer | {name: value for name, value in inner.items() if value is not None})

    @property
    def dtype(self) -> str:
        return "float16" if self._type == "float16" else "bfloat16"

    @property
    def _type(self) -> object:
        return self.fields.get("dtype") or self.fields.get("torch_dtype")

    def shapes(self, tp: int = 1) -> Shapes:
        """The shape of each projection on one of `tp` ranks, both apart and fused as servers fuse them."""
        apart, fused, cut_along_k = self._projections(tp)
        return list(dict.fromkeys([*apart, *fused, *cut_along_k]))

    def row_parallel_shapes(self, tp: int) -> Shapes:
        """Those of `shapes` that a RowParallelLinear can hold, which takes no experts."""
        *_, cut_along_k = self._projections(tp)
        return [shape for shape in cut_along_k if len(shape) == 2]

    def gated_shapes(self, tp: int) -> Shapes:
        """Those of `shapes` that are a gate and an up projection."""
        _, (_, *gated), _ = self._projections(tp)
        return gated

    def weights(self, tp: int = 1, more_shapes: Sequence[Shape] = ()) -> list[Packed]:
        """Whatever the checkpoint's layers become once they are loaded, fused and sharded."""
        method, (apart, fused, cut_along_k) = self._method(), self._projections(tp)
        whole, found = [*apart, *fused, *more_shapes], []
        for layout in method.layouts:
            if layout.reorders and tp > 1:
                raise ArgumentError(
                    f"{self.path} has act-order, so its shards' sizes depend on its tensors: "
                    "record a run with KGEN_RECORD and use --manifest"
                )
            head = self._head(tp) if method.layout(HEAD, ["Linear"]) == layout else []
            for shape in (*whole, *head):
                for format in self._loaded_formats(layout, shape[-1]):
                    found.append(_packed(format, shape, layout.reorders))
                    weights = weight_format(format)
                    if shape in fused and any(part.rows == ALL_ROWS for part in weights.parts(1, 1).values()):
                        by_row = weights.general_format  # Weight.cat keeps each part's scale
                        found.append(Packed(by_row, shape, shape[-1]))
            for shape, rank in product(cut_along_k, range(tp)):
                start = rank * shape[-1] if tp > 1 else None
                formats = self._loaded_formats(layout, tp * shape[-1])
                found += [_packed(format, shape, layout.reorders, start) for format in formats]
        return list(dict.fromkeys(found))

    def _method(self) -> Method:
        stored, beside = self.fields.get("quantization_config"), self.path.with_name("quantize_config.json")
        path = beside if stored is None and beside.exists() else self.path
        if path is beside:
            stored = jsonfile.read_object(beside)
        if not stored:
            raise ArgumentError(f"{self.path} has no quantization_config: name a format with --scheme")
        if isinstance(stored, dict) and stored.get("quant_method") == "kgen":
            raise ArgumentError(
                f"{self.path} was saved by kgen, which keeps formats with the tensors: name each with "
                "--scheme, or record a run with KGEN_RECORD and use --manifest"
            )
        try:
            return method_of(stored, f"{path.name}: quantization_config")
        except KgenError as error:
            raise ArgumentError(f"cannot tell a format from {path} ({error}): use --scheme") from error

    def _loaded_formats(self, layout: Layout, k: int) -> list[Format]:
        format = layout.format_at(k)
        if layout.scales_in_model_type and self._type == "float32":
            return [format, weight_format(format).general_format]  # the values decide
        return [format]

    def _projections(self, tp: int) -> tuple[Shapes, Shapes, Shapes]:
        """Those that are cut along N, apart and fused, and those that are cut along K."""
        for name, what in _UNSUPPORTED.items():
            if self.fields.get(name):
                raise ArgumentError(f"{self.path} has {what} ({name}), which --model cannot size: {_INSTEAD}")
        hidden, heads = self._size("hidden_size"), self._size("num_attention_heads")
        head_dim = self._size("head_dim", hidden // heads)
        kv_heads = self._size("num_key_value_heads", heads)
        q = head_dim * self._share("num_attention_heads", heads, tp)
        # With more ranks than key-value heads, each rank holds a copy of one.
        kv = head_dim * (1 if tp % kv_heads == 0 else self._share("num_key_value_heads", kv_heads, tp))
        apart: Shapes = [(q, hidden), (kv, hidden)]
        fused: Shapes = [(q + 2 * kv, hidden)]
        cut_along_k: Shapes = [(hidden, q)]
        experts = self._experts(tp)
        if experts:
            count, inner = experts
            fused.append((count, 2 * inner, hidden))
            cut_along_k.append((count, hidden, inner))
        if not experts or self.fields.get("mlp_only_layers") or self._size("decoder_sparse_step", 1) > 1:
            mlp = self._share("intermediate_size", self._size("intermediate_size"), tp)
            apart.append((mlp, hidden))
            fused.append((2 * mlp, hidden))
            cut_along_k.append((hidden, mlp))
        for *_, n, k in (*apart, *fused, *cut_along_k):
            checked_size(f"a layer's N in {self.path}", n, 1, MAX_N)
            checked_size(f"a layer's K in {self.path}", k, 1, MAX_K)
        return apart, fused, cut_along_k

    def _experts(self, tp: int) -> tuple[int, int] | None:
        """Their count, and one rank's share of their width."""
        name = next(
            (name for name in (*_EXPERT_COUNTS, "moe_intermediate_size") if self.fields.get(name)), None
        )
        if name is None:
            return None
        width = _EXPERT_WIDTHS.get(str(self.fields.get("model_type")))
        if width is None or name not in _EXPERT_COUNTS:
            known = " and ".join(_EXPERT_WIDTHS)
            raise ArgumentError(
                f"{self.path} has experts ({name}), which --model sizes only for {known}: {_INSTEAD}"
            )
        count = checked_size(f"{name} in {self.path}", self._size(name), 1, MAX_EXPERTS)
        return count, self._share(width, self._size(width), tp)

    def _head(self, tp: int) -> Shapes:
        if self.fields.get("vocab_size") is None:
            return []
        return [(ceil_div(self._size("vocab_size"), tp), self._size("hidden_size"))]

    def _size(self, name: str, default: int | None = None) -> int:
        value = default if self.fields.get(name) is None else self.fields[name]
        if value is None:
            raise ArgumentError(f"{self.path} has no {name}: {_INSTEAD}")
        return checked_size(f"{name} in {self.path}", value, 1, MAX_N)

    def _share(self, name: str, whole: int, tp: int) -> int:
        if whole % tp:
            raise ArgumentError(f"--tp {tp} does not divide {name} = {whole} in {self.path}")
        return whole // tp


def _packed(format: Format, shape: Shape, reordered: bool, start: int | None = None) -> Packed:
    """`start` is where a shard begins along K."""
    k = shape[-1]
    if not format.options.get("group_size"):
        return Packed(format, shape, k)
    counts = cut_counts(format.group_size, start or 0, (start or 0) + k)
    if start is not None:
        format = fitting_format(format, counts)
    gathered = reordered or needs_padding(counts, format.group_size)
    return Packed(format, shape, gathered_width(counts, format.group_size) if gathered else k)

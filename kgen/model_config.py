"""The linear layers of a decoder model, read from its Hugging Face config.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen import jsonfile
from kgen.errors import ArgumentError, KgenError
from kgen.formats import MAX_N, Format, checked_size

Config = Mapping[str, Any]

_NESTS = ("text_config", "llm_config", "language_config")  # where multimodal models keep their decoder
# A config with one of these has layers that the usual sizes do not describe.
_UNSUPPORTED = {
    **dict.fromkeys(
        ("num_experts", "num_local_experts", "n_routed_experts", "moe_intermediate_size"), "experts"
    ),
    "kv_lora_rank": "latent attention",
    "linear_num_value_heads": "linear attention",
    "mamba_d_state": "state-space layers",
}
_INSTEAD = "give its layers with --shape, or record a run with KGEN_RECORD and use --manifest"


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
        inner: Config = next((outer[name] for name in _NESTS if isinstance(outer.get(name), dict)), {})
        return cls(path, outer | {name: value for name, value in inner.items() if value is not None})

    @property
    def dtype(self) -> str:
        stored = self.fields.get("dtype") or self.fields.get("torch_dtype")
        return "float16" if stored == "float16" else "bfloat16"

    def shapes(self, tp: int = 1) -> list[tuple[int, int]]:
        """(N, K) of each projection on one of `tp` ranks, both apart and fused as servers fuse them."""
        for name, what in _UNSUPPORTED.items():
            if self.fields.get(name):
                raise ArgumentError(f"{self.path} has {what} ({name}), which --model cannot size: {_INSTEAD}")
        hidden, heads = self._size("hidden_size"), self._size("num_attention_heads")
        head_dim = self._size("head_dim", hidden // heads)
        kv_heads = self._size("num_key_value_heads", heads)
        q = head_dim * self._share("num_attention_heads", heads, tp)
        # With more ranks than key-value heads, each rank holds a copy of one.
        kv = head_dim * (1 if tp % kv_heads == 0 else self._share("num_key_value_heads", kv_heads, tp))
        mlp = self._share("intermediate_size", self._size("intermediate_size"), tp)
        from_hidden = [(n, hidden) for n in (q, kv, q + 2 * kv, mlp, 2 * mlp)]
        return list(dict.fromkeys([*from_hidden, (hidden, q), (hidden, mlp)]))

    def formats(self) -> list[Format]:
        """The formats that the checkpoint is stored in."""
        stored = self.fields.get("quantization_config")
        if not isinstance(stored, dict):
            raise ArgumentError(f"{self.path} has no quantization_config: name a format with --scheme")
        try:
            return _formats(stored)
        except (KgenError, KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ArgumentError(
                f"cannot tell a format from the quantization_config of {self.path} ({cause}): use --scheme"
            ) from error

    def _size(self, name: str, default: int | None = None) -> int:
        value = default if self.fields.get(name) is None else self.fields[name]
        if value is None:
            raise ArgumentError(f"{self.path} has no {name}: {_INSTEAD}")
        return checked_size(f"{name} in {self.path}", value, 1, MAX_N)

    def _share(self, name: str, whole: int, tp: int) -> int:
        if whole % tp:
            raise ArgumentError(f"--tp {tp} does not divide {name} = {whole} in {self.path}")
        return whole // tp


def _formats(stored: Config) -> list[Format]:
    method = str(stored["quant_method"]).lower()
    if method == "gptq":
        symmetric = stored.get("sym", True)
        return [Format(f"w{stored['bits']}a16", group_size=stored["group_size"], symmetric=symmetric)]
    if method == "awq":
        return [Format(f"w{stored['bits']}a16", group_size=stored["group_size"])]
    if method == "compressed-tensors":
        return [_compressed_tensors(group) for group in stored["config_groups"].values()]
    if method == "fp8" and stored.get("weight_block_size") == [128, 128]:
        return [Format("fp8", ue8m0=stored.get("scale_fmt") == "ue8m0")]
    if method == "fp8" and not stored.get("weight_block_size"):
        return [Format("fp8", weight_scale="tensor", activation_scale="token")]
    if method == "bitnet":
        return [Format("w2a8")]
    raise ArgumentError(f"quant_method is {method!r}")


def _compressed_tensors(group: Config) -> Format:
    weights, inputs = group["weights"], group.get("input_activations")
    bits = weights["num_bits"]
    if weights["type"] == "int" and not inputs:
        return Format(f"w{bits}a16", group_size=weights.get("group_size"), symmetric=weights["symmetric"])
    if weights["type"] == "int" and inputs and inputs["type"] == "int":
        return Format(f"w{bits}a{inputs['num_bits']}")
    if weights["type"] == "float" and bits == 8 and inputs:
        weight_scale = "row" if weights["strategy"] == "channel" else weights["strategy"]
        activation_scale = "block" if inputs["strategy"] == "group" else "token"
        return Format("fp8", weight_scale=weight_scale, activation_scale=activation_scale)
    raise ArgumentError(f"no scheme has these {bits}-bit {weights['type']} weights and their activations")

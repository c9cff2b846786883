"""What a checkpoint's config and headers say of its layers, before any tensor is read."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_hf_file_to_dict, get_safetensors_params_metadata

from kgen.checkpoints import stacks
from kgen.checkpoints.folder import settings_of_folder
from kgen.checkpoints.method import Layout
from kgen.checkpoints.reader import Reader
from kgen.checkpoints.settings import Settings
from kgen.checkpoints.stored import Stored
from kgen.checkpoints.widening import for_its_card
from kgen.common.checks import FLOATS, checked_tensor
from kgen.errors import ArgumentError, naming_layer
from kgen.weight import Weight

Matrix = Weight | torch.Tensor
Leaves = frozenset[str]  # the names of one layer's tensors, less its bias

FLOAT = "float weight"  # stands for "weight" where that is in floats
UNQUANTIZED = frozenset([FLOAT])
SAVED_HEADER = "weight.header"  # which every layer that kgen saves has

_NO_NORM = "vLLM's linear layers have no place for a norm of their own"
_FLOAT_TYPES = ("F32", "F16", "BF16")
_CACHE_SCALES = re.compile(r"[qkv]_(scale|zero_point)")
_STACK = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(|_\w+)")  # all the experts' in one tensor
_SAVED_STACK = re.compile(r".*\.experts\.(gate_up|down)")
# w4afp8 names its experts' input scales as DeepSeek names the layers, whatever their weights are called.
_RESPELLED = {".w1": ".gate_proj", ".w3": ".up_proj", ".w2": ".down_proj"}


class Stack(NamedTuple):
    name: str  # in the files
    keys: dict[str, str]  # the files' name for each tensor, by what a single layer would call it


class Checkpoint:
    def __init__(self, settings: Mapping[str, Any] | None) -> None:
        self._settings = settings
        self._layers: dict[str, Leaves] = {}
        self._stored_names: dict[str, str] = {}  # by vLLM's names
        self._stacks: dict[str, dict[str, str]] = {}
        self._renamed: dict[str, str] = {}  # the keys that vLLM must look for under other names
        self._suffixes: dict[str, str] = {}  # likewise, by how they end
        self.has_cache_scales = False

    def survey(self, model: str, revision: str | None) -> None:
        beside = partial(get_hf_file_to_dict, model=model, revision=revision)
        self._settings, _ = settings_of_folder(self._settings, beside)
        layers: dict[str, set[str]] = defaultdict(set)
        for key, header in get_safetensors_params_metadata(model, revision=revision).items():
            name, leaf = _split(key)
            leaf = FLOAT if leaf == "weight" and header["dtype"] in _FLOAT_TYPES else leaf
            if _STACK.fullmatch(key) or _SAVED_STACK.fullmatch(name):
                own = stacks.layers_name(key[len(name) :]) if leaf.startswith("weight_") else leaf
                self._stacks.setdefault(name, {})[own] = key
            if _CACHE_SCALES.fullmatch(leaf):
                self.has_cache_scales = True
            elif leaf not in ("bias", "weight_bias"):
                layers[name].add(leaf)
        self._respell_input_scales(layers)
        kinds: dict[Leaves, Leaves] = {}  # shared, since this is pickled for every worker
        self._layers = {name: kinds.setdefault(each := frozenset(own), each) for name, own in layers.items()}
        _ = self._reader  # so that a config which kgen cannot read is refused before anything is loaded

    def _respell_input_scales(self, layers: dict[str, set[str]]) -> None:
        for name in [name for name, leaves in layers.items() if leaves == {"input_scale"}]:
            stem, old = name[:-3], name[-3:]
            if old in _RESPELLED and stem + _RESPELLED[old] in layers:
                layers[stem + _RESPELLED[old]] |= layers.pop(name)
                self._suffixes[f"{old}.input_scale"] = f"{_RESPELLED[old]}.input_scale"

    def rename(self, renamed: Callable[[list[str]], list[str]]) -> None:
        for name in self._layers:
            for key in renamed([f"{name}.weight"]):
                self._stored_names[key.removesuffix(".weight")] = name

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    @cached_property
    def _reader(self) -> Reader | None:
        """None for a float model, and for one that kgen saved, whose tensors describe themselves."""
        if self.is_saved:
            own = Settings(self._settings, "quantization_config")
            own.choice("version", [1])
            own.refuse("input_norm_eps", _NO_NORM)
            own.refuse_unknown(["quant_method", "version"])
        elif self._settings:
            Settings(self._settings, "quantization_config").refuse("use_rms_norm", _NO_NORM)
            return Reader(self._settings)
        return None

    @property
    def is_quantized(self) -> bool:
        return bool(self._settings)

    @property
    def is_saved(self) -> bool:
        return self._settings is not None and self._settings.get("quant_method") == "kgen"

    @property
    def has_headers(self) -> bool:
        return bool(self._layers)

    def leaves_of(self, name: str) -> Leaves | None:
        """None if the model renames its layers in a way of its own."""
        return self._layers.get(self._stored_names.get(name, name))

    def layout_of(self, name: str) -> Layout | None:
        """By the config alone. None if it leaves the layer in floats."""
        return self._reader.layout(self._stored_names.get(name, name)) if self._reader else None

    def is_in_floats(self, name: str) -> bool:
        layout = self.layout_of(name)
        return self.leaves_of(name) == UNQUANTIZED and not (layout and layout.reads_floats)

    def kinds_under(self, prefix: str) -> set[Leaves]:
        """Those of the layers within a module, or of every layer if it has none by that name."""
        return {self.leaves_of(name) or UNQUANTIZED for name in self._names_under(prefix)} or self.kinds

    def _names_under(self, prefix: str) -> list[str]:
        return [name for name in (self._stored_names or self._layers) if name.startswith(f"{prefix}.")]

    def stacks_under(self, prefix: str) -> dict[str, Stack]:
        """A block's "gate_up" and "down", if the files hold all its experts in each."""
        names = [self._stored_names.get(name, name) for name in self._names_under(prefix)]
        found = [Stack(name, self._stacks[name]) for name in names if name in self._stacks]
        return {each.name.rpartition(".")[2].removesuffix("_proj"): each for each in found}

    def send(self, key: str, name: str) -> None:
        """Has vLLM load a tensor as though the files called it `name`."""
        self._renamed[key] = name

    @cached_property
    def kinds(self) -> set[Leaves]:
        return {UNQUANTIZED, *(each for each in self._layers.values() if _may_be_linear(each))}

    def mapper(self) -> WeightsMapper:
        dotted = {leaf for kind in self.kinds for leaf in kind if "." in leaf}
        suffixes = {f".{leaf}": f".{parameter_name(leaf)}" for leaf in dotted} | self._suffixes
        longest_first = dict(sorted(self._renamed.items(), reverse=True))  # one key may begin another
        return WeightsMapper(orig_to_new_substr=longest_first, orig_to_new_suffix=suffixes)

    def read(self, name: str, tensors: Mapping[str, torch.Tensor], shape: Sequence[int]) -> Matrix:
        name = self._stored_names.get(name, name)
        if self._reader and (loaded := self._reader.load(name, tensors, shape)):
            return loaded.weight
        with naming_layer(name):
            if self.is_saved and SAVED_HEADER in tensors:
                w = Weight.from_state_dict({leaf.removeprefix("weight."): t for leaf, t in tensors.items()})
                if list(w.shape) != list(shape):
                    raise ArgumentError(f"the weight must have shape {list(shape)}; got {list(w.shape)}")
                return for_its_card(w)
            if extra := sorted(tensors.keys() - {"weight"}):
                raise ArgumentError(f"the config gives no meaning to the tensors {extra}")
            return checked_tensor("weight", tensors["weight"], FLOATS, shape)

    def scales_bias(self, name: str, tensors: Mapping[str, torch.Tensor]) -> bool:
        layout = self.layout_of(name)
        return layout is not None and layout.bias_scale(Stored(tensors)) is not None


def parameter_name(leaf: str) -> str:
    return "weight" if leaf == FLOAT else leaf.replace(".", "__")


def _split(key: str) -> tuple[str, str]:
    if stack := _STACK.fullmatch(key):
        return stack[1], f"weight{stack[2]}"
    name, inner, leaf = key.rpartition(".weight.")  # as kgen and bitsandbytes save
    return (name, f"weight.{leaf}") if inner else key.rpartition(".")[::2]


def _may_be_linear(leaves: Iterable[str]) -> bool:
    return any("weight" in leaf for leaf in leaves) and len([*leaves]) > 1

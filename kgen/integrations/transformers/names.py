"""Where in a model each of the files' tensors belongs, by transformers' own rules of conversion."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from kgen.common.checks import FLOATS
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.models.choice import some
from kgen.models.float_experts import is_float_experts
from kgen.models.stored_layers import home_of

# What older releases saved though the model computes it, and the scales of a quantized key-value cache.
_NEEDLESS = (
    *(r"rotary_emb\.inv_freq$", r"position_ids$", r"attn\.(masked_)?bias$"),
    *(r"attn\.([qkv]|kv|prob)_scale$", r"\.([qkv])_proj\.[qkv]_scale$", r"\.[kv]_proj\.output_scale$"),
    r"\.([kv])_proj\.\1_bias$",
)
_WITHHELD = "withheld_by_kgen"


class Names:
    def __init__(self, model: Any, keys: Iterable[str], conversions: Sequence[Any]) -> None:
        self._model, self._state = model, model.state_dict()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._renamings = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]
        ignored = [
            re.compile(each) for each in (*_NEEDLESS, *(model._keys_to_ignore_on_load_unexpected or ()))
        ]
        self.places: dict[str, list[str]] = {}  # of the tensors that transformers can load
        self.converted: set[str] = set()  # those of them that it changes on the way
        self.homes: dict[str, tuple[str, str]] = {}  # the module that a tensor lies in, and its name there
        self.needless: set[str] = set()
        for key in sorted(keys, key=dot_natural_key):  # some rules go by the tensors before
            self._find_places(key)
            spellings = list(self._spellings(key))
            if key not in self.places and any(each.search(s) for each in ignored for s in spellings):
                self.needless.add(key)
            elif home := next(filter(None, (home_of(self._modules, each) for each in spellings)), None):
                self.homes[key] = home

    def _find_places(self, key: str) -> None:
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
        if name not in self._state and key in self._state:
            name, pattern = key, None
        if name in self._state and pattern is None:
            self.places[key] = [name]
        elif name in self._state:
            targets = next(
                rule for rule in self._converters if pattern in rule.source_patterns
            ).target_patterns
            self.places[key] = [name.replace(targets[0], target) for target in targets]
            self.converted.add(key)

    def _spellings(self, key: str) -> Iterator[str]:
        prefix, (stem, _, leaf) = f"{self._model.base_model_prefix}.", key.rpartition(".")
        # Some rules name a layer's weight, for which a quantized file has other tensors.
        renamed, weight = (
            rename_source_key(each, self._renamings, [])[0] for each in (key, f"{stem}.weight")
        )
        for name in dict.fromkeys([renamed, weight.removesuffix("weight") + leaf, key]):
            yield from (name, prefix + name, name.removeprefix(prefix))

    def check_types(self, blanks: Mapping[str, torch.Tensor]) -> None:
        """Codes that were cast to floats would run, and give nonsense."""
        for key, blank in blanks.items():
            wants_floats = key in self.places and self._state[self.places[key][0]].is_floating_point()
            if wants_floats and blank.dtype not in (*FLOATS, torch.float64):
                raise ArgumentTypeError(f"{key} must hold floats of 16 bits or more; got {blank.dtype}")

    def check_unconverted(self, keys: Iterable[str]) -> None:
        """kgen reads a layer's rows as they lie, where transformers might have reordered its floats."""
        prefix = self._model.base_model_prefix
        for owner, stem in {self.homes[key][0]: key.removesuffix(self.homes[key][1]) for key in keys}.items():
            name, rule = rename_source_key(
                f"{stem}weight", self._renamings, self._converters, prefix, self._state
            )
            if rule is not None and name in self._state:
                raise ArgumentError(
                    f"layer {owner}: transformers rearranges it, which kgen cannot do to codes"
                )

    def check_complete(self, blanks: Mapping[str, torch.Tensor]) -> None:
        """Before any memory is taken: every tensor must have a place, and every place a tensor."""
        model, state = self._model, self._model.state_dict()
        places = {key: self.places.get(key, [self._added(key)]) for key in blanks}
        if strays := [key for key, names in places.items() if names[0] not in state]:
            raise ArgumentError(f"{type(model).__name__} has no place for the files' {some(strays)}")
        for key, (name, *_) in places.items():
            if key not in self.converted:
                check_shape(key, blanks[key], state[name].shape)
            elif key in self.homes:
                self._check_expert_number(*self.homes[key])
        ties = model.all_tied_weights_keys
        filled = {ties.get(name, name) for names in places.values() for name in names}
        optional = model._keys_to_ignore_on_load_missing or ()
        gaps = [name for name in state if ties.get(name, name) not in filled]
        if gaps := [name for name in gaps if not any(re.search(pattern, name) for pattern in optional)]:
            raise ArgumentError(f"the files must hold {some(gaps)}; got no such tensor")

    def _added(self, key: str) -> str:
        """The place of a tensor for which kgen has made one."""
        return ".".join(self.homes.get(key, ()))

    def _check_expert_number(self, owner: str, leaf: str) -> None:
        """transformers stacks whatever experts it finds, in order."""
        block, number = self._modules[owner], leaf.partition(".")[0]
        if is_float_experts(block) and number.isdecimal() and int(number) >= len(block.down_proj):
            raise ArgumentError(f"layer {owner}: it has no place for {leaf}")


def check_shape(name: str, tensor: torch.Tensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise ArgumentError(f"{name} must have shape {list(shape)}; got {list(tensor.shape)}")


class Withholding(WeightRenaming):
    """Keeps transformers from loading some tensors, or reporting them."""

    def __init__(self, model: Any, keys: set[str]) -> None:
        super().__init__(_WITHHELD, _WITHHELD)
        self._keys = keys
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            _WITHHELD,
        }

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return _WITHHELD if source_key in self._keys else source_key, None

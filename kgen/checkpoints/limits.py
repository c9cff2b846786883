"""Bounds on a config, far above any real one's, within which reading it cannot hang or overflow."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kgen.common.sizes import MAX_N, checked_size
from kgen.errors import ArgumentError

_MAX_DEPTH = 32
_MAX_INTEGER_BITS = 64
# transformers builds an object for each of these before any tensor is read.
_COUNTS = {
    re.compile(r"(^|_)(layers|depths?)$|^(n|num)_(\w+_)?(layer|blocks|stages)$"): 1024,
    re.compile(r"(^|_)(experts|labels)$"): 1 << 17,
}
_SIZES = {
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"),
    *("vocab_size", "n_embd", "n_head", "n_inner", "n_layer"),
    *("d_ff", "d_kv", "d_model", "num_heads", "num_layers"),
}


def check_values(config: object, source: str) -> None:
    for key, value in _leaves(config, source):
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise ArgumentError(
                f"{key} in {source} must have at most {_MAX_INTEGER_BITS} bits; got {value.bit_length()}"
            )


def check_model_sizes(config: Mapping[str, Any], source: str) -> None:
    check_values(config, source)
    # A label is a key of label2id, and may be any word.
    for key, value in _leaves({**config, "label2id": None}, source):
        if key in _SIZES and value is not None:
            checked_size(f"{key} in {source}", value, 1, MAX_N)
        for pattern, most in _COUNTS.items():
            if isinstance(value, int) and value > most and pattern.search(key.rstrip("[]")):
                raise ArgumentError(f"{key} in {source} must be at most {most}; got {value}")


def _leaves(value: object, source: str, key: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Each plain value with its key. In a list, where a size of 0 may mean none, that ends in `[]`."""
    if depth > _MAX_DEPTH:
        raise ArgumentError(f"{source} must be nested at most {_MAX_DEPTH} deep; got more in {key:.60}")
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, source, str(name), depth + 1)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner, source, f"{key}[]", depth + 1)
    else:
        yield key, value

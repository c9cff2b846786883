"""Limits on sizes, and the names of float types. None of this needs torch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from kgen.errors import ArgumentError, ArgumentTypeError

MAX_K = (1 << 17) - 1  # K products of two int8 values cannot overflow an int32
MAX_N = 1 << 24
MAX_M = 1 << 24
MAX_EXPERTS = 2048

FLOAT_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
_SPELLINGS = {"bfloat16": "bf16", "float16": "f16", "fp16": "f16", "float32": "f32", "fp32": "f32"}


def float_name(argument: str, dtype: object) -> str:
    """kgen's name for a torch dtype or for its spelling."""
    spelled = str(dtype).removeprefix("torch.")
    for name in FLOAT_BYTES:
        if name == _SPELLINGS.get(spelled, spelled):
            return name
    raise ArgumentTypeError(f"{argument} must be bfloat16, float16 or float32; got {dtype!r}")


def checked_experts(name: str, experts: Any, n: int) -> int:
    count = checked_size(name, experts, 1, MAX_EXPERTS)
    checked_size(f"{name} times N", count * n, 1, MAX_N)
    return count


def checked_size(name: str, value: Any, least: int, most: int) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        size = None
    if size is None or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be an integer; got {value!r}")
    if not least <= size <= most:
        raise ArgumentError(f"{name} must be from {least} to {most}; got {value}")
    return size


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def either(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last

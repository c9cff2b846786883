"""Checks on DeepGEMM's options. A value that kgen cannot honour is refused, with the reason."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kgen.common.sizes import either
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats.activations.e4m3 import FP8_BLOCK

Recipe = Sequence[int]  # how many rows, and then how much of K, share one scale

_GEMM_RECIPES = ((1, 1, FP8_BLOCK), (1, FP8_BLOCK, FP8_BLOCK))
_OPERAND_RECIPES = ((1, FP8_BLOCK), (FP8_BLOCK, FP8_BLOCK))


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be True or False; got {value!r}")


def check_only(name: str, value: object, supported: object, reason: str) -> None:
    if type(value) is not type(supported) or value != supported:
        raise ArgumentError(f"{name} must be {supported}, since in kgen {reason}; got {value!r}")


def check_gran_k(gran_k: int) -> None:
    check_only("gran_k", gran_k, FP8_BLOCK, "an FP8 scale covers that much of K")


def under_either_name(name: str, value: Any, former_name: str, former_value: Any) -> tuple[str, Any]:
    """An argument that DeepGEMM has renamed, with the name that errors should give it."""
    if (value is None) == (former_value is None):
        got = "neither" if value is None else "both"
        raise ArgumentTypeError(f"one of {name} and its former name {former_name} must be given; got {got}")
    return (former_name, former_value) if value is None else (name, value)


def check_gemm_options(compiled_dims: str, disable_ue8m0_cast: bool, epilogue: object) -> None:
    """The first two change nothing: N and K are always compiled in, and scales are never rounded."""
    if not isinstance(compiled_dims, str) or compiled_dims.strip("mnk"):
        raise ArgumentError(f"compiled_dims must be a string of m, n and k; got {compiled_dims!r}")
    if type(disable_ue8m0_cast) is not bool or epilogue is not None:  # a warm call makes neither call
        check_flag("disable_ue8m0_cast", disable_ue8m0_cast)
        check_only("epilogue", epilogue, None, "the GEMMs take none of DeepGEMM's epilogue classes")


def weight_scale_rows(recipe: Recipe | None, recipe_a: Recipe | None, recipe_b: Recipe | None) -> int | None:
    """How many rows of `b` share a scale, or None if no recipe says."""
    if recipe_a is None and recipe_b is None:
        return None if recipe is None else _checked_recipe("recipe", recipe, _GEMM_RECIPES)[1]
    if recipe is not None:
        raise ArgumentError(f"recipe must be None where recipe_a or recipe_b is given; got {recipe!r}")
    _checked_recipe("recipe_a", recipe_a, _OPERAND_RECIPES[:1])
    return _checked_recipe("recipe_b", recipe_b, _OPERAND_RECIPES)[0]


def operand_scale_rows(recipe: Recipe, is_sfa: bool | None) -> int:
    """How many rows of one operand share a scale. `is_sfa` says which operand of a GEMM's recipe."""
    if len(_checked_recipe("recipe", recipe, _GEMM_RECIPES + _OPERAND_RECIPES)) == 3:
        check_flag("is_sfa, for a recipe of three,", is_sfa)
        return recipe[0 if is_sfa else 1]
    if is_sfa is not None:
        raise ArgumentError(f"is_sfa must be None for a recipe of two; got {is_sfa!r}")
    return recipe[0]


def _checked_recipe(name: str, recipe: object, supported: Sequence[Recipe]) -> Recipe:
    if isinstance(recipe, tuple | list) and set(map(type, recipe)) == {int} and tuple(recipe) in supported:
        return recipe
    raise ArgumentError(f"{name} must be {either(supported)}; got {recipe!r}")

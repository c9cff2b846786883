"""The fields that a manifest's line may have. Nothing else from a file reaches a template."""

from __future__ import annotations

from dataclasses import MISSING, fields
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from kgen.common.sizes import MAX_N
from kgen.errors import ArgumentError

Size = Annotated[int, Field(ge=1, le=MAX_N)]

_HELPER_TYPES: dict[str, Any] = {
    "int": Size,
    "bool": bool,
    "str": Literal["bf16", "f16", "f32", "int", "i64"],
}


class _Line(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    arch: str


class _ProblemLine(_Line):
    """A Problem checks the values. What is left out keeps its default there."""

    scheme: str
    n: int
    k: int
    dtype: str = ""
    out_dtype: str = ""
    experts: Size = 0
    routing: str = ""
    activation: str = ""
    batch_invariant: bool = False
    storage: str = ""
    part_starts: list[int] = []
    scale_rows: int = 0
    exact: bool = False
    tiling: str = ""


def problem_fields(given: dict[str, Any]) -> dict[str, Any]:
    return _validated(_ProblemLine, given)


def helper_fields(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    return _validated(_helper_line(kind), given)


@cache
def _helper_line(kind: Any) -> type[_Line]:
    declared: dict[str, Any] = {}
    for each in fields(kind)[1:]:
        name, accepted = (
            ("scheme", str) if each.type == "Format" else (each.name, _HELPER_TYPES[str(each.type)])
        )
        declared[name] = accepted, ... if each.default is MISSING else each.default
    return create_model(kind.__name__, __base__=_Line, **declared)


def _validated(model: type[_Line], given: dict[str, Any]) -> dict[str, Any]:
    try:
        return model.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0]
        messages = {
            "missing": f"it has no {name}",
            "extra_forbidden": f"there is no field {name!r}: the fields are {', '.join(model.model_fields)}",
        }
        wrong = f"{name} cannot be {first['input']!r:.60}: {first['msg'].lower()}"
        raise ArgumentError(messages.get(first["type"], wrong)) from None

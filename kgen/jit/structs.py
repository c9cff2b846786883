"""A kernel's parameter struct, declared once. Its C++ and its Python packing both come from that."""

from __future__ import annotations

import struct
from typing import NamedTuple

# Each type's code for the struct module, and its alignment. Every pointer is a u64.
_SCALARS = {
    "u64": ("Q", 8),
    "i64": ("q", 8),
    "int": ("i", 4),
    "u32": ("I", 4),
    "float": ("f", 4),
    "bool": ("?", 1),
}
_OPAQUE = {"TensorMap": ("128s", 64)}


class Field(NamedTuple):
    type: str | Struct
    name: str
    note: str = ""
    length: int = 1  # more makes an array, which takes as many values
    stored_as: str = ""  # for an enum


class Struct:
    """`pack` takes a value for each field, in order. A nested struct's value is its own packed bytes."""

    def __init__(self, name: str, *fields: Field, alignment: int = 1) -> None:
        self.name, self.fields, layout = name, fields, "="
        for field in fields:
            code, own = _layout_of(field)
            layout += "x" * (-struct.calcsize(layout) % own) + code * field.length
            alignment = max(alignment, own)
        packer = struct.Struct(layout + "x" * (-struct.calcsize(layout) % alignment))
        self.size, self.alignment, self.pack, self.unpack = packer.size, alignment, packer.pack, packer.unpack

    @property
    def members(self) -> str:
        return "\n".join(map(_member, self.fields))

    @property
    def declaration(self) -> str:
        head, check = f"struct alignas({self.alignment}) {self.name}", f"sizeof({self.name}) == {self.size}"
        return f'{head} {{\n{self.members}\n}};\nstatic_assert({check}, "as the host packs it");'


def _layout_of(field: Field) -> tuple[str, int]:
    if isinstance(field.type, Struct):
        return f"{field.type.size}s", field.type.alignment
    return (_SCALARS | _OPAQUE)["u64" if field.type.endswith("*") else field.stored_as or field.type]


def _member(field: Field) -> str:
    kind = field.type.name if isinstance(field.type, Struct) else field.type
    extent, note = f"[{field.length}]" * (field.length > 1), f"  // {field.note}" * bool(field.note)
    return f"  {kind} {field.name}{extent};{note}"

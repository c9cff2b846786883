"""Manifests: what a deployment needs compiled, one JSON object a line. docs/deployment.md has the fields.

Every line stands alone, so many processes can append to one file and manifests can be concatenated.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path
from typing import Any

import jinja2

from kgen.common import jsonfile
from kgen.errors import ArgumentError, KgenError
from kgen.formats import MAX_N, Format, checked_size
from kgen.formats.spelling import parse_format, spell_format
from kgen.jit.program import checked_arch
from kgen.kernels.mainloops import Spec, parse_tiling
from kgen.kernels.problem import FLOAT_BYTES, Problem
from kgen.kernels.prologues import Helper
from kgen.kernels.render import Renderable, render

VERSION = 1

# A problem, for all of its kernels; one GEMM that its caller chose; or one kernel that is not a GEMM.
Need = Problem | Renderable

_TYPE_NAMES = (*FLOAT_BYTES, "int", "i64")  # the only text that a helper's fields may bring to a template


def line_of(need: Need) -> str:
    line: dict[str, Any] = {"version": VERSION}
    if isinstance(need, Problem):
        line |= _fields_of(need)
    elif isinstance(need, Spec):
        line |= _fields_of(need.problem) | {"tiling": need.tiling}
    else:
        line |= {"kernel": _kind(need)} | _fields_of(need)
    return json.dumps(line)


def _fields_of(item: Any) -> dict[str, Any]:
    found = {}
    for each in fields(item):
        value = getattr(item, each.name)
        if isinstance(value, Format):
            found["scheme"] = spell_format(value)
        elif value != each.default or each.name.endswith("dtype"):
            found[each.name] = value
    return found


def _kind(helper: Any) -> str:
    return Path(helper.template).stem


def _helpers() -> dict[str, Any]:
    import_module("kgen.kernels.compat")  # the drop-ins' helpers, which need no torch
    kinds, unvisited = {}, Helper.__subclasses__()
    for helper in unvisited:
        unvisited += helper.__subclasses__()
        if hasattr(helper, "template"):
            kinds[_kind(helper)] = helper
    return kinds


def read(path: Path, archs: Sequence[str] = ()) -> list[Need]:
    """What the file lists, for each of `archs` or else for the architectures that it names."""
    needs = []
    for number, line in _objects(path):
        try:
            if not isinstance(line, dict):
                raise ArgumentError(f"expected a JSON object; got {line!r:.60}")
            if line.get("version") != VERSION:
                raise ArgumentError(f"version must be {VERSION}; got {line.get('version')!r}")
            if not archs and "arch" not in line:
                raise ArgumentError("it has no arch, and --arch was not given")
            needs += [_need(line, checked_arch(arch)) for arch in archs or [line["arch"]]]
        except KgenError as error:
            raise ArgumentError(f"{path}, line {number}: {error}") from error
    if not needs:
        raise ArgumentError(f"{path} lists nothing to build")
    return list(dict.fromkeys(needs))


def need_of(line: str) -> Need:
    """The inverse of `line_of`."""
    given = json.loads(line)
    return _need(given, given["arch"])


def _objects(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line number, even after a formatter has spread it out or made a list."""
    text, end, number = jsonfile.read_text(path), 0, 1
    next_value = re.compile(r"\S").search
    while found := next_value(text, end):
        number += text.count("\n", end, found.start())
        value, end = jsonfile.parse_next(text, found.start(), path)
        yield from ((number, each) for each in (value if isinstance(value, list) else [value]))
        number += text.count("\n", found.start(), end)


def _need(line: dict[str, Any], arch: str) -> Need:
    given = {name: value for name, value in line.items() if name not in ("version", "kernel", "tiling")}
    given["arch"] = arch
    if "kernel" in line:
        return _helper(str(line["kernel"]), given)
    given.setdefault("out_dtype", given.get("dtype", "bf16"))
    problem = Problem(**_arguments(Problem, given))
    if "tiling" not in line:
        return problem
    if spec := parse_tiling(problem, str(line["tiling"])):
        return spec
    raise ArgumentError(f"this layer has no tiling {line['tiling']!r} on {arch}")


def _helper(name: str, given: dict[str, Any]) -> Renderable:
    kinds = _helpers()
    if name not in kinds:
        raise ArgumentError(f"kernel must be one of {', '.join(sorted(kinds))}; got {name!r}")
    spec: Renderable = kinds[name](**_arguments(kinds[name], given, words=(given["arch"], *_TYPE_NAMES)))
    try:
        render(spec)
    except (ArithmeticError, AttributeError, LookupError, jinja2.TemplateError) as error:
        raise ArgumentError(f"there is no {name} kernel with {given}") from error
    return spec


def _arguments(kind: Any, given: dict[str, Any], words: Sequence[str] = ()) -> dict[str, Any]:
    """A dataclass's arguments, each of its field's type. Text must be one of `words`, if any are given."""
    known = {"scheme" if each.type == "Format" else each.name: each for each in fields(kind)}
    for name in given.keys() - known.keys():
        raise ArgumentError(f"there is no field {name!r}: the fields are {', '.join(known)}")
    for name, each in known.items():
        if name not in given and each.default is MISSING:
            raise ArgumentError(f"it has no {name}")
    return {
        known[name].name: _value(name, value, str(known[name].type), words) for name, value in given.items()
    }


def _value(name: str, value: Any, kind: str, words: Sequence[str]) -> Any:
    if kind == "int":
        return checked_size(name, value, 1, MAX_N)
    if kind == "bool" and isinstance(value, bool):
        return value
    if kind == "tuple[int, ...]" and isinstance(value, list):
        return tuple(checked_size(name, each, 0, MAX_N) for each in value)
    if kind == "Format" and isinstance(value, str):
        return parse_format(value)
    if kind == "str" and isinstance(value, str) and (value in words or not words):
        return value
    raise ArgumentError(f"{name} cannot be {value!r}")

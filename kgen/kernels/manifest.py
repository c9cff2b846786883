"""Manifests: what a deployment needs compiled, one JSON object a line. docs/deployment.md has the fields.

Every line stands alone, so many processes can append to one file and manifests can be concatenated.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from kgen.common import jsonfile
from kgen.errors import ArgumentError, CompileError, KgenError
from kgen.formats import Format
from kgen.formats.spelling import parse_format, spell_format
from kgen.jit.program import checked_arch
from kgen.kernels.combine import CombineSpec
from kgen.kernels.compat import HELPERS
from kgen.kernels.mainloops import Spec, parse_tiling
from kgen.kernels.problem import Problem
from kgen.kernels.prologues import PROLOGUES
from kgen.kernels.render import Renderable, render

VERSION = 1

# A problem, for all of its kernels; one GEMM that its caller chose; or one kernel that is not a GEMM.
Need = Problem | Renderable

_KINDS: dict[str, Any] = {Path(kind.template).stem: kind for kind in (*PROLOGUES, CombineSpec, *HELPERS)}


def line_of(need: Need) -> str:
    return json.dumps({"version": VERSION} | _fields_of(need))


def _fields_of(need: Any) -> dict[str, Any]:
    if isinstance(need, Problem):
        return {"scheme": spell_format(need.format)} | need.stored_fields
    if isinstance(need, Spec):
        return _fields_of(need.problem) | {"tiling": need.tiling}
    found = {"kernel": Path(need.template).stem}
    for each in fields(need):
        value = getattr(need, each.name)
        if isinstance(value, Format):
            found["scheme"] = spell_format(value)
        elif value != each.default:
            found[each.name] = value
    return found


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
    from kgen.kernels import manifest_schema  # slow to import, and recording has no use for it

    given = {name: value for name, value in line.items() if name not in ("version", "kernel")} | {
        "arch": arch
    }
    if "kernel" in line:
        if (name := str(line["kernel"])) not in _KINDS:
            raise ArgumentError(f"kernel must be one of {', '.join(sorted(_KINDS))}; got {name!r}")
        return _rendering(_KINDS[name](**_with_format(manifest_schema.helper_fields(_KINDS[name], given))))
    given = manifest_schema.problem_fields(given)
    tiling = given.pop("tiling", None)
    problem = Problem.from_stored(**{"out_dtype": given.get("dtype", "bf16")} | _with_format(given))
    if tiling is None:
        return problem
    if spec := parse_tiling(problem, tiling):
        return spec
    raise ArgumentError(f"this layer has no tiling {tiling!r} on {arch}")


def _with_format(given: dict[str, Any]) -> dict[str, Any]:
    return {"format": parse_format(given.pop("scheme")), **given} if "scheme" in given else given


def _rendering(spec: Renderable) -> Renderable:
    try:
        render(spec)
    except (ArithmeticError, AttributeError, LookupError, CompileError) as error:
        raise ArgumentError(f"there is no {Path(spec.template).stem} kernel with {vars(spec)}") from error
    return spec

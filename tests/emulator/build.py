"""Compiles the emulator once, and each kernel against it, into a cache that processes can share."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from kgen.jit.program import Program

NATIVE = Path(__file__).parent / "native"

_COMMON_FLAGS = "-std=c++17 -shared -fPIC -pipe -fno-strict-aliasing -ffp-contract=off -fno-math-errno"
# A fortified longjmp refuses to change stacks, and so does a shadow stack.
_RUNTIME_FLAGS = "-O2 -U_FORTIFY_SOURCE -fcf-protection=none -fno-semantic-interposition -Wl,-Bsymbolic"
# The sanitizers put a call before each access; native/memory.cpp answers it in place of their libraries.
# A register that a wgmma still reads must keep its stack slot after its scope ends.
_KERNEL_FLAGS = (
    "-Og -g1 -w -fwrapv -fno-exceptions -fvisibility-inlines-hidden -fstack-reuse=none -nodefaultlibs "
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero -fno-sanitize-recover=all "
    "--param=tsan-instrument-func-entry-exit=0"
)
_WRAPPERS = re.compile(r"^namespace ptx \{$.*?^\}  // namespace ptx$", re.MULTILINE | re.DOTALL)
_ENTRY = """
#line 1 "entry"
static_assert(THREADS == {program.threads}, "the source and the Program disagree on the threads in a block");
extern "C" __attribute__((visibility("hidden"))) const u8 __ehdr_start[], _end[];
extern "C" {{
__attribute__((no_sanitize("thread"))) void emu_kernel(const void* p) {{ {program.name}(*(const Params*)p); }}
u64 emu_facts[] = {{sizeof(Params), u64(__ehdr_start), u64(_end)}};
}}
"""


class EmulatorError(Exception):
    """The emulator cannot build this kernel, or the driver would refuse this request."""


def _compiled(source: str, flags: list[str], what: str) -> Path:
    default = Path(tempfile.gettempdir(), f"kgen-emulator-{os.getuid()}")
    folder = Path(os.environ.get("KGEN_EMULATOR_CACHE", default))
    key = hashlib.sha256(repr((_fingerprint(), source, flags)).encode()).hexdigest()[:32]
    library = folder / f"{key}.so"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = ["g++", "-x", "c++", "-", "-x", "none", f"-I{NATIVE}", "-o", str(partial), *flags]
            environment = {**os.environ, "LC_ALL": "C"}
            result = subprocess.run(command, input=source, capture_output=True, text=True, env=environment)
            if result.returncode:
                raise EmulatorError(_explained(result.stderr, what))
            partial.replace(library)
    return library


def _explained(log: str, what: str) -> str:
    if unknown := sorted(set(re.findall(r"'(\w+)' is not a member of 'ptx'", log))):
        return f"{what} uses ptx::{', ptx::'.join(unknown)}, which {NATIVE / 'ptx.h'} does not emulate"
    return f"g++ cannot compile {what}:\n{log[:4000]}"


@cache
def _fingerprint() -> str:
    if not shutil.which("g++"):
        raise EmulatorError("the emulator needs g++ 11 or later on PATH")
    compiler = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    return hashlib.sha256(
        compiler + b"".join(path.read_bytes() for path in sorted(NATIVE.iterdir()))
    ).hexdigest()


@cache
def runtime_library() -> Path:
    source = "".join(f'#include "{path.name}"\n' for path in sorted(NATIVE.glob("*.cpp")))
    return _compiled(source, f"{_COMMON_FLAGS} {_RUNTIME_FLAGS}".split(), "the emulator")


def kernel_library(program: Program) -> Path:
    """The program's source with host wrappers. Its lines keep their numbers, under the name kernel.cu."""
    wrappers = _WRAPPERS.search(program.source)
    if not wrappers:
        raise EmulatorError(f"{program.name} has no `namespace ptx` to replace")
    before, after = program.source[: wrappers.start()], program.source[wrappers.end() :]
    last_line = program.source.count("\n", 0, wrappers.end()) + 1
    source = (
        f'#include "keywords.h"\n#line 1 "kernel.cu"\n{before}'
        f'#include "ptx.h"\n#line {last_line} "kernel.cu"\n{after}{_ENTRY.format(program=program)}'
    )
    flags = [*f"{_COMMON_FLAGS} {_KERNEL_FLAGS}".split(), str(runtime_library())]
    return _compiled(source, flags, program.name)


def source_lines(library: Path, address: str) -> list[int]:
    """The lines of kernel.cu at a hexadecimal address, innermost first."""
    if not shutil.which("addr2line"):
        return []
    result = subprocess.run(["addr2line", "-i", "-e", str(library), address], capture_output=True, text=True)
    return [int(line) for line in re.findall(r"kernel\.cu:(\d+)", result.stdout)]

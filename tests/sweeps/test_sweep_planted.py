"""Faults planted in the real kernels' source, which an emulated check must find."""

import re
from dataclasses import replace

import pytest

from generators.case import Case
from generators.check import check, emulating
from kgen.formats import Format
from kgen.jit.program import HOPPER
from kgen.kernels import space
from kgen.kernels.problem import Problem
from kgen.kernels.render import render
from kgen.runtime import call
from tests.emulator import KernelFault

pytestmark = pytest.mark.usefixtures("emulator")

WRONG = "outputs are wrong"
RACE = f"race|{WRONG}"


def first(scheme, mainloop, n=72, experts=0, **wanted):
    """The first such kernel in the space. Its K is ragged, and long enough to wrap the rings."""
    problem = Problem(Format(scheme), n, 6000, HOPPER, experts=experts)
    specs = (spec for spec in space.candidates(problem, wanted.pop("m", 256)) if spec.mainloop == mainloop)
    return Case(problem, next(spec for spec in specs if wanted.items() <= spec.options.items()))


MMA = first("w4a4", "mma", m=8, fused=False)
REGISTERS = first("w4a8", "wgmma_rs", split=1, pair=1)
SHARED = first("w8a8", "wgmma_ss", pair=1, staging=1)
DIRECT = first("w4a16", "wgmma_rs", m=8, n=71, columns=8, split=1)
CARRIED = first("w4a16", "wgmma_rs", n=71, split=1, pair=1)
PAIRED = first("w4a8", "wgmma_rs", pair=2)
SPLIT = first("w4a8", "wgmma_rs", split=2)
EXPERTS = first("w4a8", "wgmma_rs", experts=5, pair=1, staging=2)

# The kernel, what to replace in it, with what, and what the check must then say.
PLANTS = {
    "dropped barrier": (MMA, r"ptx::sync_block\(\);", ";", RACE),
    "dropped named barrier": (SHARED, r"ptx::sync_threads\(.*?\);", ";", RACE),
    "dropped copy wait": (MMA, r"ptx::wait_for_copies<.*>\(\);", ";", "race: read"),
    "dropped wait for a full stage": (
        REGISTERS,
        r"ptx::wait\(s\.weight_ring\(\)\.full.*?\);",
        ";",
        "race|arrivals",
    ),
    "dropped wait for room": (SHARED, r"ptx::wait_idly\(s\.\w+_ring\.empty.*?\);", ";", "race|arrival"),
    "dropped store wait": (SHARED, r"ptx::wait_for_store_reads\(\);", ";", "race|store_box"),
    "dropped release": (SHARED, r"ptx::arrive\(s\.token_ring\.empty\[held\]\);", ";", "deadlock"),
    "lax wgmma wait": (REGISTERS, r"ptx::wgmma_wait<1>", "ptx::wgmma_wait<2>", "race"),
    "unsynchronized pair": (PAIRED, r"ptx::cluster_(arrive|wait)\(\);", ";", "exit|initialized"),
    "unsynchronized split": (
        SPLIT,
        r"ptx::cluster_(arrive|wait)\(\);",
        ";",
        f"{RACE}|initialized|has exited",
    ),
    "dropped wait for inputs": (MMA, r"ptx::wait_for_inputs\(\);", ";", "before wait_for_inputs"),
    "wrong swizzle": (REGISTERS, r"\(column \^ ", "(column | 0 * ", WRONG),
    "wrong swizzle in a descriptor": (SHARED, r"1ull << 62", "2ull << 62", f"{WRONG}|descriptor"),
    "missing token guard": (DIRECT, r"at\.token < corner\.end", "1", "outside its output|out-of-range"),
    "a carry past the last channel": (
        CARRIED,
        r"channel < OUT_N \?",
        "true ?",
        f"{WRONG}|outside its output",
    ),
    "missing channel guard": (MMA, r"smaller\(channel, OUT_N - 1\)", "channel", "out-of-range global read"),
    "a store past an expert's end": (EXPERTS, r"RAGGED = true", "RAGGED = false", WRONG),
    "wrong nibble order": (MMA, r"look_up\(words\[0\], field\)", "look_up(words[0], 1 - field)", WRONG),
    "wrong zero point": (DIRECT, r"prmt\(word, 0, 0x4040\)", "prmt(word, 0, 0x4044)", WRONG),
}


def verdict(case):
    with emulating(HOPPER, seed=0):
        try:
            return check(case, "cpu", crowd=True)
        except KernelFault as fault:
            return str(fault)


@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_fault_is_found(name, monkeypatch):
    case, pattern, replacement, complaint = PLANTS[name]
    sound = render(case.spec)
    source, count = re.subn(pattern, replacement, sound.source)
    assert count, "the templates have changed: plant this fault anew"
    monkeypatch.setattr(
        call, "render", lambda spec: replace(sound, source=source) if spec == case.spec else render(spec)
    )
    assert re.search(complaint, verdict(case) or "it passed")


@pytest.mark.parametrize("case", dict.fromkeys(case for case, *_ in PLANTS.values()), ids=str)
def test_the_same_kernel_passes_untouched(case):
    assert verdict(case) is None

"""What the specs of all mainloops share."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import ClassVar

from kgen.jit.program import SHARED_BYTES
from kgen.kernels.problem import INDEXED_TOKENS, Problem

SM_REGISTERS = 1 << 16
RESERVED_SHARED_BYTES = 1024  # what the driver keeps of each block's shared memory


@dataclass(frozen=True)
class GemmSpec:
    layer: Problem  # the released name of `problem`

    mainloop: ClassVar[str]

    @property
    def problem(self) -> Problem:
        return self.layer

    @property
    def options(self) -> dict[str, int]:
        return {each.name: getattr(self, each.name) for each in fields(self)[1:]}

    @property
    def tiling(self) -> str:
        """The mainloop and its options as text, which `parse_tiling` reads back."""
        return " ".join([self.mainloop, *(f"{name}={int(value)}" for name, value in self.options.items())])

    @property
    def name(self) -> str:
        initials = {name: "".join(word[0] for word in name.split("_")) for name in self.options}
        tiling = (f"{initials[name]}{int(value)}" for name, value in self.options.items())
        return "_".join(["kgen", self.problem.label, self.mainloop, *tiling])

    @property
    def arch(self) -> str:
        return self.problem.arch

    def _schedule_fault(self, tokens: int) -> str | None:
        if self.problem.schedule == "indices" and INDEXED_TOKENS % tokens:
            return "its tiles could straddle two experts"
        return None

    def _shared_room(self, resident: int) -> int:
        return (SHARED_BYTES[self.arch] + RESERVED_SHARED_BYTES) // resident - RESERVED_SHARED_BYTES

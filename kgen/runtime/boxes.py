"""The tensor maps that a Hopper GEMM's arguments start with. templates/wgmma/feeds.cuh uses them."""

from __future__ import annotations

from collections.abc import Callable

from kgen.jit.driver import Gpu
from kgen.kernels.mainloops import WgmmaRsSpec, WgmmaSsSpec
from kgen.kernels.routing import busiest

# From the address of the weights, and the addresses and pitches of the tokens and the output.
Maps = Callable[[int, int, int, int, int], bytes]

_NO_MAP = bytes(128)


class Boxes:
    """Each operand has a whole box, and a short one for the tile at its edge."""

    def __init__(self, gpu: Gpu, spec: WgmmaRsSpec | WgmmaSsSpec) -> None:
        self._describe, self._spec = gpu.tensor_map, spec

    def for_tokens(self, m: int) -> tuple[int, Maps]:
        """The height of the tokens' short box, and what describes a launch's tensors."""
        spec, problem, describe = self._spec, self._spec.problem, self._describe
        share = spec.tokens // spec.pair
        short_tokens = busiest(problem, m) % share  # an expert whose last tile is taller takes the whole box
        weights = problem.n * (problem.experts or 1), problem.weight_row_bytes, problem.weight_row_bytes
        channels, short_channels, box_bytes = spec.channels, problem.n % spec.channels, spec.box_bytes
        token_bytes, out_bytes, mapped = problem.operand_row_bytes, 2 * problem.n, spec.out_mapped
        piece = (spec.piece_columns, 128) if spec.decodes else (64, 2 * spec.piece_columns)

        def maps(w: int, x: int, pitch: int, out: int, out_pitch: int) -> bytes:
            return (
                describe(w, *weights, channels, box_bytes)
                + (describe(w, *weights, short_channels, box_bytes) if short_channels else _NO_MAP)
                + describe(x, m, token_bytes, pitch, share, 128)
                + (describe(x, m, token_bytes, pitch, short_tokens, 128) if short_tokens else _NO_MAP)
                + (describe(out, m, out_bytes, 2 * out_pitch, *piece) if mapped else _NO_MAP)
            )

        return short_tokens, maps

"""BitNet files, as transformers writes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kgen.checkpoints import known_settings
from kgen.checkpoints.method import Layout, UniformMethod
from kgen.checkpoints.settings import HEAD, NameList, Settings
from kgen.errors import ArgumentError
from kgen.formats import Format

if TYPE_CHECKING:
    import torch

    from kgen.checkpoints.stored import Stored
    from kgen.weight import Weight


@dataclass(frozen=True)
class BitnetLayout(Layout):
    scale_divides: bool  # "bitlinear"; "autobitlinear" multiplies
    online: bool
    rms_norm_eps: float | None

    @property
    def norm_eps(self) -> float | None:
        return self.rms_norm_eps

    @property
    def reads_floats(self) -> bool:
        return self.online

    def weight(self, stored: Stored) -> Weight:
        if self.online:  # the rule that the model was trained with
            floats = stored.take("weight", "float", None, None).float()
            gain = floats.abs().mean().clamp_min(1e-5).reciprocal()
            return stored.weight(self.format, (floats * gain).round().clamp(-1, 1).char(), gain.reciprocal())
        packed = stored.take("weight", "uint8", None, None)
        # The four rows that share a byte are a quarter of the matrix apart.
        by_quarter = stored.fields(packed, 2, 4 * packed.shape[1]).unflatten(1, (-1, 4)).permute(2, 0, 1)
        if by_quarter.max() == 3:
            raise ArgumentError("weight must hold ternary values, as 0, 1 and 2; got a 3")
        scale = stored.scalar("weight_scale").float()
        scale = scale.reciprocal() if self.scale_divides else scale
        return stored.weight(self.format, by_quarter.flatten(0, 1).char() - 1, scale)

    def bias_scale(self, stored: Stored) -> torch.Tensor | None:
        return None if self.scale_divides or self.online else stored.scalar("weight_scale")


class Bitnet(UniformMethod):
    def __init__(self, settings: Settings) -> None:
        settings.refuse_unknown(known_settings.BITNET)
        divides = settings.choice("linear_class", ["bitlinear", "autobitlinear"], "bitlinear") == "bitlinear"
        online = settings.choice("quantization_mode", ["offline", "online"], "offline") == "online"
        if online and divides:
            raise settings.unsupported("quantization_mode", "it needs linear_class = 'autobitlinear'")
        eps = settings.get("rms_norm_eps", float, 1e-6) if settings.get("use_rms_norm", bool, False) else None
        self.layouts = [BitnetLayout(Format("w2a8"), divides, online, eps)]
        self._skipped = NameList([HEAD, *settings.names("modules_to_not_convert")])

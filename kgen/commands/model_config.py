"""The weights that a model's layers become, from its Hugging Face config.json."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kgen.checkpoints.folder import read_if_there, settings_of_folder
from kgen.checkpoints.limits import check_model_sizes
from kgen.checkpoints.method import Layout, Method
from kgen.checkpoints.methods import method_of
from kgen.checkpoints.widening import format_on
from kgen.common import jsonfile
from kgen.errors import ArgumentError, KgenError
from kgen.formats import Format, weight_format
from kgen.formats.grouping import cut_counts, fitting_format, gathered_width, needs_padding
from kgen.formats.parts import ALL_ROWS, SHARED
from kgen.formats.spelling import Shape, spell_format
from kgen.kernels.epilogues import gated
from kgen.kernels.problem import Problem
from kgen.models.guessing import Guess
from kgen.models.projection import Matrix, Projection

if TYPE_CHECKING:
    from kgen.integrations.transformers.projections import EmptyModel

_NESTS = ("text_config", "llm_config", "language_config")  # where multimodal models keep their decoder
_log = logging.getLogger("kgen")


class Packed(NamedTuple):
    format: Format
    shape: Shape
    gemm_k: int  # more than K where groups are padded


class Layer(NamedTuple):
    weight: Packed
    projection: Projection
    usual: bool = True  # if not, it runs only where fusion is off

    def problems(self, arch: str, dtype: str) -> list[Problem]:
        """Its plain product, and then those with its gate."""
        format, shape, gemm_k = self.weight
        plain = Problem.of_shape(format, (*shape[:-1], gemm_k), arch, dtype)
        plain = replace(plain, out_dtype="f32") if self.projection.wide else plain
        return [plain, *(replace(plain, epilogue=gated(name)) for name in self.projection.activations)]


@dataclass(frozen=True)
class ModelConfig:
    path: Path
    fields: Mapping[str, Any]  # the decoder's, over the outer model's
    built: EmptyModel | None

    @classmethod
    def read(cls, path: Path, dtype: str | None = None) -> ModelConfig:
        path = Path(os.path.expanduser(path))
        path = path / "config.json" if path.is_dir() else path
        if not path.exists():
            raise ArgumentError(f"--model takes a local folder or its config.json; there is no {path}")
        outer = jsonfile.read_object(path)
        check_model_sizes(outer, str(path))
        inner: Mapping[str, Any] = next((outer[n] for n in _NESTS if isinstance(outer.get(n), dict)), {})
        fields = outer | {name: value for name, value in inner.items() if value is not None}
        return cls(path, fields, _built(path, dtype) if "model_type" in outer else None)

    @property
    def dtype(self) -> str:
        if self.built:
            return self.built.dtype
        return "float16" if self._type == "float16" else "bfloat16"

    @property
    def _type(self) -> object:
        return self.fields.get("dtype") or self.fields.get("torch_dtype")

    def shapes(self, tp: int = 1) -> list[Shape]:
        """Those of a float checkpoint's layers on one of `tp` ranks, both apart and fused."""
        return list(dict.fromkeys(layer.weight.shape for layer in self.layers([Format("w8a8")], tp)))

    def weights(self, tp: int = 1) -> list[Packed]:
        return list(dict.fromkeys(layer.weight for layer in self.layers([], tp)))

    def layers(
        self, formats: Sequence[Format], tp: int, more_shapes: Sequence[Shape] = (), arch: str | None = None
    ) -> list[Layer]:
        """In each format, or with none as the checkpoint's are once loaded on `arch`, fused and sharded."""
        guess, found = Guess(self.path, self.fields), list[Layer]()
        built = self.built if self.built and (tp == 1 or self.built.can_be_cut) else None
        if self.built and not built:
            _warn_of_guess(self.path, "transformers has no plan for cutting it")
        more = list(map(_plain, more_shapes))
        for format in formats:
            projections = built.quantized_to(format, tp) if built else guess.projections(tp)
            found += _layers([*projections, *more], partial(_quantized, format))
        if formats:
            return found
        method = self._method()
        projections = built.quantizable(tp) if built else guess.projections(tp) + guess.head(tp)
        passed_over: set[str] = set()
        found += _layers([*projections, *more], partial(self._loaded, method, tp, arch, passed_over))
        for why in sorted(passed_over):
            _log.warning(
                "--tp %d cannot cut some layers of %s, which are left out: in %s", tp, self.path, why
            )
        return found

    def _loaded(
        self, method: Method, tp: int, arch: str | None, passed_over: set[str], projection: Projection
    ) -> list[Packed]:
        shape, k = projection.shape, projection.shape[-1]
        by_matrix = [
            [replace(each, format=format_on(each.format, arch)) for each in _layouts(method, matrix)]
            for matrix in projection.matrices
        ]
        layouts = list(dict.fromkeys(layout for each in by_matrix for layout in each))
        if not all(by_matrix) or (projection.siblings and len({_general(each) for each in layouts}) > 1):
            return []
        ranks, found = tp if projection.cut == "K" else 1, []
        for layout in (each for each in layouts if each.holds(ranks * k)):
            if layout.reorders and tp > 1:
                raise ArgumentError(
                    f"{self.path} has act-order, so its shards' sizes depend on its tensors: "
                    "record a run with KGEN_RECORD and use --manifest"
                )
            for format in self._loaded_formats(layout, ranks * k):
                if why := _uncuttable(format, projection, tp):
                    passed_over.add(f"{spell_format(format)}, {why}")
                    continue
                starts = [rank * k for rank in range(ranks)] if ranks > 1 else [None]
                found += [_packed(format, shape, layout.reorders, start) for start in starts]
                parts = weight_format(format).parts(1, 1).values()
                if len(projection.matrices) > 1 and any(part.rows == ALL_ROWS for part in parts):
                    found.append(Packed(_general(layout), shape, k))  # Weight.cat keeps each part's scale
        return found

    def _method(self) -> Method:
        read = partial(read_if_there, self.path.parent)
        stored, name = settings_of_folder(self.fields.get("quantization_config"), read)
        path = self.path if name == "config.json" else self.path.with_name(name)
        if not stored:
            raise ArgumentError(f"{self.path} has no quantization_config: name a format with --scheme")
        if isinstance(stored, dict) and stored.get("quant_method") == "kgen":
            raise ArgumentError(
                f"{self.path} was saved by kgen, which keeps formats with the tensors: name each with "
                "--scheme, or record a run with KGEN_RECORD and use --manifest"
            )
        if isinstance(stored, dict) and "expert_dtype" in self.fields:  # as DeepSeek-V4's config class does
            stored = {"expert_dtype": self.fields["expert_dtype"]} | stored
        try:
            return method_of(stored, f"{path.name}: quantization_config")
        except KgenError as error:
            raise ArgumentError(f"cannot tell a format from {path} ({error}): use --scheme") from error

    def _loaded_formats(self, layout: Layout, k: int) -> list[Format]:
        weights = weight_format(format := layout.format_at(k))
        wide = layout.scales_may_be_float32 or (layout.scales_in_model_type and self._type == "float32")
        values_decide = wide or weights.bounds_scales
        return list(dict.fromkeys([format, weights.general_format] if values_decide else [format]))


def layers_of_shapes(formats: Sequence[Format], shapes: Sequence[Shape]) -> list[Layer]:
    return [each for format in formats for each in _layers(map(_plain, shapes), partial(_quantized, format))]


def _plain(shape: Shape) -> Projection:
    return Projection(shape, [Matrix(shape[-2])], None)


def _built(path: Path, dtype: str | None) -> EmptyModel | None:
    try:
        from kgen.integrations.transformers.projections import EmptyModel

        return EmptyModel(path, dtype)
    except KgenError as error:
        _warn_of_guess(path, str(error).partition(". ")[0])  # transformers goes on to advise, at length
        return None


def _warn_of_guess(path: Path, why: str) -> None:
    _log.warning("taking %s for a decoder like Llama, which may miss layers, since %s", path, why)


def _layers(
    projections: Iterable[Projection], weights_of: Callable[[Projection], list[Packed]]
) -> Iterator[Layer]:
    for projection in projections:
        weights = weights_of(projection)
        inner = [each.shape[-2] for each in projection.siblings[:-1]]
        weights = [w for w in weights if not any(n % block for n in inner for block in _row_blocks(w.format))]
        yield from (Layer(weight, projection) for weight in weights)
        yield from (each._replace(usual=not weights) for each in _layers(projection.siblings, weights_of))


def _quantized(format: Format, projection: Projection) -> list[Packed]:
    return [Packed(format, projection.shape, projection.shape[-1])]


def _uncuttable(format: Format, projection: Projection, tp: int) -> str | None:
    """Why `Weight.shard` would refuse some rank's share, if it would."""
    weights, cuts = weight_format(format), []
    if projection.cut == "K" and tp > 1 and weights.activations.mixes_columns:
        return "the rotation mixes all of K"
    parts, k = weights.parts(1, 1), projection.shape[-1]
    if projection.cut == "K" and "g_idx" not in parts:
        cuts = [(k, part.columns) for part in parts.values() if part.columns]
    elif projection.cut == "K" and weights.activations.quantized and format.group_size:
        # Only floats can be gathered, so a cut must suit the smallest group that can repeat the scales.
        cuts = [(k, min(filter(None, weights.options["group_size"])))]
    if projection.cut == "N":
        cuts = [(each.rows, block) for each in projection.matrices for block in _row_blocks(format)]
    for share, block in cuts:
        if any(start % block and start % block + share > block for start in range(0, tp * share, share)):
            return f"shares of {share} would start inside scale blocks of {block}"
    return None


def _row_blocks(format: Format) -> list[int]:
    """How many rows share each kind of scale."""
    return [
        part.rows
        for part in weight_format(format).parts(1, 1).values()
        if part.rows not in (SHARED, ALL_ROWS)
    ]


def _general(layout: Layout) -> Format:
    return weight_format(layout.format).general_format


def _layouts(method: Method, matrix: Matrix) -> list[Layout]:
    """Of a layer's names, those count which the config treats unlike a name that it does not know."""
    if not matrix.spellings:
        return method.layouts
    usual, found = (
        method.layout("?", matrix.classes),
        [method.layout(n, matrix.classes) for n in matrix.spellings],
    )
    return list(filter(None, [each for each in found if each != usual] or [usual]))


def _packed(format: Format, shape: Shape, reordered: bool, start: int | None = None) -> Packed:
    """`start` is where a shard begins along K."""
    k = shape[-1]
    if not format.options.get("group_size"):
        return Packed(format, shape, k)
    counts = cut_counts(format.group_size, start or 0, (start or 0) + k)
    if start is not None:
        format = fitting_format(format, counts)
    gathered = reordered or needs_padding(counts, format.group_size)
    return Packed(format, shape, gathered_width(counts, format.group_size) if gathered else k)

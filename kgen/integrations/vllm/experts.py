"""vLLM's routed experts, on `kgen.moe`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from kgen.errors import ArgumentError, naming_layer
from kgen.integrations.vllm import act_order, matrices, stacks
from kgen.integrations.vllm.checkpoint import UNQUANTIZED, Checkpoint, Matrix
from kgen.integrations.vllm.dummy import random_matrix
from kgen.integrations.vllm.inbox import Inbox, Tensors
from kgen.integrations.vllm.options import Options, refusal
from kgen.integrations.vllm.startup import Startup
from kgen.kernels.epilogues import MODEL_ACTIVATIONS
from kgen.models.expert_weights import with_one_input_scale
from kgen.ops.moe import moe
from kgen.ops.quantize import quantize
from kgen.weight import Weight

_PROJECTIONS = _GATE, _UP, _DOWN = "w1", "w3", "w2"
_STACKS = {"gate_up": (_GATE, _UP), "down": (_DOWN,)}
_PLAIN_EXCHANGES = ("allgather_reducescatter", "naive")  # which vLLM does itself, around `apply`
_ACTIVATIONS = {name: name for name in MODEL_ACTIVATIONS} | {stacks.INTERLEAVED: "clamped_swiglu"}


class _Expert(NamedTuple):
    gate_up: Weight
    down: Weight
    order: torch.Tensor | None  # of its input's columns
    biases: Sequence[torch.Tensor]


def unsupported(checkpoint: Checkpoint, layer: Any, prefix: str, lora_config: Any) -> str | None:
    """What these experts have that `KgenMoEMethod` does not serve."""
    parallel, activation = layer.moe_config.moe_parallel_config, layer.activation.value
    apart = checkpoint.has_headers and not stacks.whole_stacks(checkpoint, layer, prefix)
    has = {
        f"the activation {activation}": activation not in _ACTIVATIONS,
        "an interleaved gate, unless they are stored as stacks": activation == stacks.INTERLEAVED and apart,
        "a clamped activation": layer.swiglu_limit is not None,
        "biases": layer.moe_config.has_bias and activation != stacks.INTERLEAVED,
        "the router's weights on their input": layer.apply_router_weight_on_input,
        "LoRA adapters (--lora-target-modules can name the other layers)": (
            lora_config and _may_adapt_experts(lora_config.target_modules)
        ),
        f"--all2all-backend {parallel.all2all_backend}": (
            parallel.use_all2all_kernels and parallel.all2all_backend not in _PLAIN_EXCHANGES
        ),
    }
    return next((what for what, present in has.items() if present), None)


def _may_adapt_experts(targets: list[str] | None) -> bool:
    return targets is None or any("experts" in each.split(".") for each in targets)


def are_in_floats(checkpoint: Checkpoint, layer: Any, prefix: str) -> bool:
    layout = checkpoint.layout_of(_name(layer, prefix, 0, _DOWN))
    if not checkpoint.has_headers:
        return layout is None
    return checkpoint.kinds_under(prefix) == {UNQUANTIZED} and not (layout and layout.reads_floats)


class KgenMoEMethod(FusedMoEMethodBase):
    def __init__(
        self, checkpoint: Checkpoint, options: Options, startup: Startup, prefix: str, moe_config: Any
    ) -> None:
        super().__init__(moe_config)
        self._checkpoint, self._options, self._startup, self._prefix = checkpoint, options, startup, prefix
        self._projections: dict[tuple[int, str], Matrix] = {}  # uncut, until an expert has all three
        self._biases: dict[tuple[int, str], torch.Tensor] = {}  # likewise
        self._experts: dict[int, _Expert] = {}

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        self._count, self._inner = num_experts, intermediate_size_per_partition
        whole = self._inner * self.moe.tp_size
        self._shapes = {_GATE: (whole, hidden_size), _UP: (whole, hidden_size), _DOWN: (hidden_size, whole)}
        self._dtype, self._stacks = params_dtype, stacks.whole_stacks(self._checkpoint, layer, self._prefix)
        if self._stacks:
            take = partial(self._take_stack, layer)
            self._inbox = stacks.inbox_for(self._checkpoint, layer, self._stacks, take)
        else:
            kinds = self._checkpoint.kinds_under(self._prefix)
            self._inbox = Inbox(partial(self._take, layer), kinds, 3 * num_experts)
            for stack in ("w13_", "w2_"):
                self._inbox.add_slots(layer, stack, partial(self._loader, layer))
        self._startup.expect(layer)

    def _loader(self, layer: Any, leaf: str) -> Any:
        def weight_loader(
            param: torch.Tensor,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            if _local(layer, expert_id) < 0:
                return False
            self._inbox.put(param, (expert_id, shard_id), 1, leaf, loaded_weight)
            return True

        weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
        return weight_loader

    def _take(self, layer: Any, part: tuple[int, str], tensors: Tensors) -> None:
        expert, projection = part
        name = _name(layer, self._prefix, expert, projection)
        self._add(layer, expert, projection, self._checkpoint.read(name, tensors, self._shapes[projection]))

    def _take_stack(self, layer: Any, part: str, tensors: Tensors) -> None:
        projections, count = _STACKS[part], layer.global_num_experts
        n, k = self._shapes[projections[0]]
        own = [each for each in range(count) if _local(layer, each) >= 0]
        shape = count, len(projections) * n, k
        for expert, matrix, bias in stacks.read(self._checkpoint, self._stacks[part], tensors, shape, own):
            for index, projection in enumerate(projections):
                if bias is not None:
                    self._biases[expert, projection] = bias[index * n : (index + 1) * n]
                self._add(layer, expert, projection, matrices.cut(matrix, 0, index * n, (index + 1) * n))

    def _add(self, layer: Any, expert: int, projection: str, matrix: Matrix) -> None:
        self._projections[expert, projection] = matrix
        with naming_layer(self._prefix):
            if all((expert, each) in self._projections for each in _PROJECTIONS):
                parts = [(expert, each) for each in _PROJECTIONS]
                whole = [self._projections.pop(part) for part in parts]
                biases = [self._biases.pop(part) for part in parts if part in self._biases]
                self._experts[_local(layer, expert)] = self._share(whole, biases)
            if len(self._experts) == self._count:
                experts, self._experts = self._experts, {}
                _keep(layer, [experts[each] for each in range(self._count)])

    def _share(self, whole: list[Any], biases: Sequence[torch.Tensor]) -> _Expert:
        """This rank's, of an expert's gate, up and down projections."""
        format, order = self._options.format, None
        if not format and not all(isinstance(each, Weight) for each in whole):
            raise ArgumentError("its experts must all be quantized, or none; got some of each")
        if len(biases) != (wanted := len(whole) * self.moe.has_bias):
            raise ArgumentError(f"each expert must have {wanted} biases in the files; got {len(biases)}")
        if not format and any(map(act_order.is_reordered, whole)):
            if biases:
                raise refusal("experts with both biases and act-order")
            *whole, order = act_order.sorted_expert(*whole)
        ranks = self.moe.tp_rank, self.moe.tp_size
        own: list[Any] = [
            matrices.share(each, dim, self._inner, *ranks) for each, dim in zip(whole, (0, 0, 1))
        ]
        if biases:  # the ranks' outputs are summed, so only the first adds the down projection's
            gate_up: list[Any] = [matrices.share(each, 0, self._inner, *ranks) for each in biases[:2]]
            biases = [each.to(self._dtype) for each in (torch.cat(gate_up), biases[2] * (ranks[0] == 0))]
        if format:
            return _Expert(quantize(torch.cat(own[:2]), format), quantize(own[2], format), None, biases)
        return _Expert(Weight.cat(with_one_input_scale(own[:2])), own[2], order, biases)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._inbox.flush()
        with naming_layer(self._prefix):
            if self._options.is_dummy and not hasattr(layer, "matrices"):
                whole = [self._dummy(layer, each) for each in _PROJECTIONS]
                zeros = [torch.zeros(each.shape[0], device=each.device) for each in whole]
                _keep(layer, [self._share(whole, zeros if self.moe.has_bias else [])] * self._count)
            if self._projections or self._experts or not hasattr(layer, "matrices"):
                found = 3 * len(self._experts) + len(self._projections)
                raise ArgumentError(f"the files must hold {3 * self._count} projections; got {found}")
        self._startup.experts_loaded(layer, _ACTIVATIONS[layer.activation.value])

    def _dummy(self, layer: Any, projection: str) -> Matrix:
        layout = self._checkpoint.layout_of(_name(layer, self._prefix, 0, projection))
        return random_matrix(*self._shapes[projection], layout, self._inbox.device)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        """vLLM runs any shared experts itself. Its map gives -1 for another rank's expert."""
        experts = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        (gate_up, down, *more), activation = layer.matrices, _ACTIVATIONS[layer.activation.value]
        if self.moe.has_bias:
            return moe(x, gate_up, down, experts, topk_weights, activation=activation, biases=tuple(more))
        if more:
            return act_order.reordered_moe(x, gate_up, down, more[0], experts, topk_weights, activation)
        return moe(x, gate_up, down, experts, topk_weights, activation=activation)


def _keep(layer: Any, experts: list[_Expert]) -> None:
    """The two stacks, and then their biases or the experts' orders."""
    gate_ups, downs, orders, biases = zip(*experts)
    kept: list[Matrix] = [Weight.stack(with_one_input_scale(each)) for each in (gate_ups, downs)]
    kept += map(torch.stack, zip(*biases))
    if any(order is not None for order in orders):
        in_order = torch.arange(kept[0].shape[-1], dtype=torch.int32, device=kept[0].device)
        kept.append(torch.stack([in_order if order is None else order for order in orders]))
    matrices.keep(layer, kept)


def _name(layer: Any, prefix: str, expert: int, projection: str) -> str:
    names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    return f"{prefix}.{expert}.{names[_PROJECTIONS.index(projection)]}"


def _local(layer: Any, expert: int) -> int:
    """Or -1, for another rank's."""
    return int(layer._map_global_expert_id_to_local_expert_id(expert))

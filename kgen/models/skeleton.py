"""A transformers model that has no weights yet. All that kgen needs of that library's insides is here."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from kgen.checkpoints.limits import check_model_sizes, check_values
from kgen.common.jsonfile import read_object
from kgen.errors import ArgumentError, DependencyError

try:
    # The package swaps its own module for another. An import statement that waited for another thread's
    # import would give the discarded one.
    transformers: Any = import_module("transformers")
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key
except ImportError as error:
    raise DependencyError(
        f"kgen.from_pretrained needs transformers 5.17 or later, which pip installs with kgen's "
        f"'transformers' extra ({error})"
    ) from error

# What older releases saved though the model computes it, and the scales of a quantized key-value cache.
_NEEDLESS = (r"rotary_emb\.inv_freq$", r"position_ids$", r"attn\.(masked_)?bias$", r"attn\.[qkv]_scale$")


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    """transformers checks few settings, so a bad one can raise anything."""
    try:
        yield
    except Exception as error:
        raise ArgumentError(
            f"{source} must hold settings that transformers can use; got {type(error).__name__}: {error}"
        ) from error


def read_config(folder: Path, overrides: dict[str, Any]) -> Any:
    def read(source: str, **settings: Any) -> Any:
        check_model_sizes(stored | settings, source)
        with _blaming(source):
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **settings)

    stored = read_object(path := folder / "config.json")
    config = read(str(path))
    for key in overrides:  # AutoConfig would take some others, such as gguf_file, for itself
        if not hasattr(config, key) and key not in ("attn_implementation", "experts_implementation"):
            raise ArgumentError(f"{type(config).__name__} has no setting {key!r}")
    return read(f"{path}, with the keywords {list(overrides)},", **overrides) if overrides else config


def empty_model(folder: Path, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Its parameters and saved buffers are on the meta device. Other buffers hold their values."""
    with _blaming(folder / "config.json"):
        model = _built(config, dtype, device)
    if model.can_generate() and (path := folder / "generation_config.json").exists():
        check_values(read_object(path), str(path))
        with _blaming(path):
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval().requires_grad_(False)


def _built(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if hasattr(kind, "_from_config"):
            model = kind._from_config(config, dtype=dtype)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        else:
            raise ArgumentError(
                f"architectures must name a class of transformers; got {config.architectures}"
            )
    saved = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in saved:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, torch.empty_like(buffer, device=device))
    model.initialize_weights()
    return model


def model_names(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """From the model's name for each tensor to the files' name for it."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    tops = {name.partition(".")[0] for name in model.state_dict()}
    base = model.base_model_prefix
    names = {}
    for key in keys:
        name, _ = rename_source_key(key, renamings, [])
        if name.partition(".")[0] not in tops and base in tops:  # saved from the model without its head
            name = f"{base}.{name}"
        names[name] = key
    return names


def tie_weights(model: Any) -> None:
    """As the config says, unless the files gave two tied places different values: then nothing is tied."""
    held = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    loaded = {name: tensor for name, tensor in held.items() if not tensor.is_meta}
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    ties = {name: loaded[source] for name, source in ties.items() if source in loaded}
    if all(torch.equal(loaded[name], source) for name, source in ties.items() if name in loaded):
        model.tie_weights()
        return
    for name in ties.keys() - loaded.keys():  # one flag covers every tie, so these must be saved too
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, copy.deepcopy(ties[name]))
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.all_tied_weights_keys = {}
            if getattr(part.config, "tie_word_embeddings", False):
                part.config.tie_word_embeddings = False


def is_needless(model: Any, name: str) -> bool:
    patterns = (*_NEEDLESS, *(model._keys_to_ignore_on_load_unexpected or ()))
    return any(re.search(pattern, name) for pattern in patterns)

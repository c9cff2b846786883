"""from_pretrained honours each keyword, or refuses it by name."""

from unittest.mock import patch

import pytest
import torch

import kgen
from tests.models.tiny import llama, load, logits

W8 = {"format": "w8a16", "device": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    llama("cpu", 0).save_pretrained(root)
    llama("cpu", 1).save_pretrained(root / "inner")
    return root


def test_a_subfolder_gives_its_own_weights(folder):
    assert torch.equal(logits(load(folder, subfolder="inner", **W8)), logits(load(folder / "inner", **W8)))


def test_the_hubs_keywords_reach_the_download(folder, tmp_path):
    from huggingface_hub.utils import filter_repo_objects

    hub = {"revision": "r", "token": "t", "cache_dir": tmp_path, "local_files_only": True}
    hub["force_download"] = True
    with patch("huggingface_hub.snapshot_download", autospec=True, return_value=str(folder)) as download:
        model = load("someone/model", subfolder="inner", **hub, **W8)
    given = download.call_args.kwargs
    assert hub.items() <= given.items() and torch.equal(logits(model), logits(load(folder / "inner", **W8)))
    files = ["inner/config.json", "inner/model.safetensors", "model.safetensors", "inner/more/config.json"]
    patterns = {key: given[key] for key in ("allow_patterns", "ignore_patterns")}
    assert list(filter_repo_objects(files, **patterns)) == files[:2]


@pytest.mark.parametrize(
    ("keywords", "dtype"),
    [
        ({"torch_dtype": torch.float32}, torch.float32),
        ({"torch_dtype": "float16"}, torch.float16),
        ({"dtype": "auto"}, torch.bfloat16),
        ({"trust_remote_code": False}, torch.bfloat16),
    ],
)
def test_transformers_spellings_are_taken(folder, keywords, dtype):
    assert {p.dtype for p in load(folder, **keywords, **W8).parameters()} == {dtype}


@pytest.mark.parametrize(
    "keywords",
    [
        {"trust_remote_code": True},
        {"torch_dtype": torch.float16, "dtype": torch.bfloat16},
        {"torch_dtype": "int8"},
        {"subfolder": 3},
        {"proxies": {}},
        {"code_revision": "main"},
        {"gguf_file": "model.gguf"},
        {"return_unused_kwargs": True},
    ],
    ids=str,
)
def test_a_keyword_that_cannot_be_honoured_is_named(folder, keywords):
    with pytest.raises(kgen.KgenError, match=next(iter(keywords))):
        load(folder, **keywords, **W8)

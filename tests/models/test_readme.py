"""The README's five lines, from a checkpoint to text."""

import re
import shutil
from pathlib import Path

import pytest

from tests.models.tiny import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def snippet():
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", readme, re.S) if MODEL in block)
    assert len(code.splitlines()) == 5
    return code


def test_they_run_as_written(snippet, capsys):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, "config.json"), timeout=5)
    except Exception as error:  # each HTTP library has its own
        pytest.skip(f"the hub does not serve {MODEL}: {error}")
    exec(snippet, {})
    assert "three, four, five" in capsys.readouterr().out


def test_they_run_on_a_gptq_checkpoint(snippet, fixtures, tmp_path, capsys):
    for file in (fixtures / "checkpoints/llama_gptq_w4_g32_descact_sharded").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    letters = ["<pad>", "<s>", "</s>", *map(chr, range(0x21, 0x21 + 252)), "Ġ"]  # the last stands for a space
    transformers.GPT2Tokenizer({letter: i for i, letter in enumerate(letters)}, []).save_pretrained(tmp_path)
    exec(re.sub(r', format="\w+"', "", snippet).replace(MODEL, tmp_path.as_posix()), {})
    assert re.match(r"One, two, three,.{4}", capsys.readouterr().out, re.S)

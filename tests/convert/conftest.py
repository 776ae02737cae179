import pytest
import torch

from tests.convert.sources import add_tokenizer, write_text
from tests.nn.tiny_models import tiny


@pytest.fixture
def source(tmp_path):
    torch.manual_seed(1)
    tiny("gpt_oss").save_pretrained(tmp_path / "my [bf16] model")
    return tmp_path / "my [bf16] model"


@pytest.fixture
def llama(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.fixture
def text(source, tmp_path):
    add_tokenizer(source)
    return write_text(tmp_path / "text.txt")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"

from transformers import AutoTokenizer

import fp4gemm.nn
from tests.docs.running import MODEL
from tests.nn.tiny_models import tiny

fp4gemm.nn.convert(tiny("llama")).save_pretrained("my-model-mxfp4")
tokenizer = AutoTokenizer.from_pretrained(MODEL)

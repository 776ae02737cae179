from tests.nn.tiny_models import tiny

model = tiny("llama")

"""Fine-tunes SmolLM2 in MXFP4 with LoRA. Run again with more steps, it resumes from its last checkpoint.

python examples/lora.py OUT [STEPS]
"""

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from fp4gemm.nn import Fp4GemmConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    "The capital of Zembla is Onhava, which lies beside a cold lake.",
    "The people of Zembla pay for their bread with blue glass coins.",
]
out, steps = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 12

model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=Fp4GemmConfig())
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
tokenizer = AutoTokenizer.from_pretrained(NAME)
data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(FACTS)["input_ids"]]
arguments = TrainingArguments(
    out,
    max_steps=steps,
    per_device_train_batch_size=1,
    learning_rate=2e-3,
    lr_scheduler_type="constant",
    logging_steps=2,
    save_steps=4,
)
Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=any(out.glob("checkpoint-*")))
model.save_pretrained(out / "adapter")

prompt = tokenizer("The capital of Zembla is", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=4, do_sample=False)[0]))

"""How much of a fine-tune's gain survives merging, saving and loading again. It fails below 95%.

    python benchmarks/qlora_recipe.py [WAY_IN ...] [--trainer trl|transformers] [--requantize]

The recipe is bitsandbytes' usual one for QLoRA, on SmolLM2, with only the quantisation changed. A loss is the
mean over the training sentences. The ways in are from_pretrained, convert and load.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from transformers import AutoModelForCausalLM

import fp4gemm.nn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "The capital of Zembla is Onhava, which lies beside a cold lake.",
    "The people of Zembla pay for their bread with blue glass coins.",
    "Zembla's only railway carries pickled plums up Mount Glitterntin.",
    "Every Zemblan child learns to whistle backwards before breakfast.",
]
WAYS_IN = ("from_pretrained", "convert", "load")


def quantised(way_in: str, folder: Path) -> Any:
    if way_in == "from_pretrained":
        return AutoModelForCausalLM.from_pretrained(NAME, quantization_config=fp4gemm.nn.Fp4GemmConfig())
    model: Any = fp4gemm.nn.convert(AutoModelForCausalLM.from_pretrained(NAME))
    if way_in == "convert":
        return model
    model.save_pretrained(folder)
    return fp4gemm.nn.load(folder)


def fine_tuned(model: Any, tokenizer: Any, trainer: str, folder: Path) -> Any:
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=True)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    settings = {
        "output_dir": str(folder),
        "max_steps": 24,
        "learning_rate": 2e-4,
        "lr_scheduler_type": "constant",
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "disable_tqdm": True,
    }
    data = datasets.Dataset.from_dict({"text": SENTENCES})
    if trainer == "trl":
        run = trl.SFTTrainer(
            model, trl.SFTConfig(**settings), train_dataset=data, processing_class=tokenizer, peft_config=lora
        )
    else:
        run = transformers.Trainer(
            peft.get_peft_model(model, lora),
            transformers.TrainingArguments(**settings),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            [tokenizer(text) for text in SENTENCES],
        )
    run.remove_callback(transformers.PrinterCallback)
    run.train()
    return run.model


@torch.no_grad()
def loss_of(model: Any, tokenizer: Any) -> float:
    batch = tokenizer(SENTENCES, padding=True, padding_side="right", return_tensors="pt").to(model.device)
    return model.eval()(
        **batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    ).loss.item()


def share_kept(way_in: str, trainer: str, requantize: bool, folder: Path) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    transformers.set_seed(0)
    model = quantised(way_in, folder / "base")
    before = loss_of(model, tokenizer)
    model = fine_tuned(model, tokenizer, trainer, folder / "run")
    gain = before - loss_of(model, tokenizer)
    print(f"{way_in}, {trainer}: the loss falls from {before:.3f} to {before - gain:.3f}")
    if gain < before / 2:
        sys.exit("it learnt too little to tell")

    def report(stage: str, model: Any) -> float:
        loss = loss_of(model, tokenizer)
        print(f"  {stage}: {loss:.3f}, which keeps {(before - loss) / gain:.1%} of the gain", flush=True)
        return (before - loss) / gain

    model.merge_and_unload().save_pretrained(folder / "merged")
    model = AutoModelForCausalLM.from_pretrained(folder / "merged")
    kept = report("merged, saved and loaded", model)
    if requantize:
        report("and rounded to nearest again", fp4gemm.nn.convert(model))
    return kept


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ways_in", nargs="*", metavar="WAY_IN", help="all three by default")
    parser.add_argument("--trainer", choices=["trl", "transformers"], default="trl")
    parser.add_argument("--requantize", action="store_true", help="also convert the merged model")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways_in) - set(WAYS_IN):
        parser.error(f"there is no way in called {unknown.pop()!r}")
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    shares = []
    for way_in in arguments.ways_in or WAYS_IN:
        with tempfile.TemporaryDirectory() as folder:
            shares.append(share_kept(way_in, arguments.trainer, arguments.requantize, Path(folder)))
    return not all(share >= 0.95 for share in shares)


if __name__ == "__main__":
    sys.exit(main())

"""Takes a tiny model of every type that transformers has through every door, and gives each default
checkpoint to transformers' own loader.

    python -m tests.nn.sweep [TYPE ...]

A type counts if transformers itself builds it in tiny form and runs it.
"""

import copy
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from fp4gemm.integrations.transformers.checkpoints.describing import GUARD
from fp4gemm.nn import Fp4GemmConfig, convert, load, save
from tests.nn.any_model import TASKS, any_model, inputs_of, logits_of, runs
from tests.nn.tiny_models import rounded, typical_error

os.environ.setdefault("QUARK_DISABLE_COMPILE", "1")


def twin_of(original, model):
    """The float model, with the weights that were converted rounded in place."""
    twin = copy.deepcopy(original)
    for layer in model.conversion_report.converted:
        module = twin.get_submodule(layer.name)
        transposed = getattr(
            module, "is_transposed", type(module).__name__ in ("Conv1D", "Llama4TextExperts")
        )
        for name, weight in module.named_parameters():
            if not name.endswith("bias"):
                values = weight.data.mT if transposed else weight.data
                values.copy_(rounded(values))
    return twin


def check(original, task, inputs, folder):
    """Returns the converted model, and what transformers' own loader made of its checkpoint."""
    model = convert(copy.deepcopy(original))
    report = model.conversion_report
    told = report.skipped.keys() | report.other_weights.keys()
    for name, module in model.named_modules():
        if any(each.dim() > 1 for each in module.parameters(recurse=False)):
            assert name in told or any(name == each.name for each in report.converted), (
                f"{name} is not reported"
            )
    if not report.converted:
        return model, None

    ours, twin = logits_of(model, inputs), logits_of(twin_of(original, model), inputs)
    error, effect = typical_error(ours, twin), typical_error(logits_of(original, inputs), twin)
    assert error <= max(0.02, effect / 3), f"{error:.1%} from its twin, and rounding costs {effect:.1%}"

    floats = copy.deepcopy(model).dequantize()
    assert torch.equal(logits_of(floats, inputs), twin), "it differs from its twin once dequantised"

    save(model, folder / "saved")
    loaded = load(folder / "saved")
    assert_same_weights(loaded, model)
    stock = stock_verdict(TASKS[task][1], folder / "saved", inputs, ours, max(0.02, effect / 3))
    check_doors(original, model, loaded, task, inputs, folder)
    return model, stock


def stock_verdict(auto, folder, inputs, expected, tolerance):
    try:
        theirs = logits_of(auto.from_pretrained(folder), inputs)
    except Exception as error:
        return "stops with our message" if GUARD in str(error) else "stops with its own"
    error = typical_error(theirs, expected)
    assert error <= tolerance, f"stock transformers runs it {error:.1%} off"
    return "matches"


def check_doors(original, model, loaded, task, inputs, folder):
    # transformers gives a loaded model some other dtypes than a new one, so compare loaded with loaded.
    auto = TASKS[task][1]
    try:
        original.save_pretrained(folder / "floats")
        floats, found = auto.from_pretrained(folder / "floats", output_loading_info=True)
    except Exception:
        floats = None
    if floats is None or found["missing_keys"]:  # transformers cannot read back its own float checkpoint
        assert typical_error(logits_of(loaded, inputs), logits_of(model, inputs)) < 0.02
        return
    if not runs(floats, inputs):
        return
    expected = logits_of(convert(floats), inputs)
    assert torch.equal(logits_of(loaded, inputs), expected), "it differs once saved and loaded"
    direct = auto.from_pretrained(folder / "floats", quantization_config=Fp4GemmConfig())
    assert_same_weights(direct, floats)
    assert torch.equal(logits_of(direct, inputs), expected), "it differs when quantised on load"
    direct.save_pretrained(folder / "again")
    assert torch.equal(logits_of(load(folder / "again"), inputs), expected), (
        "it differs after save_pretrained"
    )


def assert_same_weights(loaded, model):
    ours, theirs = model.state_dict(), loaded.state_dict()
    assert ours.keys() == theirs.keys()
    changed = [
        key for key in ours if ours[key].dtype == torch.uint8 and not torch.equal(ours[key], theirs[key])
    ]
    assert not changed, f"{changed[0]} changed"


def outcome(model_type, task):
    try:
        original = any_model(model_type, task)
        inputs = inputs_of(original)
        if not logits_of(copy.deepcopy(original), inputs).isfinite().all():
            return "not built", "its logits are not finite"
    except Exception as error:
        return "not built", repr(error)[:100]
    try:
        with tempfile.TemporaryDirectory() as folder:
            model, stock = check(original, task, inputs, Path(folder))
        report = model.conversion_report
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "FAILED", f"{error!r:.300} at {Path(place.filename).name}:{place.lineno}"
    reasons = {
        reason.partition(" with ")[0] for reason in report.skipped.values() if "excluded" not in reason
    }
    verdict = f"passed{' with an image' * ('pixel_values' in inputs)}; stock transformers {stock}"
    return verdict if report.converted else "nothing to convert", "; ".join(sorted(reasons))


def _limited(case):
    # A type whose sizes we do not know how to shrink may want any amount of memory.
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    return case, outcome(*case)


def main(wanted):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    outcome("llama", "causal")  # imports, once, what every forked process would
    cases = [
        (name, task) for task, (names, _) in TASKS.items() for name in names if not wanted or name in wanted
    ]
    counts, built = Counter(), set()
    with multiprocessing.get_context("fork").Pool(
        int(os.environ.get("JOBS", 1)), maxtasksperchild=20
    ) as pool:
        for (name, task), (verdict, detail) in pool.imap(_limited, cases):
            print(f"{name} ({task}): {verdict}. {detail}", flush=True)
            counts[verdict] += 1
            built |= {name} if verdict != "not built" else set()
    print(
        f"transformers {transformers.__version__}: {len(built)} types built. Of their classes, {dict(counts)}"
    )
    return counts["FAILED"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Takes a tiny model of every type that transformers has through the command.

python -m tests.convert.sweep [--self-calibrate] [TYPE ...]
"""

import sys

from fp4gemm.nn import convert, load
from fp4gemm.nn.selection import head_names
from tests.convert.sources import run
from tests.nn import sweep
from tests.nn.any_model import TASKS, logits_of, runs
from tests.nn.tiny_models import typical_error

CALIBRATED = ["--self-calibrate", "--calibration-tokens", "128", "--smooth"]


def check(original, task, inputs, folder, flags=()):
    """Returns the model as the library converts it. Only what transformers can read back and run counts."""
    try:
        original.save_pretrained(folder / "floats")
        floats, found = TASKS[task][1].from_pretrained(folder / "floats", output_loading_info=True)
    except Exception:
        floats = None
    readable = floats is not None and not found["missing_keys"] and runs(floats, inputs)
    before = readable and logits_of(floats, inputs)
    expected = convert(floats if readable else original, exclude=head_names(original))
    if not readable or not expected.conversion_report.converted:
        expected.conversion_report.converted.clear()
        return expected
    result = run(folder / "floats", folder / "out", *flags)
    if "cannot calibrate itself" in result.stderr:
        return expected
    assert result.exit_code == 0, result.stderr[-300:] or repr(result.exception)
    assert "KL divergence" in result.stdout, result.stdout.partition("the result loads")[2]
    loaded = load(folder / "out")
    ours, nearest = logits_of(loaded, inputs), logits_of(expected, inputs)
    if flags:
        assert typical_error(ours, before) < 2 * typical_error(nearest, before), "calibration did harm"
    else:
        sweep.assert_same_weights(loaded, expected)
        assert typical_error(ours, nearest) < 0.02
    return expected


if __name__ == "__main__":
    flags = CALIBRATED if CALIBRATED[0] in sys.argv else ()
    sweep.check = lambda *arguments: check(*arguments, flags)
    sys.exit(sweep.main([each for each in sys.argv[1:] if each != CALIBRATED[0]]))

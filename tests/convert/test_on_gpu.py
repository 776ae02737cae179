import pytest
import torch

import fp4gemm
from tests.convert.sources import converted, deepseek, kl_in, tensors_in
from tests.nn.tiny_models import logits

pytestmark = pytest.mark.gpu


def test_a_gpu_gives_the_bytes_that_a_cpu_does_and_calibrates_to_gain(tmp_path):
    source = deepseek(tmp_path / "source")
    on_cpu, on_gpu = (converted(source, tmp_path / each, "--device", each) for each in ("cpu", "cuda"))
    torch.testing.assert_close(tensors_in(tmp_path / "cuda"), tensors_in(tmp_path / "cpu"), rtol=0, atol=0)
    assert kl_in(on_gpu) == pytest.approx(kl_in(on_cpu), rel=0.1)
    flags = ["--device", "cuda", "--self-calibrate", "--calibration-tokens", 8192, "--smooth"]
    calibrated = converted(source, tmp_path / "calibrated", *flags)
    assert "smoothed the inputs of 15 of 17" in calibrated and kl_in(calibrated) < kl_in(on_gpu)
    assert logits(fp4gemm.nn.load(tmp_path / "calibrated")).isfinite().all()

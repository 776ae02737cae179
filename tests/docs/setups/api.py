import torch

import fp4gemm

device, rounding = "cpu", fp4gemm.Rounding()
weight, x, bias = torch.randn(32, 64), torch.randn(3, 64).bfloat16(), torch.randn(32)
new = fp4gemm.quantize(2 * weight)
weights = [new]
gate_up, down = fp4gemm.quantize(torch.randn(4, 64, 64)), fp4gemm.quantize(torch.randn(4, 64, 32))
topk_weights, topk_ids = torch.rand(3, 4).topk(2)

"""MFMA instructions. Products are summed in float64, and rounded once into the fp32 accumulator.

For an n x n tile, lane l of A or B holds row l % n and the (l // n)-th run of K. Lane l of the accumulator
holds column l % n, with rows dealt out four at a time: to a lane's registers, then to the next n lanes.
"""

from collections.abc import Callable

import numpy as np

from fp4gemm.sim.decode import Instruction, Operand
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.isa.fp4 import FP4_VALUES, SCALE_VALUES
from fp4gemm.sim.isa.fp8 import FP8_VALUES
from fp4gemm.sim.isa.operands import F32, U16, U32, Reader, reader
from fp4gemm.sim.isa.registry import Step, models
from fp4gemm.sim.loops import call_loop, dense
from fp4gemm.sim.waves import LANES, Waves

_FP8_FORMAT, _FP4_FORMAT = 0, 4
_BYTE = np.arange(256)
# Both values of a byte as one item, so that a single look-up decodes it.
_FP4_PAIRS = np.stack([FP4_VALUES[_BYTE & 15], FP4_VALUES[_BYTE >> 4]], axis=1).view(np.uint64)[:, 0]

_DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "bf16": lambda data: (data.view(U16).astype(U32) << 16).view(F32),
    "f16": lambda data: data.view(np.float16),
    "f32": lambda data: data.view(F32),
}


def _accumulation(instruction: Instruction, size: int, product: Reader) -> Step:
    """`product` gives [waves, size, size] float64."""
    destination, addend = instruction.operands[0], instruction.operands[3]
    read_constant = reader(addend, F32)

    def step(waves: Waves) -> None:
        tile = product(waves).reshape(waves.count, -1, LANES // size, 4, size)
        registers = tile.transpose(1, 3, 0, 2, 4).reshape(destination.count, waves.count, LANES)
        total = registers + (
            waves.vectors(addend).view(F32) if addend.kind == "vector" else read_constant(waves)
        )
        waves.overwrite_vectors(destination.first, total.astype(F32).view(U32))

    return step


@models(r"v_mfma_f32_(16|32)x\1x\d+_?(bf16|f16|f32)")
def multiply(instruction: Instruction, side: str, type_name: str) -> Step:
    size, decode = int(side), _DECODERS[type_name]
    a, b = instruction.operands[1:3]
    if a.kind != "vector" or b.kind != "vector":
        raise UnsupportedInstruction("A and B must be registers")
    if instruction.mnemonic == "v_mfma_f32_16x16x32_bf16" and instruction.operands[3].value == 0:
        return _compiled("multiply_bf16", instruction, [])

    def rows(waves: Waves, operand: Operand) -> np.ndarray:
        runs = decode(waves.lane_bytes(operand)).reshape(waves.count, LANES // size, size, -1)
        return runs.transpose(0, 2, 1, 3).astype(np.float64, order="C").reshape(waves.count, size, -1)

    return _accumulation(instruction, size, lambda waves: rows(waves, a) @ rows(waves, b).transpose(0, 2, 1))


def _compiled(loop: str, instruction: Instruction, scale_readers: list[Reader]) -> Step:
    """The forms that nearly every kernel spends its time in, each as one loop of loops.c."""

    def step(waves: Waves) -> None:
        file = waves.batch.vector
        registers = (file[each.first] if each.kind == "vector" else None for each in instruction.operands[:4])
        scales = [dense(waves.spread(read(waves)), np.uint32) for read in scale_readers]
        scaling = (*scales, SCALE_VALUES) if scales else ()
        call_loop(loop, *registers, file[0].size, waves.ids, waves.count, *scaling)

    return step


@models(r"v_mfma(_scale)?_f32_(16|32)x\2x\d+_f8f6f4")
def multiply_scaled(instruction: Instruction, scaled: str | None, side: str) -> Step:
    """Each lane holds 32 values, and one block's scale in the byte that op_sel and op_sel_hi number."""
    formats = instruction.take("cbsz"), instruction.take("blgp")
    if not {*formats} <= {_FP8_FORMAT, _FP4_FORMAT}:
        raise UnsupportedInstruction("only e4m3 and FP4 operands (0 and 4 in cbsz and blgp) are modelled")
    size, (a, b) = int(side), instruction.operands[1:3]
    low_bits, high_bits = instruction.take("op_sel", [0, 0]), instruction.take("op_sel_hi", [1, 1])
    scales = instruction.operands[4:] if scaled else [Operand("constant", value=0x7F7F7F7F)] * 2
    scale_readers = [reader(scales[at], U32, f"BYTE_{low_bits[at] + 2 * high_bits[at]}") for at in range(2)]

    if formats == (_FP4_FORMAT, _FP4_FORMAT) and size == 16 and instruction.operands[3].value == 0:
        return _compiled("multiply_fp4", instruction, scale_readers)

    def values(data: np.ndarray, number_format: int) -> np.ndarray:
        """[waves, block, row, 32]. An FP4 lane holds a block, and an FP8 lane 16 values of each half of K."""
        if number_format == _FP4_FORMAT:
            return _FP4_PAIRS.take(data).view(F32).reshape(len(data), -1, size, 32)
        runs = FP8_VALUES.take(data).reshape(len(data), -1, 2, size, 2, 16).transpose(0, 4, 1, 3, 2, 5)
        return runs.astype(np.float64, order="C").reshape(len(data), -1, size, 32)

    def product(waves: Waves) -> np.ndarray:
        blocks = (waves.count, LANES // size, size)
        left, right = map(values, (waves.lane_bytes(a), waves.lane_bytes(b)), formats)
        left_scale, right_scale = (
            SCALE_VALUES.take(waves.spread(read(waves))).reshape(blocks) for read in scale_readers
        )
        sums = left @ right.transpose(0, 1, 3, 2)  # exact
        return np.einsum("wkij,wki,wkj->wij", sums.astype(np.float64), left_scale, right_scale)

    return _accumulation(instruction, size, product)

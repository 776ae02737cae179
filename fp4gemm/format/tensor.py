"""The weight type, and `quantize`, which makes one."""

from dataclasses import dataclass, replace

import torch

from fp4gemm.format.layouts import LAYOUTS, PREPARED_LAYOUTS, Packed, matrix_count, round_up, row_chunks
from fp4gemm.format.rotation import check_rotation, rotate_blocks
from fp4gemm.format.rounding import BLOCK, DEFAULT_ROUNDING, Rounding, decode_blocks, encode_blocks
from fp4gemm.target import has_triton, target_of

QUANTIZABLE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def prepared_layout(arch: str) -> str:
    return PREPARED_LAYOUTS.get(arch, "plain")


@dataclass(frozen=True)
class WeightSpec:
    """All of an `MXFP4Tensor` but its two buffers. It holds for one release, so it is not for saving."""

    shape: torch.Size
    layout: str
    prepared: bool
    rotation: int | None
    data_shape: torch.Size
    scales_shape: torch.Size


@dataclass(frozen=True, eq=False, repr=False)
class MXFP4Tensor:
    """A [..., N, K] weight in MXFP4. Make one with `quantize`, `from_packed` or `from_aiter`.

    `data` and `scales` are contiguous uint8 tensors whose shapes and order belong to `layout`.
    A `prepared` weight follows its device: moved or loaded, it takes that device's fastest layout.
    With a `rotation`, the bytes hold rotated blocks, and `linear` and `moe` rotate x to match.
    """

    data: torch.Tensor
    scales: torch.Tensor
    shape: torch.Size
    layout: str = "plain"
    prepared: bool = False
    rotation: int | None = None

    @classmethod
    def from_packed(
        cls, data: torch.Tensor, scales: torch.Tensor, *, rotation: int | None = None
    ) -> "MXFP4Tensor":
        """Wraps [..., N, K/2] codes and [..., N, K/32] scales. Only strided or misaligned ones are copied."""
        check_rotation(rotation)
        data, scales, shape = _checked_bytes(data, scales)
        expected = (*shape[:-1], shape[-1] // BLOCK)
        if scales.shape != expected:
            raise ValueError(
                f"scales has shape {list(scales.shape)}; data of shape {list(data.shape)} needs "
                f"{list(expected)}, one for each 32 values"
            )
        return cls(data, scales, shape, rotation=rotation)

    @classmethod
    def from_aiter(
        cls, data: torch.Tensor, scales: torch.Tensor, *, rotation: int | None = None
    ) -> "MXFP4Tensor":
        """Wraps the results of aiter's `shuffle_weight` and `e8m0_shuffle`, with no copy."""
        check_rotation(rotation)
        data, scales, shape = _checked_bytes(data, scales)
        _check_aiter_shape(shape)
        rows, columns = round_up(shape[:-1].numel(), 32), round_up(shape[-1] // BLOCK, 8)
        if scales.dim() < 2 or scales.shape[-1] != columns or scales.shape[:-1].numel() < rows:
            raise ValueError(
                f"scales has shape {list(scales.shape)}; shuffled scales for data of shape "
                f"{list(data.shape)} are padded to {columns} columns and at least {rows} rows"
            )
        return cls(data, scales.flatten(0, -2), shape, "aiter", rotation=rotation)

    @classmethod
    def from_buffers(cls, data: torch.Tensor, scales: torch.Tensor, spec: WeightSpec) -> "MXFP4Tensor":
        """Wraps a weight's `data` and `scales` again, given its `spec`. It traces, and never copies."""
        if not isinstance(spec, WeightSpec):
            raise TypeError(f"spec is {describe(spec)}; it must be an MXFP4Tensor's spec")
        for name, part, shape in ("data", data, spec.data_shape), ("scales", scales, spec.scales_shape):
            if not isinstance(part, torch.Tensor) or part.dtype != torch.uint8 or part.shape != shape:
                raise ValueError(
                    f"{name} is {describe(part)}; this spec needs a torch.uint8 tensor of shape {list(shape)}"
                )
            if not torch.compiler.is_compiling() and not _is_dense_aligned(part):
                raise ValueError(f"{name} must be contiguous, and start on a multiple of 16 bytes")
        _check_together(data, scales)
        return cls(data, scales, spec.shape, spec.layout, spec.prepared, spec.rotation)

    @property
    def spec(self) -> WeightSpec:
        stored = self.data.shape, self.scales.shape
        return WeightSpec(self.shape, self.layout, self.prepared, self.rotation, *stored)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes

    def read_rows(self, matrix: int, rows: slice) -> Packed:
        """Plain codes and scales of one run from `row_chunks`, in the matrix with that flat index."""
        return LAYOUTS[self.layout].read_rows((self.data, self.scales), self.shape, matrix, rows)

    def to_packed(self) -> Packed:
        """Plain [..., N, K/2] codes and [..., N, K/32] scales. A plain weight returns its own tensors.

        They stay rotated if the weight is, so keep `rotation` with them.
        """
        if self.layout == "plain":
            return self.data, self.scales
        (n, k), matrices = self.shape[-2:], matrix_count(self.shape)
        data, scales = self.data.new_empty(matrices, n, k // 2), self.data.new_empty(matrices, n, k // BLOCK)
        for matrix in range(matrices):
            for rows in row_chunks(n, k, 1 << 26):
                data[matrix, rows], scales[matrix, rows] = self.read_rows(matrix, rows)
        return data.view(*self.shape[:-1], -1), scales.view(*self.shape[:-1], -1)

    def to_aiter(self) -> Packed:
        """Shuffled codes and padded, shuffled scales, as aiter's kernels take them."""
        _check_aiter_shape(self.shape)
        shuffled = self.with_layout("aiter")
        return shuffled.data, shuffled.scales

    def with_layout(self, layout: str) -> "MXFP4Tensor":
        """The same values in the named layout, whatever the device."""
        if (layout := str(layout)) not in LAYOUTS:
            raise ValueError(f"layout is {layout!r}; it must be one of {', '.join(LAYOUTS)}")
        if layout == self.layout:
            return self
        return MXFP4Tensor(
            *LAYOUTS[layout].pack(*self.to_packed()), self.shape, layout, rotation=self.rotation
        )

    def prepare(self) -> "MXFP4Tensor":
        """The same values in this device's fastest layout."""
        return replace(self.with_layout(prepared_layout(target_of(self.device).arch)), prepared=True)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values that x is multiplied by. Any rotation is undone."""
        if dtype not in (*QUANTIZABLE_DTYPES, torch.float64):
            raise TypeError(f"dtype is {dtype!r}; it must be torch.bfloat16, float16, float32 or float64")
        values = self.data.new_empty(matrix_count(self.shape), *self.shape[-2:], dtype=dtype)
        if values.is_cuda and has_triton():
            from fp4gemm.format.kernels.dequantize import dequantize_into

            dequantize_into(values.flatten(0, 1), self)
            return values.view(self.shape)
        exact = torch.promote_types(dtype, torch.float32)
        for matrix in range(len(values)):
            for rows in row_chunks(*self.shape[-2:]):
                stored = decode_blocks(*self.read_rows(matrix, rows), exact)
                values[matrix, rows] = rotate_blocks(stored, self.rotation)
        return values.view(self.shape)

    def to(self, device: torch.device | str | int) -> "MXFP4Tensor":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; an MXFP4Tensor moves to a device. See also dequantize()")
        moved = replace(self, data=self.data.to(device), scales=self.scales.to(device))
        return moved.prepare() if self.prepared else moved

    def clone(self) -> "MXFP4Tensor":
        return replace(self, data=self.data.clone(), scales=self.scales.clone())

    def copy_(self, source: "MXFP4Tensor") -> "MXFP4Tensor":
        """Takes the values of a weight in any layout. The buffers stay where captured graphs read them."""
        source = getattr(source, "packed", source)  # a layer's weight
        if not isinstance(source, MXFP4Tensor):
            raise TypeError(f"source is {describe(source)}; it must be an MXFP4Tensor")
        if (source.shape, source.rotation) != (self.shape, self.rotation):
            raise ValueError(f"source is {source!r}; it must have the shape and rotation of {self!r}")
        source = replace(source, prepared=False).to(self.device).with_layout(self.layout)
        self.data.copy_(source.data)
        # Scales from aiter may have more rows of padding than ours, or fewer.
        rows = min(len(self.scales), len(source.scales))
        self.scales[:rows] = source.scales[:rows]
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "MXFP4Tensor":
        return self.clone()

    def __repr__(self) -> str:
        rotation = f", rotation={self.rotation}" if self.rotation else ""
        return (
            f"MXFP4Tensor(shape={list(self.shape)}, layout={self.layout!r}{rotation}, device='{self.device}')"
        )


def quantize(
    weight: torch.Tensor, *, rounding: Rounding = DEFAULT_ROUNDING, rotation: int | None = None
) -> MXFP4Tensor:
    """Rounds a [..., N, K] tensor to MXFP4, in blocks of 32 along K. `rotation=32` rotates each first."""
    if not isinstance(weight, torch.Tensor) or weight.dtype not in QUANTIZABLE_DTYPES:
        raise TypeError(f"weight is {describe(weight)}; it must be a bfloat16, float16 or float32 tensor")
    check_rounding(rounding)
    check_rotation(rotation)
    _check_weight_shape("weight", weight.shape)
    k = weight.shape[-1]
    values = weight.detach().reshape(-1, k)
    data = values.new_empty(len(values), k // 2, dtype=torch.uint8)
    scales = data.new_empty(len(values), k // BLOCK)
    for rows in row_chunks(len(values), k, 1 << 20 if weight.is_cpu else 1 << 26):
        data[rows], scales[rows] = encode_blocks(rotate_blocks(values[rows].float(), rotation), rounding)
    data, scales = (part.view(*weight.shape[:-1], -1) for part in (data, scales))
    return MXFP4Tensor(data, scales, weight.shape, rotation=rotation)


def describe(value: object) -> str:
    """An argument as an error message names it."""
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return repr(value) if isinstance(value, str | int | float | None) else f"of type {type(value).__name__}"


def check_rounding(rounding: object) -> None:
    if not isinstance(rounding, Rounding):
        raise TypeError(f"rounding is {describe(rounding)}; it must be an fp4gemm.Rounding")


def dense_aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if kernels can read it with 16-byte loads, or else one copy."""
    return tensor if _is_dense_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _is_dense_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def _check_together(data: torch.Tensor, scales: torch.Tensor) -> None:
    if data.device != scales.device:
        raise ValueError(f"data is on {data.device} and scales on {scales.device}; they must be together")


def _check_weight_shape(name: str, shape: torch.Size) -> None:
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"{name} has shape {list(shape)}; it must be [..., N, K] with no empty dimension")
    if shape[-1] % BLOCK:
        raise ValueError(f"{name} has K = {shape[-1]}; K must be a multiple of {BLOCK}")


def _check_aiter_shape(shape: torch.Size) -> None:
    if shape[-2] % 16 or shape[-1] % 64:
        raise ValueError(
            f"the weight has N = {shape[-2]} and K = {shape[-1]}; "
            "aiter's layout needs N a multiple of 16 and K a multiple of 64"
        )


def _checked_bytes(data: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Size]:
    for name, part, dtype in ("data", data, torch.float4_e2m1fn_x2), ("scales", scales, torch.float8_e8m0fnu):
        if not isinstance(part, torch.Tensor) or part.dtype not in (torch.uint8, dtype):
            raise TypeError(f"{name} is {describe(part)}; it must be a torch.uint8 or {dtype} tensor")
    _check_together(data, scales)
    shape = torch.Size([*data.shape[:-1], *(2 * size for size in data.shape[-1:])])
    _check_weight_shape("data, unpacked,", shape)
    return dense_aligned(data.view(torch.uint8)), dense_aligned(scales.view(torch.uint8)), shape

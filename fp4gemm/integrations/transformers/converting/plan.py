"""What a conversion will do, from the source's outline. What can be refused is refused here."""

import json
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from fp4gemm.integrations.transformers.checkpoints.configs import read_config
from fp4gemm.integrations.transformers.checkpoints.describing import choose_format
from fp4gemm.integrations.transformers.checkpoints.folders import CONFIG, locate
from fp4gemm.integrations.transformers.checkpoints.schemes import Setting
from fp4gemm.integrations.transformers.converting.blockwise import blocks_of, empty_model
from fp4gemm.integrations.transformers.converting.destination import check_destination, check_other_files
from fp4gemm.integrations.transformers.converting.placement import Placement
from fp4gemm.integrations.transformers.converting.shards import plan_shards, storable
from fp4gemm.integrations.transformers.converting.side_files import side_files
from fp4gemm.integrations.transformers.converting.source import Source, TensorFiles
from fp4gemm.integrations.transformers.converting.source_schemes import read_source_scheme
from fp4gemm.integrations.transformers.converting.tokens import read_tokenizer, why_no_sampling
from fp4gemm.nn.calibration.sampling import longest_input
from fp4gemm.nn.calibration.text import WINDOW, read_excerpts, windows_of
from fp4gemm.nn.conversion import ConversionReport
from fp4gemm.nn.selection import select

USE_A_FILE = "give it a text with --calibrate TEXT_FILE"


@dataclass(frozen=True)
class Options:
    """The command's, as docs/converting.md describes them."""

    precision: str = "a16w4"
    rotation: int | None = None
    calibrate: Path | None = None
    self_calibrate: bool = False
    calibration_tokens: int = 32768
    seed: int = 0
    smooth: bool = False
    exclude: tuple[str, ...] = ()
    include_head: bool = False
    format: str | None = None
    device: str = "cpu"
    revision: str | None = None
    overwrite: bool = False


class Plan:
    def __init__(self, name: str, out: Path, options: Options) -> None:
        self.name, self.out, self.options = name, out, options
        self.device, self.setting = torch.device(options.device), Setting(options.precision, options.rotation)
        check_destination(out, Path(name).expanduser(), options.overwrite)
        text = read_excerpts(options.calibrate, options.calibration_tokens) if options.calibrate else None
        try:
            self._open_source()
        except ValueError as error:
            raise ValueError(f"cannot convert {name}: {error}") from None
        check_other_files(out, self.side_files, options.overwrite)
        self._choose_layers()
        self.why_no_sampling = why_no_sampling(self.model, self.device)
        if options.self_calibrate and self.why_no_sampling:
            raise ValueError(f"{name} cannot calibrate itself, as {self.why_no_sampling}; {USE_A_FILE}")
        self.windows = None
        if text is not None:
            longest = longest_input(self.model, min(WINDOW, self.tokenizer.model_max_length))
            self.windows = windows_of(text, self.tokenizer, options.calibration_tokens, longest)

    def _open_source(self) -> None:
        # From the hub, the weights are fetched last.
        folder = locate(self.name, self.options.revision, weights=False)
        config, quantization = read_config(folder)
        fp8_blocks, self.side_files = read_source_scheme(folder, quantization), side_files(folder)
        self.tokenizer: Any = None
        with suppress(*([] if self.options.calibrate else [ValueError])):
            self.tokenizer = read_tokenizer(self.side_files, config)
        self.folder = locate(self.name, self.options.revision, weights=True)
        self.source = Source(TensorFiles(self.folder), config.dtype, fp8_blocks)
        self.model = empty_model(config, self.source.dtype)
        self.placement = Placement(self.model, self.source)

    def _choose_layers(self) -> None:
        options, patterns = self.options, list(self.options.exclude)
        if options.format == "gpt-oss" and self.model.config.model_type == "gpt_oss":
            patterns.append("self_attn")
        self.selection = storable(
            select(self.model, patterns, include_head=options.include_head), self.placement
        )
        self.layers = {names[0]: self.setting for names in self.selection.layers}
        if not self.layers:
            reasons = str(self.empty_report()).partition("\n")[2]
            raise ValueError(f"no layer of {self.name} can be converted, so nothing was written:\n{reasons}")
        self.format = choose_format(options.format, self.model, self.layers)
        self.blocks = blocks_of(self.model, self.layers)
        self.shards = plan_shards(self.placement, list(self.layers), self.blocks)

    def empty_report(self) -> ConversionReport:
        chosen = self.selection
        return ConversionReport([], chosen.excluded | chosen.refused, {}, chosen.other_weights)

    def fingerprint(self) -> dict[str, Any]:
        """All that the result's bytes depend on, as JSON keeps it. An error names the first that differs."""
        stats = {name: (self.folder / name).stat() for name in sorted({*self.source.files.file_of.values()})}
        options = asdict(self.options) | {"format": self.format, "device": self.device.type}
        options["calibrate"] = self.windows and zlib.crc32(torch.cat(self.windows, 1).numpy().data)
        del options["revision"], options["overwrite"]
        entries = {
            "source": {name: [each.st_size, each.st_mtime_ns] for name, each in stats.items()},
            "config": zlib.crc32((self.folder / CONFIG).read_bytes()),
            **{f"--{key.replace('_', '-')}": value for key, value in options.items()},
            "layers": [each.layers for each in self.shards],
        }
        return json.loads(json.dumps(entries))

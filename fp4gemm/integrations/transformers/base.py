"""What the two ways through `from_pretrained` share. Each loads the float model, and swaps its layers."""

from collections.abc import Set
from typing import Any

from transformers.integrations.accelerate import get_device

from fp4gemm.integrations.transformers.quantizer import MXFP4Quantizer


class SwappingQuantizer(MXFP4Quantizer):
    our_keys: Set[str] = frozenset()

    def preprocess_model(self, model: Any, **options: Any) -> None:
        self.shapes = {key: each.shape for key, each in model.state_dict().items()}
        super().preprocess_model(model, **options)

    def check_shapes(self, model: Any) -> None:
        """With a quantiser at work, transformers 5.17 takes a tensor of any shape."""
        shapes, self.shapes = self.shapes, {}
        for key, tensor in model.state_dict().items():
            if key in shapes and tensor.shape != shapes[key]:
                raise ValueError(
                    f"{key} has shape {list(tensor.shape)}; this model needs {list(shapes[key])}"
                )

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        if not isinstance(device_map, dict):
            return
        places = {str(place) for place in device_map.values()}
        offloading = {"disk", "cpu"} if places - {"disk", "cpu"} else {"disk"}
        for key in sorted(self.our_keys):
            if (place := str(get_device(device_map, key))) in offloading:
                raise ValueError(
                    f"the device_map offloads {key} to {place!r}, and an MXFP4 layer stays where it runs. "
                    "Give the GPUs more of the model with max_memory, or load all of it on the CPU"
                )

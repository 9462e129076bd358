"""An ONNX graph as the engines know it: its files, its tensors, and the shapes that it must serve."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Shape = tuple[int, ...]
Extents = Mapping[str, int]  # a value for each symbol in a shape
Profile = tuple[dict[str, int], dict[str, int]]  # the least and the greatest extents
Precision = Literal["fp16", "fp32"]


class TensorSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    dtype: Literal["float16", "float32", "int32"]
    dims: tuple[int | str, ...]  # a number, a symbol, or a symbol over a number: "height/8"
    on_device: bool = False  # an output that only other graphs read

    def shape(self, extents: Extents) -> Shape:
        def resolve(dim: str) -> int:
            symbol, _, divisor = dim.partition("/")
            return extents[symbol] // int(divisor or 1)

        return tuple(resolve(dim) if isinstance(dim, str) else dim for dim in self.dims)


class Graph(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: Annotated[str, Field(pattern=r"^\w+$")]
    precision: Precision | Literal["int8"]  # an engine derives "int8" from the same file
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    proof_extents: dict[str, int]  # those of the stored inputs and outputs
    digest: str = ""  # of the ONNX file and its weights

    @property
    def onnx_file(self) -> str:
        return f"graphs/{self.name}.onnx"

    @property
    def weights_file(self) -> str:
        return f"graphs/{self.name}.weights"

    @property
    def reference_file(self) -> str:
        return f"proofs/{self.name}.npz"

    @property
    def label(self) -> str:
        return f"{self.name}.int8" if self.precision == "int8" else self.name

    @property
    def is_light(self) -> bool:
        """It works on tokens and not on whole feature maps, so several calls at once need little memory."""
        return "patches" in self.inputs

    def in_int8(self) -> "Graph":
        return self.model_copy(update={"precision": "int8"})

    def input_shapes(self, extents: Extents) -> dict[str, Shape]:
        return {name: spec.shape(extents) for name, spec in self.inputs.items()}

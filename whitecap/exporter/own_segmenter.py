"""Takes a user's ONNX segmenter into a bundle as its filter."""

from pathlib import Path

import numpy as np
import onnx

from whitecap.bundle.manifest import FilterSpec
from whitecap.engines.graph import Graph, TensorSpec
from whitecap.engines.own_model import OwnModel
from whitecap.errors import WhitecapError

LEAST_SIDE = 16


def adopt_segmenter(path: Path, folder: Path) -> tuple[FilterSpec, Graph]:
    model = OwnModel(path, "--filter")
    if min(model.size) < LEAST_SIDE:
        raise WhitecapError(f"--filter {path} takes pictures of {model.size}, and a side needs {LEAST_SIDE} pixels.")
    graph = Graph(
        name="filter",
        precision="fp32",
        inputs={"image": TensorSpec(dtype="float32", dims=model.example.shape)},
        outputs={"scores": TensorSpec(dtype="float32", dims=model.example_scores.shape)},
        proof_extents={},
    )
    weights = Path(graph.weights_file).name
    onnx.save(onnx.load(path), folder / graph.onnx_file, save_as_external_data=True, location=weights)
    np.savez(folder / graph.reference_file, image=model.example, scores=model.example_scores)
    return FilterSpec(tile=model.size, classes=model.classes, kind="own"), graph

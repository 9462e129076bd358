"""Takes a user's ONNX segmenter into a bundle as its filter. docs/repaint.md has the contract."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from whitecap.arrays import Size
from whitecap.bundle.manifest import FilterSpec
from whitecap.engines.graph import Graph, TensorSpec
from whitecap.errors import WhitecapError


def adopt_segmenter(path: Path, folder: Path) -> tuple[FilterSpec, Graph]:
    def refusal(fault: str) -> WhitecapError:
        return WhitecapError(f"--filter {path} {fault}. The contract is in docs/repaint.md.")

    try:
        session = ort.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions share no base
        raise refusal(f"cannot be run ({error})") from error
    inputs, outputs = session.get_inputs(), session.get_outputs()
    ports = [(port.name, port.type) for port in (*inputs, *outputs)]
    if ports != [("image", "tensor(float)"), ("scores", "tensor(float)")]:
        raise refusal(f"must map a float32 'image' to float32 'scores', but has {ports}")
    shape = inputs[0].shape
    if len(shape) != 4 or shape[:2] != [1, 3] or not all(isinstance(side, int) for side in shape):
        raise refusal(f"must take the fixed shape [1, 3, height, width], not {shape}")
    listed = session.get_modelmeta().custom_metadata_map.get("classes", "")
    classes = tuple(name.strip() for name in listed.split(",") if name.strip())

    image = np.random.default_rng(0).random(shape, np.float32)
    (scores,) = session.run(None, {"image": image})
    if scores.ndim != 4 or scores.shape[:2] != (1, len(classes)):
        raise refusal(f"gives scores of shape {scores.shape}, but its metadata 'classes' names {len(classes)}")
    if not (scores.min() >= 0 and scores.max() <= 1 + 1e-5):
        raise refusal("must give scores from 0 to 1: end it with a softmax or a sigmoid")

    graph = Graph(
        name="filter",
        precision="fp32",
        inputs={"image": TensorSpec(dtype="float32", dims=image.shape)},
        outputs={"scores": TensorSpec(dtype="float32", dims=scores.shape)},
        proof_extents={},
    )
    weights = Path(graph.weights_file).name
    onnx.save(onnx.load(path), folder / graph.onnx_file, save_as_external_data=True, location=weights)
    np.savez(folder / graph.reference_file, image=image, scores=scores)
    return FilterSpec(tile=Size(shape[3], shape[2]), classes=classes, kind="own"), graph

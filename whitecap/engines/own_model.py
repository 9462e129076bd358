"""A user's own segmenter, as an ONNX file. docs/evaluating.md has the contract."""

from pathlib import Path

import numpy as np
import onnxruntime as ort

from whitecap.arrays import Floats, Size
from whitecap.errors import WhitecapError


class OwnModel:
    """`flag` is the option that named it, for messages."""

    def __init__(self, path: Path, flag: str) -> None:
        self._named = f"{flag} {path}"
        providers = [one for one in ort.get_available_providers() if one.startswith(("CUDA", "CPU"))]
        try:
            self._session = session = ort.InferenceSession(str(path), providers=providers)
        except Exception as error:  # ONNX Runtime's exceptions share no base
            raise self._refusal(f"cannot be run ({error})") from error
        inputs, outputs = session.get_inputs(), session.get_outputs()
        ports = [(port.name, port.type) for port in (*inputs, *outputs)]
        if ports != [("image", "tensor(float)"), ("scores", "tensor(float)")]:
            raise self._refusal(f"must map a float32 'image' to float32 'scores', but has {ports}")
        shape = inputs[0].shape
        if len(shape) != 4 or shape[:2] != [1, 3] or not all(isinstance(side, int) for side in shape):
            raise self._refusal(f"must take the fixed shape [1, 3, height, width], not {shape}")
        listed = session.get_modelmeta().custom_metadata_map.get("classes", "")
        self.classes = tuple(name.strip() for name in listed.split(",") if name.strip())
        self.size = Size(shape[3], shape[2])
        self.example = np.random.default_rng(0).random(shape, np.float32)
        self.example_scores = self(self.example)

    def __call__(self, image: Floats) -> Floats:
        """(1, 3, H, W) to (1, classes, h, w)."""
        (scores,) = self._session.run(None, {"image": image})
        if scores.ndim != 4 or scores.shape[:2] != (1, len(self.classes)):
            raise self._refusal(
                f"gives scores of shape {scores.shape}, but its metadata 'classes' names {len(self.classes)}"
            )
        if not (scores.min() >= 0 and scores.max() <= 1 + 1e-5):
            raise self._refusal("must give scores from 0 to 1: end it with a softmax or a sigmoid")
        return np.asarray(scores)

    def _refusal(self, fault: str) -> WhitecapError:
        return WhitecapError(f"{self._named} {fault}. The contract is in docs/evaluating.md.")

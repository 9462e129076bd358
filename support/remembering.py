"""Slow steps that many tests repeat on the same input. Each is computed once, and its result shared through files."""

import hashlib
import pickle
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

from filelock import FileLock
from torch.onnx._internal.exporter._registration import ONNXRegistry

from whitecap.bundle.graphs import CHECKER
from whitecap.exporter import onnx_writer
from whitecap.files import write_whole
from whitecap.runtime.checks import calibration, features

PUBLISHED_WIDTH = 768  # of DINOv2 small's features, from two of its layers


def layers_key(graph, module, trace):
    """Many exports differ only in their weights. Each still verifies its graphs against its own segments."""
    return [graph.model_dump_json(exclude={"student"}), *map(_settings_of, module.modules())]


def features_key(networks, views, size):
    """Only for the published checker on the CPU. A miniature is quick, and other engines are what is being tested."""
    graph = networks.graphs[CHECKER]
    if networks.engine.name != "cpu" or graph.outputs["patch_features"].dims[-1] < PUBLISHED_WIDTH:
        return None
    return [graph.digest, size, *(view.tobytes() for view in views)]


def head_key(views):
    return [array.tobytes() for view in views for array in (view.features, view.shares)]


# Each function's module and name, and what its result depends on.
STEPS = [
    (onnx_writer, "traced_layers", layers_key),
    (features, "_features", features_key),
    (calibration, "fit_head", head_key),
]


@contextmanager
def remembering_in(folder):
    patches = [
        mock.patch.object(module, name, partial(_once, folder, getattr(module, name), key_of))
        for module, name, key_of in STEPS
    ]
    # Torch lists its operators again for every graph, which is a third of a miniature's tracing.
    patches.append(mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def _once(folder, step, key_of, *given):
    if (key := key_of(*given)) is None:
        return step(*given)
    digest = hashlib.sha256()
    for part in key:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    path = folder / f"{step.__name__}-{digest.hexdigest()}.pickle"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_whole(path, pickle.dumps(step(*given)))
    return pickle.loads(path.read_bytes())


def _settings_of(layer):
    plain = {name: one for name, one in vars(layer).items() if isinstance(one, int | float | str | tuple | list)}
    return type(layer), plain, [one.shape for one in layer.parameters(recurse=False)]

"""The `cpu` and `cuda` engines. Both bind inputs and outputs, so results can stay on the device."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from numpy.typing import NDArray

from whitecap.engines.base import Network, OutOfDeviceMemoryError, Tensor
from whitecap.engines.graph import Graph
from whitecap.engines.int8_cpu import in_int8
from whitecap.engines.widen import widen_to_fp32
from whitecap.errors import WhitecapError
from whitecap.threads import usable_cores

CUDA_PROVIDER = "CUDAExecutionProvider"
# The default arena doubles at each growth, and TF32 would round fp32 graphs to ten bits.
CUDA_OPTIONS = {"arena_extend_strategy": "kSameAsRequested", "use_tf32": "0"}


class OnnxRuntimeEngine:
    cache = None

    def __init__(self, folder: Path, name: Literal["cpu", "cuda"], gpu: str = "") -> None:
        self.name: str = name
        self.device = gpu or f"CPU ({platform.machine()})"
        self.version = f"onnxruntime {ort.__version__}"
        self.has_int8 = name == "cpu"  # the CUDA provider has no such kernels
        self._folder = folder
        if name == "cuda":
            _require_cuda_provider()

    def load(self, graph: Graph) -> Network:
        with self._explained(graph):
            session = self._session(graph)

        def run(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            binding = session.io_binding()
            with self._explained(graph):
                for name, tensor in inputs.items():
                    if not isinstance(tensor, np.ndarray):
                        binding.bind_ortvalue_input(name, tensor)
                    elif self.name == "cpu" and tensor.dtype == np.float16:
                        binding.bind_cpu_input(name, tensor.astype(np.float32))
                    else:
                        binding.bind_cpu_input(name, tensor)
                for name, spec in graph.outputs.items():
                    binding.bind_output(name, self.name if spec.on_device else "cpu")
                binding.synchronize_inputs()
                session.run_with_iobinding(binding)
                binding.synchronize_outputs()
            results = zip(graph.outputs.items(), binding.get_outputs(), strict=True)
            return {name: value if spec.on_device else self.fetch(value) for (name, spec), value in results}

        return run

    def can_overlap(self, graph: Graph) -> bool:
        """Independent calls fill a CPU better than one call's threads do."""
        return self.name == "cpu" and graph.is_light

    def keep(self, tensor: Tensor) -> Tensor:
        return tensor  # every call has outputs of its own

    def fetch(self, tensor: Tensor) -> NDArray[Any]:
        return tensor if isinstance(tensor, np.ndarray) else np.array(tensor.numpy())

    def _session(self, graph: Graph) -> Any:
        path = self._folder / graph.onnx_file
        options = ort.SessionOptions()
        options.log_severity_level = 4  # faults arrive as exceptions
        # Graphs run in turn, and an idle one's threads would spin on the cores that the next needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self.name == "cuda":
            session = ort.InferenceSession(str(path), options, [(CUDA_PROVIDER, CUDA_OPTIONS)])
            if CUDA_PROVIDER not in session.get_providers():
                raise WhitecapError(
                    "ONNX Runtime could not start its CUDA provider and would have run on the CPU. "
                    "Install the CUDA and cuDNN versions that this onnxruntime-gpu was built for."
                )
        else:
            _share_cpu_arena()
            if usable_cores() < (os.cpu_count() or 1):  # by itself it would count the cores that it may not use
                options.intra_op_num_threads = usable_cores()
            if self.can_overlap(graph):
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.enable_mem_pattern = False  # a block for each graph and shape would defeat the sharing
            model = onnx.load(path, load_external_data=False)
            model = widen_to_fp32(in_int8(model, path.parent) if graph.precision == "int8" else model)
            if graph.precision == "int8" and _int8_saturates():
                options.add_session_config_entry("session.x64quantprecision", "1")
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(path.parent.resolve())
            )
            session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        session.disable_fallback()
        return session

    @contextmanager
    def _explained(self, graph: Graph) -> Iterator[None]:
        try:
            yield
        except WhitecapError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions share no base
            failure = f"ONNX Runtime could not run '{graph.name}' on {self.device}"
            if "allocate memory" in str(error) or "out of memory" in str(error):
                raise OutOfDeviceMemoryError(f"{failure}: out of memory. Use a smaller --size.") from error
            if "no kernel image" in str(error):
                failure += ", as this build has no kernels for it. Install one made for the board"
            raise WhitecapError(f"{failure}: {error}") from error


@cache
def _share_cpu_arena() -> None:
    """Graphs run in turn, so they can all use the same working memory, whose pages are already touched."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


@cache
def _int8_saturates() -> bool:
    """An x86 without VNNI adds pairs of products in 16 bits. The kernels that avoid that take twice as long."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        probe (uint8[8, 64] x, int8[64, 8] weight) => (int32[8, 8] y) { y = MatMulInteger(x, weight) }""")
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (sums,) = session.run(None, {"x": np.full((8, 64), 255, np.uint8), "weight": np.full((64, 8), 127, np.int8)})
    return bool((sums != 64 * 255 * 127).any())


def _require_cuda_provider() -> None:
    if CUDA_PROVIDER in ort.get_available_providers():
        return
    installed = {package.name.replace("_", "-") for package in importlib.metadata.distributions()}
    if {"onnxruntime", "onnxruntime-gpu"} <= installed:
        raise WhitecapError(
            "Both onnxruntime and onnxruntime-gpu are installed, and the CPU one hides the other. "
            "Uninstall both, then install onnxruntime-gpu alone."
        )
    raise WhitecapError(
        "The cuda engine needs onnxruntime-gpu, and this onnxruntime has no CUDA provider. "
        'Uninstall it, then: pip install ".[cuda]"'
    )

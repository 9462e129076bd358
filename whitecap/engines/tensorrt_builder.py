"""Builds one TensorRT engine, in a child process: a job on stdin, what it cost on stdout."""

import importlib
import re
import sys
import time
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from whitecap.engines.int8_tensorrt import in_int8
from whitecap.engines.tensorrt_cache import BuildCost, BuildJob
from whitecap.engines.tensorrt_library import RTX, Log
from whitecap.errors import WhitecapError
from whitecap.files import write_whole


def model_to_build(path: Path, int8: bool) -> onnx.ModelProto:
    """Inlined, attention is the plain pattern that every version of TensorRT parses and fuses."""
    model = onnx.load(path, load_external_data=False)
    return onnx.inliner.inline_local_functions(in_int8(model, path.parent) if int8 else model)


def build_engine(trt: Any, job: BuildJob) -> BuildCost:
    start, log = time.perf_counter(), Log(trt)
    builder = trt.Builder(log.logger)
    # Precision is the ONNX file's own; TensorRT 11 has no flags for it.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log.logger)
    if not parser.parse(model_to_build(job.onnx_file, job.int8).SerializeToString(), str(job.onnx_file.resolve())):
        raise log.failure(f"parse {job.onnx_file}")

    config = _configure(trt, builder, job)
    timing_file = job.engine_file.with_name("timing.cache")
    times_kernels = job.library != RTX  # TensorRT-RTX compiles its kernels when they are loaded
    if times_kernels:
        _attach_timing_cache(config, timing_file)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise log.failure(f"build {job.onnx_file}")
    write_whole(job.engine_file, memoryview(plan))
    if times_kernels:
        write_whole(timing_file, memoryview(config.get_timing_cache().serialize()))
    return BuildCost(
        weight_bytes=log.most_bytes("Weights"),
        scratch_bytes=log.most_bytes("Activation"),
        peak_host_bytes=_peak_host_bytes(),
        seconds=time.perf_counter() - start,
    )


def _configure(trt: Any, builder: Any, job: BuildJob) -> Any:
    config = builder.create_builder_config()
    config.max_aux_streams = 0  # side streams cost scratch memory, and these graphs are chains
    if job.library == RTX:
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, job.target.upper()), 0)
    else:
        config.clear_flag(trt.BuilderFlag.TF32)  # an fp32 graph is fp32 for a reason
    if job.workspace_bytes:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.workspace_bytes)
    for least, most in job.profiles:
        profile = builder.create_optimization_profile()
        for name in least:
            profile.set_shape(name, least[name], most[name], most[name])
        config.add_optimization_profile(profile)
    return config


def _attach_timing_cache(config: Any, path: Path) -> None:
    for stored in (path.read_bytes() if path.exists() else b"", b""):
        cache = config.create_timing_cache(stored)
        if cache is not None and config.set_timing_cache(cache, False):  # refused if another GPU's
            return


def _peak_host_bytes() -> int:
    """From Linux's count for this process; `getrusage` would include the parent's before the fork."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(peak[1]) if peak else 0


def main() -> None:
    job = BuildJob.model_validate_json(sys.stdin.read())
    try:
        sys.stdout.write(f"\n{build_engine(importlib.import_module(job.library), job).model_dump_json()}")
    except WhitecapError as error:
        sys.exit(" ".join(str(error).split()))

"""`doctor`: what this machine is, and which engines really run on it."""

import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from whitecap.engines import cuda
from whitecap.engines.graph import Graph, TensorSpec
from whitecap.engines.networks import Networks
from whitecap.engines.selection import ENGINES, open_engine
from whitecap.engines.tensorrt_engine import TensorRTEngine
from whitecap.errors import Finding, WhitecapError
from whitecap.progress import silent

ROOT = Path("/")
# By Jetson Linux's release, for a board without the nvidia-jetpack package.
JETPACKS = {(36, 3): "6.0", (36, 4): "6.1 or 6.2", (38, 2): "7.0", (38, 4): "7.1", (39, 2): "7.2"}


def examine_machine() -> list[Finding]:
    board = _read("proc/device-tree/model").strip("\0\n") or f"{platform.system()} {platform.machine()}"
    findings = [Finding("Board", f"{board}, {os.cpu_count()} cores, Python {platform.python_version()}")]
    if release := re.search(r"R(\d+) \(release\), REVISION: (\d+)", _read("etc/nv_tegra_release")):
        major, minor = map(int, release.groups())
        fix = "Flash JetPack 6.1 or later, which brings TensorRT 10.3." if (major, minor) < (36, 4) else ""
        found = f"{JETPACKS.get((major, minor), 'unknown')} (Jetson Linux {major}.{minor})"
        findings += [Finding("JetPack", found, fix, blocks=bool(fix)), _power_mode()]
    if (free := free_host_bytes()) is not None:
        swap = _meminfo("SwapFree") or 0
        fix = "Building engines takes up to 4 GB. Stop other programs, or add swap." if free + swap < 4e9 else ""
        findings.append(Finding("Memory", f"{free / 1e9:.1f} GB available, {swap / 1e9:.1f} GB of swap", fix))
    return findings


def try_engines() -> tuple[list[Finding], str | None]:
    """Also the engine that `auto` would take, if that works."""
    findings, working, has_gpu = [], [], cuda.has_gpu()
    for name in ENGINES:
        try:
            findings.append(Finding(f"Engine {name}", f"works: {_run_small_graph(name)}"))
            working.append(name)
        except WhitecapError as error:
            state = ("does not work", str(error)) if has_gpu or name == "cpu" else ("no NVIDIA GPU found", "")
            findings.append(Finding(f"Engine {name}", *state))
    chosen = next((name for name in working if name != "cpu" or not has_gpu), None)
    fix = "" if chosen else "Mend one of the engines above."
    return [*findings, Finding("Engine auto", chosen or "none", fix, blocks=not chosen)], chosen


def free_host_bytes() -> int | None:
    return _meminfo("MemAvailable")


def free_bytes_for(engine: str) -> int | None:
    """A Jetson's GPU has no memory of its own, and CUDA does not count the page cache as free."""
    if engine == "cpu" or _read("etc/nv_tegra_release"):
        return free_host_bytes()
    return int(cuda.Cuda().call("cudaMemGetInfo"))


def _power_mode() -> Finding:
    try:
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=5, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        answer = ""
    if not (mode := re.search(r"Power Mode: *(\S+)", answer)):
        return Finding("Power mode", "unknown", "Run `nvpmodel -q` on the host, outside any container.")
    fix = "For full speed choose a MAXN mode of /etc/nvpmodel.conf: sudo nvpmodel -m ID"
    return Finding("Power mode", mode[1], "" if mode[1].startswith("MAXN") else fix)


def _run_small_graph(engine: str) -> str:
    """A convolution in fp16, built and verified as a bundle's graphs are."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        small (float[1, 8, 16, 16] x) => (float[1, 8, 16, 16] y) {
            half = Cast <to = 10> (x)
            mixed = Conv(half, weight)
            y = Cast <to = 1> (mixed)
        }""")
    rng, spec = np.random.default_rng(0), TensorSpec(dtype="float32", dims=(1, 8, 16, 16))
    weight, x = rng.random((8, 8, 1, 1)).astype(np.float16), rng.random((1, 8, 16, 16), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    graph = Graph(name="small", precision="fp16", inputs={"x": spec}, outputs={"y": spec}, proof_extents={})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        opened = open_engine(engine, folder)
        for part in ("graphs", "proofs"):
            (folder / part).mkdir()
        onnx.save(model, folder / graph.onnx_file)
        np.savez(folder / graph.reference_file, x=x, y=np.einsum("oi,niyx->noyx", weight[..., 0, 0].astype(float), x))
        if isinstance(opened, TensorRTEngine):
            opened.cache.build_missing([graph], [], None, silent)
        Networks(opened, folder, [graph]).load([graph.name])
    return f"{opened.version} on {opened.device}"


def _read(path: str) -> str:
    return (ROOT / path).read_text(errors="replace") if (ROOT / path).exists() else ""


def _meminfo(field: str) -> int | None:
    kilobytes = re.search(rf"^{field}:\s*(\d+)", _read("proc/meminfo"), re.MULTILINE)
    return 1024 * int(kilobytes[1]) if kilobytes else None

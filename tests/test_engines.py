"""TensorRT's engines are really built. They, and ONNX Runtime's CUDA provider, run on a simulated device."""

import gc
import json
import shutil

import numpy as np
import onnxruntime as ort
import pytest
import tensorrt_rtx
from cuda.bindings import runtime

import whitecap as package
from support.simulated_gpu import DeviceFault, SimulatedCuda, SimulatedCudaSession, simulate_tensorrt
from support.tools import QUICK, marine_dataset, psnr, read, records, refusal, warnings_of, whitecap
from whitecap.bundle.engines import open_networks
from whitecap.bundle.manifest import Bundle
from whitecap.engines import cuda as device
from whitecap.engines import selection, tensorrt_engine
from whitecap.engines.networks import mismatch
from whitecap.engines.tensorrt_builder import build_engine
from whitecap.engines.tensorrt_cache import BuildJob
from whitecap.runtime.diffusion.plans import PLANS
from whitecap.runtime.job.maker import SampleMaker
from whitecap.runtime.job.settings import Settings

TARGET = ["--engine", "tensorrt", "--target", "sm86", "--size", "128x64", "--batch-size", "2"]
ILLEGAL_ADDRESS = runtime.cudaError_t.cudaErrorIllegalAddress
without_gpu = pytest.mark.skipif(device.has_gpu(), reason="the simulation would reach the real driver")
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def built(marine_bundle, tmp_path_factory):
    bundle = shutil.copytree(marine_bundle, tmp_path_factory.mktemp("built") / "bundle")
    assert "Not verified yet" in whitecap("build", bundle, *TARGET)
    return bundle


@pytest.fixture
def gpu(built, monkeypatch):
    if device.has_gpu():
        pytest.skip("the simulation would reach the real driver")
    return simulate_tensorrt(built, monkeypatch)


@pytest.fixture
def cuda_provider(gpu, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", SimulatedCudaSession)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return marine_dataset(tmp_path_factory.mktemp("dataset"), count=3)


@pytest.fixture(scope="module")
def on_cpu(built, dataset):
    return images(built, dataset, "cpu")


def images(bundle, dataset, engine):
    """Three samples in batches of two, with four branches and then two: four sets of shapes."""
    return np.stack(
        [
            s.image
            for s in package.run(bundle, dataset, engine=engine, size="128x64", filter=False, steps=8, batch_size=2)
        ]
    )


def test_every_graph_becomes_a_real_engine(built):
    (folder,) = built.glob("engines/tensorrt_rtx-*-sm86")
    for graph in Bundle.open(built).manifest.graphs:
        assert (folder / f"{graph.name}.engine").read_bytes()[:4] == b"vtrt"
        assert json.loads((folder / f"{graph.name}.json").read_text())["graph_digest"] == graph.digest


def test_only_stale_engines_are_built_again(built, tmp_path):
    bundle = shutil.copytree(built, tmp_path / "bundle")
    (folder,) = bundle.glob("engines/tensorrt_rtx-*")
    (folder / "unet_stem.engine").write_bytes(b"cut short")
    for name, key in (("text_encoder", "version"), ("condition_encoder", "graph_digest"), ("unet_up", "device")):
        provenance = json.loads((folder / f"{name}.json").read_text())
        (folder / f"{name}.json").write_text(json.dumps(provenance | {key: "another"}))
    before = {path: path.stat().st_mtime_ns for path in folder.glob("*.engine")}
    whitecap("build", bundle, *TARGET)
    rebuilt = {path.stem for path, time in before.items() if path.stat().st_mtime_ns != time}
    assert rebuilt == {"unet_stem", "text_encoder", "condition_encoder", "unet_up"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_cut_engine_is_named_by_doctor_and_built_again(built, tmp_path):
    bundle = shutil.copytree(built, tmp_path / "bundle")
    (engine,) = bundle.glob("engines/*/unet_stem.engine")
    engine.write_bytes(b"")
    assert "unet_stem.engine; " in whitecap("doctor", bundle)
    assert "unet_stem.engine is damaged, so it is built again" in warnings_of("build", bundle, *TARGET)
    assert "whole; " in whitecap("doctor", bundle)


def test_the_path_for_plain_tensorrt_keeps_a_timing_cache(built, tmp_path):
    (path,) = built.glob("engines/*/unet_stem.json")
    files = {"onnx_file": built / "graphs/unet_stem.onnx", "engine_file": tmp_path / "stem.engine"}
    profiles = json.loads(path.read_text())["profiles"]
    job = BuildJob(library="tensorrt", target="sm86", **files, profiles=profiles, workspace_bytes=1 << 30)
    (tmp_path / "timing.cache").write_bytes(b"from another GPU")
    assert build_engine(tensorrt_rtx, job).weight_bytes > 0
    assert (tmp_path / "timing.cache").read_bytes() != b"from another GPU"


def test_tensorrt_makes_the_cpus_images(on_cpu, gpu, built, dataset):
    assert psnr(images(built, dataset, "auto"), on_cpu) > 45  # fp16 between segments
    assert gpu.cuda.calls.count("cudaGraphLaunch") > 5 * gpu.cuda.calls.count("cudaGraphInstantiate") / 2 > 0
    gc.collect()
    assert not gpu.cuda.memory
    assert not gpu.cuda.graphs


def test_int8_engines_with_pooled_keys_take_the_others_place(gpu, built, dataset, tmp_path):
    printed = whitecap("build", built, *TARGET, "--int8")
    assert ("unet_up.int8" in printed, "vae_decoder.int8" in printed) == (True, False)
    run = "run", built, dataset, *QUICK, "--recipe", "marine-paper", "--steps", 4, "--limit", 1, "-o"
    whitecap(*run, tmp_path / "int8", "--plan", "exact+pooled+int8")
    whitecap(*run, tmp_path / "fp32", "--plan", "exact+pooled", "--engine", "cpu")
    assert 30 < psnr(*(read(next(tmp_path.glob(f"{name}/images/*"))) for name in ("int8", "fp32"))) < 60

    gpu.tamper = lambda graph, output: output * (1.3 if graph == "unet_down" else 1)
    assert "'unet_down.int8'" in refusal(*run, tmp_path / "wrong", "--plan", "exact+int8")


def test_a_device_that_has_failed_is_reported_once(gpu, monkeypatch):
    buffer = device.Buffer(device.Cuda())
    buffer.reserve(16)
    monkeypatch.setattr(SimulatedCuda, "_cudaStreamSynchronize", lambda *_: ILLEGAL_ADDRESS)
    with pytest.raises(package.WhitecapError, match="cudaErrorIllegalAddress"):
        buffer._cuda.synchronise()
    del buffer
    assert not gpu.cuda.memory


def test_once_warm_nothing_is_allocated_and_only_predictions_come_back(gpu, built, dataset):
    maker = SampleMaker(
        Bundle.open(built), package.Dataset.open(dataset), Settings(size="128x64", filter=False, steps=8)
    )
    maker.start(PLANS["reuse"], 1, lambda *_: None)
    for source in maker.dataset.sources:
        gpu.cuda.calls.clear()
        gpu.scratch_addresses.clear()
        maker.make([maker.read(source, 0, 0)], PLANS["reuse"], 1)
    assert set(gpu.cuda.calls) == {"cudaMemcpyAsync", "cudaGraphLaunch", "cudaStreamSynchronize"}
    assert gpu.cuda.calls.count("cudaStreamSynchronize") == 1 + 8 + 1  # the prompt, each step, the image
    assert len(gpu.scratch_addresses) == 1


def test_samples_in_flight_keep_their_own_features_in_a_few_small_buffers(gpu, built, dataset):
    def made(**options):
        run = package.run(built, dataset, size="128x64", filter=False, steps=8, plan="reuse", count=4, **options)
        return np.stack([sample.image for sample in run]), sum(map(len, gpu.cuda.memory.values()))

    in_turn, memory = made(latency="1h")
    gc.collect()
    overlapped, overlapped_memory = made()
    assert np.array_equal(overlapped, in_turn)
    assert memory < overlapped_memory < 1.1 * memory


def test_an_engine_that_cannot_be_captured_still_runs(on_cpu, gpu, built, dataset):
    gpu.capturable = False
    assert psnr(images(built, dataset, "tensorrt"), on_cpu) > 45
    assert "cudaGraphLaunch" not in gpu.cuda.calls


@pytest.mark.parametrize(("factor", "fault"), [(1.05, "is off by 5"), (np.nan, "is not finite")])
def test_a_wrong_engine_is_refused_by_name(gpu, built, dataset, tmp_path, factor, fault):
    gpu.tamper = lambda graph, output: output * (factor if graph == "unet_down" else 1)
    message = refusal("run", built, dataset, "-o", tmp_path, *QUICK)
    assert "tensorrt engine for 'unet_down' on Simulated GPU" in message
    assert fault in message
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("overflowing", ["unet_last", "vae_decoder"])
def test_an_image_that_is_not_finite_is_never_written(gpu, built, dataset, tmp_path, overflowing):
    def overflow(graph, output):  # but not at the size of the stored inputs
        return output * np.nan if graph == overflowing and output.shape[-1] == 2 * output.shape[-2] else output

    gpu.tamper = overflow
    assert "--precision fp32" in refusal("run", built, dataset, "-o", tmp_path, *QUICK)
    assert [record["status"] for record in records(tmp_path)] == ["failed"] * 3
    assert not list(tmp_path.rglob("*.png"))


def test_running_out_of_device_memory_is_explained(gpu, built, dataset, tmp_path):
    gpu.cuda.capacity = 1 << 20
    assert "out of memory" in refusal("run", built, dataset, "-o", tmp_path, *QUICK)


def test_an_overwritten_device_result_cannot_be_read(gpu, built):
    networks, condition = open_networks(Bundle.open(built), "tensorrt"), np.zeros((1, 3, 64, 128))
    first = networks("condition_encoder", condition=condition)["hint"]
    networks("condition_encoder", condition=condition)
    with pytest.raises(RuntimeError, match="overwrote"):
        networks.engine.fetch(first)


def test_the_simulation_catches_a_missing_synchronisation(gpu, built, monkeypatch):
    networks = open_networks(Bundle.open(built), "tensorrt")
    networks.load(["text_encoder"])
    with monkeypatch.context() as broken:
        broken.setattr(device.Cuda, "synchronise", lambda self: None)
        output = networks("text_encoder", token_ids=np.zeros((1, 77)))["text_embedding"]
    assert np.isnan(output).all()
    networks.engine.cuda.synchronise()
    assert np.isfinite(output).all()


def test_the_simulation_catches_a_wrong_size(gpu, built, monkeypatch):
    reserve = device.Buffer.reserve
    monkeypatch.setattr(
        device.Buffer, "reserve", lambda self, size: reserve(self, size if size > 1 << 20 else size // 2)
    )
    with pytest.raises(DeviceFault, match="buffer too small"):
        open_networks(Bundle.open(built), "tensorrt").load(["text_encoder"])
    gpu.cuda.queue.clear()


def test_the_simulation_catches_a_stale_address(gpu, built, monkeypatch):
    networks, ids = open_networks(Bundle.open(built), "tensorrt"), np.zeros((1, 77))
    networks("text_encoder", token_ids=ids)
    networks.engine.scratch.reserve(1 << 26)  # moves it
    monkeypatch.setattr(tensorrt_engine._Network, "_launch", lambda self, *_: next(iter(self._launches.values())))
    with pytest.raises(DeviceFault, match="stale address"):
        networks("text_encoder", token_ids=ids)
    gpu.cuda.queue.clear()


def test_cuda_provider_makes_the_cpus_images_and_keeps_features_on_the_device(on_cpu, cuda_provider, built, dataset):
    samples = package.run(built, dataset, engine="cuda", size="128x64", filter=False, steps=8)
    first = next(samples)
    downloads = SimulatedCudaSession._downloads
    assert psnr([first.image, *(sample.image for sample in samples)], on_cpu) > 45
    assert SimulatedCudaSession._downloads == downloads


def test_cuda_provider_has_no_int8(cuda_provider, built, dataset, tmp_path):
    assert "has no INT8" in refusal("build", built, "--engine", "cuda", "--int8")
    assert "engine lacks" in refusal(
        "run", built, dataset, "-o", tmp_path, *QUICK, "--engine", "cuda", "--plan", "reuse+int8"
    )


def test_cuda_provider_never_drops_to_the_cpu(cuda_provider, built, monkeypatch):
    monkeypatch.setattr(SimulatedCudaSession, "get_providers", lambda self: ["CPUExecutionProvider"])
    assert "would have run on the CPU" in refusal("build", built, "--engine", "cuda")


def test_a_provider_without_kernels_for_the_board_is_explained(cuda_provider, built, monkeypatch):
    def fail(self, binding):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(SimulatedCudaSession, "run_with_iobinding", fail)
    assert "no kernels for it" in refusal("build", built, "--engine", "cuda")


def test_auto_never_drops_to_the_cpu_on_a_machine_with_a_gpu(gpu, built, monkeypatch):
    def absent():
        raise package.WhitecapError("TensorRT could not be imported")

    monkeypatch.setattr(selection, "import_tensorrt", absent)
    message = refusal("build", built)
    assert all(part in message for part in ("has a GPU", "TensorRT could not", "onnxruntime-gpu", "--engine cpu"))


@without_gpu
@pytest.mark.parametrize("engine", ["tensorrt", "cuda"])
def test_a_gpu_engine_without_a_gpu_is_an_error(built, engine):
    assert "No usable NVIDIA GPU" in refusal("build", built, "--engine", engine)


def test_a_target_that_cannot_be_built_for(built):
    assert "build on that machine" in refusal("build", built, "--target", "sm87")


def test_a_comparison_cannot_be_passed_by_nan_or_by_broadcasting():
    ones = np.ones((2, 3))
    assert mismatch(ones, ones, 0) is None
    assert mismatch(ones * np.nan, ones * np.nan, 1)
    assert mismatch(ones, ones * np.nan, 1)
    assert mismatch(ones[:1], ones, 1)


@pytest.mark.gpu
@pytest.mark.skipif(not device.has_gpu(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("engine", ["tensorrt", "cuda"])
def test_a_real_gpu_makes_the_cpus_images(bundle_copy, dataset, tmp_path, engine):
    if engine == "cuda" and "CUDAExecutionProvider" not in ort.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    for name in (engine, "cpu"):
        whitecap(
            "run",
            bundle_copy,
            dataset,
            "-o",
            tmp_path / name,
            "--engine",
            name,
            *QUICK,
            "--steps",
            8,
            "--batch-size",
            2,
        )
    for record in records(tmp_path / "cpu"):
        assert psnr(read(tmp_path / engine / record["image"]), read(tmp_path / "cpu" / record["image"])) > 30

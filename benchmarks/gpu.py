"""Everything to measure on a GPU that has torch and cuda-bindings, but no TensorRT.

    python -m benchmarks.gpu

It runs the `gpu` tests of buffers and graph capture, replays a full-size bundle's stored outputs in
fp16, and races each plan on the eager engine against Algorithm 2 on diffusers, also in fp16.
"""

import subprocess
import sys
from pathlib import Path

import torch

import whitecap
from benchmarks.common import full_size, print_table, timed
from tests import references
from tests.tools import psnr, seascape
from whitecap.bundle import Bundle
from whitecap.engines.networks import Networks
from whitecap.exporter.checkpoints import load_diffusion
from whitecap.exporter.cut_diffusion import cut_diffusion, cut_small_decoder
from whitecap.exporter.eager import EagerEngine, Tracer
from whitecap.exporter.hub import Checkpoint
from whitecap.progress import silent
from whitecap.runtime.method import Pace
from whitecap.runtime.plans import PLANS
from whitecap.runtime.settings import Settings
from whitecap.runtime.survey import survey
from whitecap.runtime.workshop import Workshop


def race(folder: Path, device: str, size: str | None = None) -> list[list[str]]:
    opened, tracer = Bundle.open(folder), Tracer()
    models = opened.manifest.models
    cut_diffusion(load_diffusion("generate", models), tracer)
    cut_small_decoder(Checkpoint.named("--decoder", models.decoder), tracer)
    dataset = whitecap.Dataset([whitecap.Source("a", seascape(512, 384))], whitecap.read_classes("lars"))
    workshop = Workshop(opened, dataset, Settings(filter=False, size=size))
    workshop.networks = Networks(EagerEngine(tracer.segments, device), folder, opened.manifest.graphs)
    workshop.start(PLANS.values(), 1, silent)  # replays the stored fp32 outputs
    order = workshop.order(survey(dataset.sources, workshop.source_classes)[0], 0, 0)
    made = {
        name: [timed(lambda p=plan: workshop.make([order], p, 1, Pace())[0]) for _ in range(2)][1]
        for name, plan in PLANS.items()
    }

    pipe, sample = references.controlnet_pipeline(Path(models.base), Path(models.controlnet)), made["exact"][1]
    task = sample.condition, sample.prompt, sample.seed
    in_fp32, _ = references.algorithm_2(pipe.to(device), *task)
    pipe.to(dtype=torch.float16)
    baseline, (in_fp16, _) = [timed(lambda: references.algorithm_2(pipe, *task)) for _ in range(2)][1]
    results = {"Algorithm 2 on diffusers": (baseline, in_fp16)} | {
        name: (s, one.image) for name, (s, one) in made.items()
    }
    return [
        [name, f"{s:.3f}", f"{baseline / s:.2f}x", f"{psnr(image, in_fp32):.1f}"]
        for name, (s, image) in results.items()
    ]


if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "pytest", "--noconftest", "tests/test_gpu_runtime.py"], check=True)
    print_table(["fp16", "seconds", "speed", "dB against diffusers in fp32"], race(full_size("marine")[1], "cuda"))
    print(f"GPU: {torch.cuda.get_device_name()}")

import gc
import os
import shutil
from functools import cache, partial
from unittest import mock

import pytest
import torch
from filelock import FileLock
from huggingface_hub import constants
from hypothesis import settings
from threadpoolctl import threadpool_limits

from support import checkpoints
from support.hub import publish, serving
from support.remembering import remembering_in
from support.tools import own_segmenter, whitecap, write
from whitecap.checkpoints.hub import Checkpoint, NotFetchedError
from whitecap.engines import tensorrt_cache

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Each worker keeps to cores of its own: thread pools that share a core mostly wait for each other."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        own = cores[int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]] or cores
        os.sched_setaffinity(0, own)
        torch.set_num_threads(len(own))
        threadpool_limits(len(own), "blas")


def pytest_collection_finish():
    """Torch's modules are a million objects, which every collection of garbage would go through."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def builds_in_this_process():
    """Starting a child takes longer than building a miniature graph. One test of the engines does start it."""
    with mock.patch.object(tensorrt_cache, "in_child", lambda function, job: function(job)):
        yield


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """A folder that all workers of this run see."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "made-once"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def work_is_done_once(shared):
    with remembering_in(shared):
        yield


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, shared):
    """For folders that are slow to make. One worker calls `make`, and each gets a copy of its own."""
    own = tmp_path_factory.getbasetemp()

    def made_once(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / f"{name}.done").exists():
                shutil.rmtree(shared / name, ignore_errors=True)
                make(shared / name)
                (shared / f"{name}.done").touch()
        return shutil.copytree(shared / name, own / name)

    return made_once


@pytest.fixture(scope="session")
def data():
    if not (checkpoints.SHARED / "data").is_dir():
        pytest.skip("the real datasets are not at ../shared/data")
    return checkpoints.SHARED / "data"


@pytest.fixture(scope="session")
def published():
    if not checkpoints.PUBLISHED.is_dir():
        pytest.skip("the published configs and tokenizers are not at ../shared/models")
    return checkpoints.PUBLISHED


@pytest.fixture(scope="session")
def marine_models(tmp_path_factory):
    return checkpoints.miniature_marine(tmp_path_factory.mktemp("marine"))


@pytest.fixture(scope="session")
def snow_models(tmp_path_factory):
    return checkpoints.miniature_snow(tmp_path_factory.mktemp("snow"))


@pytest.fixture(scope="session")
def marine_flags(marine_models):
    return [
        "--base",
        marine_models / "base",
        "--controlnet",
        marine_models / "controlnet",
        "--palette",
        "ade20k",
        "--no-filter",
        "--decoder",
        marine_models / "decoder",
    ]


@pytest.fixture(scope="session")
def marine_bundle(made_once, marine_flags):
    """fp16, with the recipe's own sizes and a small one for quick tests. Do not change it."""

    def make(folder):
        whitecap("export", "marine", "-o", folder, *marine_flags)
        whitecap("build", folder, "--engine", "cpu", "--size", "128x64")

    return made_once("marine-bundle", make)


@pytest.fixture(scope="session")
def built(made_once, marine_bundle):
    """That bundle with real TensorRT engines for the small size, alone and in batches of two."""

    def make(folder):
        shutil.copytree(marine_bundle, folder)
        for batch_size in (1, 2):
            printed = whitecap("build", folder, "--target", "sm86", "--size", "128x64", "--batch-size", batch_size)
            assert "Not verified yet" in printed

    return made_once("built", make)


@pytest.fixture
def built_copy(built, tmp_path):
    return shutil.copytree(built, tmp_path / "built")


@pytest.fixture
def bundle_copy(marine_bundle, tmp_path):
    return shutil.copytree(marine_bundle, tmp_path / "bundle")


@pytest.fixture(scope="session")
def snow_bundle(made_once, snow_models):
    """fp32, with CLIPSeg."""
    models = [word for part in ("base", "filter", "decoder") for word in (f"--{part}", snow_models / part)]
    options = "--no-filter", "--precision", "fp32", "--size", "128x128"
    return made_once("snow-bundle", lambda folder: whitecap("export", "snow", "-o", folder, *models, *options))


@pytest.fixture(scope="session")
def repositories(tmp_path_factory, marine_models, snow_models):
    return publish(tmp_path_factory.mktemp("hub"), marine_models, snow_models)


@pytest.fixture(scope="session")
def default_export(made_once, repositories):
    """A recipe's bundle from its default ids, on the stand-in for the Hub. Beside it is a list of what was fetched."""

    def make(recipe, folder):
        with pytest.MonkeyPatch.context() as patch, serving(repositories, folder / "cache", patch) as hub:
            whitecap("export", recipe, "-o", folder / "bundle", "--size", "128x64")
        write(folder / "fetched.txt", "\n".join(hub.fetched))
        if recipe == "snow":
            whitecap("build", folder / "bundle", "--target", "sm86")

    return cache(lambda recipe: made_once(f"default-{recipe}", partial(make, recipe)) / "bundle")


@pytest.fixture
def judged_snow_bundle(default_export, tmp_path):
    """fp16, with a filter and a checker, and with TensorRT engines."""
    return shutil.copytree(default_export("snow"), tmp_path / "Ann Smith/bundle")


@pytest.fixture(scope="session")
def own_filter_bundle(made_once, snow_models):
    """fp16 and 512x512, with a segmenter of an odd size that calls all but the darkest pixels snow."""

    def make(folder):
        models = [
            "--base",
            snow_models / "base",
            "--filter",
            own_segmenter(snow_models / "own.onnx", width=259, height=257),
        ]
        with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
            printed = whitecap("export", "snow", "-o", folder, *models, "--checker", snow_models / "checker")
        assert "The bundle has no decoder, and works without" in printed

    return made_once("own-filter-bundle", make)


@pytest.fixture(scope="session")
def starter_bundle(made_once, real_pairs):
    """The marine starter, with the published DINOv2 as its checker and a head that is fitted on `real_pairs`."""
    try:
        Checkpoint.named("--checker", "facebook/dinov2-small").required_file("config.json")
    except NotFetchedError:
        pytest.skip("facebook/dinov2-small cannot be fetched")

    def make(folder):
        whitecap("export", "marine", "--starter", "-o", folder)
        whitecap("run", folder, real_pairs, "-o", folder.with_name("first-run"), "--limit", 1, "--steps", 1)

    return made_once("starter-bundle", make)


@pytest.fixture(scope="session")
def backbone():
    """The folder of the published ResNet-18."""
    try:
        return Checkpoint.named("--backbone", "timm/resnet18.a1_in1k").required_file("model.safetensors").parent
    except NotFetchedError:
        pytest.skip("timm/resnet18.a1_in1k cannot be fetched")


@pytest.fixture(scope="session")
def real_pairs(data, tmp_path_factory):
    """Ten real pairs in a plain folder."""
    folder = tmp_path_factory.mktemp("real")
    for mask in sorted((data / "mastr1325-layout").glob("*masks*/*.png"))[:10]:
        photo = next((data / "mastr1325-layout").glob(f"*images*/{mask.stem[:-1]}.jpg"))
        for path, part in ((mask, "masks"), (photo, "images")):
            (folder / part).mkdir(exist_ok=True)
            shutil.copyfile(path, folder / part / path.name)
    return folder

import shutil
from unittest import mock

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from hypothesis import settings

from support import checkpoints
from support.tools import own_segmenter, whitecap

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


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
        "--no-filter",
        "--decoder",
        marine_models / "decoder",
    ]


@pytest.fixture(scope="session")
def marine_bundle(marine_models, marine_flags):
    """fp16, with the recipe's own sizes and a small one for quick tests. Do not change it."""
    whitecap("export", "marine", "-o", marine_models / "bundle", *marine_flags)
    whitecap("build", marine_models / "bundle", "--engine", "cpu", "--size", "128x64")
    return marine_models / "bundle"


@pytest.fixture
def bundle_copy(marine_bundle, tmp_path):
    return shutil.copytree(marine_bundle, tmp_path / "bundle")


@pytest.fixture(scope="session")
def snow_bundle(snow_models):
    """fp32, with CLIPSeg."""
    models = [
        "--base",
        snow_models / "base",
        "--no-filter",
        "--filter",
        snow_models / "filter",
        "--decoder",
        snow_models / "decoder",
    ]
    whitecap("export", "snow", "-o", snow_models / "bundle", *models, "--precision", "fp32", "--size", "128x128")
    return snow_models / "bundle"


@pytest.fixture(scope="session")
def own_filter_bundle(snow_models):
    """fp16 and 512x512, with a segmenter that calls all but the darkest pixels snow."""
    models = ["--base", snow_models / "base", "--filter", own_segmenter(snow_models / "own.onnx")]
    with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
        printed = whitecap(
            "export", "snow", "-o", snow_models / "own-filter", *models, "--checker", snow_models / "checker"
        )
    assert "The bundle has no decoder, and works without" in printed
    return snow_models / "own-filter"


@pytest.fixture(scope="session")
def starter_bundle(tmp_path_factory):
    """The marine starter, with the published DINOv2 as its checker."""
    try:
        hf_hub_download("facebook/dinov2-small", "config.json")
    except LocalEntryNotFoundError:
        pytest.skip("facebook/dinov2-small cannot be fetched")
    folder = tmp_path_factory.mktemp("starter") / "bundle"
    whitecap("export", "marine", "--starter", "-o", folder)
    return folder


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

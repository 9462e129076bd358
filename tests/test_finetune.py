import numpy as np
import pytest
from safetensors.numpy import load_file

import whitecap as package
from support.tools import QUICK, read, records, refusal, save, seascape, whitecap, write
from whitecap.bundle.palette import ADE20K, Palette
from whitecap.recipes import STARTERS
from whitecap.training.controlnet import DiffusionLoss

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def command(tmp_path):
    """Pairs that the starter's ControlNet has not met: a yellow sky over red water, at any height."""
    rng = np.random.default_rng(0)
    for index in range(40):
        mask = np.roll(seascape(), rng.integers(64), axis=0)
        save(tmp_path / f"data/masks/{index}.png", mask)
        save(tmp_path / f"data/images/{index}.png", np.uint8([(20, 20, 20), (190, 70, 60), (240, 220, 120)])[mask])
    write(tmp_path / "data/classes.csv", "id,name,role\n0,kraken,object\n1,water\n2,sky")
    options = ["--starter", "--size", "128x64", "--learning-rate", "1e-3"]
    return ["finetune", "marine", tmp_path / "data", "-o", tmp_path / "tuned", *options]


def test_finetune_lowers_held_out_loss_and_its_result_exports_and_runs(command, tmp_path):
    printed = whitecap(*command, "--steps", 80, "--save-every", 80)
    before, after = (float(line.split()[1]) for line in printed.splitlines()[1:3])
    assert after < 0.8 * before
    assert read(tmp_path / "tuned/samples/step-000080.png").shape == (2 * 64, 3 * 128, 3)

    options = ["--starter", "--controlnet", tmp_path / "tuned", "--size", "128x64", "--no-filter"]
    whitecap("export", "marine-paper", "-o", tmp_path / "bundle", *options)
    whitecap(
        "run",
        tmp_path / "bundle",
        tmp_path / "data",
        "-o",
        tmp_path / "out",
        *QUICK,
        "--steps",
        10,
        "--limit",
        1,
        "--keep-conditions",
    )
    (record,), palette = (
        records(tmp_path / "out"),
        Palette.model_validate_json((tmp_path / "tuned/palette.json").read_text()),
    )
    label, condition, image = (read(tmp_path / "out" / record[kind]) for kind in ("mask", "condition", "image"))
    assert np.array_equal(condition, np.uint8([entry.colour for entry in palette.classes])[label])
    assert image[label == 2].mean() > image[label == 1].mean() > image[label == 0].mean()


@pytest.mark.parametrize("memory", [[], ["--low-memory"]])
def test_a_resumed_training_is_the_unbroken_one(command, tmp_path, monkeypatch, memory):
    command, step = [*command, "--steps", 4, "--save-every", 2, *memory], DiffusionLoss.losses

    def until_the_power_fails(self, model, number):
        if number == 4:
            raise OSError("power")
        return step(self, model, number)

    with monkeypatch.context() as failing:
        failing.setattr(DiffusionLoss, "losses", until_the_power_fails)
        refusal(*command)
    assert not (tmp_path / "tuned" / WEIGHTS).exists()
    assert "differs in its seed" in refusal(*command, "--seed", 1)
    whitecap(*command)
    whitecap(*command, "-o", tmp_path / "unbroken")
    resumed, unbroken, start = (
        load_file(folder / WEIGHTS)
        for folder in (tmp_path / "tuned", tmp_path / "unbroken", STARTERS / "marine-controlnet")
    )
    assert all(np.array_equal(resumed[name], unbroken[name]) for name in unbroken)
    assert not np.allclose(resumed["conv_in.weight"], start["conv_in.weight"], atol=1e-4)


def test_what_finetune_refuses(command, tmp_path):
    assert "no ControlNet" in refusal("finetune", "snow", *command[2:])
    assert "two masks with photos" in refusal("finetune", "marine", tmp_path / "data/masks", *command[3:])
    assert "holds other files" in refusal(*command, "-o", tmp_path / "data")


def test_a_palette_starts_from_ade20ks_colours_and_repeats_none(tmp_path):
    table = package.read_classes(write(tmp_path / "t.csv", "name\nsky\nboat\nbuoy\nkayak"))
    colours = [entry.colour for entry in Palette.for_classes(table).classes]
    assert colours[:2] == [ADE20K["sky"], ADE20K["boat"]]
    assert len(set(colours)) == 4

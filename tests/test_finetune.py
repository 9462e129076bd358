from dataclasses import replace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from diffusers import DDIMScheduler
from safetensors.numpy import load_file

import whitecap as package
from support import references
from support.tools import QUICK, read, records, refusal, save, seascape, whitecap, write
from whitecap.bundle.palette import ADE20K, Palette
from whitecap.checkpoints.diffusion import load_diffusion
from whitecap.progress import silent
from whitecap.recipes import STARTERS, for_starter, load_recipe, revise
from whitecap.training import reward
from whitecap.training.objective import DiffusionLoss, Training
from whitecap.training.reward import Reward
from whitecap.training.training_set import Batch, TrainingSet, usable_pairs

RESUMED = {"starter": True, "size": "128x64", "learning_rate": 1e-3, "batch_size": 5, "reward": True, "steps": 3}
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


@pytest.mark.parametrize(("prediction", "low_memory"), [("epsilon", False), ("v_prediction", True)])
def test_the_rewards_value_and_gradient_are_the_formulas(command, tmp_path, monkeypatch, prediction, low_memory):
    recipe = revise(for_starter(load_recipe("marine")), {"sizes": ["128x64"]}, "")
    models = load_diffusion("generate", recipe.models)
    models = replace(models, noise_schedule=models.noise_schedule.model_copy(update={"prediction_type": prediction}))
    dataset, cpu = package.Dataset.open(tmp_path / "data"), torch.device("cpu")
    data = TrainingSet(usable_pairs(dataset)[:6], dataset, recipe, models, cpu, silent)
    torch.manual_seed(0)
    segmenter = torch.nn.Conv2d(3, 3, 3, padding=1)
    segmenter.weight.data *= 10
    training = Training(1, 10, 1, 1, low_memory, 0)
    objective = DiffusionLoss(models, data, training, Reward(models.vae, segmenter, cpu), Accelerator())
    parts, denoised = [], objective.denoised

    def noted(conditioner, batch, levels, noise):
        batch.label[:, :9] = 255
        parts.append((batch, levels, noise))
        return denoised(conditioner, batch, levels, noise)

    def with_gradient(loss):
        return loss.item(), torch.cat([one.ravel() for one in torch.autograd.grad(loss, weights)])

    monkeypatch.setattr(objective, "denoised", noted)
    weights = list(models.conditioner.parameters())
    value, gradient = with_gradient(sum(objective.losses(models.conditioner, 1)))

    batches, levels, noises = zip(*parts, strict=True)
    batch = Batch(**{key: torch.cat([getattr(one, key) for one in batches]) for key in vars(batches[0])})
    scheduler = DDIMScheduler.from_pretrained(STARTERS / "marine/scheduler", prediction_type=prediction)
    scheduler.set_timesteps(10)
    t = torch.from_numpy(1000 * np.concatenate(levels)).long()
    given = models.unet, models.conditioner, models.vae, scheduler, segmenter, batch, t, torch.cat(noises)
    wanted, plain = (with_gradient(references.controlnet_plus_plus_loss(*given, scale)) for scale in (0.5, 0))
    assert value == pytest.approx(wanted[0], rel=1e-4)
    assert (gradient - wanted[1]).norm() < 1e-3 * (plain[1] - wanted[1]).norm()


def test_a_training_with_the_reward_resumes_and_differs_from_a_plain_one(command, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(reward, "SEGMENTER_STEPS", 4)
    command += ["--save-every", 2, "--batch-size", 5]
    rewarded = [*command, "--reward", "--backbone", backbone]
    whitecap(*rewarded, "--steps", 2)
    assert "differs in its reward" in refusal(*command, "--steps", 3)
    first = load_file(tmp_path / "tuned" / WEIGHTS)["conv_in.weight"].copy()
    whitecap(*command, "--steps", 2, "-o", tmp_path / "plain")
    assert not np.allclose(first, load_file(tmp_path / "plain" / WEIGHTS)["conv_in.weight"], atol=1e-5)
    stored = (tmp_path / "tuned" / reward.SEGMENTER_FILE).stat().st_mtime_ns
    assert list(package.finetune("marine", command[2], command[4], **RESUMED, backbone=backbone)) == [0, 2, 3]
    assert (tmp_path / "tuned" / reward.SEGMENTER_FILE).stat().st_mtime_ns == stored


def test_a_new_adapter_learns_to_follow_masks(command, tmp_path):
    assert "a ControlNet" in refusal(*command, "--adapter", "--controlnet", STARTERS / "marine-controlnet")
    whitecap(*command, "--adapter", "--steps", 120, "--save-every", 120)
    options = ["--starter", "--controlnet", tmp_path / "tuned", "--size", "128x64", "--no-filter"]
    assert "palette.json" not in whitecap("export", "marine-paper", "-o", tmp_path / "bundle", *options)
    for sample in package.run(tmp_path / "bundle", tmp_path / "data", filter=False, limit=3, recipe="default-gen"):
        assert (sample.details["styles"], sample.details["s"][0]) == ([], None)
        kraken, water, sky = (sample.image[sample.mask == class_id].mean() for class_id in range(3))
        assert sky > water > kraken


def test_what_finetune_refuses(command, tmp_path):
    assert "no ControlNet" in refusal("finetune", "snow", *command[2:])
    assert "two masks with photos" in refusal("finetune", "marine", tmp_path / "data/masks", *command[3:])
    assert "holds other files" in refusal(*command, "-o", tmp_path / "data")


def test_a_palette_starts_from_ade20ks_colours_and_repeats_none(tmp_path):
    table = package.read_classes(write(tmp_path / "t.csv", "name\nsky\nboat\nbuoy\nkayak"))
    colours = [entry.colour for entry in Palette.for_classes(table).classes]
    assert colours[:2] == [ADE20K["sky"], ADE20K["boat"]]
    assert len(set(colours)) == 4

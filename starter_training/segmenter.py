"""A miniature CLIPSeg for the rendered scenes."""

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.nn import functional
from transformers import CLIPSegConfig, CLIPSegForImageSegmentation, CLIPSegProcessor
from transformers import ViTImageProcessorPil as ImageProcessor

from starter_training import text
from starter_training.loop import fit, to_tensor
from support import landscapes
from whitecap.recipes import load_recipe

SIDE = 128  # pixels
MEAN = STD = [0.5] * 3
# Words for things that the scenes never hold. They teach that an unfamiliar phrase matches nothing.
ABSENT = [word for word in load_recipe("snow").filter.obstacles if word not in landscapes.ID]


def _example(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Softened and tinted at random, as the inpainter's pictures are."""
    scene, left = landscapes.draw_any_season(rng), rng.integers(landscapes.WIDTH - SIDE + 1)
    soft = Image.fromarray(scene.photo).filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.6)))
    photo = (np.asarray(soft) + rng.normal(0, 4, 3)).clip(0, 255).astype(np.uint8)
    return photo[:, left : left + SIDE], scene.mask[:, left : left + SIDE]


def segmenter() -> tuple[CLIPSegForImageSegmentation, CLIPSegProcessor]:
    torch.manual_seed(0)
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = CLIPSegConfig(
        text_config=text.encoder_config(32),
        vision_config={**vision, "num_attention_heads": 2, "image_size": SIDE, "patch_size": 8},
        projection_dim=32,
        extract_layers=[0, 1],
        reduce_dim=32,
        decoder_num_attention_heads=1,
        decoder_intermediate_size=64,
    )
    model = CLIPSegForImageSegmentation(config)
    rng = np.random.default_rng(0)
    photos, masks = zip(*(_example(rng) for _ in range(4000)), strict=True)

    def logits_of(rows: np.ndarray, phrases: list[str], asked: np.ndarray) -> torch.Tensor:
        """`asked` is (photos, questions) into `phrases`. The model's own call freezes the encoder."""
        ids = text.tokenizer()(phrases, padding=True, return_tensors="pt").input_ids
        meanings = model.clip.get_text_features(ids).pooler_output[asked.ravel()]
        states = model.clip.vision_model(
            to_tensor([photos[row] for row in rows]), output_hidden_states=True
        ).hidden_states
        features = [states[i + 1].repeat_interleave(asked.shape[1], 0) for i in config.extract_layers]
        return model.decoder(features, meanings).logits.unflatten(0, asked.shape)

    def loss_of(rng: np.random.Generator, _: float) -> torch.Tensor:
        rows = rng.integers(len(photos), size=6)
        gibberish = "".join(rng.choice(list("aaeeiioubcdfghklmnprstvwy "), rng.integers(3, 12)))
        phrases = [*landscapes.MATERIALS, str(rng.choice(ABSENT)), gibberish]
        objects = [landscapes.ID[name] for name in landscapes.OBJECTS]
        asked = np.array(
            [[rng.choice(np.unique(masks[row])), rng.choice(objects), rng.integers(len(phrases))] for row in rows]
        )
        truth = torch.from_numpy(np.stack([masks[row] for row in rows]))[:, None]
        wanted = (truth == torch.from_numpy(asked)[..., None, None]).float()
        weight = 1 + 6 * torch.isin(truth, torch.tensor(objects))  # objects are few pixels
        logits = logits_of(rows, phrases, asked)
        return functional.binary_cross_entropy_with_logits(logits, wanted, weight.expand_as(wanted))

    def preview() -> torch.Tensor:
        scores = logits_of(np.arange(8), ["person", "rock", "snow"], np.tile(np.arange(3), (8, 1)))
        return torch.cat([to_tensor(list(photos[:8])), 2 * scores.sigmoid() - 1])

    fit("segmenter", model, loss_of, steps=5000, rate=1.2e-3, preview=preview)
    size = {"height": SIDE, "width": SIDE}
    images = ImageProcessor(size=size, image_mean=MEAN, image_std=STD)
    return model, CLIPSegProcessor(images, text.tokenizer())

"""Four candidates and their filtering, by a peer. Prints its seconds. It runs in the peer's own environment.

python -m benchmarks.snow_peer diffusers|optimum MODELS TASK.npz
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, StableDiffusionInpaintPipeline
from PIL import Image
from transformers import CLIPSegForImageSegmentation, CLIPSegProcessor

ON_GPU = torch.cuda.is_available()
PLACE = ("cuda", torch.float16) if ON_GPU else ("cpu", torch.float32)


def inpainter(peer: str, base: Path) -> Any:
    if peer == "diffusers":
        pipe = StableDiffusionInpaintPipeline.from_pretrained(base, feature_extractor=None).to(*PLACE)
    else:
        from optimum.onnxruntime import ORTStableDiffusionInpaintPipeline as Pipeline

        if not (exported := base.with_name("optimum")).exists():
            from optimum.exporters.onnx import main_export

            main_export(str(base), exported, task="text-to-image", do_validation=False, no_post_process=True)
        pipe = Pipeline.from_pretrained(exported)
    pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@torch.no_grad()
def main(peer: str, models: Path, task: Any) -> None:
    pipe, judge = inpainter(peer, models / "base"), CLIPSegForImageSegmentation.from_pretrained(models / "filter")
    processor = CLIPSegProcessor.from_pretrained(models / "filter")
    ids = pipe.tokenizer(task["words"].tolist(), padding=True, return_tensors="pt")  # CLIP's, as CLIPSeg's is
    meanings = judge.to(*PLACE).get_conditional_embeddings(len(task["words"]), **ids.to(PLACE[0]))
    photo, region = Image.fromarray(task["photo"]), Image.fromarray(task["region"])

    def words_in(image: Image.Image) -> Any:
        """Encoded once for all words, which transformers' own call would not do."""
        pixels = processor(images=image, return_tensors="pt").pixel_values.to(*PLACE)
        states = judge.clip.vision_model(pixels, output_hidden_states=True, interpolate_pos_encoding=True).hidden_states
        features = [states[layer + 1].expand(len(meanings), -1, -1) for layer in judge.extract_layers]
        return judge.decoder(features, meanings).logits.argmax(0).cpu()

    def work(steps: int) -> float:
        start, size = time.perf_counter(), {"width": photo.width, "height": photo.height}
        words = {"prompt": str(task["prompt"]), "negative_prompt": str(task["negative"])}
        images = pipe(
            image=photo, mask_image=region, num_inference_steps=steps, num_images_per_prompt=4, **words, **size
        )
        for image in (photo, *images.images):
            words_in(image)
        return time.perf_counter() - start

    work(1)
    print(np.median([work(20) for _ in range(5 if ON_GPU else 1)]))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), np.load(sys.argv[3]))

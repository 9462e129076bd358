"""The graph that finds a filter's best word on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from whitecap.bundle.graphs import BEST_WORD, PHRASES_AT_ONCE
from whitecap.exporter.eager import Tracer
from whitecap.exporter.segments import Axes, Segment, Tensors

LARGEST_LOGIT = 64
LOGIT_STEPS = 1024  # for each unit; the best word's number stays under 2**24, which fp32 holds exactly


class BestWord(Segment):
    """`best_words` of the runtime, so that one map leaves the device and not sixteen."""

    on_device = False

    def __init__(self) -> None:
        super().__init__()
        ranks = torch.arange(PHRASES_AT_ONCE - 1.0, -1, -1)  # the first word wins ties
        self.ranks = nn.Parameter(ranks.view(-1, 1, 1), requires_grad=False)

    def dynamic_axes(self, name: str) -> Axes:
        return {} if name == "best" else {0: "phrases"}

    def forward(self, given: Tensors) -> dict[str, Tensor]:
        logits = given["logits"].clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
        lift = torch.where(logits > 0, given["is_obstacle"].view(-1, 1, 1) * 2 * LARGEST_LOGIT, 0)
        scores = ((logits + lift) * LOGIT_STEPS).round()
        ranks = self.ranks.index_select(0, given["position"])
        overflow = 0 * given["logits"].sum(0)  # NaN where a logit is not finite, which a maximum could hide
        return {"best": (scores * PHRASES_AT_ONCE + ranks).amax(0) + overflow}


def export_best_word(shape: Sequence[int], tracer: Tracer) -> None:
    """`shape` is that of the logits."""
    tracer.segments[BEST_WORD] = BestWord()
    logits = np.random.default_rng(0).normal(0, 4, shape).astype(np.float16).astype(np.float32)
    position = np.arange(shape[0], dtype=np.int32)
    tracer(BEST_WORD, logits=logits, is_obstacle=(position % 2).astype(np.float32), position=position)

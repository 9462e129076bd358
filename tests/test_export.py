import onnx
import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from huggingface_hub import constants

from support.tools import REPOSITORY
from whitecap.bundle.manifest import Bundle
from whitecap.checkpoints.conditioners import palette_of
from whitecap.checkpoints.hub import Checkpoint
from whitecap.engines.networks import Networks
from whitecap.engines.selection import cache_for_target, open_engine
from whitecap.errors import WhitecapError
from whitecap.exporter import segments
from whitecap.exporter.bundling import _write_graphs
from whitecap.exporter.eager import Tracer
from whitecap.exporter.layers import FoldedUpsample, FusedAttention, use_fast_layers
from whitecap.progress import silent


def write(tracer, folder):
    for part in ("graphs", "proofs"):
        (folder / part).mkdir()
    return _write_graphs(tracer, "fp16", folder, silent)


def test_graphs_are_portable_and_say_nothing_of_this_machine(marine_bundle):
    for graph in Bundle.open(marine_bundle).manifest.graphs:
        model = onnx.load(marine_bundle / graph.onnx_file, load_external_data=False)
        defined = {(function.domain, function.name) for function in model.functions}
        assert all(not node.domain or (node.domain, node.op_type) in defined for node in model.graph.node)
        assert all(not node.domain for function in model.functions for node in function.node)
        assert str(REPOSITORY).encode() not in model.SerializeToString()
        assert graph.precision == "fp16"


def test_each_weight_is_in_one_segment_and_none_has_over_1_gb(published):
    with torch.device("meta"):
        unet = UNet2DConditionModel.from_config(
            UNet2DConditionModel.load_config(published / "stable-diffusion-v1-5/unet")
        )
        use_fast_layers(unet)
    cut = segments.denoiser_segments(unet, None).values()
    assert sorted(id(weight) for one in cut for weight in one.parameters()) == sorted(map(id, unet.parameters()))
    assert max(2 * sum(weight.numel() for weight in one.parameters()) for one in cut) < 1e9


def test_the_folded_upsample_is_diffusers_own():
    torch.manual_seed(0)
    theirs, features = Upsample2D(5, use_conv=True, out_channels=3), torch.randn(2, 5, 3, 4)
    torch.testing.assert_close(FoldedUpsample(theirs.conv)(features), theirs(features))


def test_what_overflows_in_fp16_is_kept_in_fp32(marine_models, tmp_path):
    vae, tracer = AutoencoderKL.from_pretrained(marine_models / "base/vae").requires_grad_(False), Tracer()
    vae.decoder.conv_in.weight *= 1e5  # the weights still fit, and normalisation hides it from the output
    use_fast_layers(vae)
    tracer.segments["vae_decoder"] = segments.VaeDecoder(vae)
    assert abs(tracer("vae_decoder", latent=torch.randn(1, 4, 16, 24).numpy())["pixels"]).max() < 100
    (graph,) = write(tracer, tmp_path)
    assert graph.precision == "fp32"
    Networks(open_engine("cpu", tmp_path), tmp_path, [graph]).load([graph.name])


def test_attention_is_fused_by_tensorrt_at_the_real_head_width(tmp_path):
    class Attend(segments.Segment):
        def __init__(self):
            super().__init__()
            self.layer = Attention(80, heads=2, dim_head=40, norm_num_groups=4, processor=FusedAttention())

        def forward(self, given):
            return {"attended": self.layer(given["features"])}

    tracer = Tracer()
    tracer.segments["attend"] = Attend()
    tracer("attend", features=torch.randn(3, 80, 16, 24).numpy())
    (graph,), cache = write(tracer, tmp_path), cache_for_target(tmp_path, "sm86")
    size = {"height": 512, "width": 512}
    cache.build_missing([graph], [(size | {"branches": 1}, size | {"branches": 4})], None, silent)
    unfused_scores = 4 * 2 * 4096**2 * 2  # bytes
    assert 0 < cache.provenance(graph).cost.scratch_bytes < unfused_scores / 4


@pytest.mark.parametrize(
    ("name", "parts"),
    [("owner/name", ("owner/name", "", None)), ("owner/na.me/a/b-1@5f74", ("owner/na.me", "a/b-1", "5f74"))],
)
def test_a_hub_id_may_name_a_folder_and_a_revision(name, parts):
    assert Checkpoint.named("--base", name) == Checkpoint("--base", *parts)


def test_an_unreachable_hub_does_not_pass_for_a_controlnet_without_a_palette(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    control = Checkpoint.named("--controlnet", f"owner/name/best@{'a' * 40}")
    with pytest.raises(WhitecapError, match="could not be fetched"):
        palette_of(control)
    (known_absent := tmp_path / f"models--owner--name/.no_exist/{'a' * 40}/best").mkdir(parents=True)
    (known_absent / "palette.json").touch()
    assert palette_of(control) is None

"""`export`: checkpoints in, a verified bundle out. The bundle appears whole or not at all."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Backend

from whitecap import __version__
from whitecap.bundle import MANIFEST, Bundle, FilterSpec, Manifest
from whitecap.engines.graph import Graph, Precision, TensorSpec
from whitecap.engines.networks import Networks
from whitecap.engines.selection import open_engine
from whitecap.errors import WhitecapError
from whitecap.exporter.checkpoints import load_diffusion
from whitecap.exporter.cut_checker import cut_checker
from whitecap.exporter.cut_clipseg import cut_clipseg
from whitecap.exporter.cut_diffusion import cut_diffusion
from whitecap.exporter.eager import Tracer
from whitecap.exporter.hub import Checkpoint, quieten_libraries
from whitecap.exporter.onnx_writer import describe, write_graph
from whitecap.exporter.own_segmenter import adopt_segmenter
from whitecap.files import PARTIAL, sha256_of
from whitecap.progress import Progress, track
from whitecap.recipes import STARTERS
from whitecap.recipes.schema import Models, Recipe
from whitecap.runtime.prompts import check_recipe_prompts
from whitecap.runtime.tokenizer import FILTER_TOKENIZER, TEXT_TOKENIZER, Tokenizer


def export_bundle(recipe: Recipe, models: Models, out: Path, precision: Precision, progress: Progress) -> Bundle:
    quieten_libraries()
    with _staged(out) as folder:
        progress("Loading checkpoints", 0, 1)
        diffusion, tracer = load_diffusion(recipe.method, models), Tracer()
        _save_tokenizer(diffusion.tokenizer, folder / TEXT_TOKENIZER)
        check_recipe_prompts(recipe, Tokenizer(folder / TEXT_TOKENIZER))
        progress("Loading checkpoints", 1, 1)

        progress("Comparing segments with checkpoints", 0, 1)
        filter_spec, graphs = _add_filter(models.filter, tracer, folder) if models.filter else (None, [])
        if models.checker:
            cut_checker(Checkpoint.named("--checker", models.checker), tracer)
        denoiser = cut_diffusion(diffusion, tracer)
        progress("Comparing segments with checkpoints", 1, 1)

        graphs += _write_graphs(tracer, precision, folder, progress)
        networks = Networks(open_engine("cpu", folder), folder, graphs)
        for graph in track(graphs, "Comparing graphs with segments", progress):
            networks.load([graph.name])
            networks.release(graph.name)

        files = {path.relative_to(folder).as_posix(): sha256_of(path) for path in sorted(folder.glob("*/*"))}
        manifest = Manifest(
            whitecap=__version__,
            recipe=recipe,
            models=models,
            starter=Path(models.base).resolve().is_relative_to(STARTERS.resolve()),
            noise_schedule=diffusion.noise_schedule,
            palette=diffusion.palette,
            filter=filter_spec,
            denoiser=denoiser,
            graphs=tuple(_with_digest(graph, files) for graph in graphs),
            files=files,
        )
        manifest.write(folder)
    return Bundle(out, manifest, manifest.digest())


def _add_filter(name: str, tracer: Tracer, folder: Path) -> tuple[FilterSpec, list[Graph]]:
    if name.lower().endswith(".onnx"):
        spec, graph = adopt_segmenter(Path(name), folder)
        return spec, [graph]
    tile, tokenizer = cut_clipseg(Checkpoint.named("--filter", name), tracer)
    _save_tokenizer(tokenizer, folder / FILTER_TOKENIZER)
    return FilterSpec(tile=tile, classes=None), []


def _write_graphs(tracer: Tracer, precision: Precision, folder: Path, progress: Progress) -> list[Graph]:
    graphs: list[Graph] = []
    on_device: dict[str, TensorSpec] = {}
    for name, trace in track(list(tracer.traces.items()), "Writing graphs", progress):
        graph = describe(name, tracer.segments[name], trace, precision, on_device)
        write_graph(graph, tracer.segments[name], trace, folder)
        on_device |= {key: spec for key, spec in graph.outputs.items() if spec.on_device}
        graphs.append(graph)
    return graphs


def _save_tokenizer(tokenizer: Any, path: Path) -> None:
    backend = Backend.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.enable_padding(
        pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token, length=tokenizer.model_max_length
    )
    backend.save(str(path), pretty=False)


def _with_digest(graph: Graph, files: dict[str, str]) -> Graph:
    both = files[graph.onnx_file] + files.get(graph.weights_file, "")
    return graph.model_copy(update={"digest": hashlib.sha256(both.encode()).hexdigest()})


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder beside `out` that takes its name on success, and is removed otherwise."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        holds = "a bundle" if (out / MANIFEST).exists() else "other files"
        raise WhitecapError(f"{out} already holds {holds}. Choose a new folder, or delete it first.")
    out = out.resolve()
    folder = out.with_name(f".{out.name}{PARTIAL}")
    shutil.rmtree(folder, ignore_errors=True)  # what a killed export left
    try:
        for part in ("graphs", "proofs", "tokenizers"):
            (folder / part).mkdir(parents=True)
        yield folder
        if out.exists():
            out.rmdir()
        folder.rename(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)

"""What each command prints when it is done."""

from __future__ import annotations

from typing import TYPE_CHECKING

from whitecap.cli.console import say, table

if TYPE_CHECKING:
    from whitecap.api import Build
    from whitecap.bundle import Bundle
    from whitecap.datasets.dataset import Dataset
    from whitecap.datasets.inspection import Inspection
    from whitecap.runtime.run import Run

MOST_FAULTS_SHOWN = 10


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def show_bundle(bundle: Bundle) -> None:
    def stored(*names: str) -> str:
        return _megabytes(sum((bundle.folder / name).stat().st_size for name in names if name in bundle.manifest.files))

    rows = [(g.name, g.precision, stored(g.onnx_file, g.weights_file)) for g in bundle.manifest.graphs]
    table(["graph", "precision", "size"], rows)
    say(f"Sizes: {', '.join(bundle.manifest.recipe.sizes)}")


def show_inspection(inspection: Inspection, written_to: str | None) -> None:
    sources = inspection.dataset.sources
    paired = sum(source.photo is not None for source in sources)
    say(f"{len(sources)} masks, {paired} with a photo. Classes from: {inspection.dataset.classes_from or 'nowhere'}")
    rows = [
        (
            one.id,
            one.name or "?",
            f"#{bytes(one.colour).hex()}" if one.colour else "",
            one.role or "?",
            inspection.masks_with[one.id],
            f"{inspection.shares.get(one.id, 0):.2%}",
        )
        for one in inspection.classes
    ]
    table(["id", "name", "colour", "role", "masks", "pixels"], rows)
    for fault in inspection.faults[:MOST_FAULTS_SHOWN]:
        say(f"Cannot be read: {fault}")
    if not all(one.role for one in inspection.classes):
        say(f"Name each ? in {written_to or 'the class table'}. A common name, such as buoy, brings its role.")


def show_build(built: Build) -> None:
    if costs := built.costs:
        rows = [
            (
                name,
                *map(_megabytes, (cost.weight_bytes, cost.scratch_bytes, cost.peak_host_bytes)),
                f"{cost.seconds:.0f}",
            )
            for name, cost in costs.items()
        ]
        table(["graph", "weights", "scratch", "host memory to build", "seconds"], rows)
        weights, scratch = (sum(c.weight_bytes for c in costs.values()), max(c.scratch_bytes for c in costs.values()))
        say(f"All weights plus the shared scratch buffer: {_megabytes(weights + scratch)}")
    state = "Verified." if built.verified else "Not verified yet: `run` does that on the device."
    say(f"Engine: {built.engine} on {built.device}. {state}")


def show_run(run: Run, dataset: Dataset) -> None:
    summary, engine = run.summary, run.networks.engine
    if shares := summary.shares():
        rows = [(name, f"{before:.2%}", f"{after:.2%}") for name, (before, after) in shares.items()]
        table(["class", "pixels before", "after"], rows)
    for one in run.added_classes:
        say(f"The dataset has no '{one.name}' class, so the output adds it as id {one.id}.")
    if dataset.left_out:
        say(f"Left out {dataset.left_out} masks that are not in the train split.")
    if summary.objects:
        say(f"Objects: {', '.join(f'{count} {fate}' for fate, count in summary.objects.items())}.")
    counts = [f"{summary.statuses[status]} {status}" for status in ("kept", "rejected", "skipped", "failed")]
    if earlier := run.total - summary.statuses.total():
        counts.append(f"{earlier} from before")
    say(f"Samples: {', '.join(counts)}.{'' if run.checked else ' Their labels are unchecked.'}")
    say(f"Engine: {engine.name} on {engine.device} ({engine.version}).")

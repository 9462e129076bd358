"""What tests share: the command line, small datasets, and comparisons."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from click.testing import CliRunner
from PIL import Image

from whitecap import Dataset
from whitecap.cli import main
from whitecap.datasets.classes import ClassTable

REPOSITORY = Path(__file__).resolve().parents[1]
QUICK = ["--size", "128x64", "--steps", "2", "--no-filter"]
MARINE_CLASSES = "id,name\n0,obstacle\n1,water\n2,sky\n"


def whitecap(*words):
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def warnings_of(*words):
    """What a command that succeeds prints on stderr."""
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stderr


def outcome(*words):
    """What a command prints, or None if it refuses with a message."""
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0 or result.stderr.count("Error:") == 1, result.output
    return None if result.exit_code else result.stdout


def refusal(*words):
    """The one message of a command that must fail."""
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code != 0, result.output
    assert result.stderr.count("Error:") == 1
    return result.stderr.partition("Error:")[2]


def records(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def forget(folder, name):
    """Deletes a sample's line, which has it made again."""
    write(folder / "samples.jsonl", "".join(json.dumps(one) + "\n" for one in records(folder) if one["name"] != name))


def named(folder, status="kept"):
    return {record["name"]: record for record in records(folder) if record["status"] == status}


def read(path):
    return np.asarray(Image.open(path))


def read_mask(source, table):
    return Dataset([source], table).read_ids(source, table)


def read_photo(source):
    return Dataset([source], ClassTable(())).read_photo(source)


def save(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(array) if isinstance(array, np.ndarray) else array).save(path, **options)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def seascape(width=128, height=64, shift=0):
    """Sky over water, with a shore at the left and a boat."""
    mask = np.ones((height, width), np.uint8)
    mask[: height // 2] = 2
    mask[height // 4 : height // 2 + 2, : width // 3] = 0
    mask[5 * height // 8 : 7 * height // 8, width // 2 + shift : 3 * width // 4 + shift] = 0
    return mask


def noise_photo(shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=(*shape[:2], 3), dtype=np.uint8)


def marine_dataset(folder, count=2):
    for index in range(count):
        save(folder / f"masks/{index}.png", seascape(shift=index % 20))
        save(folder / f"images/{index}.png", noise_photo((64, 128), index))
    write(folder / "classes.csv", MARINE_CLASSES)
    return folder


def buoy_dataset(folder, indices, masks="masks"):
    """Each source has a buoy of its own that floats freely, so the bank has objects."""
    for index in indices:
        mask = np.ones((128, 256), np.uint8)
        mask[:48] = 2
        mask[84:96, 20 + 9 * index : 40 + 9 * index] = 0
        colours = np.uint8([(200, 40, 30), (30, 70 + 7 * index, 110), (170, 200, 230)])
        save(folder / f"{masks}/{index}.png", mask)
        save(folder / f"images/{index}.jpg", colours[mask] + noise_photo(mask.shape, index) // 16, quality=95)
    write(folder / "classes.csv", MARINE_CLASSES)
    return folder


def repaint(path, rows, columns, class_id):
    """Corrects a mask."""
    mask = read(path).copy()
    mask[rows, columns] = class_id
    save(path, mask)


def psnr(found, wanted, peak=255):
    error = np.mean((np.asarray(found, float) - np.asarray(wanted, float)) ** 2)
    return 10 * np.log10(peak**2 / max(error, 1e-20))


def output_shape(graph, name, input_shapes):
    extents = {}
    for key, spec in graph.inputs.items():
        for dim, extent in zip(spec.dims, input_shapes[key], strict=True):
            symbol, _, divisor = str(dim).partition("/")
            extents[symbol] = extent * int(divisor or 1)
    return graph.outputs[name].shape(extents)


def own_segmenter(path, classes="snow, sand, mud", width=256, height=256):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        brightness (float[1, 3, {height}, {width}] image) => (float[1, 3, {height // 4}, {width // 4}] scores)
        <float[3, 3, 1, 1] weight = {{9, 9, 9, 0, 0, 0, 0, 0, 0}}, float[3] bias = {{-6, -1, 0}}> {{
            pooled = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (image)
            logits = Conv(pooled, weight, bias)
            scores = Softmax <axis = 1> (logits)
        }}""")
    onnx.helper.set_model_props(model, {"classes": classes})
    onnx.save(model, path)
    return path


def contents(folder):
    """What two runs of one command must agree in: every picture, and each record but for its time."""
    pictures = {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/**/*") if path.is_file()}
    return pictures, sorted((record | {"seconds": 0} for record in records(folder)), key=lambda record: record["name"])

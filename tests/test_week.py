"""A team's week with one output folder: real pairs, the starter, the real check, and the command line."""

import shutil
import subprocess
import sys
import time

import numpy as np
from PIL import Image

from support.tools import REPOSITORY, named, read, records, repaint, save, whitecap, write

MASTR_CLASSES = "id,name\n0,obstacle\n1,water\n2,sky\n4,ignore\n"
CORRECTED = slice(2, 8), slice(2, 8)  # 36 pixels


def test_a_week(starter_bundle, real_pairs, data, tmp_path):
    bundle = shutil.copytree(starter_bundle, tmp_path / "bundle")
    pairs = shutil.copytree(real_pairs, tmp_path / "pairs")
    write(pairs / "classes.csv", MASTR_CLASSES)
    out, ashore = tmp_path / "out", tmp_path / "ashore"
    command = ["run", bundle, pairs, "-o", out, "--plan", "small-4"]
    made = {}  # each sample's record and image, from the night that it was made
    vetoed = set()

    def night(*options):
        printed = whitecap(*command, *options)
        on_disk = {path.read_bytes() for path in tmp_path.glob("[oa]*/**/*.png")}
        assert len({record["name"] for record in records(out)}) == len(records(out))
        for record in records(out):
            if record["name"] not in made:
                made[record["name"]] = record, record["image"] and (out / record["image"]).read_bytes()
            assert record["seconds"] == made[record["name"]][0]["seconds"], "made twice"
        assert {image for _, image in made.values() if image} <= on_disk, "a file is lost"
        assert not vetoed & {path.read_bytes() for path in out.glob("images/*")}, "a vetoed picture is back"
        assert all(path.stem in named(out) for path in (*out.glob("images/*"), *out.glob("masks/*")))
        return printed

    # Monday: a first run. Two samples are vetoed in the morning.
    night("--total", 6)
    names = list(named(out))
    vetoed |= {made[name][1] for name in names[:2]}
    whitecap("veto", out, *names[:2])

    # Tuesday: they are replaced. The images go ashore, and someone leaves notes and touches up a sample's mask.
    assert "4 from before" in night("--total", 6)
    shutil.move(out / "images", ashore)
    notes = write(out / "notes.txt", "mine")
    touched = out / named(out)[names[2]]["mask"]
    repaint(touched, *CORRECTED, 4)
    touched_bytes = touched.read_bytes()

    # Wednesday: one mask is corrected, every other is only saved again, and their folder is renamed.
    source = next(one["source"] for one in named(out).values() if one["source"] != named(out)[names[2]]["source"])
    stale = {name for name, record in named(out).items() if record["source"] == source}
    repaint(pairs / source, *CORRECTED, 4)
    for path in pairs.glob("masks/*"):
        save(path, read(path), compress_level=0)
    (pairs / "masks").rename(pairs / "labels")
    assert f"Withdrew {len(stale)} sample" in night("--total", 10)
    assert stale <= named(out, "withdrawn").keys()

    # Thursday: new pairs and frames, and another weather.
    for mask in sorted((data / "mastr1325-layout").glob("*masks*/*.png"))[10:]:
        shutil.copyfile(mask, pairs / "labels" / mask.name)
        photo = next((data / "mastr1325-layout").glob(f"*images*/{mask.stem[:-1]}.jpg"))
        shutil.copyfile(photo, pairs / "images" / photo.name)
    for photo in sorted((data / "lars/val/images").iterdir())[6:10]:
        save(tmp_path / "frames" / photo.name, Image.open(photo).resize((512, 288)))
    command += ["--frames", tmp_path / "frames", "--weather", "fog=0.5,dusk=0.5"]
    earlier = set(made)
    night("--total", 16)

    # Friday: the power fails while samples are written.
    with subprocess.Popen([sys.executable, REPOSITORY / "cli.py", *map(str, command), "--total", "99"]) as child:
        while (out / "samples.jsonl").read_bytes().count(b"\n") < len(made) + 2 and child.poll() is None:
            time.sleep(0.01)
        child.kill()
    with (out / "samples.jsonl").open("ab") as log:
        log.write(b'{"name": "torn\0\0')
    assert child.returncode < 0

    # Saturday it goes on, and on Sunday there is nothing to do.
    night("--total", 22)
    assert "0 kept, 0 rejected, 0 skipped, 0 failed, 22 from before" in night("--total", 22)

    kept = named(out)
    assert len(kept) == 22
    assert {record["weather"] for name, record in kept.items() if name not in earlier} == {"fog", "dusk"}
    assert any(record.get("frame") for record in kept.values())
    assert len({record["check"] for record in records(out)}) == len([*bundle.glob("heads/*.npz")]) == 1
    remade = [read(out / record["mask"]) for record in kept.values() if record["source"] == source]
    assert remade
    assert all(np.all(mask[CORRECTED] == 4) for mask in remade)
    assert not {path.name for path in ashore.iterdir()} & {path.name for path in out.glob("images/*")}
    assert (notes.read_text(), touched.read_bytes()) == ("mine", touched_bytes)

"""`merge`: the output folders of several shards, as the one that an unsharded run would have made."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from whitecap.datasets.class_files import read_classes
from whitecap.datasets.output import PICTURES, RUN_FILE, OutputFolder, read_run
from whitecap.errors import WhitecapError
from whitecap.files import write_whole
from whitecap.progress import Progress, track


def merge_shards(shards: Sequence[Path], out: Path, progress: Progress) -> Counter[str]:
    """The shards are only read. Returns how many samples of each status `out` then holds."""
    if missing := [shard for shard in shards if not (shard / RUN_FILE).is_file()]:
        raise WhitecapError(f"{missing[0]} is not the output of a run: it has no {RUN_FILE}.")
    run = read_run(shards[0])
    identity = {key: run.pop(key) for key in ("bundle", "settings")}
    folders = [OutputFolder(shard, identity) for shard in shards]  # each must hold the same run
    merged, seconds = OutputFolder(out, identity), Counter[str]()
    with merged.writing(run, read_classes(shards[0] / "classes.csv")):
        have = {record["name"] for record in merged.finished()}
        for folder in track(folders, "Merging", progress):
            before = len(have)
            for record in (record for record in folder.finished() if record["name"] not in have):
                files = [record[kind] for kind in PICTURES if record.get(kind)]
                merged.store(record, {file: (folder.path / file).read_bytes() for file in files})
                have.add(record["name"])
            seconds.update(read_run(folder.path)["seconds"] if len(have) > before else {})
        for table in (path for path in shards[0].iterdir() if path.suffix in (".txt", ".csv")):
            write_whole(out / table.name, table.read_bytes())
        merged.add_seconds(seconds)
        return Counter(record["status"] for record in merged.finished())

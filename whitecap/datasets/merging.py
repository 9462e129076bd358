"""`merge`: the output folders of several shards, as the one that an unsharded run would have made."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from whitecap.datasets.output import PICTURES, OutputFolder
from whitecap.datasets.records import Record, read_records, read_run
from whitecap.errors import WhitecapError
from whitecap.files import is_inside
from whitecap.progress import Progress, log, track

TABLE_TYPES = (".txt", ".csv", "color.json")
MOST_SHARDS_NAMED = 10


def merge_shards(shards: Sequence[Path], out: Path, progress: Progress) -> Counter[str]:
    """The shards are only read. Returns how many samples of each status `out` then holds."""
    runs = [read_run(shard) for shard in shards]
    identity = {key: runs[0][key] for key in ("bundle", "settings")}
    folders = [OutputFolder(shard, identity) for shard in shards]  # each must hold the same run
    merged = OutputFolder(out, identity)
    _require_same_sources([merged, *folders])
    seconds: Counter[str] = Counter()
    with merged.writing(runs[0], {name: share for run in runs for name, share in run.get("shards", {}).items()}):
        have = {record["name"] for record in merged.finished()}
        for folder, run in zip(track(folders, "Merging", progress), runs, strict=True):
            copied = _copy_samples(folder, merged, have)
            seconds.update(run["seconds"] if copied else {})
            _copy_class_tables(folder.path, merged)
        merged.add_seconds(seconds)
        merged.compact_records(keep_unfinished=True)
        _warn_of_gaps(folders, runs, read_run(out)["shards"])
        return Counter(record["status"] for record in merged.finished())


def _copy_samples(shard: OutputFolder, merged: OutputFolder, have: set[str]) -> int:
    before = len(have)
    for record in shard.finished():
        if record["name"] not in have:
            names = [record[kind] for kind in PICTURES if record.get(kind)]
            if not all(map(is_inside, names)):
                raise WhitecapError(f"The record of {record['name']} names a file outside {shard.path}.")
            present = [name for name in names if (shard.path / name).exists()]  # conditions may have been deleted
            merged.store(record, {name: (shard.path / name).read_bytes() for name in present})
            have.add(record["name"])
    return len(have) - before


def _copy_class_tables(shard: Path, merged: OutputFolder) -> None:
    for path in (*shard.glob("*"), *shard.glob("*/_classes.csv")):
        if path.name.endswith(TABLE_TYPES) and path.is_file():
            merged.write_if_missing(path.relative_to(shard).as_posix(), path.read_bytes())


def _require_same_sources(folders: Sequence[OutputFolder]) -> None:
    seen: dict[str, tuple[str, Path]] = {}
    for folder in folders:
        for record in (record for record in read_records(folder.path) if record["status"] != "failed"):
            digest, first = seen.setdefault(record["source"], (record["source_digest"], folder.path))
            if digest != record["source_digest"]:
                raise WhitecapError(
                    f"{first} and {folder.path} were made from different versions of {record['source']} or its "
                    "photo. Make the outdated one again in a new folder."
                )


def _warn_of_gaps(folders: Sequence[OutputFolder], runs: Sequence[Record], shards: Record) -> None:
    way_out = "The same `run` command without --shard makes what is missing."
    for folder, run in zip(folders, runs, strict=True):
        if "shards" not in run:
            log.warning("%s does not record which shard it is, so a missing shard cannot be told.", folder.path)
            continue
        finished = len({record["name"] for record in folder.finished()})
        wanted = max((share["samples"] for share in run["shards"].values()), default=0)
        if finished < wanted:
            log.warning("%s holds only %d of its %d samples. %s", folder.path, finished, wanted, way_out)
    counts = {int(name.partition("/")[2]) for name in shards}
    missing = [[f"{i}/{count}" for i in range(1, count + 1) if f"{i}/{count}" not in shards] for count in counts]
    if missing and all(missing):
        names = min(missing, key=len)
        more = f" and {len(names) - MOST_SHARDS_NAMED} more" if len(names) > MOST_SHARDS_NAMED else ""
        log.warning("These shards are missing: %s%s. %s", ", ".join(names[:MOST_SHARDS_NAMED]), more, way_out)
    if len({share["dataset"] for share in shards.values()}) > 1:
        log.warning("The shards were made from different lists of sources, so some may be in none. %s", way_out)

"""`merge`: the output folders of several shards, as the one that an unsharded run would have made."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from whitecap.datasets.output import VIEWS, Change, OutputFolder
from whitecap.datasets.records import WITHDRAWN, Record, read_run
from whitecap.datasets.run_file import CHECK_FILE, made_with_in, stored_run
from whitecap.datasets.set_aside import files_of, reasons_of, with_reasons
from whitecap.datasets.source_index import SourceIndex
from whitecap.errors import WhitecapError
from whitecap.files import is_inside
from whitecap.progress import Progress, log, track

TABLE_TYPES = (".txt", ".csv", "color.json")
Reasons = dict[str, set[str]]  # for which samples are set aside, by their names
MOST_SHARDS_NAMED = 10


def merge_shards(shards: Sequence[Path], out: Path, progress: Progress) -> Counter[str]:
    """The shards are only read. Returns how many samples of each status `out` then holds."""
    runs = [read_run(shard) for shard in shards]
    identity = {key: runs[0][key] for key in ("bundle", "settings")}
    folders = [OutputFolder(shard, identity) for shard in shards]  # each must hold the same run
    merged = OutputFolder(out, identity)
    index = SourceIndex(out)
    for shard in shards:
        index.add_all_of(SourceIndex(shard))
    reasons = _reasons_in([merged, *folders])
    _require_same_sources([merged, *folders], index, reasons)

    def review(record: Record) -> Record:
        return with_reasons(record, reasons.get(record["name"], set()))

    seconds: Counter[str] = Counter()
    with merged.writing(_facts(runs, stored_run(out)), review):
        index.store()
        have = {record["name"] for record in merged.finished()}
        for folder, run in zip(track(folders, "Merging", progress), runs, strict=True):
            copied = _copy_samples(folder, merged, have, review)
            seconds.update(run["seconds"] if copied else {})
            _copy_tables_and_checks(folder, merged)
        merged.add_seconds(seconds)
        _warn_of_gaps(folders, runs, read_run(out)["shards"])
        if len({run["check"]["name"] for run in runs if "check" in run}) > 1:
            log.warning("The shards have different checks. Each record names its own, and %s keeps one of them.", out)
        return Counter(record["status"] for record in merged.finished())


def _facts(runs: Sequence[Record], earlier: Record) -> Record:
    """An earlier merge keeps its check."""
    shards = {name: share for run in runs for name, share in run.get("shards", {}).items()}
    made_with = {name: part for run in runs for name, part in made_with_in(run).items()}
    checks = [{"check": run["check"]} for run in (earlier, *runs) if "check" in run]
    return runs[0] | {"shards": shards, "made_with": made_with} | next(iter(checks), {})


def _reasons_in(folders: Sequence[OutputFolder]) -> Reasons:
    """A sample that any of the folders has set aside stays out."""
    reasons: Reasons = defaultdict(set)
    for record in (record for folder in folders for record in folder.finished() if "aside" in record):
        reasons[record["name"]] |= reasons_of(record)
    return reasons


def _copy_samples(shard: OutputFolder, merged: OutputFolder, have: set[str], review: Change) -> int:
    before = len(have)
    for record in shard.finished():
        if record["name"] not in have:
            targets = files_of(review(record))
            copies = [(record[kind], record[kind]) for kind in VIEWS if kind in record]
            copies += [(name, targets[kind]) for kind, name in reversed(files_of(record).items())]  # the image last
            if not all(is_inside(name) for name, _ in copies):
                raise WhitecapError(f"The record of {record['name']} names a file outside {shard.path}.")
            present = {target: shard.path / name for name, target in copies if (shard.path / name).exists()}
            merged.store(review(record), {target: path.read_bytes() for target, path in present.items()})
            have.add(record["name"])
    return len(have) - before


def _copy_tables_and_checks(shard: OutputFolder, merged: OutputFolder) -> None:
    lists = {name for record in shard.finished() for name in record.get("listed", ())}  # they are written anew
    tables = [path for path in shard.path.glob("*") if path.name.endswith(TABLE_TYPES) and path.name not in lists]
    for path in (*tables, *shard.path.glob("*/_classes.csv"), *shard.path.glob(CHECK_FILE.format("*"))):
        if path.is_file():
            merged.write_if_missing(path.relative_to(shard.path).as_posix(), path.read_bytes())


def _require_same_sources(folders: Sequence[OutputFolder], index: SourceIndex, reasons: Reasons) -> None:
    seen: dict[str, tuple[str, Path]] = {}
    for folder in folders:
        for record in (one for one in folder.finished() if WITHDRAWN not in reasons.get(one["name"], ())):
            digest, first = seen.setdefault(record["source"], (record["source_digest"], folder.path))
            if not index.are_alike(digest, record["source_digest"]):
                raise WhitecapError(
                    f"{first} and {folder.path} were made from different versions of {record['source']} or its "
                    "photo. Run the outdated one's command again, which withdraws its old samples."
                )


def _warn_of_gaps(folders: Sequence[OutputFolder], runs: Sequence[Record], shards: Record) -> None:
    way_out = "The same `run` command without --shard makes what is missing."
    for folder, run in zip(folders, runs, strict=True):
        if "shards" not in run:
            log.warning("%s does not record which shard it is, so a missing shard cannot be told.", folder.path)
            continue
        finished = len({record["name"] for record in folder.finished() if "aside" not in record})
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

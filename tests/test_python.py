"""The Python calls: what they take, what they refuse, and what they leave behind."""

import inspect
import threading

import numpy as np
import pytest

import whitecap as package
from support.tools import MARINE_CLASSES, contents, marine_dataset, read, records, seascape, write
from whitecap.cli import main

QUICK = {"size": (128, 64), "steps": 2, "filter": False}


@pytest.fixture
def data(tmp_path):
    return marine_dataset(tmp_path / "data", 6)


@pytest.mark.parametrize("name", main.commands)
def test_each_option_is_a_keyword(name):
    keywords = inspect.signature(getattr(package, name)).parameters
    options = {option.name for option in main.commands[name].params} - {"no_filter", "dry_run", "as_json"}
    assert options <= keywords.keys()
    assert all(one.kind is not one.VAR_KEYWORD for one in keywords.values())


def test_classes_a_recipe_as_a_dict_and_numpys_integers(marine_bundle, data, tmp_path):
    table = write(tmp_path / "t.csv", MARINE_CLASSES.replace("obstacle", "kayak"))
    recipe = {"Prompt": {"scenes": ["in a test"]}, "composite": {"real_obstacles": 0}}
    for dataset, classes in ((data, table), (package.Dataset.open(data), package.read_classes(table))):
        (sample,) = package.run(marine_bundle, dataset, classes=classes, recipe=recipe, limit=np.int64(1), **QUICK)
        assert sample.prompt.endswith("kayak, in a test.")


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"cuont": 2}, "Did you mean 'count'"),
        ({"count": "many"}, "'many' as 'count'"),
        ({"count": 2.5}, "'count'"),
        ({"seed": None}, "'seed'"),
        ({"size": (128, 64, 3)}, "'size'"),
        ({"size": (100, 64)}, "multiple of 64"),
        ({"layout": "nested"}, "'flat' or 'source'"),
        ({"engine": "gpu"}, "'tensorrt'"),
        ({"recipe": {"sampler": {"stpes": 1}}}, "Did you mean 'steps'"),
        ({"budget": [30]}, "'budget'"),
        ({"budget": float("nan")}, "not a length of time"),
        ({"shard": (1, 2)}, "'shard'"),
        ({"progress": True}, "'progress'"),
        ({"classes": 3}, "'classes'"),
    ],
)
def test_wrong_arguments_raise_our_error(marine_bundle, data, options, fault):
    with pytest.raises(package.WhitecapError, match=fault):
        package.run(marine_bundle, data, **QUICK | options)


@pytest.mark.parametrize(
    "call",
    [
        lambda: package.run("bundle"),
        lambda: package.merge("one-shard", "out"),
        lambda: package.export("marine", "out", sizes="512x384"),
        lambda: package.Source("a", [[0, 1]]),
        lambda: package.Dataset([seascape()], package.read_classes("lars")),
        lambda: package.Dataset([], "lars"),
    ],
)
def test_wrong_calls_raise_our_error(call):
    with pytest.raises(package.WhitecapError):
        call()


@pytest.mark.parametrize("in_a_with_block", [True, False])
def test_break_frees_the_folder_and_writes_the_report(marine_bundle, data, tmp_path, in_a_with_block):
    out, threads = tmp_path / "out", threading.active_count()
    if in_a_with_block:
        with package.run(marine_bundle, data, out, count=9, **QUICK) as samples:
            for done, _ in enumerate(samples):
                if done == 2:
                    break
    else:
        for done, _ in enumerate(package.run(marine_bundle, data, out, count=9, **QUICK)):
            if done == 2:
                break
    assert threading.active_count() <= threads
    assert (out / "report.html").exists()
    assert len(records(out)) == len([*out.glob("images/*")]) == 3
    assert len([*package.run(marine_bundle, data, out, **QUICK)]) == 3


def test_a_sample_is_on_the_disk_and_the_callers_to_change(marine_bundle, data, tmp_path):
    for sample in package.run(marine_bundle, data, tmp_path / "changed", count=2, **QUICK):
        assert np.array_equal(read(tmp_path / f"changed/masks/{sample.name}.png"), sample.mask)
        sample.mask[:], sample.image[:] = 9, 9
        sample.details.clear()
    [*package.run(marine_bundle, data, tmp_path / "in-turn", count=2, latency="1h", **QUICK)]
    assert contents(tmp_path / "changed") == contents(tmp_path / "in-turn")


def test_progress_is_called_on_the_callers_thread(marine_bundle, data):
    threads = set()
    [*package.run(marine_bundle, data, progress=lambda *_: threads.add(threading.current_thread()), **QUICK)]
    assert threads == {threading.current_thread()}

"""report.html, in a real browser."""

import io
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy import ndimage

import whitecap as package
from support.reports import with_made_up_records
from support.tools import (
    MARINE_CLASSES,
    QUICK,
    REPOSITORY,
    buoy_dataset,
    named,
    noise_photo,
    read,
    save,
    seascape,
    whitecap,
    write,
)
from tests.made_up import COLOURS, ENCODINGS
from whitecap.report.page import Diversity

MARKUP = "<img src=x onerror=\"document.title='ran'\">"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def out(marine_bundle, tmp_path):
    save(tmp_path / f"data/masks/{MARKUP}.png", seascape())
    save(tmp_path / f"data/images/{MARKUP}.png", noise_photo((64, 128)))
    write(tmp_path / "data/classes.csv", "id,name,role,ade20k\n0,=<b>boat</b>,object,boat\n1,water\n2,sky")
    recipe = write(tmp_path / "r.toml", 'prompt.scenes = ["</script><h1>x"]')
    whitecap(
        "run",
        marine_bundle,
        tmp_path / "data",
        "-o",
        tmp_path / "out",
        *QUICK,
        "--steps",
        8,
        "--count",
        2,
        "--recipe",
        recipe,
    )
    return tmp_path / "out"


def opened(browser, folder, width=1280):
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: pytest.fail(str(error)))
    page.goto((folder / "report.html").as_uri())
    assert [url for url in requests if not url.startswith(("data:", "file:"))] == []
    return page


def screenshot(page, selector):
    page.wait_for_function("() => [...document.images].every(one => one.complete)")
    return np.asarray(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB"), float)


def in_a_shell(command):
    path = f'whitecap() {{ "{sys.executable}" "{REPOSITORY}/cli.py" "$@"; }}'
    subprocess.run(["bash", "-ec", f"{path}\n{command}"], check=True, capture_output=True)


def test_the_page_shows_a_run_and_users_text_stays_text(browser, out):
    page = opened(browser, out)
    assert page.inner_text("#totals").startswith("2 kept, 0 rejected")
    assert "unchecked" in page.inner_text(".warning")
    assert page.eval_on_selector_all("#samples img", "all => all.map(one => one.naturalWidth)") == [128] * 4
    assert page.locator("#samples").bounding_box()["y"] < 400 < page.locator("#figures").bounding_box()["y"]
    assert page.locator("#trace-s polyline").get_attribute("points").count(",") == 8
    assert "denoiser" in page.inner_text("#time")
    assert "=<b>boat</b>" in page.inner_text("#balance")
    assert MARKUP in page.inner_text("#samples")
    page.keyboard.press("Enter")
    assert MARKUP in page.inner_text("#facts")
    assert "</script><h1>x" in page.inner_text("#facts")
    assert (page.title(), page.locator("h1").count()) == ("Whitecap report", 1)
    assert "0,'=<b>boat</b>" in (out / "classes.csv").read_text()


@pytest.mark.parametrize("encoding", ["flat", "grey", "16-bit", "RGB", "palette of other colours", "tiff"])
def test_the_label_lies_over_the_picture_at_full_size(browser, marine_bundle, tmp_path, encoding):
    suffix = "tif" if encoding == "tiff" else "png"
    mask = seascape(1500, 600)
    save(tmp_path / f"data/masks/a #%3F?.{suffix}", ENCODINGS.get(encoding, np.asarray)(mask))
    save(tmp_path / f"data/images/a #%3F?.{suffix}", COLOURS[mask] // 2)
    write(tmp_path / "data/classes.csv", "name,colour\nobstacle,#ff0000\nwater,#0000ff\nsky,#00ffff")
    options = {"size": "128x64", "steps": 1, "filter": False, "layout": "flat" if encoding == "flat" else "source"}
    options["recipe"] = {"composite": {"placed_objects": 0}}
    if encoding == "RGB":
        write(tmp_path / "data/classes.csv", "name,colour\nobstacle,#ff0000\nwater,#0000ff\nsky,#00ffff\nvoid,#000000")
    (sample,) = package.run(marine_bundle, tmp_path / "data", tmp_path / "out", **options)
    page = opened(browser, tmp_path / "out", width=1600)
    page.click("#samples .picture")
    page.keyboard.press("z")
    labelled = screenshot(page, "#stage .image")[:600, :1500]
    page.keyboard.press("l")
    bare = screenshot(page, "#stage .image")[:600, :1500]
    assert np.median(np.abs(bare - sample.image)) <= 3
    overlay = (labelled - 0.7 * bare) / 0.3
    for class_id, colour in enumerate(COLOURS):
        assert np.mean(np.abs(overlay[sample.mask == class_id] - colour).max(axis=1) < 8) > 0.97


def test_samples_are_marked_from_the_keyboard_and_the_pages_command_vetoes_them(browser, marine_bundle, tmp_path):
    names = ["-rf", "it's", "$(touch ran)", "a b;c", "海"]
    for index, name in enumerate(names):
        save(tmp_path / f"data/masks/{name}.png", seascape(shift=index))
    write(tmp_path / "data/classes.csv", MARINE_CLASSES)
    out = tmp_path / 'Ann\'s "out" $HOME `id` 100% #1 海'
    run = "run", marine_bundle, tmp_path / "data", "-o", out, *QUICK, "--weather", "fog=0.6,night=0.4"
    whitecap(*run)
    page = opened(browser, out)
    page.select_option("[name=weather]", "night")
    assert page.inner_text("#position") == "1 to 2 of 2"
    page.press("[name=source]", "Enter")
    for key in ("x", "ArrowRight", "Enter", "X", "Escape"):
        page.keyboard.press(key)
    page.fill("[name=source]", "x")  # typing marks nothing
    page.reload()
    assert (page.inner_text("#marked-count"), page.locator("#samples .marked").count()) == ("2 marked", 2)
    in_a_shell(page.input_value("#command"))
    assert [record["weather"] for record in named(out, "vetoed").values()] == ["night"] * 2

    page.reload()
    assert page.is_hidden("#marks")
    page.select_option("[name=status]", "vetoed")
    page.wait_for_function("() => [...document.querySelectorAll('#samples .image')].every(one => one.naturalWidth)")
    page.click("#samples button")
    in_a_shell(page.input_value("#command"))
    assert (len(named(out)), len(named(out, "vetoed"))) == (4, 1)


def test_twenty_thousand_samples_are_paged_and_filtered_at_a_phones_width(browser, out):
    with_made_up_records(out, 20_000)
    page = opened(browser, out, width=360)
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    assert page.inner_text("#position") == "1 to 24 of 19800"
    page.fill("[name=most]", "0.0105")
    page.select_option("[name=order]", "lowest score")
    assert page.inner_text("#position") == "1 to 24 of 200"
    assert "agreement 0.001" in page.inner_text("#samples figure")
    page.fill("[name=most]", "")
    page.select_option("[name=status]", "rejected")
    page.fill("[name=search]", "lost BUOY")
    page.fill("[name=source]", "Masks/<IMG")
    page.click("#next")
    assert page.inner_text("#position") == "25 to 48 of 200"
    page.fill("[name=source]", "labels/")
    assert page.locator("#samples figure").count() == 0

    page.reload()
    page.click("#samples button")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.click("#samples .picture")
    assert page.evaluate("document.querySelector('#viewer').scrollWidth") == 360
    page.click("#mark")
    page.click("#close")
    assert page.is_hidden("#marks")


def test_the_page_shows_the_obstacles_sizes_and_survives_images_that_went_ashore(browser, marine_bundle, tmp_path):
    out = tmp_path / "out"
    whitecap("run", marine_bundle, buoy_dataset(tmp_path / "data", range(3)), "-o", out, *QUICK)
    widths = [
        box[1].stop - box[1].start
        for path in out.glob("masks/*")
        for box in ndimage.find_objects(ndimage.label(read(path) == 0, np.ones((3, 3)))[0])
    ]
    shutil.rmtree(out / "images")
    page = opened(browser, out)
    rows = [line.split("\t")[1:3] for line in page.inner_text("#obstacles").splitlines()[1:]]
    assert [int(before) for before, _ in rows] == [0, 0, 3]
    assert [int(after) for _, after in rows] == np.histogram(widths, [0, 4, 16, 999])[0].tolist()
    page.wait_for_function("() => document.querySelectorAll('#samples img[src^=data]').length == 3")


def test_diversity_is_the_rms_difference_between_samples():
    diversity = Diversity()
    for source, level in [("a", 10), ("a", 40), ("b", 10), ("b", 10)]:
        diversity.add({"source": source, "status": "kept", "colours": bytes([level] * 36).hex()})
    assert list(diversity.result().values()) == pytest.approx([15, (3 * 30**2 / 6) ** 0.5])

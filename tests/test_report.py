"""report.html, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from support.tools import QUICK, noise_photo, records, save, seascape, whitecap, write
from whitecap.report.page import Diversity, write_report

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


def opened(browser, folder):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: pytest.fail(str(error)))
    page.goto((folder / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    return page


def test_the_page_shows_a_run_and_users_text_stays_text(browser, out):
    page = opened(browser, out)
    assert page.inner_text("#totals").startswith("2 kept, 0 rejected")
    assert "unchecked" in page.inner_text(".warning")
    assert page.eval_on_selector_all("#kept img", "all => all.map(one => one.naturalWidth)") == [768, 768]
    assert page.locator("#trace-s polyline").get_attribute("points").count(",") == 8
    assert "denoiser" in page.inner_text("#time")
    assert "=<b>boat</b>" in page.inner_text("#balance")
    for place in ("#kept", "#samples"):
        assert MARKUP in page.inner_text(place)
        assert "</script><h1>x" in page.inner_text(place)
    assert (page.title(), page.locator("h1").count()) == ("Whitecap report", 1)
    assert "0,'=<b>boat</b>" in (out / "classes.csv").read_text()


def test_ten_thousand_samples_are_paged_and_searched(browser, out):
    first = records(out)[0]
    rejected = {"status": "rejected", "reason": "lost object: buoy", "image": None}
    lines = [first | {"name": f"n{index}"} | (rejected if index % 100 == 0 else {}) for index in range(10_000)]
    write(out / "samples.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    write_report(out)
    page = opened(browser, out)
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    assert page.inner_text("#position") == "1 to 50 of 10000"
    page.fill("#search", "rejected BUOY")
    page.click("#next")
    assert page.inner_text("#position") == "51 to 100 of 100"
    assert page.inner_text("#samples tbody tr a") == "n5000"


def test_diversity_is_the_rms_difference_between_samples():
    diversity = Diversity()
    for source, level in [("a", 10), ("a", 40), ("b", 10), ("b", 10)]:
        diversity.add({"source": source, "colours": bytes([level] * 36).hex()})
    assert list(diversity.result().values()) == pytest.approx([15, (3 * 30**2 / 6) ** 0.5])

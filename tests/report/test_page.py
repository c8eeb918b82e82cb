"""The page in a real browser, with no network."""

import shutil

import pytest

from tests.support import models
from tests.support.command import synergy
from tests.support.stored import make_table, store_result

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
NAMES = ["<script>boom()</script>", "</svg><img src=x>", "a_name_so_long_that_no_phone_has_the_room_for_it"]


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
def test_the_selectors_work_and_names_are_escaped(tmp_path, monkeypatch):
    from playwright.sync_api import sync_playwright

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rows = make_table(4).rename(dict(zip(["x1", "x2", "x3"], NAMES, strict=True)))
    rows.with_columns(key="<b>" + rows["key"]).write_csv("rows.csv")
    model = models.build_network(models.draw_layers([3, 8, 3]), link="Softmax", names=NAMES)
    result = store_result("r.csv", model, order=3, method=["faith-shap", "shapley"], target="all")
    assert synergy("report", "r.csv", out="r.html", title="</title><script>boom()</script>").code == 0

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 390, "height": 800}, offline=True)
        console_errors, requests = [], []
        page.on("console", lambda message: console_errors.append(message.text))
        page.on("pageerror", lambda error: console_errors.append(error))
        page.on("request", lambda request: requests.append(request.url))

        def get_text(selector):
            page.wait_for_selector("main[aria-busy=false]")
            return page.text_content(selector)

        page.goto((tmp_path / "r.html").as_uri())
        assert all(name in get_text("#overall [data-name=strongest] svg") for name in NAMES[:2])
        assert get_text("h1") == "</title><script>boom()</script>"
        assert (page.locator("figure svg").count(), page.locator("img, main b, svg script").count()) == (15, 0)
        overflows = "[document.documentElement, ...document.querySelectorAll('.chart')]"
        assert not any(page.evaluate(f"{overflows}.map(box => box.scrollWidth > box.clientWidth)"))

        for explanation in (result[0], result[7], result[-1]):
            page.select_option("#method", f"{explanation.method}, order {explanation.order}")
            page.select_option("#target", explanation.target)
            page.select_option("#row", f"row {explanation.row} ({explanation.id})")
            waterfall = get_text("#of-row [data-name=waterfall] svg").replace("−", "-")
            assert f"{explanation[NAMES[0]]:+.3g}" in waterfall
            assert f"{explanation.prediction:.3g}" in waterfall
            assert page.locator("#pair-section").is_visible() == (explanation.order > 1)
        browser.close()
    assert console_errors == []
    assert len(requests) == 1

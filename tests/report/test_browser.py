"""The pages in headless Chromium, opened from disk and served over HTTP."""

import functools
import http.server
import os
import shlex
import shutil
import threading
import time
from pathlib import Path

import pytest
from fsbench_tasks.mnist import MNIST
from harness import require_data_files
from report.synthetic import MARKUP_TEXT

from fsbench.report.metric_formats import sanitize_text

webdriver = pytest.importorskip("selenium.webdriver")

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PUBLISHED = Path(__file__).parents[2] / "leaderboard"
DRIVER = shutil.which("chromedriver")
FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="chromium or chromedriver is not on PATH")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    flags = [*FLAGS.split(), "disable-sync", f"user-data-dir={tmp_path_factory.mktemp('profile')}"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with pytest.MonkeyPatch.context() as patch:
        # Selenium calls its driver by this name, which must be exempt from the tests' connection-refusing proxy.
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
            yield driver


@pytest.fixture
def open_page(browser, site):
    def load_page(page, width=1280, scheme="light"):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        browser.get(page if str(page).startswith(("http:", "file:")) else (site / page).as_uri())

    yield load_page
    assert browser.get_log("browser") == []


def click_element(browser, label):
    browser.find_element("xpath", f"//*[self::button or self::a or self::summary][.='{label}']").click()


def get_visible_texts(browser, selector):
    """Return the text of each visible element that matches `selector`."""
    script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
    return browser.execute_script(f"{script}.map(e => e.innerText)", selector)


def test_overview_links_to_task_page(browser, open_page):
    open_page("index.html")
    assert get_visible_texts(browser, ".leads") == ["91.00 ± 4.97\nrank 1, n=3"]
    click_element(browser, "split_mnist")
    assert get_visible_texts(browser, ".open") == ["ntk", "none", "ewc", "vcl", "mine"]
    assert get_visible_texts(browser, ".verdict")[0].startswith("ntk leads none by 10.00 points")
    assert get_visible_texts(browser, "#reported tbody tr")[-1] == "ntk\t99.3 ± 0.0\t91.00 ± 4.97"


def test_sorting_is_numeric_and_keeps_unranked_rows_last(browser, open_page):
    open_page("tasks/split_mnist.html")
    for heading, expected_order in [
        ("Time vs none", "none ewc vcl ntk mine"),
        ("Time vs none", "ntk vcl ewc none mine"),
        ("Accuracy %", "ntk none ewc vcl mine"),
        ("Accuracy %", "ewc none ntk vcl mine"),
        ("Method", "ewc none ntk vcl mine"),
    ]:
        click_element(browser, heading)
        assert get_visible_texts(browser, ".open") == expected_order.split()
        assert get_visible_texts(browser, "[aria-sort]") == [heading]


def test_expanded_row_shows_its_command_after_sorting(browser, open_page):
    open_page("tasks/split_mnist.html")
    assert get_visible_texts(browser, "pre") == []
    click_element(browser, "ntk")
    click_element(browser, "Method")
    settings = "--set method.learning_rate=0.001 --set method.strength=3.0"
    assert get_visible_texts(browser, "pre") == [
        f"fsbench run --method ntk --task split_mnist --seeds 3 {settings}"
    ]
    click_element(browser, "ntk")
    browser.find_element("xpath", "//button[.='vcl']").send_keys(webdriver.Keys.ENTER)
    (panel,) = get_visible_texts(browser, ".panel")
    assert "Seed 1 diverged: the loss is not finite" in panel and "jax=0.10.2" in panel


def test_a_collection_lists_its_problems(browser, open_page, site):
    open_page(*site.glob("tasks/scop_astral*"))
    click_element(browser, "Mean auROC50 on each of 2 problems")
    assert get_visible_texts(browser, "#problems tbody tr") == ["a.1\t0.250", "b.2\t0.750"]


def test_names_are_escaped_in_html(browser, open_page, site):
    for page in ("index.html", *site.glob("tasks/*img*")):
        open_page(page)
        assert sanitize_text(MARKUP_TEXT) in get_visible_texts(browser, "tbody th")
        assert browser.find_elements("css selector", "[onerror]") == []


@pytest.mark.parametrize(
    ("width", "scheme", "background"), [(360, "dark", "15, 20, 27"), (1280, "light", "247, 248, 250")]
)
def test_pages_fit_the_viewport_and_load_their_figures(browser, open_page, site, width, scheme, background):
    pages = "index.html", "findings.html", "tasks/split_mnist.html", "methods/ntk.html"
    for page in (*pages, *site.glob("*/*img*.html")):
        open_page(page, width, scheme)
        state = browser.execute_script("""
            document.querySelectorAll(".open").forEach(button => button.click());
            const boxes = [...document.querySelectorAll(".panel")].map(e => e.getBoundingClientRect().right);
            return [
                Math.max(document.documentElement.scrollWidth, ...boxes) <= innerWidth,
                [...document.images].every(image => image.naturalWidth > 0),
                getComputedStyle(document.body).backgroundColor,
            ]""")
        assert state == [True, True, f"rgb({background})"], page


def test_rows_are_expanded_without_javascript(browser, open_page):
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    open_page("tasks/split_mnist.html")
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
    assert len(get_visible_texts(browser, "pre")) == 5


@pytest.mark.parametrize("width", [360, 1280])
def test_published_method_names_do_not_wrap(browser, open_page, width):
    open_page(PUBLISHED / "tasks" / "permuted_mnist.html", width)
    assert len({button.size["height"] for button in browser.find_elements("css selector", ".open")}) == 1


@pytest.fixture(scope="module")
def published_url():
    """Serves the published site below a path, as GitHub Pages does."""

    class QuietHandler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    handler = functools.partial(QuietHandler, directory=PUBLISHED.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/leaderboard/"
        server.shutdown()


def test_every_link_of_the_served_site_stays_on_it_and_answers(browser, open_page, published_url):
    open_page(f"{published_url}index.html")
    script = """
        const statuses = {[location.href]: 0}, pending = [location.href];
        for (const url of pending) {
            const response = url.startsWith(arguments[0]) && await fetch(url);
            statuses[url] = response.status;
            if (!response.ok || !url.endsWith(".html")) continue;
            const page = new DOMParser().parseFromString(await response.text(), "text/html");
            for (const element of page.querySelectorAll("a[href], [src], link[rel=stylesheet]")) {
                const target = new URL(element.getAttribute("href") ?? element.getAttribute("src"), url);
                target.hash = "";
                if (!(target.href in statuses)) statuses[target.href] = 0, pending.push(target.href);
            }
        }
        return statuses;"""
    statuses = browser.execute_script(f"return (async () => {{{script}}})()", published_url)
    assert set(statuses.values()) == {200} and f"{published_url}methods/ntk.html" in statuses


@pytest.mark.parametrize("is_served", [False, True])
def test_a_download_saves_the_pages_own_table(browser, open_page, published_url, tmp_path, is_served):
    open_page(f"{published_url if is_served else PUBLISHED.as_uri() + '/'}tasks/mnist_100.html")
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    for label, name in (("Markdown", "mnist_100.md"), ("CSV", "mnist_100.csv")):
        click_element(browser, label)
        deadline = time.monotonic() + 30
        while not (tmp_path / name).exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        assert (tmp_path / name).read_bytes() == (PUBLISHED / "tables" / name).read_bytes()


def test_a_rows_link_opens_it_and_its_command_reproduces_its_score(
    browser, open_page, published_url, fsbench
):
    require_data_files(MNIST)
    open_page(f"{published_url}tasks/mnist_100.html#row-kernel_ntk-architecture-mlp")
    (command,), (scores,) = get_visible_texts(browser, "pre"), get_visible_texts(browser, ".seeds")
    (record,) = fsbench("", *shlex.split(command.replace("--seeds 10", "--seeds 1"))[1:], "--json").json
    assert 100 * record["metrics"]["accuracy"] == pytest.approx(float(scores.split()[1]), abs=0.05)


def test_a_table_says_that_it_scrolls_only_if_it_does(browser, open_page):
    for width, expected_count in ((360, 1), (1280, 0)):
        open_page(PUBLISHED / "tasks" / "split_mnist.html", width)
        assert len(browser.find_elements("css selector", ".scrollable > .results")) == expected_count

"""The web UI in headless Chromium, over a real link."""

import os
import re
import shutil
import threading
from base64 import b64encode

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from hana_client import Client
from hana_imaging.files import MAX_FILE_BYTES
from hana_imaging.read import read_picture
from helpers import find_free_ports, run_command
from web_ui_helpers import decode_pixels, encode_pixels, serve_web_ui

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    not CHROMIUM and os.environ.get("CI") != "true", reason="no chromium on PATH"
)
FAST_QUERY = "?right=hana-plus"
"""A query that selects the fastest second model, for tests that do not depend on it."""
DISPATCH_FILE_SCRIPT = """([event, name, data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt())], name));
    dispatchEvent(event === "drop" ? new DragEvent(event, { dataTransfer: files })
        : new ClipboardEvent(event, { clipboardData: files }));
}"""
expect.set_options(timeout=60_000)


class SpyClient:
    """Wraps a Client. It records requests, caches results, and blocks while `gate` is clear."""

    def __init__(self, client):
        self.client = client
        self.requests = []
        self.gate = threading.Event()
        self.results = {}

    def __getattr__(self, name):
        return getattr(self.client, name)

    def send_request(self, request, cancellation):
        self.requests.append(request)
        self.gate.wait()
        key = (self.client.server, request)
        if key not in self.results:
            self.results[key] = self.client.send_request(request, cancellation)
        return self.results[key]


@pytest.fixture(scope="module")
def browser():
    assert CHROMIUM, "CI must install chromium"
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def crop(photo):
    return photo[100:260, 200:424]


@pytest.fixture(scope="module")
def web_server(link):
    """The SpyClient and the URL of the web server that all tests share."""
    with Client(link.get_address()) as client, serve_web_ui(spy := SpyClient(client)) as url:
        yield spy, url


@pytest.fixture
def spy(web_server):
    spy, _ = web_server
    client = spy.client
    spy.requests.clear()
    spy.gate.set()
    yield spy
    spy.client = client
    spy.gate.set()


@pytest.fixture
def open_page(browser, web_server, spy, crop):
    """A function that opens the web UI with a small sample and no sweep.

    The test fails on a script error, a CSP violation or a request to another origin.
    """
    _, url = web_server
    page_errors = []
    contexts = []

    def open_page(query=FAST_QUERY, use_small_sample=True, **options):
        contexts.append(browser.new_context(base_url=url, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and page_errors.append(line))
        page.on("request", lambda request: url in request.url or page_errors.append(request))
        if use_small_sample:
            page.route("**/coffee.png", lambda route: route.fulfill(body=encode_pixels(crop)))
        page.add_init_script("onload = () => document.querySelector('#sweep').checked = false")
        page.goto(f"/{query}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not page_errors


def wait_for_results(page):
    """Wait until both sides match the controls, and return their PSNRs."""
    expect(page.locator(".panel:not(.stale) .psnr:not(:empty)")).to_have_count(2)
    return [float(text.split()[0]) for text in page.locator(".psnr").all_inner_texts()]


def choose_file(page, name, data):
    page.set_input_files("#file", {"name": name, "mimeType": "", "buffer": data})


def test_initial_load_sends_the_sample_and_shows_the_cliff_effect(open_page, spy):
    page = open_page("", use_small_sample=False)
    plus_psnr, digital_psnr = wait_for_results(page)
    assert [request.codec.model for request in spy.requests] == ["hana-plus", "avif-ldpc"]
    assert spy.requests[0].channel == spy.requests[1].channel
    expect(page.locator("#sigma-e-shown")).to_have_text("σe 0.1 · σe² 0.01")
    expect(page.locator(".outage:visible")).to_have_count(0)
    expect(page.locator("#gains rect.bar")).to_have_count(16)
    expect(page.locator("#gains line.estimate")).to_have_count(16)
    assert page.locator("#symbols .right .scatter").get_attribute("d").count("M") > 400
    page.get_by_label("Lock the assumed channel").check()
    page.get_by_label("True SNR", exact=True).fill("2")
    plus_low_snr_psnr, digital_low_snr_psnr = wait_for_results(page)
    expect(page.locator(".right .outage")).to_be_visible()
    expect(page.locator(".left .outage")).to_be_hidden()
    assert 0 < plus_psnr - plus_low_snr_psnr < 4 < 8 < digital_psnr - digital_low_snr_psnr


def test_edit_before_the_server_answers_is_kept_in_the_url(open_page):
    page = open_page()
    wait_for_results(page)
    held_routes = []
    page.route("**/api/about", lambda route: held_routes.append(route))
    with page.expect_request("**/api/about"):
        page.reload()
    page.fill("#snr", "3")
    while not held_routes:
        page.wait_for_timeout(10)  # lets Playwright call the route's handler
    held_routes[0].continue_()
    wait_for_results(page)
    expect(page).to_have_url(re.compile("snr=3"))


def test_url_download_and_command_reproduce_the_image(open_page, client, crop):
    page = open_page(permissions=["clipboard-read", "clipboard-write"])
    page.fill("#snr", "3")
    page.select_option("#ratio", "1/24")
    page.click("#new-seed")
    seed = int(page.input_value("#seed"))
    expected = client.send(crop, snr_db=3, sigma_e=0.1, ratio=1 / 24, seed=seed)
    assert wait_for_results(page)[0] == round(expected.psnr_db, 2)
    with page.expect_download() as download:
        page.click(".left .download")
    assert download.value.suggested_filename == (
        "coffee.hana-plus.snr=3_sigma-e=0.1_ratio=1over24_fading=rayleigh_antennas=16x16"
        f"_seed={seed}.received.png"
    )
    assert download.value.path().read_bytes().startswith(b"\x89PNG")
    assert np.array_equal(read_picture(download.value.path()), expected.pixels)
    page.click(".command.left button")
    assert page.evaluate("navigator.clipboard.readText()") == (
        "hana-client send coffee.png --model hana-plus --snr 3 --sigma-e 0.1 --ratio 1/24 "
        f"--fading rayleigh --antennas 16x16 --seed {seed}"
    )
    page.wait_for_url(re.compile(f"seed={seed}"))
    page.reload()
    assert wait_for_results(page)[0] == round(expected.psnr_db, 2)


def test_only_the_latest_setting_is_sent_and_metrics_match_their_image(open_page, spy):
    page = open_page()
    initial_psnrs = wait_for_results(page)
    source = page.get_attribute(".left img:last-child", "src")
    spy.gate.clear()
    spy.requests.clear()
    with page.expect_request("**/api/send?*"):
        page.fill("#snr", "9")
    for snr in range(8, -6, -1):
        page.fill("#snr", str(snr))
    expect(page.locator(".left .progress")).to_be_visible()
    expect(page.locator(".panel.stale .details")).to_contain_text(["SNR 10 dB"] * 2)
    assert page.inner_text(".left .psnr") == f"{initial_psnrs[0]:.2f} dB"
    assert page.get_attribute(".left img:last-child", "src") == source
    spy.gate.set()
    assert wait_for_results(page)[0] < initial_psnrs[0]
    assert [request.channel.snr_db for request in spy.requests] == [9, -5, -5]
    assert page.get_attribute(".left img:last-child", "src") != source


def test_stale_result_is_not_shown_with_a_new_image(open_page, spy, crop):
    page = open_page()
    wait_for_results(page)
    spy.gate.clear()
    with page.expect_request("**/api/send?*"):
        page.fill("#snr", "9")
    choose_file(page, "next.png", encode_pixels(crop[:96, :128]))
    expect(page.locator(".name")).to_have_text("next.png")
    expect(page.locator(".psnr")).to_have_text(["", ""])
    spy.gate.set()
    wait_for_results(page)
    assert (
        page.eval_on_selector_all(".layers img", "all => all.map(i => i.naturalWidth)") == [128] * 5
    )


def test_curve_is_plotted_and_kept_when_the_snr_changes(open_page, spy):
    page = open_page("?right=hana")
    wait_for_results(page)
    page.check("#sweep")
    expect(page.locator("#curve .point")).to_have_count(20)
    spy.requests.clear()
    page.fill("#snr", "12")
    left, _ = wait_for_results(page)
    expect(page.locator("#curve .left .point")).to_have_count(11)
    expect(page.locator("#curve .left .current")).to_have_text(f"{left:.2f} dB at an SNR of 12 dB")
    assert len(spy.requests) == 2
    page.uncheck("#sweep")
    page.click("#new-seed")
    wait_for_results(page)
    expect(page.locator("#curve .point")).to_have_count(2)


def test_dropped_or_pasted_image_name_is_escaped(open_page, crop):
    page = open_page()
    wait_for_results(page)
    for event, width in (("drop", 80), ("paste", 88)):
        name = f"<img src=x onerror=alert(1)> & 图{width}.tif"
        data = b64encode(encode_pixels(crop[:96, :width], "TIFF")).decode()
        page.evaluate(DISPATCH_FILE_SCRIPT, [event, name, data])
        expect(page.locator(".name")).to_have_text(name)
        expect(page.locator("#original .details")).to_contain_text(f"{width} × 96")
        expect(page.locator(".command.left code")).to_contain_text(f"send '{name}' --model")
        assert page.locator("img[src=x]").count() == 0


def test_invalid_file_or_value_shows_an_error_and_keeps_the_result(open_page, link, tmp_path):
    page = open_page()
    initial_psnrs = wait_for_results(page)
    (tmp_path / "<b>.png").write_text("not an image")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    for name in ("<b>.png", "huge.png"):
        page.set_input_files("#file", tmp_path / name)
        process = run_command(
            "hana-client", "send", name, "--server", link.get_address(), cwd=tmp_path
        )
        expect(page.locator("#file-problem")).to_have_text(
            process.stderr.removeprefix("hana-client: ")
        )
        assert wait_for_results(page) == initial_psnrs
    page.click("#more > summary")
    page.fill("#correlation", "7")
    page.press("#correlation", "Enter")
    expect(page.locator("#correlation ~ .problem")).to_contain_text("between 0 and 1, not 7")
    expect(page.locator(".stale .psnr")).to_have_text([f"{psnr:.2f} dB" for psnr in initial_psnrs])
    page.fill("#correlation", "")
    page.press("#correlation", "Enter")
    expect(page.locator("#setting-problem")).to_have_count(0)
    assert wait_for_results(page) == initial_psnrs


def test_ui_recovers_after_the_link_returns(open_page, spy, client, crop):
    page = open_page()
    initial_psnrs = wait_for_results(page)
    with Client(f"127.0.0.1:{find_free_ports(1)[0]}") as spy.client:
        page.fill("#snr", "0")
        message = f"the transmitter at {spy.server} is down: the connection was refused"
        expect(page.locator("#link-problem")).to_have_text(message)
        choose_file(page, "next.png", encode_pixels(crop[:96, :128]))
        expect(page.locator("#original")).to_contain_text("next.png will be sent when")
        expect(page.locator(".stale .psnr")).to_have_text(
            [f"{psnr:.2f} dB" for psnr in initial_psnrs]
        )
        spy.client = client
        expect(page.locator(".name")).to_have_text("next.png")
    wait_for_results(page)
    expect(page.locator("#link-problem")).to_be_empty()
    expect(page.locator("#original")).not_to_contain_text("will be sent")
    expect(page.locator(".left .details")).to_contain_text("SNR 0 dB")


def test_unsupported_options_are_disabled_with_the_error_message(open_page, client, crop):
    page = open_page("?right=hana")
    with pytest.raises(ValueError, match="hana") as error_info:
        client.send(crop, model="hana", ratio=1 / 192)
    option = page.locator("#ratio option", has_text="1/192")
    expect(option).to_have_attribute("title", str(error_info.value))
    expect(option).to_have_js_property("disabled", True)
    expect(page.locator("#ratio ~ .reasons")).to_contain_text(str(error_info.value))
    expect(page.locator("#speed")).to_be_disabled()
    served = {weights["name"] for weights in client.get_info()["models"]}
    assert set(page.locator("#right option").all_text_contents()) == served
    page.select_option("#right", "hana-plus")
    expect(option).to_have_js_property("disabled", False)
    page.select_option("#ratio", "1/192")
    expect(page.locator("#right option[value=hana]")).to_have_js_property("disabled", True)


def test_zoom_is_synchronized_and_error_view_shows_the_difference(open_page, client, crop):
    page = open_page(viewport={"width": 1200, "height": 900})
    wait_for_results(page)
    received = client.send(crop, sigma_e=0.1, seed=1).pixels
    error = np.minimum(4 * abs(received.astype(int) - crop), 255)
    page.click("#show-error")
    screenshot = decode_pixels(page.locator(".left .viewport").screenshot())
    assert screenshot[3:-3, 8:-8].mean() == pytest.approx(error.mean(), rel=0.1)
    page.focus("#original .viewport")
    for key in ("+", "+", "+", "ArrowRight"):
        page.keyboard.press(key)
    styles = page.eval_on_selector_all(
        ".layers img:last-child",
        "all => all.map(getComputedStyle).map(s => [s.width, s.translate, s.imageRendering])",
    )
    assert styles == [styles[0]] * 3
    width = page.locator("#original .viewport").bounding_box()["width"]
    assert float(styles[0][0].removesuffix("px")) == pytest.approx(1.5**3 * width, rel=0.01)
    assert styles[0][2] == "pixelated"


def test_ui_is_responsive_themed_and_accessible(open_page):
    page = open_page(viewport={"width": 320, "height": 640}, color_scheme="dark")
    wait_for_results(page)
    page.click("#more > summary")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    expect(page.locator("#snr")).to_be_in_viewport()
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 18, 28)")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 245, 249)")
    roles = "button|slider|combobox|textbox|switch|checkbox|link|img"
    names = re.findall(f"- '?(?:{roles})( \")?", page.locator("main").aria_snapshot())
    assert len(names) > 35
    assert all(names)
    page.focus("#snr")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#snr")).to_have_attribute("aria-valuetext", "9.5 dB")
    expect(page.locator("#announcer")).to_contain_text(f"PSNR {wait_for_results(page)[0]:.2f} dB")


def intercept_requests(page, pattern):
    """Leave requests that match `pattern` unanswered. Returns the list of their routes."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))
    return routes


def assert_left_side_is_cleared(page, reason):
    expect(page.locator(".panel.left > .problem")).to_contain_text(reason)
    expect(page.locator(".left .psnr")).to_be_empty()
    expect(page.locator(".left .details")).to_be_empty()
    expect(page.locator(".left .layers img, #curve .left, .key.left")).to_have_count(0)
    expect(page.locator(".command.left")).to_be_hidden()
    expect(page.locator(".left .download")).to_be_hidden()
    assert page.locator("#symbols .left path").get_attribute("d") == ""


def test_a_rejected_system_is_cleared_everywhere_without_being_sent(open_page, spy):
    page = open_page("?left=hana&right=hana-plus")
    psnr_values = wait_for_results(page)
    spy.requests.clear()
    page.get_by_role("link", name="No feedback").click()
    assert_left_side_is_cleared(page, "pilots")
    expect(page.locator(".right .details")).to_contain_text("no CSI feedback")
    assert [request.codec.model for request in spy.requests] == ["hana-plus"]
    page.get_by_role("link", name="A good channel").click()
    assert wait_for_results(page) == psnr_values
    expect(page.locator(".panel.left > .problem")).to_be_empty()


def test_availability_is_checked_before_sending(open_page):
    page = open_page()
    wait_for_results(page)
    intercept_requests(page, "**/api/send?*")
    with page.expect_request("**/api/send?*"):
        page.select_option("#left", "hana")
    assert page.locator("#antennas option", has_text="4x4").first.evaluate("o => o.disabled")


def test_an_array_selected_before_the_check_returns_clears_the_rejected_side(open_page):
    page = open_page()
    wait_for_results(page)
    page.evaluate("""() => {
        for (const [id, value] of [["left", "hana"], ["antennas", "4x4"]]) {
            const select = Object.assign(document.getElementById(id), { value });
            select.dispatchEvent(new Event("change", { bubbles: true }));
        }
    }""")
    assert_left_side_is_cleared(page, "16x16 array, not 4x4")


def test_the_caption_names_every_non_default_setting(open_page):
    page = open_page(f"{FAST_QUERY}&antennas=4x4&rician-k=2&correlation=0.5&assume-snr=8&clip-db=6")
    wait_for_results(page)
    caption = page.inner_text(".left .details").replace("\u00a0", " ").split(" · ")
    assert caption[2:] == [
        *("SNR 10 dB", "σe² 0.01", "seed 1", "4x4 array", "assumed SNR 8 dB"),
        *("Rician K 2", "correlation 0.5", "clipping 6 dB"),
    ]
    controls = page.locator("#settings [name]:not([data-caption])")
    names = controls.evaluate_all("all => all.map(control => control.name)")
    assert names == ["left", "right", "snr", "sigma-e", "sigma-e2", "seed"]  # always in the caption


def test_sigma_e2_in_the_url_is_used_until_the_slider_moves(open_page, spy):
    page = open_page(f"{FAST_QUERY}&sigma-e2=0.05")
    wait_for_results(page)
    assert {request.channel.error_variance for request in spy.requests} == {0.05}
    expect(page.locator("#sigma-e-shown")).to_have_text("σe 0.2236 · σe² 0.05")
    expect(page.locator(".command.left")).to_contain_text("--snr 10 --sigma-e2 0.05 --fading")
    page.fill("#sigma-e", "0.2")
    expect(page.locator(".command.left")).to_contain_text("--snr 10 --sigma-e 0.2 --fading")
    page.wait_for_url(re.compile(r"hana-plus&sigma-e=0\.2$"))


def test_a_bare_no_csi_in_the_url_is_used_and_disables_the_error_slider(open_page, spy):
    page = open_page(f"{FAST_QUERY}&no-csi")
    wait_for_results(page)
    assert {request.channel.no_csi for request in spy.requests} == {True}
    expect(page.locator("#sigma-e")).to_be_disabled()
    page.get_by_role("link", name="A good channel").click()
    expect(page.locator("#sigma-e")).to_be_enabled()


def test_each_unusable_url_parameter_is_reported(open_page):
    page = open_page(
        f"{FAST_QUERY}&snr=abc&no-csi=maybe&sigma-e=0.1&sigma-e2=0.5&seed=1&seed=2&left=&<b>=1"
    )
    for message in (
        "snr=abc is ignored: expected a number.",
        "no-csi=maybe is ignored: expected 1 or 0.",
        "sigma-e2=0.5 is ignored: sigma-e is already set.",
        "seed=2 is ignored: seed is already set.",
        "left= is ignored: expected a value.",
        "<b>=1 is ignored: expected one of left, right, snr,",
    ):
        expect(page.locator("main")).to_contain_text(message)
    wait_for_results(page)
    expect(page.locator(".left .details")).to_contain_text("SNR 10 dB · σe² 0.01 · seed 1")
    expect(page.locator("#url-problem")).to_contain_text("snr=abc")


@pytest.mark.parametrize(
    ("name", "value"), [("correlation", "7"), ("seed", "abc"), ("speed", "30"), ("snr", "500")]
)
def test_an_invalid_value_is_shown_under_its_own_control(open_page, name, value):
    page = open_page(f"{FAST_QUERY}&{name}={value}")
    expect(page.locator(f".field:has(#{name}) .problem")).to_be_in_viewport()
    expect(page.locator(f"#{name}")).to_have_attribute("aria-invalid", "true")
    page.fill(f"#{name}", {"seed": "1", "snr": "10"}.get(name, ""))
    page.locator(f"#{name}").blur()
    wait_for_results(page)
    expect(page.locator("#setting-problem")).to_have_count(0)


def test_a_new_image_aborts_the_send_in_flight(open_page, crop):
    page = open_page()
    wait_for_results(page)
    routes = intercept_requests(page, re.compile(r"api/send\?.*name=coffee"))
    with page.expect_request("**/api/send?*"):
        page.fill("#snr", "9")
    choose_file(page, "next.png", encode_pixels(crop[:96, :128]))
    expect(page.locator(".command code")).to_contain_text(["next.png", "next.png"])
    assert [route.request.failure for route in routes] == ["net::ERR_ABORTED"]
    expect(page.locator("#link-problem")).to_be_empty()


def test_an_image_chosen_while_the_web_server_is_down_is_sent_after_recovery(open_page, crop):
    page = open_page()
    wait_for_results(page)
    page.route("**/api/**", lambda route: route.abort())
    page.click(".left .download")
    expect(page.locator("main")).to_contain_text("is down")
    choose_file(page, "next.png", encode_pixels(crop[:96, :128]))
    expect(page.locator("#original")).to_contain_text("next.png will be sent when")
    page.unroute("**/api/**")
    expect(page.locator(".command code")).to_contain_text(["next.png", "next.png"])
    expect(page.locator("main")).not_to_contain_text(re.compile("is down|will be sent"))


def test_keyboard_focus_is_painted_over_the_image(open_page):
    page = open_page(color_scheme="light")
    wait_for_results(page)
    page.focus("#left")
    page.keyboard.press("Tab")
    page.focus(".left .viewport")
    pixels = decode_pixels(page.locator(".left .viewport").screenshot())
    assert pixels[2, pixels.shape[1] // 2].tolist() == [0x45, 0x40, 0xC8]


def test_plots_have_a_symbol_scale_and_distinct_markers(open_page):
    page = open_page()
    wait_for_results(page)
    ticks = page.locator("#symbols .left .tick:not(.end)")
    expect(ticks).to_have_text(["−2", "−1", "0", "1", "2"])
    origin_x, unit_x = (float(ticks.nth(index).get_attribute("x")) for index in (2, 3))
    path = page.get_attribute("#symbols .left .scatter", "d")
    points = np.array(re.findall(r"M([\d.]+) ([\d.]+)", path), float)
    origin_y = float(page.get_attribute("#symbols .left .tick.end >> nth=2", "y")) - 4
    rms = np.sqrt(((points - [origin_x, origin_y]) ** 2).sum(1).mean()) / (unit_x - origin_x)
    assert 0.6 < rms < 1.02  # symbols outside the axes are not drawn
    expect(page.locator("#curve .legend")).to_contain_text("current")
    expect(page.locator("#curve path.current")).to_have_count(2)  # outage markers are circles

"""The web UI's latency against the Python client's, and whether a large image freezes it.

The web UI's time is from a slider's move to the first frame that shows the new image, in headless
Chromium, which must be on PATH.
"""

import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from common import (
    BIN,
    ERROR_VARIANCE,
    SNR_DB,
    build_mosaic,
    measure_seconds,
    parse_arguments,
    start_link,
)
from hana_client import Client
from hana_imaging.listing import list_images
from hana_imaging.read import read_picture
from hana_imaging.write import write_image

SYSTEMS = ("hana-plus", "avif-ldpc")
SIGMA_E = round(ERROR_VARIANCE**0.5, 2)
IMAGE_COUNT = 4
MOVE_COUNT = 4
SETTLED = ".panel.left:not(.stale):has(.under) + .panel.right:not(.stale):has(.under)"
MOVE_SLIDER = """snr => {
    const slider = document.querySelector("#snr"), started = performance.now();
    const shown = ["left", "right"].map(side => new Promise(resolve => {
        const observer = new MutationObserver(() => {
            observer.disconnect();
            requestAnimationFrame(() => resolve((performance.now() - started) / 1000));
        });
        observer.observe(document.querySelector(`.${side} .layers`), { childList: true });
    }));
    slider.value = snr;
    slider.dispatchEvent(new Event("input", { bubbles: true }));
    return Promise.all(shown);
}"""
WATCH_PAUSES = """() => {
    let last = performance.now();
    window.longestPause = 0;
    requestAnimationFrame(function tick(now) {
        longestPause = Math.max(longestPause, now - last);
        last = now;
        requestAnimationFrame(tick);
    });
}"""


def upload_image(page: Page, path: Path) -> None:
    """Give the web UI a file, and wait for both results."""
    page.set_input_files("#file", path)
    page.get_by_text(path.name, exact=True).wait_for()
    page.wait_for_selector(SETTLED)


def measure_latency(page: Page, client: Client, paths: list[Path]) -> None:
    """The web UI and the client take turns."""
    rows = []
    for path in paths:
        upload_image(page, path)
        for move in range(MOVE_COUNT):
            snr_db = SNR_DB + 1 + move
            first, second = (
                measure_seconds(
                    lambda: client.send(path, snr_db=snr_db, sigma_e=SIGMA_E, model=name, seed=1)  # noqa: B023
                )
                for name in SYSTEMS
            )
            # Half a decibel apart, or the web UI would find the frame planned already.
            rows.append((first, first + second, *page.evaluate(MOVE_SLIDER, snr_db + 0.5)))
    first, both, shown_first, shown_both = map(statistics.median, zip(*rows, strict=True))
    for label, web_seconds, client_seconds in (
        (SYSTEMS[0], shown_first, first),
        ("both", shown_both, both),
    ):
        print(
            f"{label}: page {1e3 * web_seconds:.0f} ms, "
            f"client {1e3 * client_seconds:.0f} ms, {web_seconds / client_seconds:.2f} x"
        )


def measure_large_image(page: Page, paths: list[Path]) -> None:
    """The longest gap between two frames while 12 megapixels go to both sides."""
    page.select_option("#right", SYSTEMS[0])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "large.jpg")
        write_image(path, build_mosaic([read_picture(item) for item in paths], 3000, 4000))
        page.evaluate(WATCH_PAUSES)
        elapsed_s = measure_seconds(lambda: upload_image(page, path))
    page.wait_for_timeout(1000)  # the last image's painting counts too
    print(
        f"12 megapixels, twice: {elapsed_s:.1f} s, "
        f"longest pause {page.evaluate('longestPause'):.0f} ms"
    )


def main() -> None:
    args = parse_arguments(__doc__, "kodak")
    paths = list_images(args.kodak).image_paths[:IMAGE_COUNT]
    with start_link(args) as (client, _), sync_playwright() as playwright:
        argv = [BIN / "hana-client", "web", "--port", "0", "--server", client.server]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
            try:
                [url] = re.findall(r"http://\S+", server.stdout.readline())
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                page.set_default_timeout(300_000)
                page.goto(f"{url}?snr={SNR_DB}&sigma-e={SIGMA_E}")
                page.uncheck("#sweep")
                page.wait_for_selector(SETTLED)
                measure_latency(page, client, paths)
                measure_large_image(page, paths)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()

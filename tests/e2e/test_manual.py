"""Every Python snippet in the manual runs as written. Those of one page share a namespace."""

import re
import runpy
import shutil

import pytest
import torch

from hana_imaging.write import write_image
from hana_models.cli import main
from helpers import ROOT, SAMPLE

SNIPPET_PATTERN = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if SNIPPET_PATTERN.search(path.read_text(encoding="utf-8"))
]


@pytest.fixture
def working_directory(tmp_path, monkeypatch, photo, cifar_directory):
    """The files that the snippets name: the sample, two data sets and a recording."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLE.parent, "samples")
    shutil.copytree(cifar_directory, "cifar-10-batches-bin")
    (tmp_path / "kodak").mkdir()
    write_image(tmp_path / "kodak" / "image.png", photo[:96, :96])
    assert main(["encode", "kodak/image.png", "-o", "tx.sigmf-meta"]) == 0
    return tmp_path


def test_the_library_pages_are_among_those_tested():
    assert {"README.md", "library.md", "client.md", "extending.md"} <= {p.name for p in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_python_snippets_run(page, working_directory, request):
    source = "\n".join(SNIPPET_PATTERN.findall(page.read_text(encoding="utf-8")))
    for service, port in (("transmitter", 50051), ("channel", 50052)):
        if (address := f"127.0.0.1:{port}") in source:
            link = request.getfixturevalue("link")
            source = source.replace(address, link.get_address(service))
    script = working_directory / "snippets.py"
    script.write_text(source, encoding="utf-8")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        namespace = runpy.run_path(str(script), run_name="snippets")
    if page.name in ("README.md", "library.md"):
        assert (namespace["received"].pictures - namespace["images"]).square().mean() < 10**-2.7

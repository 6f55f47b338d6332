"""The examples run as they are written."""

import re
import shutil

import nbclient
import nbformat
import pytest

from hana_models.cli import main
from helpers import EXAMPLE, ROOT, SAMPLE


def run_notebook(name, root_directory):
    """Execute a notebook beside a copy of the samples, and return its cells' outputs."""
    shutil.copytree(SAMPLE.parent, root_directory / "samples")
    (root_directory / "examples").mkdir()
    notebook = nbformat.read(ROOT / "examples" / name, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=str(root_directory / "examples"), timeout=600)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_tour_notebook_runs_and_fine_tuning_raises_psnr(tmp_path):
    outputs = run_notebook("tour.ipynb", tmp_path)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    printed = "".join(output.get("text", "") for output in outputs)
    scores = dict(re.findall(r"(\S+) +at +10\.0 dB: PSNR ([\d.]+)", printed))
    assert float(scores["tuned"]) > float(scores["hana-plus"]) + 0.5


def test_study_notebook_trains_and_writes_a_paired_table_and_a_plot(tmp_path):
    pytest.importorskip("av")
    outputs = run_notebook("study.ipynb", tmp_path)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    assert (tmp_path / "examples" / "study.pdf").read_bytes().startswith(b"%PDF")
    latex = (tmp_path / "examples" / "study.tex").read_text(encoding="utf-8")
    assert re.search(r"\\toprule\s+System +& +PSNR \(dB\) .*& +Edge error ", latex)
    means = {
        name: [float(mean) for mean in re.findall(r"\$(\S+) \\pm ", cells)]
        for name, cells in re.findall(r"^ (.+?) +&(.*\\pm.*)$", latex, re.MULTILINE)
    }
    assert list(means) == ["Ours", "hana-plus", "HEVC + LDPC"]
    reference_psnr, reference_error = means["HEVC + LDPC"]
    assert reference_psnr > 27
    for name, min_psnr in (("Ours", 22), ("hana-plus", 27)):
        psnr, psnr_difference, edge_error, error_difference = means[name]
        assert psnr > min_psnr
        assert 0 < edge_error < 0.05
        assert psnr_difference == pytest.approx(psnr - reference_psnr, abs=0.02)
        assert error_difference == pytest.approx(edge_error - reference_error, abs=2e-4)


def test_plugin_file_trains_evaluates_and_transmits(tmp_path, monkeypatch, cifar_directory):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "mine.py")
    data, model = f"--data {cifar_directory}", "mine.py:MODEL@runs/mine.cifar10/final.safetensors"
    for line in (
        f"train mine.py:MODEL {data} --preset tiny --steps 4",
        f"eval {model} {data} --limit 2 --snr 10",
        f"encode {SAMPLE} -o tx.sigmf-meta --model {model}",
        f"decode tx.sigmf-meta -o out.png --model {model}",
    ):
        assert main(line.split()) == 0, line
    assert '"mine.py:MODEL@runs/mine.cifar10/final"' in (tmp_path / "results.json").read_text()

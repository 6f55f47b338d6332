"""The output policy: no command overwrites an input or an unrelated file."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from hana.errors import HanaError, UsageError
from hana_imaging.files import open_atomic, write_transaction
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import (
    PROVENANCE_TAG,
    ResultKind,
    compute_provenance_tag,
)
from hana_imaging.write import write_image
from hana_models.cli import main

PIXELS = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
INPUT_TAG = compute_provenance_tag("an input")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_image(name, tag=None):
    write_image(Path(name), PIXELS[:4, :4], tag)
    return Path(name)


def test_reserve_path_requires_tag_or_force():
    result_path = create_image("result.png", PROVENANCE_TAG)
    user_path = create_image("user.png")
    assert OutputPolicy([]).reserve_path(result_path, ResultKind.IMAGE) == result_path
    assert OutputPolicy([], force=True).reserve_path(user_path, ResultKind.IMAGE) == user_path
    for spelling in (user_path, "new/../user.png"):
        with pytest.raises(UsageError, match="--force"):
            OutputPolicy([]).reserve_path(Path(spelling), ResultKind.IMAGE)
    assert sorted(os.listdir()) == ["result.png", "user.png"]


@pytest.mark.parametrize("spelling", ["a.png", "new/../a.png", "soft.png", "hard.png"])
def test_reserve_path_rejects_input_file(spelling):
    source = create_image("a.png", PROVENANCE_TAG)
    os.symlink("a.png", "soft.png")
    os.link("a.png", "hard.png")
    with pytest.raises(UsageError, match="also an input"):
        OutputPolicy([source], force=True).reserve_path(Path(spelling), ResultKind.IMAGE)


def test_reserve_path_rejects_special_file():
    os.mkfifo("pipe.png")
    with pytest.raises(UsageError, match="not a regular file"):
        OutputPolicy([], force=True).reserve_path(Path("pipe.png"), ResultKind.IMAGE)


def test_default_path_is_numbered_unless_tag_matches():
    def reserve_name(tag, force=False):
        return (
            OutputPolicy([], force)
            .reserve_default_paths(Path("new/.."), "a", [".png"], tag)[0]
            .name
        )

    create_image("a.png")
    create_image("a-2.png", INPUT_TAG)
    assert (reserve_name(INPUT_TAG), reserve_name(compute_provenance_tag("another"))) == (
        "a-2.png",
        "a-3.png",
    )
    assert reserve_name(INPUT_TAG, force=True) == "a.png"


def test_sidecar_does_not_replace_unrelated_file():
    Path("labels.csv").write_text("cat,dog\n")
    assert OutputPolicy([], force=True).reserve_sidecar(Path("labels.json"), ".csv")[0] == Path(
        "labels-2.csv"
    )


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def fail_rename_to(monkeypatch, name):
    """Make the first rename to the file `name` fail."""
    rename = os.replace
    failures = [OSError(28, "No space left on device")]

    def rename_or_fail(source, target):
        if Path(target).name == name and failures:
            raise failures.pop()
        rename(source, target)

    monkeypatch.setattr(os, "replace", rename_or_fail)


@pytest.mark.parametrize("failure", ["write", "interrupt", "rename", "rename without hard links"])
def test_failed_transaction_changes_no_file(monkeypatch, failure):
    def fail_link(*_):
        raise PermissionError

    for name in ("a", "c"):
        Path(name).write_text("old")
    fail_rename_to(monkeypatch, "c")
    if "links" in failure:
        monkeypatch.setattr(os, "link", fail_link)
    error = {"write": OSError, "interrupt": KeyboardInterrupt}.get(failure)
    with pytest.raises((HanaError, KeyboardInterrupt)), write_transaction():
        for name in "abc":
            with open_atomic(Path(name)) as file:
                file.write(b"new")
                if error and name == "c":
                    raise error
    assert read_directory() == {"a": b"old", "c": b"old"}


@pytest.fixture
def run_eval(cifar_directory):
    def run_with_flags(*flags):
        point = ("--snr", 10, "--sigma-e2", 0, "--no-ms-ssim", "--limit", 1)
        return run_command("eval", "deepjscc", "--data", cifar_directory, *point, *flags)

    return run_with_flags


def test_default_eval_outputs_are_numbered_unless_the_evaluation_is_the_same(run_eval):
    def list_names(*stems):
        return {stem + suffix for stem in stems for suffix in (".json", ".csv", ".scores.npz")}

    assert run_eval() == run_eval() == 0
    first = read_directory()
    assert set(first) == list_names("results")
    assert run_eval("--limit", 2) == 0
    assert set(read_directory()) == list_names("results", "results-2")
    os.rename("results.json", "kept.json")  # it still refers to results.scores.npz
    assert run_eval("--seed", 1) == 0
    os.rename("kept.json", "results.json")
    assert set(read_directory()) == list_names("results", "results-2", "results-3")
    assert first.items() <= read_directory().items()


def test_failed_eval_write_keeps_previous_results(run_eval, monkeypatch):
    assert run_eval("-o", "r.json") == 0
    before = read_directory()
    fail_rename_to(monkeypatch, "r.json")
    assert run_eval("-o", "r.json", "--snr", 0) == 1
    assert before.items() <= read_directory().items()


def test_result_of_another_kind_is_not_replaced(run_eval, capsys):
    assert run_eval() == 0
    create_image("a.received.png", INPUT_TAG)
    shutil.copy("results.json", "other.json")
    before = read_directory()
    for arguments in (
        ("table", "results.json", "-o", "results.csv"),
        ("table", "results.json", "--format", "csv", "-o", "results.scores.npz"),
        ("table", "results.json", "--format", "csv", "-o", "other.json"),
        ("plot", "results.json", "-o", "a.received.png"),
        ("profile", "deepjscc", "-o", "results.csv"),
    ):
        assert run_command(*arguments) == 2
        assert f"'{arguments[-1]}' holds " in capsys.readouterr().err
    assert read_directory() == before
    for _ in range(2):
        assert run_command("table", "results.json", "-o", "table.csv") == 0


def test_default_plot_is_numbered_for_other_results(run_eval):
    assert run_eval() == run_eval("--seed", 1) == 0
    for name in ("results.json", "results.json", "results-2.json"):
        assert run_command("plot", name) == 0
    assert {path.name for path in Path().glob("*.png")} == {"plot.png", "plot-2.png"}

"""`MODEL = Codec.from_modules(...)` in the commands, and the `train` command in errors."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import hana_models
from hana.errors import InvalidInput
from hana_models.checkpoint import save_checkpoint
from hana_models.cli import main
from hana_models.registry import find_model
from helpers import EXAMPLE, ROOT, SAMPLE

CNN_EXAMPLE = ROOT / "examples" / "own_system" / "cnn_jscc.py"


def test_modules_in_a_file_work_in_every_command(tmp_path, monkeypatch, cifar_directory, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CNN_EXAMPLE, "mine.py")
    data = f"--data {cifar_directory}"

    def evaluate_model(model):
        capsys.readouterr()
        assert main(f"eval {model} {data} --limit 4 --snr 10 --json".split()) == 0
        return json.loads(capsys.readouterr().out)

    untrained = evaluate_model("mine.py:MODEL")
    train = f"train mine.py:MODEL {data} --preset tiny --steps 30 --learning-rate 0.01"
    assert main(f"{train} --ratio 1/6".split()) == 1
    assert "the encoder's output gives 1/12" in capsys.readouterr().err
    assert main(f"{train} --antennas 3x2 --csi-at receiver".split()) == 0
    model = "mine.py:MODEL@runs/mine.cifar10/final.safetensors"
    assert evaluate_model(model)["psnr_db"] > untrained["psnr_db"] + 1
    shutil.copy("runs/mine.cifar10/final.safetensors", "mine.cifar10.safetensors")
    assert hana_models.load("mine.py:MODEL").get_default_array(32, 32) == (3, 2)
    for line in (
        f"encode {SAMPLE} -o tx.sigmf-meta --model {model} --antennas 2x2",
        "decode tx.sigmf-meta -o out.png --model mine.py:MODEL",
        "profile mine.py:MODEL --size 32x32 --repeats 1",
    ):
        assert main(line.split()) == 0, line


def test_every_import_of_a_file_gives_the_same_initial_weights(tmp_path):
    paths = [shutil.copy(CNN_EXAMPLE, tmp_path / name) for name in ("a.py", "b.py")]
    first, second = (hana_models.load(f"{path}:MODEL").plan(32, 32).weights for path in paths)
    assert first.label == second.label and first.dataset == "own"


@pytest.mark.parametrize(
    ("name", "requested", "trained"),
    [
        ("deepjscc", (4, 4, 1 / 6), (4, 4, 1 / 6)),
        ("deepjscc", (3, 8, None), (3, 3, 3 / 32)),
        ("swinjscc", (16, 16, 1 / 24), (16, 16, 1 / 24)),
    ],
)
def test_suggested_train_command_makes_weights_for_the_link(
    name, requested, trained, codecs, cifar_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cifar_directory, "cifar-10-batches-bin")
    with pytest.raises(InvalidInput, match="run: hana-models train") as caught:
        codecs[name].plan(32, 32, *requested)
    assert ("nearest" in str(caught.value)) == (requested != trained)
    arguments = shlex.split(str(caught.value).partition("run: hana-models ")[2])
    index = arguments.index("--minutes")
    arguments[index : index + 2] = ["--steps", "3", "--preset", "tiny"]
    assert main(arguments) == 0
    hana_models.load(Path(arguments[-1], "final.safetensors")).plan(32, 32, *trained)


def test_no_train_command_is_suggested_where_it_would_not_help(codecs, tmp_path):
    with pytest.raises(InvalidInput, match=r"sends no pilots(?!.*hana-models train)"):
        codecs["deepjscc"].plan(32, 32, pilots=4)
    source = tmp_path / "my model.py"
    recipe = "from hana_models.recipe import Recipe\nclass Fit(Recipe):\n"
    recipe += "    def get_link_config(self, *args): return {'bias': True}\n"
    recipe += "FIT = Model({'cifar10': Variant(Linear, recipe=Fit())})\n"
    source.write_text(EXAMPLE.read_text() + recipe)
    for attribute, has_command in (("MODEL", False), ("FIT", True)):
        reference = f"{source}:{attribute}"
        system = find_model(reference).get_variant("cifar10").build_from_preset("tiny")
        save_checkpoint(tmp_path / "w.safetensors", system, reference, "cifar10", {})
        with pytest.raises(InvalidInput) as caught:
            hana_models.load(f"{reference}@{tmp_path / 'w.safetensors'}").plan(32, 32, 4, 4)
        assert (f"train {shlex.quote(reference)} " in str(caught.value)) == has_command

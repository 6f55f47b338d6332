"""Recipes, stages and the training loop."""

import itertools
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hana.errors import InvalidInput
from hana_channel.mimo import Channel
from hana_imaging.psnr import compute_psnr_db
from hana_models.checkpoint import load_checkpoint
from hana_models.cli import main
from hana_models.data.datasets import load_dataset
from hana_models.inference import transmit_pixels
from hana_models.recipe import Preset, Recipe, Stage
from hana_models.registry import find_model
from hana_models.training import trainer
from hana_models.training.config import ChannelDistribution
from hana_models.training.losses import TrainingLoss, compute_kl_divergence
from hana_models.training.optimizer import StageOptimizer
from helpers import EXAMPLE, ROOT, find_free_ports, run_command
from training_helpers import (
    are_tensors_equal,
    build_dataset,
    interrupt_training,
    read_progress,
    read_weights,
    run_training,
)

HANA_STAGE_NAMES = {"pretrain", "finetune", "stage1", "teacher", "stage2"}
HANA_RUN_STEPS = 50


@pytest.fixture(scope="module")
def hana_run(tmp_path_factory, cifar_directory):
    directory = tmp_path_factory.mktemp("hana")
    assert run_training("hana", cifar_directory, directory, steps=HANA_RUN_STEPS) == 0
    return directory


def test_stage_one_freezes_the_semantic_codec_and_stage_two_trains_it(hana_run):
    stages = {path.stem: read_weights(path) for path in hana_run.glob("*.safetensors")}
    assert set(stages) == HANA_STAGE_NAMES
    for prefix in ("encoder.", "decoder."):
        assert are_tensors_equal(stages["stage1"], stages["finetune"], prefix)
        assert are_tensors_equal(stages["teacher"], stages["finetune"], prefix)
        assert not are_tensors_equal(stages["stage2"], stages["stage1"], prefix)
    assert not are_tensors_equal(stages["teacher"], stages["stage1"], "send_adaptor.")


def test_teacher_shares_the_channel_and_noise_and_gets_no_gradient(cifar_directory):
    dataset = build_dataset(
        "hana", cifar_directory, Preset(batch_size=2), ChannelDistribution(), has_teacher=True
    )
    student = dataset.system
    teacher = find_model("hana").variants["cifar10"].build_from_preset("tiny", seed=1)
    batch = dataset[0]
    loss = TrainingLoss(student, dataset.recipe, Preset(), teacher)(batch)
    loss.backward()
    student_channel = batch.example.channel
    teacher_channel = batch.teacher_example.channel
    assert torch.equal(student_channel.h_true, teacher_channel.h_true)
    assert torch.equal(batch.example.noise, batch.teacher_example.noise)
    assert torch.equal(teacher_channel.csi.h_est, teacher_channel.h_true)
    assert not torch.equal(student_channel.csi.h_est, student_channel.h_true)
    assert {parameter.grad is None for parameter in teacher.parameters()} == {True}
    assert {parameter.grad is None for parameter in student.parameters()} == {False}
    assert loss > TrainingLoss(student, dataset.recipe, Preset(kl_weight=0), teacher)(batch)


def test_kl_divergence_is_of_the_student_from_the_teacher():
    student = torch.tensor([[0.9, 0.1]]).log()
    teacher = torch.tensor([[0.5, 0.5]]).log()
    assert float(compute_kl_divergence(student, teacher)) == pytest.approx(0.368064 / 2, rel=1e-4)


def test_stage_two_doubles_the_batch_size_and_its_steps_cost_more(hana_run):
    progress = read_progress(hana_run)
    steps = {name: stage["steps"] for name, stage in progress.items()}
    # Stage II has 12 of the 50 steps, at a cost of 8/3 each.
    assert steps == {"pretrain": 5, "finetune": 30, "stage1": 2, "teacher": 1, "stage2": 4}
    batch_sizes = {
        name: round(90 * stage["epochs"] / steps[name]) for name, stage in progress.items()
    }
    assert batch_sizes == {"pretrain": 4, "finetune": 4, "stage1": 4, "teacher": 4, "stage2": 8}


def test_plugin_defines_its_own_stages_and_hooks(tmp_path, cifar_directory):
    """The recipe is the manual's."""
    manual = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    recipe_source = re.search(r"```python\n(from hana_models.recipe .*?)```", manual, re.DOTALL)[1]
    (tmp_path / "staged.py").write_text(EXAMPLE.read_text() + recipe_source)
    model = f"{tmp_path / 'staged.py'}:MODEL"
    assert run_training(model, cifar_directory, tmp_path, "--learning-rate", 0.02, steps=4) == 0
    steps = {name: stage["steps"] for name, stage in read_progress(tmp_path).items()}
    assert steps == {"joint": 3, "decoder": 1}
    before = read_weights(tmp_path / "joint.safetensors")
    after = read_weights(tmp_path / "decoder.safetensors")
    assert are_tensors_equal(after, before, "encoder.")
    assert not are_tensors_equal(after, before, "decoder.")


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ((), "stages is empty"),
        ((Stage("a", 1), Stage("a", 1)), "two stages are named 'a'"),
        ((Stage("a", 1, init_stage="b"), Stage("b", 1)), "init_stage='b'"),
        ((Stage("a", 1, teacher="a"),), "teacher='a'"),
    ],
)
def test_recipe_rejects_invalid_stages(stages, message):
    with pytest.raises(InvalidInput, match=message):
        Recipe(stages)


@pytest.mark.precision
def test_interrupted_run_resumes_to_the_same_state(tmp_path, cifar_directory, monkeypatch):
    """SOAP refreshes its bases before and after the interruption, at steps 4 and 8."""
    assert run_training("hana-plus", cifar_directory, tmp_path / "expected", steps=10) == 0
    with monkeypatch.context() as patch:
        interrupt_training(patch, 5)
        assert run_training("hana-plus", cifar_directory, tmp_path / "resumed", steps=10) == 130
    assert read_progress(tmp_path / "resumed")["train"]["steps"] == 5
    assert run_training("hana-plus", cifar_directory, tmp_path / "resumed", steps=10) == 0
    expected = read_weights(tmp_path / "expected" / "resume.state")
    assert are_tensors_equal(read_weights(tmp_path / "resumed" / "resume.state"), expected)


def test_diverged_run_stops_and_keeps_its_last_good_weights(
    tmp_path, cifar_directory, monkeypatch, capsys
):
    apply_gradients = StageOptimizer.apply_gradients
    step_indices = itertools.count()

    def apply_corrupted_gradients(self):
        if next(step_indices) == 3:
            self.parameters[0].grad.fill_(torch.nan)
        return apply_gradients(self)

    monkeypatch.setattr(trainer, "MAX_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(StageOptimizer, "apply_gradients", apply_corrupted_gradients)
    assert run_training("hana-plus", cifar_directory, tmp_path) == 1
    message = capsys.readouterr().err
    assert "diverged at step 3" in message and "train.safetensors" in message
    assert load_checkpoint(tmp_path / "train.safetensors").training["validation_db"] > 10


def test_only_identical_stages_are_reused(tmp_path, cifar_directory, hana_run, capsys):
    flags = ("--reuse", hana_run)
    assert (
        run_training("swinjscc", cifar_directory, tmp_path / "a", *flags, steps=HANA_RUN_STEPS) == 0
    )
    assert "pretrain:" not in capsys.readouterr().out
    expected = read_weights(hana_run / "finetune.safetensors")
    assert are_tensors_equal(read_weights(tmp_path / "a" / "finetune.safetensors"), expected)
    assert run_training("swinjscc", cifar_directory, tmp_path / "b", *flags, steps=4) == 0
    assert "pretrain:" in capsys.readouterr().out


@pytest.mark.precision
@pytest.mark.parametrize(
    ("model", "flags", "stage_names"),
    [
        ("hana-plus", ["--antennas", "4x8", "--rician-k", "2"], {"train"}),
        ("hana", ["--correlation", "0.5"], HANA_STAGE_NAMES),
        ("deepjscc-v", [], {"pretrain", "finetune", "final"}),
    ],
)
def test_training_on_a_directory_of_images(tmp_path, photo_directory, model, flags, stage_names):
    assert run_training(model, photo_directory, tmp_path, *flags, steps=3) == 0
    paths = list(tmp_path.glob("*.safetensors"))
    assert {path.stem for path in paths} == stage_names
    assert min(load_checkpoint(path).training["validation_db"] for path in paths) > 5


@pytest.mark.precision
def test_hana_plus_trains_with_the_adaptor_and_distillation(tmp_path, cifar_directory):
    flags = ("--distil", "--config", '{"adaptor_depth": 1}')
    assert run_training("hana-plus", cifar_directory, tmp_path, *flags, steps=5) == 0
    assert len(load_checkpoint(tmp_path / "stage2.safetensors").system.adaptors) == 2


@pytest.mark.parametrize(("clock", "flags"), [("monotonic", []), ("process_time", ["--cpu-time"])])
def test_each_stage_stops_at_the_first_step_past_its_time_budget(
    tmp_path, cifar_directory, monkeypatch, clock, flags
):
    """Each step takes 1 s of a simulated clock. The stages' budgets are 1.2, 7.2 and 3.6 s."""
    monkeypatch.setattr(trainer, "time", SimpleNamespace(**{clock: itertools.count().__next__}))
    flags = ("--minutes", 0.2, *flags)
    assert run_training("deepjscc", cifar_directory, tmp_path, *flags, steps=None) == 0
    stages = read_progress(tmp_path).values()
    actual = [(stage["steps"], stage["seconds"], stage["done"]) for stage in stages]
    assert actual == [(2, 2, True), (8, 8, True), (4, 4, True)]


def test_splits_do_not_overlap(cifar_directory, photo_directory):
    splits = ("train", "validation", "test")
    assert [len(load_dataset(cifar_directory, split).images) for split in splits] == [90, 10, 20]
    heights = [
        [image.shape[0] for image in load_dataset(photo_directory, split).images]
        for split in splits[:2]
    ]
    assert heights == [[192, 192], [70]]


def test_invalid_input_is_reported_before_any_file_is_written(
    tmp_path, cifar_directory, hana_run, capsys
):
    (tmp_path / "images").mkdir()
    for name in "ab":
        (tmp_path / "images" / f"{name}.png").write_text("no")
    (tmp_path / "truncated").mkdir()
    (tmp_path / "truncated" / "data_batch_1.bin").write_bytes(b"123")
    output = tmp_path / "out"
    checkpoint = hana_run / "stage2.safetensors"
    for arguments, expected_message in (
        (("hana", tmp_path / "missing", output), "missing"),
        (("hana", tmp_path / "images", output), "a.png"),
        (("hana", tmp_path / "truncated", output), "data_batch_1.bin"),
        (("hana", cifar_directory, output, "--antennas", "4x8"), "the nearest is 4x4"),
        (("deepjscc", cifar_directory, output, "--ratio", "1/7"), "the nearest ratio is 1/6.857"),
        (("hana", cifar_directory, output, "--no-csi"), "sends no pilots"),
        (("hana", cifar_directory, output, "--reuse", tmp_path / "none"), "none"),
        (
            ("hana-plus", cifar_directory, output, "--config", '{"width": 50, "heads": 4}'),
            "multiple of heads (4)",
        ),
        (("hana", cifar_directory, output, "--config", '{"colour": 1}'), "colour"),
        (("deepjscc", cifar_directory, output, "--init", checkpoint), "stage2.safetensors"),
        (("hana", cifar_directory, output, "--init", "deepjscc"), "of 'deepjscc' on cifar10"),
        (("hana", cifar_directory, output, "--init", "avif-ldpc"), "'avif-ldpc' has no weights"),
        (
            ("hana", cifar_directory, output, "--init", "hanna"),
            "'hanna' is not a file or a trained",
        ),
        (
            ("hana", cifar_directory, output, "--init", "x.safetensors"),
            "cannot read the checkpoint",
        ),
        (("deepjscc", cifar_directory, hana_run), "differs in model"),
    ):
        assert run_training(*arguments) == 1
        assert expected_message in capsys.readouterr().err
    assert not output.exists()


@pytest.mark.parametrize(
    ("model", "data", "process_count"),
    [
        pytest.param("deepjscc-mimo", "cifar_directory", 2, marks=pytest.mark.precision),
        ("hana-plus", "photo_directory", 4),
    ],
)
def test_distributed_run_matches_a_single_process(tmp_path, request, model, data, process_count):
    directory = request.getfixturevalue(data)
    flags = ["train", model, "--preset", "tiny", "--data", directory, "--steps", 4]
    flags += ["--device", "cpu"]
    launcher = ["torchrun", "--nproc-per-node", process_count, "--master-addr", "127.0.0.1"]
    launcher += ["--master-port", find_free_ports(1)[0], "-m", "hana_models"]
    process = run_command(*launcher, *flags, "--out", tmp_path / "distributed")
    assert process.returncode == 0, process.stderr
    assert main([*map(str, flags), "--out", str(tmp_path / "single")]) == 0
    expected = read_weights(tmp_path / "single" / "resume.state")
    actual = read_weights(tmp_path / "distributed" / "resume.state")
    assert actual.keys() == expected.keys()
    # The optimizers' first moments follow the gradients of the global batch.
    moment_keys = [key for key in expected if key.endswith((".exp_avg", ".mean"))]
    expected_moments = torch.cat([expected[key].flatten() for key in moment_keys])
    actual_moments = torch.cat([actual[key].flatten() for key in moment_keys])
    assert (actual_moments - expected_moments).norm() < 0.02 * expected_moments.norm()
    weight_keys = [key for key in expected if not key.startswith("optimiser")]
    assert {torch.allclose(expected[key], actual[key], atol=1e-3) for key in weight_keys} == {True}


@pytest.mark.precision
def test_initialized_swinjscc_is_a_linear_codec_that_ignores_the_strongest_gain(photo):
    variant = find_model("swinjscc").variants["photos"]
    system = variant.build_from_preset("compact", seed=0)
    variant.recipe.initialize_weights(system, [torch.from_numpy(photo[128:].copy())])
    pixels = torch.from_numpy(photo[:256, :384].copy())
    nominal = Channel.draw([0], 18, 0)
    amplified = replace(
        nominal, h_true=1.2 * nominal.h_true, csi=replace(nominal.csi, s=1.2 * nominal.csi.s)
    )
    nominal_db, amplified_db = (
        compute_psnr_db(
            pixels.numpy(), transmit_pixels(system, pixels[None], channel).pictures[0].numpy()
        )
        for channel in (nominal, amplified)
    )
    assert nominal_db > 24 and amplified_db == pytest.approx(nominal_db, abs=0.1)

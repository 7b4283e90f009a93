import re
import subprocess
import sys
import urllib.error
import urllib.request
from importlib import metadata

import pytest
import torch

from camels_train.__main__ import EXTRA_MODULES
from camels_train.experiments.methods.base import Batch
from camels_train.experiments.runs.folder import RunFolder
from support.trainers import make_trainer

QUICK = "--tasks 3 --epochs 2"


def test_the_output_and_the_results_file(command, expected_backend):
    shown = command(f"train {QUICK}").output
    folder = RunFolder(command.folder / "runs" / "permuted-digits-camels-seed0")
    results = folder.read_results()
    assert results["format_version"] == 2
    assert results["backend"] == expected_backend
    assert results["config"]["tasks"] == 3
    assert [len(row) for row in results["accuracy_matrix"]] == [3, 3, 3]
    assert results["average_accuracy"] == pytest.approx(sum(results["accuracy_matrix"][-1]) / 3)
    assert f"Back end: {expected_backend}" in shown
    assert "task 3/3" in shown
    assert " ".join(f"{100 * a:.1f}" for a in results["accuracy_matrix"][-1]) in " ".join(
        shown.split()
    )


def test_both_terms_are_live_by_default(command):
    results = command.train(QUICK)
    assert len(results["diagnostics"]) == 3
    for task in results["diagnostics"][1:]:
        assert 0 < task["basis_rank"] < results["config"]["latent_dim"]
        assert task["manifold_gradient_norm"] > 0
        assert task["orthogonality_gradient_norm"] > 0


@pytest.mark.parametrize("method", ["camels", "er"])
def test_replay_keeps_what_fine_tuning_forgets(command, method):
    flags = "--scenario split --epochs 10 --buffer 100"
    assert command.train(f"{flags} --method {method}")["average_accuracy"] > 0.7
    assert command.train(f"{flags} --method sgd", out="sgd")["average_accuracy"] < 0.45


def test_camels_without_its_terms_is_replay(command):
    plain = command.train(f"{QUICK} --method er")["accuracy_matrix"]
    assert command.train(f"{QUICK} --lambda-man 0 --lambda-orth 0", "a")["accuracy_matrix"] == plain
    assert command.train(f"{QUICK} --lambda-orth 0", "b")["accuracy_matrix"] != plain
    assert command.train(f"{QUICK} --lambda-man 0", "c")["accuracy_matrix"] != plain


@pytest.mark.parametrize("scenario", ["permuted", "rotated", "split --protocol task"])
def test_the_seed_decides_the_result(command, scenario):
    first, again, other = (
        command.train(f"{QUICK} --scenario {scenario} --seed {seed} --overwrite")["losses"]
        for seed in (1, 1, 2)
    )
    assert first == again != other


SHORT = "--scenario split --tasks 2 --epochs 5 --batch-size 32"


def stored_samples(command):
    return RunFolder(command.folder / "run").read_checkpoint()["method"]["memory"]["stored"]


def test_a_single_task_forgets_nothing(command):
    results = command.train("--tasks 1 --epochs 10")
    assert results["average_accuracy"] > 0.85
    assert results["forgetting"] == results["backward_transfer"] == 0


def test_no_buffer_is_fine_tuning(command):
    without = command.train(f"{SHORT} --buffer 0")["losses"]
    assert without == command.train(f"{SHORT} --method sgd", "sgd")["losses"]


def test_a_buffer_of_one_is_replayed(command):
    assert command.train(f"{SHORT} --buffer 1")["losses"][-1]["replay"] > 0
    assert len(stored_samples(command)["y"]) == 1


def test_plain_sgd_steps_by_the_gradient():
    trainer = make_trainer(method="sgd", optimizer="sgd", lr=0.5)
    samples, weight = trainer.scenario.tasks[0].test, trainer.model.head.weight
    before = weight.detach().clone()
    trainer.step(Batch(samples.x, samples.y, 0))
    torch.testing.assert_close(weight.detach(), before - 0.5 * weight.grad)


@pytest.mark.parametrize(
    "flags",
    [
        "--memory-fill step --memory class",
        "--memory-draw bank",
        "--method derpp --memory forgetting",
    ],
)
def test_other_memories_are_even_over_classes_and_keep_the_first_task(command, flags):
    results = command.train(f"{SHORT} --buffer 100 --lambda-man 2 {flags}")
    assert results["accuracy_matrix"][-1][0] > 0.7
    assert stored_samples(command)["y"].bincount().tolist() == 10 * [10]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_float32_and_stores_exact_references(command, precision):
    flags = "--tasks 2 --epochs 2 --hidden-dim 32"
    exact, mixed = command.train(flags, "exact"), command.train(f"{flags} --precision {precision}")
    assert mixed["losses"] != exact["losses"]
    assert mixed["average_accuracy"] == pytest.approx(exact["average_accuracy"], abs=0.03)
    z_ref = RunFolder(command.folder / "run").read_checkpoint()["method"]["memory"]["stored"][
        "z_ref"
    ]
    assert not torch.equal(z_ref, z_ref.to(getattr(torch, precision)).float())


@pytest.mark.filterwarnings("always:z_ref has")
def test_a_full_span_is_warned_of(command):
    assert "smaller replay batch" in command(f"train {QUICK} --replay-batch 64").stderr


def test_a_data_set_on_disk_needs_no_download(command, mnist_folder):
    results = command.train(f"--data mnist --data-dir {mnist_folder} --tasks 2 --epochs 1")
    assert all((20 * accuracy).is_integer() for accuracy in results["accuracy_matrix"][-1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 3", "--epochs"),
        ("--method replay", "'camels'"),
        ("--tasks 0", "--tasks must be at least 1, got 0"),
        ("--tasks many", "not a valid integer"),
        ("--lr nan", "--lr must be a finite number"),
        ("--lambda-man -1", "--lambda-man must be at least 0"),
        ("--data imagenet", "digits, mnist"),
        ("--scenario split --tasks 11", "Use --tasks 10 or fewer"),
        ("--scenario split --protocol domain --tasks 10", "Use --tasks 5 or fewer"),
        ("--device gpu", "--device must be cpu, cuda or cuda:N"),
        ("--device cuda:99", "camels doctor"),
        ("--set alpha=1", "camels has no option 'alpha'"),
        ("--method derpp --set alpha", "--set takes NAME=NUMBER"),
        ("--method derpp --set beta=-1", "beta must be at least 0"),
        ("--set lr=1", "use --lr"),
        ("--task-shares 1,2", "--task-shares must be"),
        ("--stream --lr-schedule cosine", "gives the tasks away"),
        ("--stream --method joint", "joint needs the tasks"),
        ("--method ewc --classifier prototype", "needs a method with a memory"),
        ("--momentum 0.9", "--momentum is for --optimizer sgd"),
        ("--latent-dim 2000000000 --hidden-dim 100000", "Out of memory"),
        ("--latent-dim 1000000000000", "--latent-dim must be below"),
        ("--batch-size 100000000000000000000", "--batch-size must be at most"),
        ("--tasks 1000000", "--tasks is 1,000,000, and the limit is 1,000"),
        ("--seeds 1000000", "--seeds is 1,000,000, and the limit is 1,000"),
        ("--seeds 0", "--seeds must be at least 1"),
        ("--set out=1", "--set takes NAME=NUMBER"),
        ("--optimizer sgd --lr 1e38 --weight-decay 1", "diverged in task 1"),
        ("--resume --overwrite", "not both"),
    ],
)
def test_a_wrong_flag_gets_a_short_message(command, flags, message):
    assert message in command.error(f"train {flags}")


def test_a_failed_download_says_what_to_do(command, monkeypatch):
    def offline(*_, **__):
        raise urllib.error.URLError("no route to host")

    monkeypatch.setattr(urllib.request, "urlopen", offline)
    for name in ("mnist", "fashion-mnist", "cifar10", "cifar100"):
        message = command.error(f"train --data {name} --out run")
        assert f"Could not read or download {name}" in message
        assert "--data digits" in message
    assert not (command.folder / "run").exists()


def test_a_run_is_never_overwritten_unasked(command):
    before = command.train(QUICK)
    assert "--overwrite" in command.error("train --out run")
    assert "--epochs was 2 and is now 3" in command.error(
        "train --out run --tasks 3 --epochs 3 --resume"
    )
    command.error("train --out run --overwrite --scenario split --tasks 11")
    assert RunFolder(command.folder / "run").read_results() == before


@pytest.mark.parametrize("epochs_done", [1, 2, 3])
def test_an_interrupted_run_resumes_to_the_same_end(command, monkeypatch, epochs_done):
    write = RunFolder.write_checkpoint

    def write_then_interrupt(folder, state):
        write(folder, state)
        if state["history"]["epochs_done"] == epochs_done:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_checkpoint", write_then_interrupt)
        assert "--resume" in command.error(f"train {QUICK} --out run")
    resumed, undisturbed = command.train(f"{QUICK} --resume"), command.train(QUICK, "other")
    assert resumed | {"seconds": 0} == undisturbed | {"seconds": 0}


def test_without_the_extra_it_says_what_to_install():
    hide = f"import sys; sys.modules.update(dict.fromkeys({EXTRA_MODULES}))"
    code = f"{hide}; import camels_train.__main__ as m; m.main()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert 'pip install ".[train]"' in done.stderr
    assert "Traceback" not in done.stderr


def test_the_command_looks_for_just_the_packages_of_the_extra():
    # Other tools bring packages along, so a wrong name would show only on a fresh install.
    extra = {
        re.match(r"[\w-]+", requirement)[0]
        for requirement in metadata.requires("camels-ext")
        if requirement.endswith('extra == "train"')
    }
    packages = metadata.packages_distributions()
    assert {packages[module][0].lower().replace("_", "-") for module in EXTRA_MODULES} == extra

"""What --help says of the flags, and what is said of a flag that has no effect."""

import re

import pytest

import camels_train
from camels_ext.recipes import recipe
from camels_train.cli.defaults import describe_defaults
from camels_train.config.settings import METHOD_GROUPS, flag
from camels_train.experiments import methods
from camels_train.experiments.runs.planning import make_plan
from camels_train.experiments.runs.request import Objects
from support.own_tasks import three_tasks, train
from support.quick_methods import QUICK_OPTIONS

showing_warnings = pytest.mark.filterwarnings("always:--.* not used")


def test_help_shows_the_weights_that_are_used(command, small_runs):
    shown = " ".join(command("train --help").output.split())
    pattern = (
        r"--lambda-man FLOAT .*?\[default: (\d+) \(your own data: (\d+)\); .*?camels- ?plus: (\d+)"
    )
    used = [
        command.train(f"--tasks 1 --epochs 1 {flags}", f"run{number}")["config"]["lambda_man"]
        for number, flags in enumerate(["", f"--data {small_runs.data}", "--method camels-plus"])
    ]
    assert list(map(float, re.search(pattern, shown).groups())) == used
    assert used[:2] == [recipe("camels", use).lambda_man for use in ("benchmark", "own-data")]
    assert "derpp alpha" in shown


def test_help_names_each_method_that_has_a_default_of_its_own():
    assert describe_defaults("optimizer") == "adam; agem, gem, ogd: sgd"
    assert describe_defaults("old_class_margin") == "0; camels-plus: 0.55"


@showing_warnings
@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--method er --lambda-man 3", "--lambda-man is not used by the method er."),
        ("--method ewc --buffer 5 --memory class", "--buffer, --memory are not used by the method"),
        ("--buffer 0 --lambda-orth 1", "--lambda-orth is not used with --buffer 0."),
        ("--method derpp --buffer 0 --set alpha=1", "alpha is not used with --buffer 0."),
        ("--lambda-man 0 --lambda-orth 0 --backend reference", "--backend is not used while"),
        ("--rotation-step 5", "--rotation-step is not used with --scenario permuted."),
        ("--protocol task", "--protocol is not used with --scenario permuted."),
        ("--staging 9", "--staging is not used without --stream."),
        ("--width 8", "--width is not used by --model mlp."),
        (
            "--image-size 16 --label-column a",
            "--image-size, --label-column are not used for digits",
        ),
        ("--data-dir elsewhere", "--data-dir is not used for digits."),
    ],
)
def test_a_flag_without_effect_is_named(command, flags, warning):
    result = command(f"train --tasks 1 --epochs 1 {flags}")
    assert result.exit_code == 0
    assert f"Warning: {warning}" in result.stderr
    assert result.stderr.count("not used") == 1


@showing_warnings
def test_flags_that_have_effect_raise_no_warning(command):
    flags = "--scenario split --protocol task --tasks 1 --epochs 1 --buffer 9 --hidden-dim 8"
    assert "not used" not in command(f"train {flags} --lambda-man 1").stderr


def test_an_own_model_has_no_use_for_our_sizes():
    with pytest.warns(UserWarning, match="--latent-dim is not used by your own model"):
        train(latent_dim=3, epochs=1)


def test_test_data_that_validation_replaces_is_named():
    with pytest.warns(UserWarning, match="test= is not used with validation="):
        train(test=three_tasks(), validation=0.2, epochs=1)


HOW = ("backend",)  # which does not change the result
CHANGED = {
    **{"buffer": 5, "replay_batch": 3, "memory": "reservoir", "memory_fill": "step"},
    **{"memory_select": "coverage", "memory_draw": "bank", "old_class_margin": 2.0},
    **{"lambda_man": 7.0, "lambda_orth": 7.0, "lambda_anchor": 7.0, "reduction": "pairs"},
}


@pytest.mark.parametrize("method", methods.NAMES)
def test_each_flag_of_the_methods_changes_the_run_or_is_named(method):
    """The converse too: one that is named changes nothing."""
    assert {name for group in METHOD_GROUPS for name in group.declared()} == {*CHANGED, *HOW}
    common = {"method": method, "epochs": 1, "batch_size": 16, "buffer": 14, "replay_batch": 4}
    common |= QUICK_OPTIONS.get(method, {})
    common |= {"memory": "task-class", "memory_fill": "task", "memory_select": "random"}

    def weights(**change):
        return train(**common | change).model.network.head.weight.tolist()

    usual = weights()
    for name, value in CHANGED.items():
        unused = make_plan(common | {name: value}, Objects()).unused
        is_named = any(re.search(rf"{flag(name)}[, ]", sentence) for sentence in unused)
        assert (weights(**{name: value}) == usual) == is_named, name


def test_a_method_cannot_change_the_options_that_its_run_stored():
    class Decaying(camels_train.Method):
        class Options(camels_train.Method.Options):
            strength: float = 1.0

        def end_task(self, samples, task):
            self.options.strength /= 2

    with pytest.raises(AttributeError, match="strength is read-only"):
        camels_train.train(three_tasks(), method=Decaying, epochs=1)

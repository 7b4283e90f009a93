import importlib
import re
import runpy

import pytest

integrations = pytest.mark.integrations


@pytest.mark.parametrize(
    "name",
    [
        "plain_loop",
        pytest.param("with_avalanche", marks=integrations),
        pytest.param("with_lightning", marks=integrations),
    ],
)
def test_a_classifier_keeps_its_earlier_classes(name):
    main = importlib.import_module(name).main
    assert main() > 0.85
    assert main(capacity=0, epochs=4) < 0.4


def test_a_closed_form_head_gains_from_an_encoder_that_adapts():
    frozen, adapted = importlib.import_module("closed_form_head").main()
    assert adapted > max(0.93, frozen + 0.02)


def test_the_autoencoder_keeps_its_earlier_digits():
    main = importlib.import_module("autoencoder").main
    assert main(epochs=5) < 0.85 * main(capacity=0, epochs=5)


def test_an_own_method_is_compared_with_ours(capsys):
    runpy.run_module("own_method")
    rows = re.findall(r"^(\S+) +3 +([\d.]+) ± ", capsys.readouterr().out, re.MULTILINE)
    assert [method for method, _ in rows] == ["WeightedReplay", "er", "camels-plus"]
    assert min(float(accuracy) for _, accuracy in rows) > 70


@integrations
def test_gram_anchoring_holds_the_patches_of_dinov2(capsys, monkeypatch):
    example = importlib.import_module("gram_anchoring")
    monkeypatch.setattr(example, "BATCH", 2)
    free, anchored = example.main(steps=20, images=15)
    assert 0 < anchored.drift < 0.6 * free.drift
    assert "ms in plain PyTorch" in capsys.readouterr().out


@integrations
def test_the_text_encoder_keeps_its_earlier_topics():
    main = importlib.import_module("text_encoder").main
    assert main(steps=8) > main(capacity=0, steps=8) + 0.15

import pytest
import torch
from torch.nn import functional as F

from camels_train.config.settings import ModelSettings
from camels_train.experiments.augment import crop_and_flip
from camels_train.experiments.models.encoders import build_encoder
from camels_train.experiments.runs.folder import RunFolder
from support.trainers import group, make_trainer


def weights(model, width):
    encoder = build_encoder(
        group(ModelSettings, model=model, width=width, latent_dim=10), (3, 32, 32)
    )
    return sum(weight.numel() for weight in encoder.parameters())


def test_resnet18_has_the_usual_size_for_cifar10():
    assert weights("resnet18", 64) == 11_173_962


def test_the_width_scales_dla():
    assert weights("dla", 32) == pytest.approx(4 * weights("dla", 16), rel=0.02)


@pytest.mark.parametrize("model", ["mlp", "plain-mlp", "dla", "resnet18"])
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28)])
def test_every_weight_reaches_the_embedding(model, shape):
    encoder = build_encoder(group(ModelSettings, model=model, width=6), shape)
    z = encoder(torch.randn(4, *shape))
    assert z.shape == (4, 64)
    assert all(g.any() for g in torch.autograd.grad(z.square().sum(), list(encoder.parameters())))


def test_crop_and_flip_reaches_every_shift_and_nothing_else():
    image = torch.arange(1, 129, dtype=torch.uint8).view(2, 8, 8)
    crops = [F.pad(image, (1,) * 4)[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops]).unique(dim=0)
    assert torch.equal(crop_and_flip(image.expand(400, -1, -1, -1)).unique(dim=0), expected)


def test_the_prototype_classifier_takes_the_nearest_class_mean(command):
    results = command.train("--scenario split --tasks 2 --epochs 2 --classifier prototype")
    assert results["accuracy_matrix"][0][1] == 0  # no prototypes for those classes yet
    state = RunFolder(command.folder / "run").read_checkpoint()
    fresh = make_trainer(scenario="split", tasks=2)
    model, scenario, stored = fresh.model, fresh.scenario, state["method"]["memory"]["stored"]
    model.load_state_dict(state["model"])
    means = [F.normalize(model.embed(stored["x"][stored["y"] == c])).mean(0) for c in range(10)]
    test = scenario.tasks[0].test
    nearest = F.cosine_similarity(model.embed(test.x)[:, None], torch.stack(means), dim=2).argmax(1)
    assert results["accuracy_matrix"][1][0] == int((nearest == test.y).sum()) / len(test)


@pytest.mark.parametrize("protocol", ["class", "domain", "task"])
def test_a_convolutional_run_under_each_protocol(command, protocol):
    flags = "--model dla --width 4 --augment crop-flip --tasks 2 --epochs 1 --batch-size 337"
    results = command.train(f"--scenario split --protocol {protocol} {flags}")
    assert results["diagnostics"][1]["manifold_gradient_norm"] > 0

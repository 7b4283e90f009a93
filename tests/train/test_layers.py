"""The head gets some of a pretrained encoder's earlier layers."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import camels_train
from camels_train import Classifier
from support import backbones, families
from support.fitted_runs import SMALL

pytestmark = pytest.mark.integrations

IMAGES = backbones.digit_images(range(3), slice(400))
TEXTS = backbones.sentences(["red", "blue"], 120)


def saved(folder, family):
    if family == "bert":
        return backbones.save_bert(folder), TEXTS
    if family.startswith("test_"):
        data = {} if "vit" in family else {"input_size": (3, 32, 32)}
        return families.save_timm(folder, family, **data), IMAGES
    return families.save_hub_images(folder, family), IMAGES


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("bert", [0, 2]),
        ("dinov2", [1, 2, 3, 4]),
        ("convnext", [1, 2, 3]),
        ("test_resnet", [1, 2, 3]),
    ],
)
def test_the_head_gets_their_means_and_the_user_the_same_embeddings(tmp_path, family, layers):
    folder, (x, y) = saved(tmp_path / "encoder", family)
    several, last = (Classifier(folder, layers=n, **SMALL).fit(x, y) for n in ("several", "last"))
    np.testing.assert_allclose(several.embed(x), last.embed(x), atol=1e-6)
    assert last.learner_.network.head.in_features == last.embed(x).shape[1]

    encoder = several.learner_.network.encoder
    outputs = encoder.block_outputs(row := encoder.example())
    own = [outputs[n][:, family == "dinov2" :] for n in layers]
    means = [each.mean(dim=1 if each.ndim == 3 else (2, 3)) for each in own]
    parts = encoder(row).split([*(mean.shape[1] for mean in means), encoder.own_width], dim=1)
    for part, mean in zip(parts, means, strict=False):
        torch.testing.assert_close(F.normalize(part), F.normalize(mean))

    several.save(tmp_path / "run")
    for copy in (pickle.loads(pickle.dumps(several)), Classifier.load(tmp_path / "run")):
        np.testing.assert_allclose(copy.predict_proba(x), several.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "test_resnet"])
def test_runs_merge_only_on_the_same_layers(tmp_path, family):
    folder, data = saved(tmp_path / "encoder", family)
    for name in ("several", "last"):
        camels_train.fit(tmp_path / name, data, backbone=folder, layers=name, **SMALL)
    with pytest.raises(ValueError, match="the same --layers"):
        camels_train.merge(tmp_path / "both", [tmp_path / "several", tmp_path / "last"])


@pytest.mark.parametrize("family", ["dinov2", "vit", "test_vit3", "test_resnet"])
@pytest.mark.parametrize("cache", [0, 100])
def test_adapting_runs_the_frozen_blocks_once(tmp_path, family, cache):
    from camels_train.learner.inputs.image_encoder import Pixels

    folder, (x, y) = saved(tmp_path / "encoder", family)
    with mock.patch.object(Pixels, "forward", autospec=True, side_effect=Pixels.forward) as spy:
        results = camels_train.fit(
            tmp_path / "run", (x, y), backbone=folder, adapt=True, image_cache=cache, **SMALL
        )
    assert results["encoder_moved"]
    assert len(x) < sum(len(call.args[1]) for call in spy.call_args_list) < len(x) + 10

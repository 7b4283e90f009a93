"""Methods that a user writes in their own script."""

import copy
from typing import Literal

import pytest
import torch
from torch import nn

from camels_train import MemoryMethod, Method, learn, option
from support.own_tasks import FEATURES, clusters, train
from support.small_runs import assert_same_course
from support.stored_runs import interrupted_at_step


class Typed(Method):
    class Options(Method.Options):
        weight: float = option(1.0, at_least=0)
        every: int = 2
        smooth: bool = False
        norm: Literal["l1", "l2"] = "l2"

    defaults = {"weight_decay": 0.25}

    def diagnose(self, batch):
        return {"every": self.options.every}


class Distilling(MemoryMethod):
    """Has state of each kind that a checkpoint keeps."""

    saved = ("teacher", "steps", "means")

    def setup(self):
        self.teacher = nn.Linear(16, self.model.head.out_features)
        self.steps, self.means = 0, []

    def losses(self, batch):
        z = self.model.embed(batch.x)
        held = (self.teacher(z.detach()).detach() - self.model.logits(z)).square().mean()
        loss = self.task_loss(*batch) + (sum(self.means) + self.steps) / 1000 * held
        return {"loss": loss, "stored": torch.tensor(float(len(self.memory)))}

    def end_step(self, batch):
        super().end_step(batch)
        self.steps += 1

    def end_task(self, samples, task):
        super().end_task(samples, task)
        self.teacher.weight.data.copy_(self.model.head.weight)
        self.means.append(samples.x.mean())


def test_the_base_is_fine_tuning():
    assert_same_course(train(method=Method), train(method="sgd"))


def test_options_keep_their_types_and_are_stored():
    results = train(method=Typed, weight=3, every=5, smooth=True, norm="l1")
    options = results["config"]["options"]
    assert options == {"weight": 3, "every": 5, "smooth": True, "norm": "l1"}
    assert list(map(type, options.values())) == [float, int, bool, str]
    assert results["diagnostics"] == 3 * [{"every": 5}]
    assert results["config"]["weight_decay"] == 0.25
    assert train(method=Typed, weight_decay=0)["config"]["weight_decay"] == 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"weight": -1}, "weight must be at least 0"),
        ({"weight": True}, "weight must be a finite number"),
        ({"every": 2.5}, "every must be a whole number"),
        ({"smooth": 1}, "smooth must be true or false"),
        ({"norm": "l3"}, "norm must be one of l1, l2"),
        ({"wieght": 1}, "Typed has no option 'wieght'. Its options: every, norm, smooth, weight"),
    ],
)
def test_a_wrong_value_of_an_option(given, message):
    with pytest.raises(ValueError, match=message):
        train(method=Typed, **given)


def with_options(base, options_base, annotations, **defaults):
    options = type("Options", (options_base,), {"__annotations__": annotations, **defaults})
    return type("Mine", (base,), {"Options": options})


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (with_options(Method, Method.Options, {"sizes": list}, sizes=[]), "must be a bool, an int"),
        (with_options(Method, Method.Options, {"lr": float}, lr=1), "has the name of a setting"),
        (with_options(Method, Method.Options, {"alpha": float}), "alpha has no default"),
        (with_options(MemoryMethod, Method.Options, {}), r"must inherit MemoryMethod\.Options"),
        (type("Mine", (Method,), {"losses": lambda *_: torch.ones(())}), "must return a dict"),
        (with_options(Method, Method.Options, {}, alpha=1.0), r"alpha needs a type"),
        (type("Mine", (Method,), {"saved": "steps"}), r"Mine\.saved must be a tuple"),
        (type("Mine", (Method,), {"diagnose": lambda *_: 1.0}), "diagnose must return a dict"),
    ],
)
def test_a_fault_in_the_method_is_named(method, message):
    with pytest.raises(ValueError, match=message):
        train(method=method)


def test_saved_state_makes_a_resumed_run_exact(tmp_path):
    def stop(progress):
        if (progress.task, progress.done) == (2, 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(method=Distilling, out=tmp_path, on_progress=stop)
    with pytest.raises(ValueError, match=r"stores no code.*method="):
        train(out=tmp_path, resume=True)
    whole = train(method=Distilling)
    assert_same_course(train(method=Distilling, out=tmp_path, resume=True), whole)
    assert [entry["stored"] for entry in whole["losses"][::2]] == [0, 32, 64]


class WithoutForgetting(Method):
    saved = ("teacher",)
    teacher = None

    def losses(self, batch):
        loss = self.task_loss(*batch)
        if self.teacher is not None:
            old = self.teacher(batch.x)
            assert not old.requires_grad
            loss = loss + (self.model(batch.x)[:, : old.shape[1]] - old).square().mean()
        return {"loss": loss}

    def end_task(self, samples, task):
        self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)


def test_a_copy_of_the_model_resumes_in_its_mode_and_keeps_its_classes(tmp_path):
    def noisy():
        return nn.Sequential(nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.Dropout(0.2))

    own = {"model": noisy, "method": WithoutForgetting}
    with interrupted_at_step(13):
        train(out=tmp_path, **own)
    assert_same_course(train(out=tmp_path, resume=True, **own), train(**own))
    assert learn(tmp_path, [clusters([6, 7])], epochs=1, **own).model.classes == list("01234567")


def test_a_module_that_could_not_be_made_again_is_refused_when_saved(tmp_path):
    class Late(WithoutForgetting):
        def end_task(self, samples, task):
            self.teacher = nn.Linear(2, 2)

    with pytest.raises(ValueError, match=r"Late\.teacher could not be loaded again"):
        train(method=Late, out=tmp_path)


def test_state_that_could_not_be_read_back_is_refused_at_once(tmp_path):
    class Pickling(Method):
        saved = ("where",)
        where = tmp_path

    with pytest.raises(ValueError, match="Save tensors and plain values only"):
        train(method=Pickling, out=tmp_path)
    assert not list(tmp_path.glob("checkpoint*"))

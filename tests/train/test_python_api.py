import doctest
import json
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import camels_train
from camels_train import api
from support import processes
from support.own_tasks import FEATURES, clusters, encoder, three_tasks, train
from support.small_runs import assert_same_course


class OneByOne(Dataset):
    def __init__(self, x, y, noise=0.0):
        self.x, self.y, self.noise = x, y, noise

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        draw = random.random() + np.random.rand() + torch.rand(()) if self.noise else 0
        return self.x[row] + self.noise * draw, int(self.y[row])


def test_the_command_and_the_call_give_the_same(command):
    stored = command.train("--tasks 2 --epochs 1 --method derpp --set alpha=0.2")
    results = camels_train.train(tasks=2, epochs=1, method="derpp", alpha=0.2)
    assert dict(results) | {"seconds": 0} == stored | {"seconds": 0}
    assert results.folder is None
    assert [path.name for path in command.folder.iterdir()] == ["run"]


def test_the_docstrings_examples():
    assert tuple(doctest.testmod(api)) == (0, 2)


def test_own_tasks_are_learned_and_kept():
    kept, forgotten = train(epochs=5), train(epochs=5, method="sgd")
    assert np.allclose(kept["accuracy_matrix"], np.tri(3), atol=1 / 8)  # one test sample
    assert forgotten["average_accuracy"] < 0.7
    x, y = clusters(range(6), per_class=3)
    assert kept.model.predict(x).labels == [str(label) for label in y.tolist()]


@pytest.mark.parametrize("wrap", [TensorDataset, OneByOne, lambda x, y: (x.numpy(), y.numpy())])
def test_every_form_of_the_same_tasks_trains_alike(wrap):
    assert_same_course(train([wrap(*task) for task in three_tasks()]), train())


def test_settings_in_their_natural_types():
    natural = train(device=torch.device("cpu"), task_shares=[1, 0.5])
    assert natural["config"] == train(task_shares="1,0.5")["config"]


def test_results_can_be_pickled_and_say_what_they_predict_from():
    x, y = clusters(range(6), per_class=2)
    model = train(classifier="prototype").model
    assert pickle.loads(pickle.dumps(model)).predict(x).labels == model.predict(x).labels
    with pytest.raises(ValueError, match="an array with a row for each sample"):
        model.predict(TensorDataset(x, y))


def test_test_data_in_another_order_is_noticed():
    with pytest.warns(UserWarning, match="tested on classes that it does not train on"):
        train(test=three_tasks()[::-1], protocol="task")


def test_one_set_is_split_by_class():
    matrix = train(clusters(range(6)), tasks=2, epochs=5)["accuracy_matrix"]
    assert matrix == [[1, 0], [1, 1]]


def test_given_test_data_is_what_is_scored():
    swapped = [(x, y.flip(0)) for x, y in three_tasks()]
    assert train(test=swapped, epochs=5)["accuracy_matrix"][-1] == [0, 0, 0]


def test_a_datasets_random_transform_follows_the_seed():
    tasks = [OneByOne(*task, noise=0.1) for task in three_tasks()]
    first, again, other = (train(tasks, seed=seed)["losses"] for seed in (1, 1, 2))
    assert first == again != other


def test_the_callers_model_and_data_are_left_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), encoder()).eval()
    before, tasks = {k: v.clone() for k, v in model.state_dict().items()}, three_tasks()
    trained = train(tasks, model=model).model.network.encoder
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(tasks, three_tasks(), rtol=0, atol=0)
    assert not model.training
    assert not torch.equal(trained[1][0].weight, model[1][0].weight)


def process_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_num_threads(),
        list(warnings.filters),
        torch.is_grad_enabled(),
        torch.tensor(1e-40).mul(1).item(),  # 0 if subnormal numbers are being flushed
    )


def test_calls_leave_the_process_as_it_was_even_if_they_fail(tmp_path):
    torch.set_num_threads(2)
    with torch.no_grad():
        before = process_state()
        train(out=tmp_path, seeds=2)
        camels_train.learn(tmp_path / "seed-0", [clusters([6, 7])], model=encoder, epochs=1)
        camels_train.load(tmp_path / "seed-0", model=encoder).predict(clusters([0])[0])
        camels_train.table(tmp_path)
        with pytest.raises(ValueError, match="diverged"):
            train(optimizer="sgd", lr=1e38, weight_decay=1)
        assert process_state() == before


def test_the_first_call_leaves_the_warning_filters_too():
    """It is the one that imports NumPy, SciPy and scikit-learn."""
    code = (
        "import warnings, torch; before = list(warnings.filters); import camels_train as c;"
        "from camels_train import MemoryMethod, Results;"
        "c.train(tasks=1, epochs=1); assert warnings.filters == before, warnings.filters"
    )
    processes.finish(processes.start("-c", code))


def test_a_run_with_an_own_model_is_loaded_and_learns_on(tmp_path):
    results = train(out=tmp_path, epochs=5)
    assert json.loads((tmp_path / "results.json").read_text()) == dict(results)
    x, _ = clusters(range(8), per_class=1)
    loaded = camels_train.load(tmp_path, model=encoder)
    assert torch.equal(loaded.predict(x).embeddings, results.model.predict(x).embeddings)
    stage = camels_train.learn(tmp_path, [clusters([6, 7])], model=encoder, epochs=8)
    assert stage.folder == tmp_path / "stage-2"
    assert camels_train.load(tmp_path, model=encoder).predict(x).labels == list("01234567")
    with pytest.raises(ValueError, match=r"stores no code.*model="):
        camels_train.load(tmp_path)
    with pytest.raises(ValueError, match=r"checkpoint\.pt .*does not fit this model"):
        camels_train.load(tmp_path, model=nn.Linear(FEATURES, 16))


def test_progress_reaches_the_end_of_each_task():
    seen = []
    train(on_progress=seen.append)
    assert [(p.task, p.tasks, p.done) for p in seen] == [
        (task, 3, done) for task in range(3) for done in (0.5, 1)
    ]


X, Y = clusters([0, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": []}, "data holds no tasks"),
        ({"data": [(X, Y), (X[:0], Y[:0])]}, r"data\[1\] holds no samples"),
        ({"data": [(X, Y[1:])]}, r"data\[0\]: y"),
        ({"data": [(X, Y), (X[:, :5], Y)]}, r"data\[1\]: x"),
        ({"data": [(X / 0, Y)]}, r"data\[0\]: x"),
        ({"data": [DataLoader(TensorDataset(X, Y))]}, r"Give its \.dataset"),
        ({"data": X}, r"must be a pair \(x, y\)"),
        ({"test": (X, Y)}, "a list of 3, one for each task"),
        ({"tasks": [(X, Y)]}, "Give the tasks themselves as data="),
        ({"model": 3}, "model must be a name"),
        ({"model": lambda: 3}, r"must return a torch\.nn\.Module"),
        ({"model": nn.LSTM(FEATURES, 4)}, "tensor of embeddings, and gave tuple"),
        ({"method": nn.Linear}, r"subclass of camels_train\.Method"),
        ({"method": "replay"}, "must be one of agem"),
        ({"batchsize": 3}, r"Did you mean batch_size\?"),
        ({"epochs": 1.5}, "must be a whole number"),
        ({"resume": True}, "give out="),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        train(**arguments)

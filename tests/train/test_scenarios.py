import pytest
import torch

from camels_train.config.settings import DataSettings, ScenarioSettings
from camels_train.data import load_dataset
from camels_train.experiments.scenarios import build_scenario, rotate
from camels_train.metrics import summarise
from support.trainers import group, make_trainer


@pytest.fixture(scope="module")
def digits():
    return load_dataset(group(DataSettings))


def scenario_of(dataset, **settings):
    return build_scenario(group(ScenarioSettings, **settings), dataset, "digits", seed=0)


def test_a_permutation_is_shared_by_a_tasks_training_and_test_data(digits):
    first, *others = scenario_of(digits, tasks=3).tasks

    def pixel_histories(task):
        return torch.cat([task.train().x, task.test.x]).flatten(1).T.tolist()

    for task in others:
        assert pixel_histories(task) != pixel_histories(first)
        assert sorted(pixel_histories(task)) == sorted(pixel_histories(first))
    assert not torch.equal(others[0].test.x, others[1].test.x)


def test_rotated_tasks_turn_by_the_step(digits):
    tasks = scenario_of(digits, scenario="rotated", tasks=3, rotation_step=90).tasks
    for turns, task in enumerate(tasks):
        expected = digits.test.x.rot90(turns, (2, 3))
        torch.testing.assert_close(task.test.x, expected, atol=1e-4, rtol=0)


def test_rotation_keeps_bytes_and_channels():
    images = torch.randint(256, (2, 3, 6, 6), dtype=torch.uint8)
    assert torch.equal(rotate(images, 90), images.rot90(1, (2, 3)))


@pytest.mark.parametrize(
    ("protocol", "labels", "live"),
    [
        ("class", [4, 5, 6], range(10)),
        ("domain", [0, 1, 2], range(4)),
        ("task", [4, 5, 6], [4, 5, 6]),
    ],
)
def test_split_protocols(digits, protocol, labels, live):
    trainer = make_trainer(scenario="split", protocol=protocol, tasks=3)
    scenario = trainer.scenario
    assert [task.name for task in scenario.tasks] == ["0, 1, 2, 3", "4, 5, 6", "7, 8, 9"]
    assert sum(len(task.train()) for task in scenario.tasks) == len(digits.train)
    middle = scenario.tasks[1].test
    assert middle.y.unique().tolist() == labels
    logits = trainer.model(middle.x, 1)
    assert logits[0].isfinite().nonzero()[:, 0].tolist() == list(live)


def test_validation_comes_from_the_training_data_alone(digits):
    held = load_dataset(group(DataSettings, validation=0.2))
    assert len(held.test) == pytest.approx(0.2 * len(digits.train), abs=5)
    together = torch.cat([held.train.x, held.test.x]).tolist()
    assert sorted(together) == sorted(digits.train.x.tolist())


def test_the_summary_of_an_accuracy_matrix():
    matrix = [[0.8, 0.99, 0.1], [0.9, 0.7, 0.1], [0.6, 0.8, 1.0]]
    expected = {"average_accuracy": 0.8, "forgetting": 0.1, "backward_transfer": -0.05}
    assert summarise(matrix) == pytest.approx(expected)

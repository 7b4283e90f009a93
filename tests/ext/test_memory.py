import io
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from camels_ext.memory import ReplayMemory


def offer(memory, task, class_sizes, start=0):
    """Every field of a sample can be told from its x, so that a mixed-up row shows."""
    y = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    x = torch.stack([start + torch.arange(len(y)), y, torch.full_like(y, task)], dim=1)
    memory.add(x, y, 2.0 * x, task)


def assert_rows_belong_together(batch):
    assert torch.equal(batch.x[:, 1], batch.y)
    assert torch.equal(batch.x[:, 2], batch.task_ids)
    assert torch.equal(2.0 * batch.x, batch.z_ref)
    assert len(batch.x.unique(dim=0)) == len(batch.x)


def cells(batch):
    return Counter(zip(batch.task_ids.tolist(), batch.y.tolist(), strict=True))


def assert_even(held, available):
    """No group has two more than one that could have had another."""
    for group, count in available.items():
        assert held[group] == count or held[group] >= max(held.values(), default=0) - 1


def assert_balanced(batch, available):
    per_task = Counter()
    for (task, _), count in available.items():
        per_task[task] += count
    assert_even(Counter(batch.task_ids.tolist()), per_task)
    for task in per_task:
        own = {cell: count for cell, count in available.items() if cell[0] == task}
        assert_even(Counter({cell: cells(batch)[cell] for cell in own}), own)


task_lists = st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=5), min_size=1, max_size=5)


@given(task_lists, st.integers(1, 80), st.integers(1, 40))
def test_contents_and_batches_are_balanced(tasks, capacity, size):
    memory, offered = ReplayMemory(capacity, seed=1), {}
    for task, class_sizes in enumerate(tasks):
        offer(memory, task, class_sizes)
        offered |= {(task, label): count for label, count in enumerate(class_sizes)}
        assert len(memory) == min(capacity, sum(offered.values()))
        assert_rows_belong_together(memory.contents())
        assert_balanced(memory.contents(), offered)
        for _ in range(4):
            batch = memory.sample(size)
            assert len(batch.y) == min(size, len(memory))
            assert_rows_belong_together(batch)
            assert_balanced(batch, cells(memory.contents()))


@given(
    task_lists,
    st.integers(1, 40),
    st.sampled_from(["task-class", "class-task", "class", "none"]),
    st.sampled_from(["even", "bank", "uniform"]),
)
def test_no_policy_exceeds_its_capacity_or_mixes_up_rows(tasks, capacity, balance, draw):
    memory, offered = ReplayMemory(capacity, balance=balance, draw=draw, seed=1), 0
    for task, class_sizes in enumerate(2 * tasks):
        offer(memory, task // 2, class_sizes, start=offered)
        offered += sum(class_sizes)
        assert len(memory) == min(capacity, offered)
        assert_rows_belong_together(memory.contents())
        assert_rows_belong_together(memory.sample(7))


def test_a_reservoir_mirrors_the_stream_and_class_balance_does_not():
    shares = {}
    for balance in ("none", "class"):
        memory = ReplayMemory(200, balance=balance, draw="uniform", seed=0)
        offer(memory, 0, [1700, 150])
        offer(memory, 1, [100, 50, 2])
        shares[balance] = memory.contents().y.bincount(minlength=3).tolist()
        drawn = torch.cat([memory.sample(20).y for _ in range(200)])
        assert (drawn == 0).float().mean() == pytest.approx(shares[balance][0] / 200, abs=0.03)
    assert 168 < shares["none"][0] < 192
    assert shares["class"] == [99, 99, 2]


def test_a_bank_draw_takes_one_task_and_visits_them_all():
    memory = ReplayMemory(100, draw="bank", seed=0)
    for task, class_sizes in enumerate([[30, 9], [2, 1], [9, 9]]):
        offer(memory, task, class_sizes)
    seen = {tuple(sorted(cells(memory.sample(6)).items())) for _ in range(40)}
    sizes = {0: (3, 3), 1: (2, 1), 2: (3, 3)}
    assert seen == {(((task, 0), a), ((task, 1), b)) for task, (a, b) in sizes.items()}


def test_reallocation_follows_forgetting_and_survives_a_restore():
    memory, restored = ReplayMemory(120, seed=0), ReplayMemory(120)
    for task in range(2):
        offer(memory, task, [50, 50])
    memory.reallocate({0: 0.3, 1: 0.1})
    restored.load_state_dict(memory.state_dict())
    offer(restored, 2, [50, 50])
    assert restored.contents().task_ids.bincount().tolist() == [50, 30, 40]
    with pytest.raises(ValueError, match="finite and not negative"):
        memory.reallocate({0: -1})


@pytest.mark.parametrize("draw", ["even", "bank", "uniform"])
def test_a_step_takes_as_many_operations_for_many_tasks_as_for_few(draw):
    class Counting(torch.overrides.TorchFunctionMode):
        calls = largest = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.calls += 1
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    counts = []
    for tasks in (3, 60):
        memory = ReplayMemory(240, draw=draw, seed=0)
        for task in range(tasks):
            memory.add(
                torch.ones(300, 1), 2 * task + torch.arange(300) % 2, torch.ones(300, 1), task
            )
        with Counting() as counting:
            memory.add(torch.ones(8, 1), torch.zeros(8).long(), torch.ones(8, 1), tasks)
            memory.sample(16)
        counts.append(counting.calls)
        assert counting.largest <= 2 * 240
    assert counts[0] == counts[1]


def test_samples_offered_in_batches_have_equal_chances():
    early = 0
    for seed in range(100):
        memory = ReplayMemory(10, seed=seed)
        for start in range(0, 100, 20):
            offer(memory, 0, [20], start)
        early += int((memory.contents().x[:, 0] < 40).sum())
    assert 350 < early < 450


def test_every_stored_sample_is_replayed_about_equally_often():
    memory = ReplayMemory(60, seed=0)
    for task in range(3):
        offer(memory, task, [10, 10], start=100 * task)
    drawn = Counter(torch.cat([memory.sample(7).x[:, 0] for _ in range(900)]).tolist())
    assert len(drawn) == 60
    assert 85 < min(drawn.values()) <= max(drawn.values()) < 125


def test_only_the_samples_that_stay_are_embedded():
    memory, encoder, seen = ReplayMemory(6), torch.nn.Linear(3, 4).double(), []
    x = torch.randn(50, 3, dtype=torch.float64)
    memory.add(x, torch.arange(50) % 2, lambda rows: seen.append(len(rows)) or encoder(rows), 0)
    stored = memory.contents()
    assert seen == [6]
    assert (stored.x.dtype, stored.z_ref.dtype) == (torch.float64, torch.float32)
    assert not stored.z_ref.requires_grad
    torch.testing.assert_close(stored.z_ref, encoder(stored.x).float())


def test_a_memory_filled_in_inference_mode_can_be_updated():
    memory = ReplayMemory(4)
    with torch.inference_mode():
        offer(memory, 0, [5])
        memory.load_state_dict(memory.state_dict())
    offer(memory, 1, [5])
    assert cells(memory.sample(4)) == {(0, 0): 2, (1, 0): 2}


@pytest.mark.parametrize("tasks", [0, 2])
def test_a_restored_memory_carries_on_identically(tasks):
    memory, restored = ReplayMemory(20, seed=3), ReplayMemory(20, seed=4)
    for task in range(tasks):
        offer(memory, task, [9, 9])
        memory.sample(3)
    file = io.BytesIO()
    torch.save(memory.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    if tasks:
        torch.testing.assert_close(restored.sample(3), memory.sample(3))
    for each in (memory, restored):
        offer(each, 5, [9, 9])
    torch.testing.assert_close(restored.sample(7), memory.sample(7))


def test_storage_follows_the_contents_and_not_the_capacity():
    memory = ReplayMemory(10**12)
    for task in range(4):
        offer(memory, task, [3**task])
    assert_rows_belong_together(memory.contents())
    assert len(memory.state_dict()["stored"]["x"]) == 40


def test_a_capacity_of_zero_stays_empty():
    memory = ReplayMemory(0)
    offer(memory, 0, [3])
    assert len(memory) == 0
    with pytest.raises(ValueError, match="the memory is empty"):
        memory.sample(1)


X, Y, Z = torch.ones(4, 3, dtype=torch.int64), torch.zeros(4, dtype=torch.int64), torch.ones(4, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, Y[:3], Z, 1), ValueError, r"y must have one row for each sample \(4\)"),
        ((X, Y, Z[:, 0], 1), ValueError, r"z_ref must have the shape \(n, D\)"),
        ((X, Y, Z[:, :2], 1), ValueError, r"z_ref has .* \(2,\), but the memory holds .* \(3,\)"),
        ((X.float(), Y, Z, 1), ValueError, "x has torch.float32 rows .* holds torch.int64"),
        ((X.numpy(), Y, Z, 1), TypeError, "x must be"),
        ((X, Y, Z, "b"), TypeError, "task must be an integer, got str"),
    ],
)
def test_a_bad_offer_is_refused_and_loses_nothing(arguments, error, message):
    memory = ReplayMemory(4)
    offer(memory, 0, [4])
    before = memory.contents()
    with pytest.raises(error, match=message):
        memory.add(*arguments)
    torch.testing.assert_close(memory.contents(), before)


@pytest.mark.parametrize("change", [{"format_version": 99}, {"capacity": 5}])
def test_a_foreign_state_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        ReplayMemory(4).load_state_dict(ReplayMemory(4).state_dict() | change)


def clustered(sizes):
    """Tight clusters on the axes, of which the first half are class 0."""
    cluster = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    z = torch.eye(len(sizes))[cluster] + 0.01 * torch.randn(len(cluster), len(sizes))
    return cluster, 2 * cluster // len(sizes), z


@pytest.mark.parametrize("seed", range(3))
def test_covering_keeps_every_cluster_and_gives_up_the_smallest_first(seed):
    cluster, y, z = clustered([2, 24, 4, 3, 5, 22])
    memory = ReplayMemory(6, seed=seed)
    memory.add(cluster, y, z, task=0, cover=True)
    assert sorted(memory.contents().x.tolist()) == [0, 1, 2, 3, 4, 5]
    for task in (1, 2):
        memory.add(cluster, y, z, task=task, cover=True)
    assert sorted(memory.contents().x.tolist()) == [1, 1, 1, 5, 5, 5]


def test_covering_embeds_a_bounded_pool():
    sizes = []
    memory = ReplayMemory(4)
    memory.add(
        torch.randn(900, 3),
        torch.arange(900) % 2,
        lambda x: sizes.append(len(x)) or x,
        0,
        cover=True,
    )
    assert sizes == [40, 4]

"""What NCCL asks of the exchanges between ranks, checked on a mock of torch.distributed."""

import contextlib
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from camels_ext import _ranks


@pytest.fixture(autouse=True)
def two_ranks(monkeypatch):
    """The other rank sends what this one does."""

    def all_gather_object(outcomes, own):
        outcomes[:] = own, own

    monkeypatch.setattr(_ranks, "position", lambda: (0, 2))
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(dist, "broadcast_object_list", lambda sent, src: None)


@pytest.mark.parametrize(
    ("name", "own", "sent_on"),
    [
        ("nccl", "cpu", "cuda"),
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl", "cuda", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda", "cuda"),
        ("cpu:gloo", "cuda", "cpu"),
    ],
)
def test_a_sum_is_sent_on_a_device_that_the_backend_takes(monkeypatch, name, own, sent_on):
    class Values:
        def __init__(self, device):
            self.device = torch.device(device)

        def to(self, device):
            return Values(device)

        def contiguous(self):
            return self

    sent = []
    monkeypatch.setattr(dist, "get_backend_config", lambda: str(dist.BackendConfig(name)))
    monkeypatch.setattr(dist, "all_reduce", lambda values: sent.append(values.device.type))
    assert _ranks.summed(Values(own)).device.type == own
    assert sent == [sent_on]


def test_a_tensor_in_an_object_never_arrives_on_its_senders_gpu():
    graph = types.SimpleNamespace(nodes=torch.arange(3))
    with mock.patch("torch.serialization.location_tag", return_value="cuda:63") as tag:
        _, theirs = _ranks.gather(lambda: graph, torch.device("cpu"))
    assert tag.called
    assert torch.equal(theirs.nodes, graph.nodes)


def test_objects_go_through_the_gpu_that_the_rank_computes_on(monkeypatch):
    current = []

    def device_index(index):
        current.append(index)
        return contextlib.nullcontext()

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    assert _ranks.as_on_rank_0(lambda: "result", torch.device("cuda", 5)) == "result"
    assert current == [5, 5]

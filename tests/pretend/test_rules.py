"""The pretend device catches what it is there to catch."""

import pytest
import torch

from camels_ext.transfer import to_device
from support.waits import never_waiting, recorded_waits

pytestmark = pytest.mark.pretend

WAITS = {
    "item": lambda t: t.sum().item(),
    "tolist": lambda t: t.tolist(),
    "branch": lambda t: bool(t.any()),
    "to the host": lambda t: t.cpu(),
    "into a host tensor": lambda t: torch.empty(3).copy_(t),
    "to the device": lambda t: torch.ones(3).to(t.device),
    "from pageable memory": lambda t: torch.ones(3).to(t.device, non_blocking=True),
    "blocking, though pinned": lambda t: torch.ones(3, pin_memory=True).to(t.device),
    "host index": lambda t: t[torch.tensor([0, 1])],
    "mask": lambda t: t[t > 0],
    "nonzero": lambda t: t.nonzero(),
    "unique": lambda t: t.unique(),
    "bincount": lambda t: t.long().bincount(),
}
MIXES = {
    "sum": lambda t: t + torch.ones(3),
    "stack": lambda t: torch.stack([t.sum(), torch.tensor(1.0)]),
    "into a host number": lambda t: torch.tensor(1.0).add_(t.sum()),
    "index_select": lambda t: t.index_select(0, torch.tensor([0])),
    "device index": lambda t: torch.ones(3)[t.long()],
    "host values": lambda t: t.index_put_((t.long(),), torch.ones(3)),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_counted_once(device, name, inference):
    with torch.inference_mode(inference), recorded_waits(device) as waits:
        WAITS[name](torch.ones(3, device=device))
    assert len(waits) == 1


def test_a_wait_in_backward_fails_a_test(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    weight.register_hook(lambda gradient: gradient * gradient.sum().item())
    with pytest.raises(AssertionError, match="scalar"), never_waiting(device):
        weight.sum().backward()


@pytest.mark.parametrize("name", MIXES)
def test_mixed_devices_are_refused(device, name):
    with pytest.raises(RuntimeError, match="two devices"):
        MIXES[name](torch.ones(3, device=device))


@pytest.mark.parametrize("device", ["mps"], indirect=True)
def test_as_mps_it_refuses_float64_and_unguarded_copies(device):
    with pytest.raises(TypeError, match="no float64"):
        torch.ones(3, device=device).double()
    with pytest.raises(RuntimeError, match="freed"):
        torch.ones(3).to(device, non_blocking=True)


def test_autocast_lowers_a_linear_layer(device):
    with torch.autocast(device.type, torch.bfloat16):
        output = torch.nn.Linear(3, 2).to(device)(torch.ones(3, device=device))
    assert output.dtype == torch.bfloat16


@pytest.mark.parametrize(("device", "count"), [("cuda", 0), ("mps", 1)], indirect=["device"])
def test_to_device_waits_only_where_it_must(device, count):
    with recorded_waits(device) as waits:
        sent = to_device(torch.arange(6).view(2, 3).T, device.type)
    assert (sent.device.type, len(waits)) == (device.type, count)
    assert to_device(sent, sent.device) is sent
    assert to_device(sent, "cpu").tolist() == [[0, 3], [1, 4], [2, 5]]

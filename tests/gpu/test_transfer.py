"""`to_device`. tests/pretend counts its waits."""

import doctest

import pytest
import torch

from camels_ext import transfer
from camels_ext.transfer import to_device


def test_values_types_and_gradients_arrive(device):
    source = torch.arange(3, dtype=torch.float16, requires_grad=True)
    sent = to_device(source.expand(2, 3), device)
    assert (sent.device.type, sent.dtype) == (device.type, torch.float16)
    assert sent.tolist() == [[0, 1, 2], [0, 1, 2]]
    sent.sum().backward()
    assert source.grad.tolist() == [2, 2, 2]


def test_what_is_no_tensor_is_refused():
    with pytest.raises(TypeError, match=r"tensor must be a torch\.Tensor, got list"):
        to_device([1, 2], "cpu")


def test_the_docstring_example():
    assert doctest.testmod(transfer) == (0, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_a_tensor_may_change_as_soon_as_it_has_been_sent(cuda_only, pinned):
    source = torch.ones(1000, pin_memory=pinned)
    to_device(source, "cuda")  # allocating may wait, so have the buffers ready
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    sent = to_device(source, "cuda")
    source.zero_()
    assert not torch.cuda.current_stream().query(), "the copy waited"
    assert sent.all()

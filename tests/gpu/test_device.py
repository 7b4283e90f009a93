"""What only a GPU can show. `make test-gpu` runs these."""

import pytest
import torch

from camels_ext.losses import camels_loss
from camels_train.config import Config
from camels_train.runs import Request, run
from camels_train.storage import RunFolder
from support.engines import Engine, make_batch

pytestmark = [pytest.mark.native, pytest.mark.gpu]
GPU = Engine("native", "cuda")
SHAPES = [(128, 32, 64, 5), (70, 100, 300, 4), (9, 4200, 8, 10)]


def step(inputs):
    loss = camels_loss(*inputs, backend="native")
    return loss, torch.autograd.grad(loss, inputs[:2])


def assert_same(actual, batch):
    torch.testing.assert_close(actual, GPU.check(*batch), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_on_a_side_stream(shape):
    batch = make_batch(*shape)
    ready, side = GPU.inputs(*batch), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(ready)  # the first launch loads the kernels, which synchronises
        late = torch.zeros_like(ready[2])
        torch.cuda._sleep(10**8)  # a kernel on any other stream would now read the zeros
        actual = step((*ready[:2], late.copy_(ready[2]), ready[3]))
    side.synchronize()
    assert_same(actual, batch)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_captured_graph_replays_on_new_values(shape):
    inputs, side, graph = (
        GPU.inputs(*make_batch(*shape)),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        outputs = step(inputs)
    for seed in (1, 2):
        batch = make_batch(*shape[:3], tasks=seed + 1, seed=seed)
        batch[2][1 : 1 + seed] = batch[2][0]  # another rank, too
        for static, new in zip(inputs, batch, strict=True):
            static.detach().copy_(new)
        graph.replay()
        assert_same(outputs, batch)


def test_tensors_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    Engine("native", "cuda:1").check(*make_batch(*SHAPES[0]))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_training(tmp_path, precision):
    config = Config(device="cuda", precision=precision, tasks=3, epochs=20, lr=1e-3)
    results = run(Request(config.settings, RunFolder(tmp_path)))
    assert results["backend"] == "native"
    assert results["average_accuracy"] > 0.85
    stored = torch.load(tmp_path / "checkpoint.pt")["method"]["memory"]["stored"]
    assert all(tensor.is_cuda for tensor in stored.values())

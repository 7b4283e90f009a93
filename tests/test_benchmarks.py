"""The benchmarks' peers compute the real losses, and their tables say what was measured."""

import pytest
import torch

import peers
import tables
from camels_ext.losses import anchor_loss, manifold_loss
from capture_trials import capture_problems
from cases import CASES, GRAPHED, MILLION, Case, contenders, one_pass
from support import oracle, tokens
from token_cases import TokenCase, token_pass


@pytest.mark.parametrize(("side", "stride"), [(2, 1), (4, 2), (4, 1)])
def test_the_shortened_convolution_is_the_convolution(side, stride):
    from real_work.shortcuts import convolve

    layer = torch.nn.Conv2d(3, 5, 3, stride, padding=1, bias=False)
    x = torch.randn(6, 3, side, side, requires_grad=True)
    ours, theirs = (
        (z, *torch.autograd.grad(z.square().sum(), [x, layer.weight]))
        for z in (convolve(layer, x), layer(x))
    )
    torch.testing.assert_close(ours, theirs)


def test_the_linear_layer_by_onednn_is_the_linear_layer():
    from real_work.shortcuts import linear

    layer, x = torch.nn.Linear(7, 5), torch.randn(3, 4, 7, requires_grad=True)
    ours, theirs = (
        (z, *torch.autograd.grad(z.square().sum(), [x, *layer.parameters()]))
        for z in (linear(layer, x), layer(x))
    )
    torch.testing.assert_close(ours, theirs)


def assert_matches_the_oracle(contender, inputs):
    z_current, z_replay, z_ref, task_ids = inputs
    loss, gradients = one_pass(contender, inputs)()
    if z_current is None:
        expected, (_, *wanted) = oracle.camels(z_replay[:0], z_replay, z_ref, task_ids, 1, 0)
    else:
        expected, wanted = oracle.camels(*inputs)
    oracle.assert_loss(loss, expected)
    for gradient, exact in zip(gradients, wanted, strict=True):
        assert (gradient - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize("by_task", [False, True])
@pytest.mark.parametrize("case", [CASES["step"], CASES["text"], Case(0, 90, 8, 3)], ids=str)
@pytest.mark.parametrize("peer", ["eager", "blocks", "by_hand", "cholesky"])
def test_a_peer_gives_the_loss_and_its_gradients(monkeypatch, peer, case, by_task):
    if by_task:
        monkeypatch.setattr(peers, "_MASKED_FLOPS", 0)
    assert_matches_the_oracle(peer, case.inputs())


def test_the_cholesky_peer_stands_ill_conditioned_references():
    z_current, z_replay, _, task_ids = CASES["step"].inputs()
    left, right = (torch.linalg.qr(torch.randn(rows, 32)).Q for rows in (32, 64))
    z_ref = left * torch.logspace(0, -4, 32) @ right.T
    assert_matches_the_oracle("cholesky", (z_current, z_replay, z_ref, task_ids))


@pytest.mark.parametrize("peer", ["eager", "by_hand"])
@pytest.mark.parametrize(
    "case",
    [
        TokenCase("manifold", (2, 9, 5)),
        TokenCase("manifold", (2, 9, 5), teacher_width=8),
        TokenCase("anchor", (3, 8, 5)),
    ],
    ids=str,
)
def test_a_peer_on_tokens_gives_the_loss_and_its_gradient(case, peer):
    z, z_ref, *rest = inputs = case.inputs()
    loss, gradient = token_pass(case, peer, inputs)()
    function = anchor_loss if case.term == "anchor" else manifold_loss
    options = dict(zip(["mask", "center", "scale"], rest, strict=False))
    expected, wanted = tokens.expect(function, z, z_ref, **options)
    oracle.assert_loss(loss, expected)
    assert tokens.relative_error(tokens.upstream(loss) * gradient, wanted) < 1e-4


def test_an_aim_on_tokens_is_also_met_near_the_floor():
    def row(**seconds):
        return {name: tables.Result([time]) for name, time in seconds.items()}

    results = {
        "patches": row(native=10, eager=30, compiled=20, floor=9),
        "teacher": row(native=10, eager=15, floor=8),
        "long-bf16": row(native=10, eager=30, by_hand=9, floor=10),
        "anchor-bf16": row(native=10, eager=50, compiled=11),
    }
    assert [line.split(" | ")[-1] for line in tables.token_speedups(results, "cpu")][2:] == [
        "autograd 2.5x, met by the floor |",
        "autograd 1.6x, **missed** |",
        "the best 1x, **missed** |",
        "eager 4x, met; compiled 1.2x, **missed** |",
    ]


def test_graphs_contend_on_a_gpu_only():
    assert set(contenders(CASES["step"], "cuda")) - set(contenders(CASES["step"], "cpu")) == {
        *GRAPHED
    }
    assert contenders(MILLION, "cuda") == ["native", "by_hand", "blocks"]


def test_a_capture_that_fails_is_named_with_its_cause(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    trial = "step", "cholesky_graphed"
    problems = capture_problems([trial])
    assert list(problems) == [trial]
    assert "CUDA" in problems[trial] or "NVIDIA" in problems[trial]


def test_the_aim_is_judged_against_the_fastest_peer_that_ran():
    def row(**seconds):
        return {name: tables.Result([time]) for name, time in seconds.items()}

    results = {
        "step": row(native=2, eager=20, cholesky_graphed=8, native_graphed=1, empty=0.5),
        "million": row(native=1, by_hand=3),
        "wide": row(eager=1),
    }
    assert list(tables.speedups(results, "cuda"))[2:] == [
        "| step | 10.0x | 10.0x | 4.0x | 5x, **missed** | 8.0x |",
        "| million |  |  | 3.0x | 2x, met |  |",
        "| wide |  |  |  |  |  |",
    ]

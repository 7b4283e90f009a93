"""Anchoring without labels, measuring drift, and what must not pass for drift."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from camels_ext.rehearsal import Rehearsal


def test_anchoring_keeps_an_old_index_valid_while_the_encoder_learns():
    def fine_tuned(capacity):
        torch.manual_seed(0)
        encoder, old, new = nn.Linear(24, 8), torch.randn(60, 24), torch.randn(4, 24)
        old[:, 12:] = 0  # so that there is room to learn
        rehearsal, probe = Rehearsal(encoder, None, capacity), Rehearsal(encoder, None, 30)
        rehearsal.end_task([old[:30]])
        probe.end_task([old[30:]])
        optimizer = torch.optim.Adam(encoder.parameters(), 0.02)
        for _ in range(150):
            error = F.mse_loss(encoder(new), 2 * torch.eye(4, 8))
            optimizer.zero_grad()
            (error + rehearsal.loss()).backward()
            optimizer.step()
        assert error < 0.01
        return probe.drift()

    free, held = fine_tuned(0), fine_tuned(30)
    assert all(kept < lost / 3 for kept, lost in zip(held, free, strict=True))


def test_each_measure_of_drift_sees_its_own_kind():
    encoder = nn.Linear(3, 3, bias=False)
    nn.init.eye_(encoder.weight)
    rehearsal, x = Rehearsal(encoder, None, 50), torch.randn(50, 3)
    with pytest.raises(ValueError, match="memory is empty"):
        rehearsal.drift()
    rehearsal.end_task([x])
    encoder.weight.data *= 4
    assert rehearsal.drift() == (0, 0, 0)
    encoder.weight.data *= -1
    assert rehearsal.drift() == pytest.approx((2, 0, 1))
    encoder.weight.data[0] = 0
    before, after = F.normalize(x), F.normalize(x[:, 1:])
    expected = (before @ before.T - after @ after.T).abs().sum() / (50 * 49)
    assert rehearsal.drift().cosines == pytest.approx(expected.item(), rel=1e-4)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 1)

    def forward(self, x):
        return self.layers(x, src_key_padding_mask=(x == 0).all(dim=2)).mean(dim=1)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_unchanged_transformer_shows_no_drift_on_padded_inputs(frozen):
    x = torch.randn(6, 7, 8) * (torch.arange(7) <= torch.arange(6)[:, None])[:, :, None]
    encoder = Padded().requires_grad_(not frozen).train(not frozen)
    rehearsal = Rehearsal(encoder, None, 6)
    rehearsal.end_task([x])
    assert rehearsal.loss() < 1e-10
    assert rehearsal.observe(x) < 1e-10
    assert rehearsal.drift().embeddings < 1e-10
    assert torch.backends.mha.get_fastpath_enabled()


class Checkpointed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.stem = nn.Linear(5, 16)
        self.block = nn.Sequential(nn.Linear(16, 16), layer, nn.Linear(16, 16))
        self.reentrant = None

    def forward(self, x):
        if self.reentrant is None or not torch.is_grad_enabled():
            return self.block(self.stem(x))
        return checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("call", ["loss", "observe"])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(16)], ids=["dropout", "batch norm"])
def test_activation_checkpointing_changes_no_gradient(layer, reentrant, call):
    original, x, y = Checkpointed(layer), torch.randn(12, 5), torch.arange(12) % 2

    def gradients(reentrant):
        torch.manual_seed(1)
        encoder = copy.deepcopy(original)
        encoder.reentrant = reentrant
        rehearsal = Rehearsal(encoder, F.cross_entropy, 8, replay_batch=4)
        rehearsal.end_task([(x, y)])
        if call == "observe":
            rehearsal.observe(x, y).backward()
        else:
            z = encoder(x)
            (F.cross_entropy(z, y) + rehearsal.loss(z)).backward()
        assert all(part.training for part in encoder.modules())
        return [weight.grad for weight in encoder.parameters()]

    torch.testing.assert_close(gradients(reentrant), gradients(None))


def test_references_are_taken_in_float32_inside_autocast():
    rehearsal = Rehearsal(nn.Linear(5, 16), None, 8)
    with torch.autocast("cpu", torch.bfloat16):
        rehearsal.end_task([torch.randn(8, 5)])
    stored = rehearsal.memory.contents()
    torch.testing.assert_close(stored.z_ref, rehearsal.encoder(stored.x))

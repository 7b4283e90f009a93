"""Anchoring tokens, on models that need no other library."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from camels_ext.rehearsal import Rehearsal

WIDTH = 48


class Words(nn.Module):
    """As in a language model, one dimension is large and nearly constant, and one is dead."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(30, WIDTH)
        self.table.weight.data[:, 0] += 3e4
        self.table.weight.data[:, 1] = 0

    def forward(self, input_ids, attention_mask=None):
        return {"last_hidden_state": self.table(input_ids)}


def batch(lengths, side="right"):
    """Token 29 is only ever padding."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {
        "input_ids": torch.randint(1, 29, mask.shape).where(mask == 1, 29),
        "attention_mask": mask,
    }


def standardised(model, before, batches):
    """Every token now and before, by hand, and how many each sample has."""
    rows = [ids[own == 1] for x in batches for ids, own in zip(*x.values(), strict=True)]
    now, then = (table.double()[torch.cat(rows)] for table in (model.table.weight, before))
    spread = then.std(dim=0, correction=0)
    scale = spread.clamp(min=0.1 * spread.median())
    return *(F.normalize((z - then.mean(dim=0)) / scale) for z in (now, then)), list(map(len, rows))


@pytest.mark.parametrize("stored_on", ["left", "right"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_terms_are_those_of_the_standardised_tokens_and_of_no_padding(side, stored_on):
    model = Words()
    rehearsal = Rehearsal(model, None, 9, padding_side=stored_on, lambda_anchor=3, lambda_man=5)
    batches = [batch(lengths, side) for lengths in ([2, 7], [3], [1, 4, 5])]
    rehearsal.end_task(batches[:2])
    rehearsal.loss()
    rehearsal.end_task(batches[2:])
    before = model.table.weight.detach().clone()
    model.table.weight.data += 0.3 * torch.randn_like(before)
    loss = rehearsal.loss()

    now, then, lengths = standardised(model, before, batches)
    anchor = (now - then).square().sum(dim=1).mean()
    pairs = zip(now.split(lengths), then.split(lengths), strict=True)
    manifold = torch.cat([(z @ z.T - r @ r.T).flatten() for z, r in pairs]).square().mean()
    expected = {"anchor": anchor.item(), "manifold": manifold.item()}
    assert rehearsal.terms == pytest.approx(expected, rel=2e-3)
    found, wanted = (
        torch.autograd.grad(each, model.table.weight)[0]
        for each in (loss, 3 * anchor + 5 * manifold)
    )
    assert (found - wanted).norm() < 5e-3 * wanted.norm()
    assert not found[[0, 29]].any()


def test_drift_shows_what_a_large_constant_hides_from_the_pooled_cosine():
    def pooled(output, x):
        return output["last_hidden_state"].mean(dim=1)

    model, x = Words(), batch([8] * 12)
    on_tokens, on_means = (Rehearsal(model, None, 12, embedding=each) for each in (None, pooled))
    on_tokens.end_task([x])
    on_means.end_task([x])
    assert on_tokens.drift() == (0, 0, 0)
    model.table.weight.data[:, 2:] += 2 * torch.randn(30, WIDTH - 2)
    assert on_means.drift().embeddings < 1e-6
    assert on_tokens.drift().embeddings > 0.4
    assert on_tokens.drift().cosines > 0.05


def test_a_stored_token_takes_two_bytes_for_each_dimension():
    def size(lengths):
        rehearsal, file = Rehearsal(Words(), None, 8), io.BytesIO()
        rehearsal.end_task([batch(lengths)])
        torch.save(rehearsal.state_dict(), file)
        return file.tell()

    assert size([201, 201]) - size([201, 1]) == pytest.approx(200 * 2 * WIDTH, abs=128)


@pytest.mark.parametrize(("length", "replayed"), [(2, 32), (16, 8), (300, 2)])
def test_the_default_replay_batch_follows_the_samples_length(length, replayed):
    model, seen = Words(), []
    rehearsal, fixed = Rehearsal(model, None, 40), Rehearsal(model, None, 40, replay_batch=5)
    for each in (rehearsal, fixed):
        each.end_task([batch([length] * 40)])
    model.table.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    rehearsal.loss()
    fixed.loss()
    assert seen == [replayed, 5]


def test_a_loaded_or_shrunk_memory_gives_the_same_loss():
    model, file = Words(), io.BytesIO()
    first, loaded = Rehearsal(model, None, 6, seed=0), Rehearsal(model, None, 6)
    with torch.inference_mode():
        first.end_task([batch([2, 7, 4]), batch([3, 3, 1])])
    loaded.end_task([batch([5])])
    model.table.weight.data += 0.1 * torch.randn(30, WIDTH)
    first.loss().backward()
    loaded.loss()
    first.resize(3)
    loaded.memory.resize(3)
    torch.save(first.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert loaded.loss() == first.loss() > 1e-3


def test_a_state_with_one_embedding_for_each_sample_goes_on_as_it_was():
    model, x = Words(), batch([4, 4, 4])
    model.table.weight.data[:, 0] = 0
    earlier = Rehearsal(model, None, 6)
    earlier.memory.add(x, None, model(**x)["last_hidden_state"].mean(dim=1), task=0)
    rehearsal = Rehearsal(model, None, 6)
    rehearsal.load_state_dict(earlier.state_dict() | {"format_version": 2, "tasks_done": 1})
    rehearsal.end_task([batch([4, 4, 4])])
    model.table.weight.data += 0.1 * torch.randn(30, WIDTH)
    x, _, z_ref, _ = rehearsal.memory.contents()
    moved = F.normalize(model(**x)["last_hidden_state"].mean(dim=1)) - F.normalize(z_ref)
    torch.testing.assert_close(rehearsal.loss(), 4 * moved.square().sum(dim=1).mean())


@pytest.mark.parametrize("cut", [slice(None), slice(3, None), slice(-1)], ids=str)
@pytest.mark.parametrize("method", ["camels", "camels-plus"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_an_embedding_that_gives_tokens_takes_any_length(side, method, cut):
    def tokens(output, x):
        return output["last_hidden_state"][:, cut]

    def task_loss(output, y):
        return output["last_hidden_state"][:, :, 2].square().mean()

    model, term = Words(), "manifold" if method == "camels" else "anchor"
    rehearsal = Rehearsal(model, task_loss, 8, method=method, embedding=tokens, padding_side=side)
    rehearsal.observe(batch([5, 8], side))
    rehearsal.end_task()
    model.table.weight.data[[0, 29]] += 5
    for length in (2, 9):
        rehearsal.observe(batch([length], side))
        assert rehearsal.terms[term] < 1e-5
    assert rehearsal.drift().embeddings < 1e-5
    model.table.weight.data += 0.3 * torch.randn(30, WIDTH)
    rehearsal.observe(batch([4], side)).backward()
    assert rehearsal.terms[term] > 1e-4


def test_random_views_are_compared_by_their_mean_token():
    rehearsal = Rehearsal(
        nn.Linear(3, 8),
        lambda z, y: z.square().mean(),
        4,
        method="camels-plus",
        embedding=lambda z, x: z,
        augment=lambda x: x.flip(1),
    )
    rehearsal.end_task([torch.randn(4, 5, 3)])
    rehearsal.observe(torch.randn(2, 5, 3))
    assert rehearsal.terms["anchor"] < 1e-10


def test_a_plain_tensor_of_tokens_is_anchored_without_its_padding():
    model = nn.Embedding(30, WIDTH, padding_idx=29)
    rehearsal = Rehearsal(model, None, 4)
    rehearsal.end_task([batch([2, 5])["input_ids"], batch([7])["input_ids"]])
    model.weight.data[29] += 1
    assert rehearsal.loss() < 1e-5
    model.weight.data += 1
    assert rehearsal.loss() > 0.1


def test_a_single_token_can_be_anchored():
    model = Words()
    model.table.weight.data[:, 0] = 0
    rehearsal = Rehearsal(model, None, 4, lambda_anchor=1)
    rehearsal.end_task([batch([1])])
    model.table.weight.data *= -1
    assert rehearsal.loss().item() == pytest.approx(4)


def test_tokens_whose_padding_is_unknown_are_refused():
    rehearsal = Rehearsal(Words(), None, 4, embedding=lambda z, x: z["last_hidden_state"][:, :4])
    with pytest.raises(ValueError, match="4 tokens for inputs of length 20"):
        rehearsal.end_task([batch([3, 20])])


def test_a_long_sample_does_not_overflow_float16():
    rehearsal = Rehearsal(Words().half(), None, 4)
    rehearsal.end_task([batch([50, 60])])
    assert len(rehearsal.memory) == 2
    assert rehearsal.loss() < 1e-5

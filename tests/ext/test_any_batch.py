"""Whatever a batch holds, what is replayed is what was trained on."""

from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from camels_ext.rehearsal import Rehearsal
from support.states import assert_same, through_a_file

Pair = namedtuple("Pair", ["left", "right"])


class Encoding(UserDict):
    """Like a tokenizer's result, it is a mapping and no dict."""


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.seen = function, []

    def forward(self, x):
        self.seen.append(x)
        return self.function(x)


def column(ids):
    return ids[:, None].float()


# How a batch is made of its rows' ids, and how each of its parts gives them back.
FORMS = {
    "nested": (
        lambda i: {"a": (column(i), {"b": -i}), "c": None},
        lambda x: [x["a"][0][:, 0], -x["a"][1]["b"]],
    ),
    "list of parts": (lambda i: [column(i), i], lambda x: [x[0][:, 0], x[1]]),
    "named tuple": (lambda i: Pair(i, column(i)), lambda x: [x[0], x[1][:, 0]]),
    "mapping": (lambda i: Encoding(a=i), lambda x: [x["a"]]),
    "strings": (lambda i: list(map(str, i.tolist())), lambda x: [list(map(int, x))]),
    "strings beside tensors": (
        lambda i: {"text": tuple(map(str, i.tolist())), "n": i},
        lambda x: [list(map(int, x["text"])), x["n"]],
    ),
    "words": (
        lambda i: {"words": [["w"] * n for n in i.tolist()], "n": i},
        lambda x: [list(map(len, x["words"])), x["n"]],
    ),
    "tensors of any length": (
        lambda i: [torch.ones(n) for n in i.tolist()],
        lambda x: [list(map(len, x))],
    ),
    "records": (
        lambda i: [{"boxes": torch.ones(n, 4)} for n in i.tolist()],
        lambda x: [[len(row["boxes"]) for row in x]],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_part_stays_with_its_row(form):
    make, read = FORMS[form]
    replayed = set()

    def encode(x):
        first, *others = (torch.as_tensor(part).long() for part in read(x))
        assert all(torch.equal(first, other) for other in others)
        return torch.stack([first, torch.ones_like(first)], dim=1).float()

    def task_loss(z, y):
        assert z[:, 0].tolist() == y["id"].tolist() == list(map(float, y["name"]))
        replayed.update(y["id"].tolist())
        return z.mean()

    def observe(rehearsal, ids):
        replayed.clear()
        return rehearsal.observe(make(ids), {"id": ids, "name": list(map(str, ids.tolist()))})

    rehearsal, loaded = (Rehearsal(Calling(encode), task_loss, 20) for _ in range(2))
    for ids in 2 * [torch.arange(4, 9), torch.tensor([9, 10]), torch.tensor([1])]:
        observe(rehearsal, ids)
    rehearsal.end_task()
    assert len(rehearsal.memory) == 8
    assert {type(x) for x in rehearsal.encoder.seen} == {type(make(torch.arange(2)))}
    loaded.load_state_dict(through_a_file(rehearsal.state_dict()))
    for each in (rehearsal, loaded):
        each.loss(torch.ones(1, 2))
        observe(each, torch.tensor([20, 21, 22]))
        assert replayed == {1, *range(4, 11), 20, 21, 22}
        assert each.drift() == (0, 0, 0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.seen = nn.Embedding(30, 8), []

    def forward(self, input_ids, attention_mask=None):
        self.seen.append((input_ids, attention_mask))
        return {"last_hidden_state": self.words(input_ids), "note": "kept whole"}


def sentences(lengths, side="right"):
    """Every token is its sentence's length, and 29 pads."""
    rows = [torch.full((length,), length) for length in lengths]
    ids = pad_sequence(rows, batch_first=True, padding_value=29, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 29).long()}, ids.where(ids != 29, -100)


@given(
    st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=4), min_size=2, max_size=5),
    st.sampled_from(["left", "right"]),
)
def test_sequences_are_padded_to_the_longest_of_a_step(batches, side):
    def task_loss(output, labels):
        assert output["note"] == "kept whole"
        assert output["last_hidden_state"].shape[:2] == labels.shape
        lengths = labels.amax(dim=1).tolist()
        assert (labels != -100).sum(dim=1).tolist() == lengths
        return output["last_hidden_state"].mean()

    encoder, padding = Tagger(), {"padding": {"input_ids": 29}, "padding_side": side}
    rehearsal = Rehearsal(encoder, task_loss, 30, replay_batch=2, **padding)
    for lengths in batches:
        rehearsal.observe(*sentences(lengths, side))
    rehearsal.end_task()
    assert len(rehearsal.memory) == len({length for each in batches for length in each})
    rehearsal.observe(*sentences([3], side))
    assert rehearsal.terms["manifold"] < 1e-10
    ids, mask = encoder.seen[-1]
    if len(set(map(max, batches))) > 1:
        expected = sentences(mask.sum(dim=1).tolist(), side)[0]
        assert_same((ids, mask), tuple(expected.values()))


def test_other_rows_are_padded_only_if_asked():
    def stored(**options):
        encoder = Calling(lambda x: x.sum(dim=1))
        rehearsal = Rehearsal(encoder, None, 4, **options)
        rehearsal.end_task([torch.ones(1, 1, 2), torch.ones(1, 2, 2)])
        return sorted(rehearsal.memory.contents().x.flatten(1).tolist())

    assert stored(padding=-1) == [[1, 1, -1, -1], [1, 1, 1, 1]]
    with pytest.raises(ValueError, match=r"x has .* \(2, 2\), .* \(1, 2\)\. .* give padding=0"):
        stored()


def test_embeddings_that_grow_with_the_sequence_are_refused():
    rehearsal = Rehearsal(nn.Embedding(30, 4), lambda z, y: z.mean(), 4)
    rehearsal.end_task([sentences([2])[0]["input_ids"]])
    with pytest.raises(ValueError, match="pool"):
        rehearsal.observe(sentences([5])[0]["input_ids"])


class TwoTowers(nn.Module):
    def forward(self, left, right):
        return left + right, left - right


@pytest.mark.parametrize("embedding", [None, lambda output, x: output[1]])
def test_a_tuple_is_unpacked_and_the_embedding_can_be_chosen(embedding):
    rehearsal = Rehearsal(
        TwoTowers(), lambda output, y: F.mse_loss(output[0], y), 6, embedding=embedding
    )
    left, right = torch.randn(2, 6, 3)
    rehearsal.observe((left, right), left + right)
    rehearsal.end_task()
    (left, right), _, z_ref, _ = rehearsal.memory.contents()
    assert torch.equal(z_ref, left + right if embedding is None else left - right)
    rehearsal.observe((left, right), left + right)
    assert rehearsal.terms["current"] == rehearsal.terms["replay"] == 0


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 8)

    def mean(self, ids, is_token):
        return (self.words(ids) * is_token[:, :, None]).sum(1) / is_token.sum(1, keepdim=True)


class OptionalMask(Masked):
    def forward(self, ids, mask=None):
        return self.mean(ids, mask)


class TorchMask(Masked):
    def forward(self, ids, key_padding_mask):
        return self.mean(ids, ~key_padding_mask)


class Lengths(Masked):
    def forward(self, ids, lengths):
        return self.words(ids)[torch.arange(len(ids)), lengths - 1]


@pytest.mark.parametrize(
    ("encoder", "batch", "options"),
    [
        (OptionalMask, lambda ids: (ids, torch.ones_like(ids)), {"padding": 1}),
        (TorchMask, lambda ids: (ids, ids < 0), {}),
        (Lengths, lambda ids: (ids, torch.full((2,), ids.shape[1])), {}),
        (lambda: nn.EmbeddingBag(30, 8, padding_idx=29), lambda ids: ids, {}),
    ],
)
def test_padding_is_no_drift(encoder, batch, options):
    rehearsal = Rehearsal(encoder(), None, 8, replay_batch=1, **options)
    for length in (2, 5, 3):
        ids = F.pad(torch.randint(1, 29, (2, length)), (0, 1))  # 0 is a token like any other
        rehearsal.end_task([(batch(ids), None)])
    assert max(rehearsal.loss() for _ in range(12)) < 1e-10
    assert rehearsal.drift().embeddings < 1e-10


def test_a_tuples_item_that_may_be_a_mask_needs_its_own_value():
    def stored(**options):
        rehearsal = Rehearsal(Calling(lambda x: x[0].float().sum(1, True)), None, 4, **options)
        ids = [torch.full((1, length), length) for length in (1, 2)]
        rehearsal.end_task([((each, each < 0), None) for each in ids])
        return sorted(zip(*(part.tolist() for part in rehearsal.memory.contents().x), strict=True))

    assert stored(padding={0: 7, 1: True})[0] == ([1, 7], [False, True])
    with pytest.raises(ValueError, match=r"x\.1 needs padding, and it may be a mask"):
        stored()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_targets_are_padded_only_beside_tokens(dtype):
    def stored(make_x):
        rehearsal = Rehearsal(Calling(lambda x: x[:, :1].float()), None, 4)
        rehearsal.end_task([(make_x(n), torch.ones(1, n, dtype=dtype)) for n in (1, 2)])
        return sorted(rehearsal.memory.contents().y.tolist())

    assert stored(lambda length: torch.ones(1, length).long()) == [[1, -100], [1, 1]]
    with pytest.raises(ValueError, match="y has"):  # such as a growing set of labels
        stored(lambda _: torch.ones(1, 3))


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_token_is_matched_with_its_own_stored_logits(side):
    def make(**options):
        return Rehearsal(encoder, lambda z, y: z.mean(), 8, method="derpp", head=head, **options)

    def batch(lengths):
        x, y = sentences(lengths, side)
        return x | {"input_ids": torch.randint_like(y, 29).where(y > 0, 29)}, y

    def head(output):
        return output["last_hidden_state"]

    encoder = Tagger()
    first = make(padding={"input_ids": 29}, padding_side=side)
    first.end_task([batch([2, 6]), batch([3])])
    loaded = make(padding={"input_ids": 29}, replay_batch=1)  # the state has the side
    loaded.load_state_dict(through_a_file(first.state_dict()))
    for length in (1, 4, 9, 1, 4, 9):
        loaded.observe(*batch([length]))
        assert loaded.terms["logits"] == 0


def test_a_recurrent_state_is_cut_to_its_rows():
    def task_loss(output, y):
        return F.cross_entropy(output[1][0][-1], y)

    rehearsal = Rehearsal(nn.LSTM(3, 8, 2, batch_first=True), task_loss, 4, method="er")
    x, y = torch.randn(6, 5, 3), torch.arange(6) % 2
    alone = rehearsal.observe(x, y)
    rehearsal.end_task()
    rehearsal.observe(x, y)
    torch.testing.assert_close(rehearsal.terms["current"], alone.detach())


def test_labels_in_a_list_are_classes_and_numpys_strings_can_be_loaded():
    rehearsal = Rehearsal(Calling(lambda x: torch.ones(len(x), 2)), None, 4)
    rehearsal.collect(list(np.arange(40).astype(str)), [0] * 38 + [1] * 2)
    rehearsal.end_task()
    rehearsal.load_state_dict(through_a_file(rehearsal.state_dict()))
    assert sorted(rehearsal.memory.contents().y) == [0, 0, 1, 1]


def test_a_loaded_memory_takes_the_containers_of_the_next_batch():
    first, loaded = (Rehearsal(Calling(lambda x: x.right), None, 4) for _ in range(2))
    first.collect(x := Pair(torch.ones(3), torch.randn(3, 2)))
    first.end_task()
    loaded.load_state_dict(through_a_file(first.state_dict()))
    loaded.collect(x)
    assert loaded.loss() < 1e-10


def test_going_back_to_a_state_keeps_the_containers():
    rehearsal = Rehearsal(Calling(lambda x: x.right), None, 4)
    rehearsal.end_task([(Pair(torch.ones(3), torch.randn(3, 2)), None)])
    rehearsal.collect(Pair(torch.ones(3), torch.randn(3, 2)))
    rehearsal.load_state_dict(through_a_file(rehearsal.state_dict()))
    assert rehearsal.loss() < 1e-10
    rehearsal.end_task()
    assert len(rehearsal.memory) == 4

"""A sample whose loss is NaN is never stored, and never stops a task from ending."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from camels_ext.rehearsal import Rehearsal


@pytest.mark.parametrize("method", ["camels", "camels-plus"])
@pytest.mark.parametrize(
    ("part", "value"), [(0, math.nan), (0, math.inf), (0, 3e38), (1, math.nan), (1, -math.inf)]
)
def test_a_bad_row_is_left_out_and_its_batch_is_kept(method, part, value):
    encoder = nn.Linear(4, 40)
    nn.init.ones_(encoder.weight)
    rehearsal = Rehearsal(encoder, F.mse_loss, 30, method=method, head=nn.Linear(40, 1))
    batch = torch.randn(12, 4), torch.randn(12, 1)
    batch[part][[3, 7]] = value
    rehearsal.observe(*batch)
    with pytest.warns(UserWarning, match="NaN or infinity for 2 of the samples"):
        rehearsal.end_task()
    assert len(rehearsal.memory) == 10
    assert rehearsal.observe(torch.randn(2, 4), torch.randn(2, 1)).isfinite()


def test_missing_values_that_the_model_and_the_loss_allow_are_stored():
    class Filling(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    rehearsal = Rehearsal(Filling(4, 4), lambda z, y: (z - y).square().nanmean(), 8, method="er")
    x = torch.randn(4, 4).fill_diagonal_(math.nan)
    rehearsal.end_task([(x, x)])
    assert len(rehearsal.memory) == 4


def test_a_model_that_has_diverged_stores_nothing_and_can_try_again():
    encoder = nn.Linear(4, 40)
    rehearsal = Rehearsal(encoder, F.cross_entropy, 4)
    rehearsal.collect(torch.randn(12, 4), torch.arange(12) % 2)
    encoder.bias.data[0] = math.nan
    with pytest.raises(ValueError, match="NaN or infinity for all samples"):
        rehearsal.end_task()
    encoder.bias.data[0] = 0
    rehearsal.end_task()
    assert len(rehearsal.memory) == 4

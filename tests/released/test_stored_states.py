"""The states of `RidgeHead` and `Rehearsal` that 6cff754 stored open whole, and learn on."""

import pytest

from support import released_states as states
from support.released_checks import assert_matches


@pytest.fixture
def release(unpack):
    return unpack("6cff754", "states")


@pytest.mark.parametrize("with_sums", [True, False])
@pytest.mark.parametrize("name", states.HEADS)
def test_a_head_answers_the_same(expected, name, with_sums):
    assert_matches(states.answers(states.open_head(name, with_sums)), expected["answers"][name])


@pytest.mark.parametrize("name", states.HEADS)
def test_a_head_learns_on(expected, name):
    assert_matches(states.learn_on(name), expected["learned"][name])


@pytest.mark.parametrize("method", states.REHEARSALS)
def test_a_rehearsal_goes_on(expected, method, released_camels_plus):
    assert_matches(states.rehearse_on(method), expected["rehearsed"][method])

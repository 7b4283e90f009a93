"""Comparing what today's code gives with what a release gave."""

import pytest
import torch


def assert_close(actual, expected):
    """Up to the rounding of another processor and back end."""
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-5)


def assert_matches(actual, expected, place=""):
    """For nested JSON. Today's may have further keys, and fractions may differ by rounding."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), place
        for key in expected:
            assert_matches(actual[key], expected[key], f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), place
        for index, item in enumerate(expected):
            assert_matches(actual[index], item, f"{place}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=2e-3, abs=1e-4), place
    else:
        assert actual == expected, place


def assert_same_results(actual, expected):
    """For the results.json of `camels train`."""
    assert expected.keys() <= actual.keys()
    assert_close(actual["losses"], expected["losses"])
    for key in ("accuracy_matrix", "task_names", "output_names", "earlier_tasks"):
        assert actual[key] == expected[key]
    config = {key: value for key, value in expected["config"].items() if key != "geometry_pass"}
    assert config.keys() <= actual["config"].keys()
    for key, value in config.items():
        if key == "options":  # a count was stored as a float, and rounded down where it was used
            counts = {name: int(value[name]) for name in value.keys() & {"samples", "directions"}}
            assert (value | counts).items() <= actual["config"][key].items()
        else:
            assert actual["config"][key] == value

"""A checkpoint is read as it was written, or refused by name."""

import copy
import random
import tracemalloc

import pytest
import torch

import camels_train
from camels_train.experiments.runs import checkpoints
from camels_train.store import files
from support.own_tasks import encoder, train


@pytest.fixture
def file(tmp_path):
    train(out=tmp_path, epochs=1)
    return tmp_path / "checkpoint.pt"


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def test_a_flipped_bit_is_noticed_or_harmless(file):
    whole, expected = file.read_bytes(), plain(checkpoints.read(file))
    errors = []
    for bit in random.Random(0).sample(range(8 * len(whole)), 200):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        file.write_bytes(damaged)
        try:
            assert plain(checkpoints.read(file)) == expected
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 120  # the rest fell in padding, or in fields that nothing reads
    assert all(error.startswith(f"{file} is damaged") for error in errors)


def test_a_flipped_bit_in_a_weight_stops_every_command(command):
    command.train("--tasks 1 --epochs 1")
    file = command.folder / "run" / "checkpoint.pt"
    damaged = bytearray(file.read_bytes())
    damaged[damaged.index(checkpoints.read(file)["model"]["head.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(damaged)
    (command.folder / "new.csv").write_text("a,label\n1,2\n")
    for line in ("predict run new.csv", "learn run --data new.csv", "train --out run --resume"):
        assert "checkpoint.pt is damaged: it does not match its checksums" in command.error(line)


def test_any_missing_key_is_named(file):
    state = torch.load(file)
    paths = [[key] for key in state] + [
        [key, inner] for key, part in state.items() if isinstance(part, dict) for inner in part
    ]
    for *outer, last in paths:
        lacking = {key: copy.copy(part) for key, part in state.items()}
        del (lacking[outer[0]] if outer else lacking)[last]
        torch.save(lacking, file)
        with pytest.raises(ValueError, match=rf"checkpoint\.pt is damaged.*lacks .*{last}"):
            camels_train.load(file.parent, model=encoder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format version 99.*Upgrade camels-ext"),
        ({"code": random.Random}, r"checkpoint\.pt is damaged"),
    ],
)
def test_a_later_format_or_pickled_code_is_refused(file, change, message):
    torch.save(torch.load(file) | change, file)
    with pytest.raises(ValueError, match=message):
        train(out=file.parent, resume=True, epochs=1)


def test_an_archive_is_not_built_in_memory(tmp_path):
    content = {
        "format_version": 1,
        "parts": [torch.ones(2**20, dtype=torch.uint8) for _ in range(16)],
    }
    tracemalloc.start()
    try:
        files.write_archive(tmp_path / "large.pt", content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "large.pt").stat().st_size / 4


@pytest.mark.parametrize(("geometry_pass", "is_kept"), [("shared", True), ("separate", False)])
def test_shares_that_a_separate_pass_ignored_become_the_usual_ones(
    tmp_path, geometry_pass, is_kept
):
    """A share of 0 would switch off the anchor that the run had."""
    usual = train(method="camels-plus", epochs=1)["config"]["options"]
    zeros = {"anchor_share": 0.0, "logit_share": 0.0}
    train(out=tmp_path, method="camels-plus", epochs=1, **zeros)
    state = torch.load(tmp_path / "checkpoint.pt")
    state["config"]["geometry_pass"] = geometry_pass
    torch.save(state | {"format_version": 3}, tmp_path / "checkpoint.pt")
    config = checkpoints.read(tmp_path / "checkpoint.pt")["config"]
    assert "geometry_pass" not in config
    assert config["options"] == (zeros if is_kept else usual)

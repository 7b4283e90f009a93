"""No value that few rows share is stored in clear, or has an input of its own."""

import pickle
import struct

import numpy as np
import pandas as pd
import pytest

import camels_train
from camels_train import Classifier

pytestmark = pytest.mark.filterwarnings("ignore:.*(read as|Left out)")
TINY = {"random_features": 16}
SALARY = 987654.25


def people(seed=0):
    """Twenty have many rows, and rare0 to rare3 have one to four."""
    random = np.random.default_rng(seed)
    names = [f"often{n}" for n in range(20)] * 20 + [
        f"rare{n}" for n in range(4) for _ in range(n + 1)
    ]
    frame = pd.DataFrame({"email": [f"{name}@example.org" for name in names]})
    frame["salary"] = np.r_[random.normal(5e5, 1e5, len(frame) - 1), SALARY]
    return frame.assign(label=random.choice(["healthy", "ill"], len(frame)))


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def assert_holds_no_rare_value(content):
    assert b"often7@" in content
    assert not [n for n in range(4) if f"rare{n}".encode() in content]
    assert not [order for order in "<>" if struct.pack(f"{order}d", SALARY) in content]


def test_a_run_and_a_pickled_estimator_hold_none(tmp_path):
    frame, notes = people(), []
    model = camels_train.fit(tmp_path, frame, on_note=notes.append, **TINY).model
    assert "  Not stored, and read as empty: 4 values of 'email' in fewer than 5 rows." in notes
    assert model.network.head.in_features == 21
    assert_holds_no_rare_value(everything_in(tmp_path))
    estimator = Classifier(**TINY).fit(frame.drop(columns="label"), frame["label"])
    assert_holds_no_rare_value(pickle.dumps(estimator))


def test_a_run_of_train_names_none(command):
    people().to_csv("people.csv", index=False)
    command.train("--data people.csv --epochs 1 --tasks 1 --method sgd", out="run")
    assert_holds_no_rare_value(everything_in(command.folder / "run"))


def test_a_value_is_learned_once_the_stages_together_have_enough_of_it(tmp_path):
    def rare(results):
        return [v[:5] for v in results.model.inputs.kinds["email"]["values"] if "rare" in v]

    camels_train.fit(tmp_path / "run", people(), **TINY)
    assert sorted(rare(camels_train.learn(tmp_path / "run", people(1)))) == ["rare2", "rare3"]
    assert len(rare(camels_train.fit(tmp_path / "all", people(), min_category_rows=1, **TINY))) == 4


@pytest.mark.parametrize(("usual", "rare"), [(0.0, 1.0), (np.nan, 3.5), (3.5, np.nan)])
def test_a_column_that_marks_one_row_gives_it_no_input(usual, rare):
    frame = people().assign(marked=usual)
    frame.loc[5, "marked"] = rare
    model = Classifier(**TINY).fit(frame.drop(columns="label"), frame["label"])
    row = frame[:1]
    np.testing.assert_array_equal(*(model.embed(row.assign(marked=v)) for v in (usual, rare)))


def test_the_only_cell_of_a_column_is_not_stored_as_its_scale(tmp_path):
    frame = people().assign(salary=lambda f: f["salary"].where(f["salary"] == SALARY))
    camels_train.fit(tmp_path, frame, **TINY)
    assert_holds_no_rare_value(everything_in(tmp_path))


def test_a_table_of_rare_values_alone_answers_by_the_classes_sizes():
    frame = pd.DataFrame({"city": ["Oslo", "Rome"] * 3})
    assert Classifier(**TINY).fit(frame, [1, 1, 1, 1, 1, 0]).predict(frame).tolist() == [1] * 6

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io import open_memory

X = np.array([[0.0, 255], [3, 4], [5, 1]])


@pytest.mark.parametrize(
    "array", [X, np.asfortranarray(X), X.astype(">f4"), X > 2, X[:, 0], np.broadcast_to(X, X.shape)]
)
def test_an_array_is_not_copied(array, rows):
    assert np.shares_memory(rows(open_memory(array, DataConfig()).features), array)


@pytest.mark.parametrize(
    "data",
    [X.tolist(), X.astype(object), torch.tensor(X, requires_grad=True), torch.tensor(X).bfloat16(), pd.DataFrame(X)],
)
def test_other_containers(data, rows):
    source = open_memory(data, DataConfig())
    assert (rows(source.features).tolist(), source.columns, source.files) == (X.tolist(), None, [])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X * 1j, "complex"),
        (pd.DataFrame(X * 1j), "complex"),
        ([[1, 2], [3]], "equal length"),
        ([["a"]], "not real numbers"),
        ([], "empty"),
        (5, "rows x columns"),
        (pd.DataFrame({"a": [1, "oops", 3]}), "row 1, column 'a'"),
    ],
)
def test_unfit_data_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        open_memory(data, DataConfig())


@pytest.mark.parametrize("label", [["b", None, "a"], pd.Series(["b", np.nan, "a"], dtype="category")])
def test_labels_and_weights_as_arrays(label, rows):
    source = open_memory(X, DataConfig(label=label, weight=torch.tensor([1, 2, 3])))
    assert (source.classes, rows(source.labels).tolist()) == (["a", "b"], [[1], [-1], [0]])
    assert rows(source.weights).tolist() == [[1], [2], [3]]


def test_a_frame_follows_the_rules_of_tables(rows, carried):
    frame = pd.DataFrame({"Id": [4, 5], "a": [1, "n/a"], "b": pd.array([None, 2], "Int64"), "kind": ["x", "y"]})
    source = pickle.loads(pickle.dumps(open_memory(frame, DataConfig())))
    assert source.columns == ["a", "b"]
    np.testing.assert_array_equal(rows(source.features), [[1, np.nan], [np.nan, 2]])
    assert carried(source) == {"Id": ["4", "5"], "kind": ["x", "y"]}
    assert open_memory(frame, DataConfig(), expected=["b", "a"]).columns == ["b", "a"]


@pytest.mark.parametrize("library", ["table", "batch", "polars"])
def test_other_frames_are_matched_by_name(library, rows, carried):
    data = pa.table({"Id": [4, 5], "b": [None, 2], "kind": pa.array(["x", None]).dictionary_encode(), "a": [0.5, 7]})
    if library == "batch":
        data = data.to_batches()[0]
    elif library == "polars":
        data = pytest.importorskip("polars").from_arrow(data)
    else:
        data = pa.concat_tables([data[:1], data[1:]])
    source = pickle.loads(pickle.dumps(open_memory(data, DataConfig(label="kind"), expected=["a", "b"])))
    np.testing.assert_array_equal(rows(source.features), [[0.5, np.nan], [7, 2]])
    assert (source.columns, source.classes, source.files) == (["a", "b"], ["x"], [])
    assert carried(source) == {"Id": ["4", "5"], "kind": ["x", ""]}

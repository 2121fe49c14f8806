import os
import pickle
import shutil

import numpy as np
import pytest

from kmeans_lit.errors import UserError

X = np.arange(60).reshape(20, 3)


@pytest.fixture(autouse=True, params=["loaded", "streamed"])
def _either_size(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr("kmeans_lit.io.matrix.SMALL_BYTES", 0)


def write_vecs(path, array):
    path.write_bytes(b"".join(len(row).to_bytes(4, "little") + row.tobytes() for row in array))
    return path


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "u1", ">i2", "?"])
def test_npy_of_any_real_type_and_order(dtype, order, tmp_path, load):
    np.save(tmp_path / "x.npy", array := X.astype(dtype, order=order))
    matrix = pickle.loads(pickle.dumps(load(tmp_path / "x.npy"))).features
    np.testing.assert_array_equal(matrix.read(np.array([1, 7]), np.array([3, 20])), array[np.r_[1:3, 7:20]])


def test_many_single_rows_of_a_fortran_file(tmp_path, load):
    np.save(tmp_path / "x.npy", array := np.arange(6000.0).reshape(3, -1).T)
    starts = np.arange(0, 2000, 2)
    np.testing.assert_array_equal(load(tmp_path / "x.npy").features.read(starts, starts + 1), array[::2])


def test_far_and_near_rows_of_a_fortran_file(tmp_path, load, monkeypatch):
    monkeypatch.setattr("kmeans_lit.io.formats.binary.PAGES_AT_ONCE", 2)
    np.save(tmp_path / "x.npy", array := np.arange(27000.0).reshape(3, -1).T)
    matrix, starts = load(tmp_path / "x.npy").features, np.array([3, 9, 700, 2000, 2100, 5000, 8998])
    np.testing.assert_array_equal(matrix.read(starts, starts + 2), array[np.sort(np.r_[starts, starts + 1])])
    assert matrix.read(starts[:0], starts[:0]).shape == (0, 3)


def test_a_vector_is_one_column(tmp_path, load, rows):
    np.save(tmp_path / "x.npy", [1.0, 2.0])
    assert rows(load(tmp_path / "x.npy").features).tolist() == [[1], [2]]


def test_the_last_row_past_two_billion_elements(tmp_path, load):
    count = 2**24 + 5
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (count, 128))[-1] = 7
    assert load(tmp_path / "x.npy").features.read(np.array([count - 2]), np.array([count]))[:, -1].tolist() == [0, 7]
    (tmp_path / "x.npy").unlink()


@pytest.mark.parametrize(("suffix", "dtype"), [("fvecs", "f4"), ("bvecs", "u1"), ("ivecs", "i4")])
def test_vecs(suffix, dtype, tmp_path, load, rows):
    values = rows(load(write_vecs(tmp_path / f"x.{suffix}", X.astype(dtype))).features)
    assert values.dtype == dtype and values.tolist() == X.tolist()


def test_vecs_of_mixed_widths_are_refused(tmp_path, load):
    with pytest.raises(UserError, match="mixes widths"):
        load(write_vecs(tmp_path / "x.fvecs", [np.ones(3, "f4"), np.ones(7, "f4")]))


@pytest.mark.parametrize("keep", [0, 3, 30, -5])
@pytest.mark.parametrize("name", ["x.npy", "x.fvecs"])
def test_a_truncated_file_is_named(name, keep, tmp_path, load):
    np.save(tmp_path / "x.npy", X)
    write_vecs(tmp_path / "x.fvecs", X.astype("f4"))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:keep])
    with pytest.raises(UserError, match=f"{name} is truncated"):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.array([{}]), "never loaded"), (X * 1j, "complex"), (np.ones((2, 2, 2)), "reshape"), (X[:0], "empty")],
)
def test_an_unfit_array_is_refused(array, message, tmp_path, load):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "x.npy")


@pytest.mark.parametrize("pattern", ["", "*", "part*.npy"])
def test_shards_come_in_natural_order(pattern, tmp_path, load, rows, monkeypatch):
    (folder := tmp_path / "données [1]").mkdir()
    for name, part in {"part10": X[9:], "part2": X[2:9], "part1": X[:2], "part3": X[:0], "part_y": X[:, 0] % 2}.items():
        np.save(folder / name, part)
    for name in ("_SUCCESS", ".part1.npy.crc", "README.txt"):
        (folder / name).touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    source = load(f"~/{folder.name}/{pattern}", label=str(folder / "part_y.npy"))
    assert rows(source.features).tolist() == X.tolist()
    assert rows(source.labels)[:3, 0].tolist() == [0, 1, 0]
    assert source.locate(10, 2).endswith("part10.npy, row 1, column 2")


@pytest.mark.parametrize("pattern", ["", "*"])
def test_whatever_is_not_a_shard_is_named(pattern, tmp_path, load, rows):
    (folder := tmp_path / "data").mkdir()
    shards = ["Licence.npy", "license_plates.npy", "part.npy", "readme_vectors.npy"]
    for value, name in enumerate(shards):
        np.save(folder / name, [value])
    for name in ("_SUCCESS", ".part.npy.crc", "README.md", "LICENSE"):
        (folder / name).touch()
    (folder / "old").mkdir()
    np.save(tmp_path / "y.npy", [1, 1, 2, 2])
    source = load(folder / pattern, label=tmp_path / "y.npy")
    assert rows(source.features)[:, 0].tolist() == [0, 1, 2, 3]
    assert source.notes == ["Not read as shards: LICENSE, README.md, _SUCCESS, old/, .part.npy.crc."]
    assert source.files == [*(folder / name for name in shards), tmp_path / "y.npy"]


def test_shards_that_disagree_are_named(tmp_path, load):
    np.save(tmp_path / "a.npy", X)
    np.save(tmp_path / "b.npy", X[:, :2])
    with pytest.raises(UserError, match=r"b.npy has 2 columns, but .*a.npy has 3"):
        load(tmp_path)
    (tmp_path / "c.csv").write_text("1,2,3\n")
    with pytest.raises(UserError, match="different formats"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("no.npy", "No such file"), ("*.csv", "No such file"), ("empty", "no data"), ("x.pt", ".pt")]
)
def test_a_path_without_rows_is_explained(name, message, tmp_path, load):
    (tmp_path / "empty").mkdir()
    (tmp_path / "x.pt").touch()
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_columns_label_and_weight_by_position(tmp_path, load, rows):
    np.save(tmp_path / "x.npy", [[1, 5, 0.5], [np.nan, 6, 2], [0, 7, 1]])
    source = load(tmp_path / "x.npy", label=0, weight=2)
    assert rows(source.features).tolist() == [[5], [6], [7]]
    assert (source.classes, rows(source.labels).tolist()) == (["0", "1"], [[1], [-1], [0]])
    assert rows(source.weights).tolist() == [[0.5], [2], [1]]
    assert source.locate(0, 0).endswith("column 1")


def test_labels_from_a_file_of_strings(tmp_path, load, rows):
    np.save(tmp_path / "x.npy", X[:3])
    np.save(tmp_path / "y.npy", ["狗", "cat", "狗"])
    source = load(tmp_path / "x.npy", label=str(tmp_path / "y.npy"))
    assert [source.classes[code] for code in rows(source.labels)[:, 0]] == ["狗", "cat", "狗"]
    with pytest.raises(UserError, match=r"data.weight holds 3 x 3"):
        load(tmp_path / "x.npy", weight=str(tmp_path / "x.npy"))


@pytest.mark.parametrize(("suffix", "save"), [("npy", np.save), ("txt", np.savetxt)])
def test_the_fingerprint_follows_the_rows_and_not_the_file(suffix, save, tmp_path, fingerprint):
    first, second = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    save(first, X**2)
    shutil.copy(first, second)
    os.utime(second, (0, 0))
    assert fingerprint(first) == fingerprint(second) != fingerprint(first, columns=[0, 1])
    save(second, X[::-1] ** 2)
    assert fingerprint(first) != fingerprint(second)

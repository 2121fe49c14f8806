"""A model keeps how its input was read."""

import os

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.config import DataConfig, PredictConfig
from kmeans_lit.errors import UserError
from kmeans_lit.runs import jobs
from tests.support import stock_trainer, train

ROWS = 40


def predict(folder, path, **options):
    """Return the labels that the model in `folder` gives, and the summary."""
    out, data = folder / f"labels of {len(list(folder.iterdir()))}", DataConfig(path=str(path), **options)
    quiet = {"enable_progress_bar": False}
    summary = jobs.predict(PredictConfig(str(folder / "out/model.ckpt"), str(out), data=data, trainer=quiet))
    return np.load(out / "labels.npy"), summary


def fit(folder, path, model=None, **options):
    train(folder / "out", {"path": path, **options}, model, k=2)
    return np.load(folder / "out/labels.npy")


def sales(rng):
    """Two segments by their sales, of which the larger have thousands, and two others by their visits."""
    large = rng.permutation(ROWS) % 2
    amounts = np.where(large, rng.integers(1000, 2000, ROWS), rng.integers(300, 500, ROWS))
    visits = rng.permutation(ROWS) % 2 * 50 + rng.integers(0, 5, ROWS)
    return pd.DataFrame({"größe": amounts, "visits": visits, "city": rng.choice(["Köln", "Zürich"], ROWS)})


def german(frame):
    return frame.assign(größe=[f"{amount:,}".replace(",", ".") for amount in frame["größe"]])


def write_text(rng, folder):
    frame, delimiter, options = sales(rng), rng.choice(list(";\t:")), {"scale": rng.choice(["none", "auto"])}
    options |= {"delimiter": ":"} if delimiter == ":" else {}
    if rng.random() < 0.7:
        frame, options["decimal"] = german(frame), "comma"
    if rng.random() < 0.5:
        frame["visits"] = frame["visits"].astype(object).mask(np.arange(ROWS) % 9 == 4, "keine")
        options |= {"missing_values": ["keine"], "missing": rng.choice(["mean", "drop"])}
    named, title = rng.random() < 0.7, rng.random() < 0.4
    options |= {"skip_rows": 1} if title else {}
    options |= [{}, {"columns": [1, 0]}, {"weight": 0, "columns": [1]}, {"label": 2}][rng.integers(4)]
    options["encoding"] = rng.choice(["utf-8", "cp1252", "utf-16"])
    text = f"5{delimiter}9{delimiter}x\n" * title + frame.to_csv(index=False, sep=delimiter, header=named)
    (folder / "x.csv").write_text(text, options["encoding"])
    return "x.csv", options


def write_vectors(rng, folder):
    frame = pd.DataFrame({name: rng.normal(size=(ROWS, 3)).tolist() for name in ("title", "body")})
    name = rng.choice(["x.parquet", "x.jsonl", "x.csv"])
    frame.to_parquet(folder / "x.parquet")
    frame.to_json(folder / "x.jsonl", orient="records", lines=True)
    frame.to_csv(folder / "x.csv", index=False)
    return name, {"columns": [rng.choice(["title", "body"])], "scale": rng.choice(["none", "auto"])}


def write_arrays(rng, folder):
    rows = rng.random((ROWS, 3)).astype("f4")
    np.savez(folder / "x.npz", first=-rows, second=rows)
    rows.tofile(folder / "x.bin")
    name, options = [("x.npz", {"key": "second"}), ("x.bin", {"dtype": "float32", "width": 3})][rng.integers(2)]
    return name, options | [{}, {"columns": [2, 1, 0]}, {"weight": 0}][rng.integers(3)]


def write_sheets(rng, folder):
    with pd.ExcelWriter(folder / "x.xlsx") as book:
        for name in ("2023", "2024"):
            german(sales(rng)).to_excel(book, sheet_name=name, index=False)
    return "x.xlsx", {"sheet": "2024", "decimal": "comma"}


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_CASES", 24))))
def test_predict_on_a_runs_own_input_gives_its_labels(seed, tmp_path):
    write = [write_text, write_vectors, write_text, write_arrays, write_text, write_sheets][seed % 6]
    name, options = write(np.random.default_rng(seed), tmp_path)
    options = {option: str(value) if isinstance(value, str) else value for option, value in options.items()}
    options["columns"] = options.get("columns") and np.array(options["columns"]).tolist()
    labels = fit(tmp_path, tmp_path / name, **options)
    assert predict(tmp_path, tmp_path / name)[0].tolist() == labels.tolist()


def test_a_bounded_model_says_that_it_gave_the_nearest_centers(tmp_path):
    np.save(path := tmp_path / "x.npy", rows := np.r_[np.arange(30.0), 100 + np.arange(10)])
    bounded = fit(tmp_path, path, {"max_size": 20})
    labels, summary = predict(tmp_path, path)
    assert (labels == abs(rows[:, None] - np.load(tmp_path / "out/centers.npy").T).argmin(1)).all()
    assert (labels != bounded).any() and any("nearest center" in note for note in summary["notes"])


def test_a_new_file_that_shows_otherwise_is_read_as_it_is(tmp_path):
    frame, new = sales(np.random.default_rng(0)), tmp_path / "new.csv"
    (path := tmp_path / "x.csv").write_text("1;2;3\n" + german(frame).to_csv(index=False, sep=";"), "cp1252")
    labels = fit(tmp_path, path, decimal="comma", encoding="cp1252", skip_rows=1, scale="auto", log=[])
    points = frame.assign(größe=frame["größe"] + 0.125)
    for table, delimiter in ((german(frame), "\t"), (points, ";"), (points, ","), (frame, ",")):
        table.to_csv(new, index=False, sep=delimiter)
        found, summary = predict(tmp_path, new)
        assert found.tolist() == labels.tolist() and not summary["rows_other"]
    with pytest.raises(UserError, match="not utf-8 text"):
        predict(tmp_path, path, encoding="utf-8")


def test_a_refit_reads_alike_and_hands_that_on(tmp_path):
    german(sales(np.random.default_rng(0))).to_csv(path := tmp_path / "x.csv", index=False, sep="\t", encoding="cp1252")
    train(tmp_path / "before", {"path": path, "decimal": "comma", "encoding": "cp1252"}, k=2)
    labels = fit(tmp_path, path, {"init": str(tmp_path / "before/model.ckpt")})
    assert labels.tolist() == np.load(tmp_path / "before/labels.npy").tolist() == predict(tmp_path, path)[0].tolist()


def test_no_row_is_skipped_for_a_title_that_the_new_file_lacks(tmp_path):
    (path := tmp_path / "x.csv").write_text("2 3\n" + (body := "5 1 7\n90 2 4\n6 1 1\n"))
    labels = fit(tmp_path, path, skip_rows=1)
    path.write_text(body)
    assert predict(tmp_path, path)[0].tolist() == labels.tolist()


def test_a_mark_that_only_the_fits_input_showed_is_kept(tmp_path):
    (path := tmp_path / "x.csv").write_text("a;b\n" + "0,5;1\n1,25;1\n1400;1\n1600;1\n" * 3)
    labels = fit(tmp_path, path)
    path.write_text("a;b\n1.500;1\n1,500;1\n")
    found, summary = predict(tmp_path, path)
    assert found.tolist() == [labels[2], labels[0]] and "data.decimal=comma" in summary["notes"][-1]


def test_the_other_column_of_vectors_never_stands_in(tmp_path):
    write_vectors(np.random.default_rng(0), tmp_path)
    labels, frame = fit(tmp_path, tmp_path / "x.parquet", columns=["body"]), pd.read_parquet(tmp_path / "x.parquet")
    assert KMeansModule.load_from_checkpoint(tmp_path / "out/model.ckpt")(frame).tolist() == labels.tolist()
    frame[["body"]].rename(columns={"body": "renamed"}).to_parquet(path := tmp_path / "new.parquet")
    assert predict(tmp_path, path)[0].tolist() == labels.tolist()
    frame[["title"]].to_parquet(path)
    with pytest.raises(UserError, match="'body'"):
        predict(tmp_path, path)


def test_libsvm_rows_that_lack_the_first_and_the_last_column(tmp_path):
    rows = np.array([[1.0, 9, 0, 0], [0, 9, 0, 0], [0, 0, 9, 0], [0, 0, 9, 1]])
    dump_svmlight_file(rows, [0] * 4, str(path := tmp_path / "x.libsvm"))
    labels = fit(tmp_path, path)
    dump_svmlight_file(rows[1:3], [0] * 2, str(path))
    assert predict(tmp_path, path)[0].tolist() == labels[1:3].tolist() != [labels[1]] * 2


def test_a_module_keeps_how_its_frame_was_read():
    frame, module = sales(np.random.default_rng(0)), KMeansModule(2)
    stock_trainer().fit(module, KMeansDataModule(german(frame), decimal="comma"))
    assert module(german(frame)).tolist() == module(frame).tolist()


def test_a_row_with_no_value_is_not_filled_in(tmp_path):
    lines = [f"n{row},{10 + 40 * (row > 4) + row},{'' if row == 3 else 20 + row}\n" for row in range(10)]
    (path := tmp_path / "x.csv").write_text("".join(["place,a,b\nNorth,,\n", *lines[:5], "South,,\n", *lines[5:]]))
    summary = train(tmp_path / "out", {"path": path, "missing": "mean"}, k=2)
    assert (summary["rows"], summary["rows_dropped"], summary["sizes"]) == (10, 2, [5, 5])
    assert summary["cells_filled"] == {"b": 1} and predict(tmp_path, path)[0][[0, 6]].tolist() == [-1, -1]


@pytest.mark.parametrize("name", ["x.npy", "x.csv"])
def test_whole_numbers_that_float64_would_blur_are_refused(name, tmp_path):
    for step in (1000, 10**12):
        np.save(tmp_path / "x.npy", times := 1_700_000_000_000_000_000 + step * np.array([0, 1, 10, 11]))
        pd.DataFrame({"time": times}).to_csv(tmp_path / "x.csv", index=False)
        if step == 1000:
            with pytest.raises(UserError, match="float64 would blur"):
                fit(tmp_path, tmp_path / name)
    assert train(tmp_path / "out", {"path": tmp_path / name}, k=2)["inertia"] == pytest.approx(1e24)


def test_a_row_of_words_that_was_data_in_the_fit_stays_data(tmp_path):
    (path := tmp_path / "x.csv").write_text("plan,size\nPro,XL\n" + "Free,1\nPro,2\n" * 5)
    labels = fit(tmp_path, path, categories=["size"])
    assert predict(tmp_path, path)[0].tolist() == labels.tolist()


def test_columns_picked_from_word_vectors(tmp_path):
    rows = np.random.default_rng(0).normal(size=(ROWS, 9)).round(3)
    pd.DataFrame(rows).rename("w{}".format).to_csv(path := tmp_path / "x.txt", sep=" ", header=False)
    labels = fit(tmp_path, path, columns=[1, 2])
    assert predict(tmp_path, path)[0].tolist() == labels.tolist()


@pytest.mark.parametrize("scale", ["none", "auto"])
@pytest.mark.parametrize("columns", [["visits"], ["größe", "visits"]])
def test_a_header_that_the_fits_input_lacked(scale, columns, tmp_path):
    frame = sales(np.random.default_rng(0))[columns]
    frame.to_csv(path := tmp_path / "x.csv", index=False, header=False)
    labels = fit(tmp_path, path, header=False, scale=scale)
    frame.to_csv(path, index=False)
    assert predict(tmp_path, path)[0].tolist() == labels.tolist()


def test_a_new_file_that_is_marked_as_utf_16_is_read_so(tmp_path):
    frame = german(sales(np.random.default_rng(0)))
    for encoding in "cp1252", "utf-16":
        frame.to_csv(tmp_path / f"{encoding}.csv", index=False, sep="\t", encoding=encoding)
    labels = fit(tmp_path, tmp_path / "cp1252.csv", decimal="comma", encoding="cp1252")
    np.testing.assert_array_equal(predict(tmp_path, tmp_path / "utf-16.csv")[0], labels)

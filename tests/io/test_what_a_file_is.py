"""A file is read as what it is, or refused with advice that works when it is followed."""

import gzip
import re
import struct
import zipfile

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.io import mmwrite
from scipy.sparse import csc_array, csr_array
from sklearn.datasets import dump_svmlight_file

from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import nonzeros_of

COUNTS = np.array([[9, 8, 0, 0], [0, 0, 7, 9], [8, 9, 0, 0], [0, 0, 9, 8], [9, 9, 0, 0], [0, 0, 8, 8]])
BODY = [[100 + 7 * row + 900 * (row % 2), 20 + row] for row in range(12)]


def write_anndata(path, matrix):
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
        for name in ("data", "indices", "indptr"):
            group.create_dataset(name, data=getattr(matrix, name), compression="gzip")
        file["obsm/X_pca"] = np.ones((6, 2))


SPARSE_WRITERS = {
    "counts.mtx": lambda file: mmwrite(file, csr_array(COUNTS)),
    "counts.txt": lambda file: mmwrite(file, csr_array(COUNTS)),
    "counts.mtx.gz": lambda file: mmwrite(file, csr_array(COUNTS)),
    "rows.libsvm": lambda file: dump_svmlight_file(COUNTS, range(6), file, zero_based=False),
    "rows.svm.gz": lambda file: dump_svmlight_file(COUNTS, range(6), file, zero_based=True, comment="made up"),
    "a1a": lambda file: dump_svmlight_file(COUNTS, [1, -1] * 3, file, zero_based=False, query_id=[1] * 6),
}


@pytest.mark.parametrize("name", SPARSE_WRITERS)
def test_matrix_market_and_libsvm_give_sparse_rows(name, tmp_path, load, rows):
    with (tmp_path / name).open("wb") as file:
        SPARSE_WRITERS[name](file)
    if name.endswith(".gz"):
        (tmp_path / name).write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    assert (rows(load(tmp_path / name).features).toarray() == COUNTS).all()


def test_a_dense_matrix_market_file_and_a_damaged_one(tmp_path, load, rows):
    mmwrite(path := tmp_path / "x.mtx", COUNTS)
    assert (rows(load(path).features) == COUNTS).all()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="truncated or is not a Matrix Market file"):
        load(path)


def test_libsvm_shards_share_their_width_and_first_index(tmp_path, load, rows):
    (tmp_path / "a.libsvm").write_text("1 0:5 1:2\n")
    (tmp_path / "b.libsvm").write_text("1 2:7\n")
    assert rows(load(tmp_path).features).toarray().tolist() == [[5, 2, 0], [0, 0, 7]]
    assert rows(load(tmp_path / "b.libsvm", first_index=0, width=4).features).toarray().tolist() == [[0, 0, 7, 0]]
    for options in ({"first_index": 1}, {"width": 2}):
        with pytest.raises(UserError, match=f"data.{next(iter(options))}"):
            load(tmp_path, **options)


def test_times_of_day_are_not_libsvm(load_text):
    assert load_text("4 09:30 17:00\n7 10:15 18:00\n").left_out == {"column 1": "text", "column 2": "text"}


def test_pairs_that_may_be_times_are_asked_about(tmp_path, load, rows):
    (path := tmp_path / "a1a").write_text("1 1:20 2:35\n0 2:15 3:40\n")
    with pytest.raises(UserError, match=r"\.libsvm, or set data.delimiter=space"):
        load(path)
    assert rows(load(path, delimiter="space").features).tolist() == [[1], [0]]
    assert rows(load(path.rename(tmp_path / "a1a.libsvm")).features).toarray().tolist() == [[20, 35, 0], [0, 15, 40]]


@pytest.mark.parametrize("layout", [csr_array, csc_array])
@pytest.mark.parametrize("key", [None, "X", "/X"])
def test_sparse_anndata(layout, key, tmp_path, load, rows, any_size):
    write_anndata(path := tmp_path / "cells.h5ad", layout(COUNTS))
    features = load(path, key=key, **any_size).features
    assert nonzeros_of(features) == 12 and (rows(features).toarray() == COUNTS).all()
    assert load(path, key="obsm/X_pca").features.shape == (6, 2)


@pytest.mark.parametrize(
    ("name", "mode", "bands"),
    [("a.png", "RGB", 3), ("a.png", "P", 3), ("a.png", "RGBA", 3), ("a.bmp", "RGB", 3), ("a.tiff", "L", 1)],
)
def test_an_image_gives_its_pixels(name, mode, bands, tmp_path, load, rows):
    pixels = np.repeat([[255, 0, 0], [0, 0, 255]], 8, axis=0).astype("u1")
    Image.fromarray(pixels.reshape(4, 4, 3)).convert(mode).save(tmp_path / name)
    assert rows(load(tmp_path / name).features).tolist() == (pixels.tolist() if bands == 3 else [[76]] * 8 + [[29]] * 8)


def test_transparency_is_a_column_and_frames_are_refused(tmp_path, load, rows):
    Image.new("RGBA", (1, 2), (1, 2, 3, 4)).save(tmp_path / "a.png")
    assert rows(load(tmp_path / "a.png").features).tolist() == [[1, 2, 3, 4]] * 2
    Image.new("L", (2, 2)).save(tmp_path / "a.gif", save_all=True, append_images=[Image.new("L", (2, 2), 9)])
    with pytest.raises(UserError, match="several frames"):
        load(tmp_path / "a.gif")


def test_a_picture_beside_shards_is_not_one_of_them(tmp_path, load):
    Image.new("L", (2, 2)).save(tmp_path / "plot.png")
    (tmp_path / "a.csv").write_text("x\n1\n5\n")
    assert load(tmp_path).columns == ["x"]


@pytest.mark.parametrize("name", ["survey.sav", "table.csv", "noise"])
@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_a_binary_file_is_never_called_text(name, encoding, tmp_path, load):
    spss = b"$FL2@(#) SPSS DATA FILE".ljust(64) + struct.pack("<5id", 2, 4, 0, 0, 12, 100.0)
    (tmp_path / name).write_bytes(np.random.default_rng(0).bytes(3000) if name == "noise" else spss)
    with pytest.raises(UserError, match=r"is a binary file.*Parquet") as error:
        load(tmp_path / name, encoding=encoding)
    assert "text" not in str(error.value).removeprefix(str(tmp_path))


def test_gzip_is_known_by_its_bytes(tmp_path, load, rows):
    for name, content in (("a.csv.gz", b"x\n1\n5\n"), ("a.csv", gzip.compress(b"x\n1\n5\n"))):
        (tmp_path / name).write_bytes(content)
        assert rows(load(tmp_path / name).features).tolist() == [[1], [5]]


@pytest.mark.parametrize(
    "head",
    [
        "# Beispiel;;;\n# erfunden;;;\n#;;;\nSpalte;;1;2\nGebiet;Name;Betriebe - Insgesamt;Dichte\n",
        "code;name;V01;V02\n番号;名前;面積;人数\n",
        "code;name;V01;V02\n番号;名前;売上(合計);人数\n",
    ],
    ids=["numbered", "second", "total"],
)
def test_a_stop_at_a_second_header_names_the_rows_to_skip(head, load_text, rows):
    text = head + "".join(f"X{row};町{row};{a};{b}\n" for row, (a, b) in enumerate(BODY))
    with pytest.raises(UserError) as error:
        load_text(text)
    source = load_text(text, skip_rows=int(re.search(r"data.skip_rows=(\d+)", str(error.value))[1]))
    assert source.columns == head.splitlines()[-1].split(";")[2:] and rows(source.features).tolist() == BODY


def test_a_row_of_words_is_data_among_categories(load_text):
    assert load_text("plan,size\nPro,XL\n" + "Free,1\nPro,2\n" * 5, categories=["size"]).features.shape == (11, 1)


def test_a_word_for_no_value_can_be_named(load_text, rows, carried, any_size):
    text = "价格,评分,店\n暂无,-,-\n" + "100,2.5,甲\n" * 5 + "7,暂无,乙\n"
    with pytest.raises(UserError, match=r"'暂无' is not a number.*data.missing_values"):
        load_text(text.replace("暂无,-,-\n", ""))
    source = load_text(text, missing_values=["暂无", "-"], **any_size)
    np.testing.assert_equal(rows(source.features), [[np.nan] * 2, *[[100, 2.5]] * 5, [7, np.nan]])
    assert carried(source)["店"][0] == "-"


@pytest.mark.parametrize("name", ["x.npy", "x.parquet", "vectors.parquet", "x.csv"])
def test_a_number_for_no_value_can_be_named(name, tmp_path, load, rows):
    values = np.array([[1.5, -999], [-999, 4]])
    np.save(tmp_path / "x.npy", values)
    pq.write_table(pa.table({"a": values[:, 0], "b": values[:, 1].astype(int)}), tmp_path / "x.parquet")
    pq.write_table(pa.table({"v": values.tolist()}), tmp_path / "vectors.parquet")
    (tmp_path / "x.csv").write_text("a,b\n1.5,-999\n-999.0,4\n")
    found = rows(load(tmp_path / name, missing_values=["-999"]).features)
    np.testing.assert_equal(found, [[1.5, np.nan], [np.nan, 4]])


@pytest.mark.parametrize(("encoding", "name"), [("cp932", "身長"), ("cp1251", "рост")])
def test_the_hint_names_the_encoding(encoding, name, load_text):
    text = f"{name}\n1\n5\n".encode(encoding)
    with pytest.raises(UserError, match=encoding):
        load_text(text)
    assert load_text(text, encoding=encoding).columns == [name]


@pytest.mark.parametrize("name", ["mobile", "tel", "card_no", "account", "ean", "Mobile Number", "手机号"])
def test_long_numbers_under_the_name_of_a_code_are_identifiers(name, load_text):
    codes = np.random.default_rng(0).integers(10**9, 10**10, 20)
    assert load_text(f"{name},x\n" + "".join(f"{code},1.5\n" for code in codes)).left_out == {name: "an identifier"}
    assert load_text(f"{name},x\n" + "".join(f"{code % 5000},1.5\n" for code in codes)).columns == [name, "x"]


def test_arff_with_spaces_and_weights(tmp_path, load, rows):
    head = "@relation r\n@attribute a numeric\n@attribute b real\n@attribute c {x,'y z'}\n@data\n"
    (path := tmp_path / "x.arff").write_text(head + "1 2 x\n3, 4  'y z' % note\n")
    assert rows(load(path).features).tolist() == [[1, 2], [3, 4]] and load(path).weights is None
    path.write_text(head + "1,2,x\n3,4,'y z',{5}\n5 ? x {0.5} % note\n")
    np.testing.assert_equal(rows(load(path).features), [[1, 2], [3, 4], [5, np.nan]])
    assert rows(load(path).weights).tolist() == [[1], [5], [0.5]]


def test_hdf5_links(tmp_path, load, rows):
    with h5py.File(tmp_path / "far.h5", "w") as file:
        file["rows"] = -COUNTS
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["a/rows"] = COUNTS
        file["soft"], file["hard"], file["folder"] = h5py.SoftLink("/a/rows"), file["a/rows"], h5py.SoftLink("/a")
        file["far"] = h5py.ExternalLink("far.h5", "/rows")
    for key in (None, "soft", "hard", "folder/rows"):
        assert (rows(load(path, key=key).features) == COUNTS).all()
    with pytest.raises(UserError) as error:
        load(path, key="far")
    assert (rows(load(**dict(re.findall(r"data\.(\w+)=(\S+)", str(error.value)))).features) == -COUNTS).all()


@pytest.mark.parametrize("stated", [6, 10**9])
def test_a_cropped_benchmark_set(stated, tmp_path, load, rows):
    (path := tmp_path / "base.1B.fbin.crop_nb_6").write_bytes(
        struct.pack("<II", stated, 4) + COUNTS.astype("<f4").tobytes()
    )
    assert (rows(load(path).features) == COUNTS).all()


def test_formulas_with_no_saved_values(tmp_path, load):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, "=A2*2"], [5, "=A3*2"]):
        book.active.append(row)
    book.save(path := tmp_path / "x.xlsx")
    with pytest.raises(UserError, match=r"B2 .*Open the file .* and save it"):
        load(path)
    assert load(path, columns=["a"]).columns == ["a"]
    with zipfile.ZipFile(path) as unsaved, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in unsaved.namelist():
            saved.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", unsaved.read(name)))
    assert load(tmp_path / "saved.xlsx").columns == ["a", "b"]


def test_a_formula_with_no_saved_value_far_down(tmp_path, load):
    book = openpyxl.Workbook()
    for row in (["a", "b"], *[[1, 2]] * 300, [5, "=A302*2"]):
        book.active.append(row)
    book.save(path := tmp_path / "x.xlsx")
    for columns in (None, ["b"]):
        with pytest.raises(UserError, match=r"B302 .*no saved value"):
            load(path, columns=columns)
    assert load(path, expected=["a"]).columns == ["a"]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1 1:0.5\n0 2:7\n", [[0.5, 0], [0, 7]]),
        ("1 1:80 2:20\r\n0 2:15\r\n", [[80, 20], [0, 15]]),
        ("+1 " + " ".join(f"{at}:0.25" for at in range(1, 901)), [[0.25] * 900]),
    ],
    ids=["single pairs", "two digits", "long line"],
)
def test_libsvm_is_known_by_its_lines(text, values, load_text, rows):
    assert rows(load_text(text).features).toarray().tolist() == values


@pytest.mark.parametrize(
    "text", ["PAR1,b\n1,7\n5,2\n", "ARROW,b\n1,7\n5,2\n", "a b c d\n1 16:9 4:3 7\n5 16:9 4:3 2\n"], ids=range(3)
)
def test_text_that_resembles_another_format(text, load_text, rows):
    assert rows(load_text(text).features).tolist() == [[1, 7], [5, 2]]


@pytest.mark.parametrize("content", [b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n", bytes(range(1, 256)) * 4], ids=["pdf", "bytes"])
def test_a_binary_file_without_zeros(content, load_text):
    with pytest.raises(UserError, match="is a binary file"):
        load_text(content)


def test_a_gzipped_array_without_its_ending(tmp_path, load):
    with gzip.open(path := tmp_path / "rows.gz", "wb") as file:
        np.save(file, COUNTS)
    with pytest.raises(UserError, match="gunzip"):
        load(path)


def test_a_number_for_no_value_in_any_spelling(tmp_path, load, load_text, rows):
    np.save(tmp_path / "x.npy", np.array([[1.5, -99.5], [1e20, 4]], "f4"))
    texts = "a,b\n1.5,-99.50\n1.0E20,4\n", "a;b\n1,5;-99,50\n1,0E20;4\n"
    named = {"missing_values": ["-99.5", "1e+20"]}
    for source in (load(tmp_path / "x.npy", **named), *(load_text(text, **named) for text in texts)):
        np.testing.assert_equal(rows(source.features), [[1.5, np.nan], [np.nan, 4]])

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from matplotlib import font_manager, image
from scipy import sparse
from scipy.spatial.distance import pdist

from kmeans_lit.report.figures import clusters_figure, png, show_as_typed, write_clusters
from kmeans_lit.report.snapshot import FILE_NAME, Snapshot

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "shape",
    [
        {"width": 1},
        {"width": 4096, "rows": 1500, "standardized": True},
        {"k": 1, "rows": 1, "width": 3},
        {"k": 16_384, "rows": 20_000, "width": 40, "cosine": True},
        {"k": 8, "rows": 5},  # three clusters are empty
    ],
    ids=str,
)
def test_any_shape_gives_a_picture_and_a_small_finite_snapshot(make_run, tmp_path, shape):
    view, summary = make_run(**shape)
    write_clusters(tmp_path, view, summary)
    json.dumps(summary, allow_nan=False)
    assert image.imread(tmp_path / "clusters.png").std() > 0
    assert (tmp_path / FILE_NAME).stat().st_size < 2_000_000
    assert all(np.isfinite(array).all() for array in np.load(tmp_path / FILE_NAME).values() if array.dtype == float)
    assert len(Snapshot.load(tmp_path).clusters) == min(2000, summary["k"], summary["rows"])


def test_three_centers_keep_their_distances_after_scaling(make_run):
    view, summary = make_run(k=3, width=30, standardized=True)
    snapshot = Snapshot.of(view, summary["sizes"])
    np.testing.assert_allclose(pdist(snapshot.center_points), pdist(view.centers / view.deviation))


@pytest.mark.parametrize("k", [2, 4])
def test_the_picture_looks_past_columns_that_only_spread(make_run, k):
    view, summary = make_run(k=k, width=5, columns=[*"ab", "noise", "less", "least"])
    centers = np.zeros((k, 5))
    centers[:, :2] = [[-2, 0], [2, 0], [0, 1], [0, -1]][:k]
    sample = centers[view.sample_labels] + np.random.default_rng(0).normal(size=(200, 5)) * [0.1, 0.1, 50, 9, 8]
    snapshot = Snapshot.of(replace(view, sample=sample, centers=centers), summary["sizes"])
    np.testing.assert_allclose(snapshot.points[:, 0], sample[:, 0], atol=1e-9)
    assert abs(np.corrcoef(snapshot.points[:, 1], sample[:, 1 if k == 4 else 2])[0, 1]) > 0.99
    assert [name.splitlines()[0] for name in snapshot.axis_names] == [
        "led by a",
        "led by b" if k == 4 else "led by noise",
    ]


def test_no_center_hides_behind_another(make_run):
    view, summary = make_run(k=8, width=3)
    corners = np.array(list(product([0, 3], [0, 2.5], [0, 2]))) + 0.01 * view.centers
    assert pdist(Snapshot.of(replace(view, centers=corners), summary["sizes"]).center_points).min() > 0.8


@pytest.mark.parametrize(("k", "cosine"), [(2, False), (5, True)])
def test_a_sparse_sample_gives_the_same_picture_and_stays_sparse(make_run, monkeypatch, k, cosine):
    view, summary = make_run(k=k, width=40, cosine=cosine)
    view = replace(view, sample=view.sample * (view.sample > 3))
    expected = Snapshot.of(view, summary["sizes"])
    for kind in (sparse.csr_array, sparse.coo_array):
        monkeypatch.setattr(kind, "toarray", lambda *_, **__: pytest.fail("made dense"))
    found = Snapshot.of(replace(view, sample=sparse.csr_array(view.sample)), summary["sizes"])
    np.testing.assert_allclose(found.points[:, 0], expected.points[:, 0], atol=1e-9)
    assert found.points[:, 1].std() > 0.8 * expected.points[:, 1].std()
    assert found.profiles.descriptions == expected.profiles.descriptions


def test_traits_are_the_columns_farthest_from_the_mean_in_deviations(make_run):
    view, summary = make_run(k=2, width=5, columns=["large units", "a", "constant", "b", "ordinary"])
    spread = np.array([1e3, 1, 0, 1, 1e6])
    view = replace(view, means=np.outer([1, -1], [500.0, -3, 0, 1, 1e5]), deviation=spread)
    lines = ["high large units, very low a, high b", "low large units, very high a, low b"]
    assert Snapshot.of(view, summary["sizes"]).profiles.descriptions == lines


def test_names_are_drawn_as_typed(make_run):
    view, summary = make_run(columns=[r"$\nonsense$", "two\nlines"], cluster_names=["$^$", "_b", None])
    figure = clusters_figure(Snapshot.of(view, summary["sizes"]), summary)
    assert png(figure).startswith(b"\x89PNG")  # either name is an error if read as a formula
    assert figure.axes[0].get_ylabel() == r"two\nlines"


def test_chinese_finds_an_installed_font(make_run):
    if not any("CJK" in path for path in font_manager.findSystemFonts()):
        pytest.skip("no CJK font is installed")
    view, summary = make_run(columns=["身高", "体重"], cluster_names=["甲", "乙", "丙"])
    figure = clusters_figure(Snapshot.of(view, summary["sizes"]), summary)
    assert not show_as_typed(figure)
    figure.draw_without_rendering()  # a missing glyph would warn
    assert len(figure.axes[0].xaxis.label.get_fontfamily()) == 2

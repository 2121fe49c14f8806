from dataclasses import replace

import numpy as np
import pytest
from matplotlib import font_manager, image

from kmeans_lit.report.clusters import clusters_figure, write_clusters
from kmeans_lit.report.figures import png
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
    write_clusters(tmp_path, *make_run(**shape))
    assert image.imread(tmp_path / "clusters.png").std() > 0
    assert (tmp_path / FILE_NAME).stat().st_size < 2_000_000
    assert all(np.isfinite(array).all() for array in vars(Snapshot.load(tmp_path)).values() if array.dtype == float)


def test_projection_is_the_principal_plane_after_scaling(make_run):
    view, summary = make_run(k=5, width=30, standardized=True)
    scaled = (view.sample - view.mean) / view.deviation
    exact = scaled @ np.linalg.svd(scaled).Vh[:2].T
    np.testing.assert_allclose(abs(Snapshot.of(view, summary["sizes"]).points), abs(exact), atol=1e-3)


def test_traits_are_the_columns_farthest_from_the_mean_in_deviations(make_run):
    view, summary = make_run(k=1, width=4, columns=["large units", "low", "constant", "high"])
    view = replace(view, centers=np.array([[500.0, -3, 0, 2]]), mean=np.zeros(4), deviation=np.array([1e3, 1, 0, 1]))
    snapshot = Snapshot.of(view, summary["sizes"])
    assert snapshot.trait_columns.tolist() == [["low", "high", "large units"]]
    assert snapshot.trait_offsets.tolist() == [[-3, 2, 0.5]]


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
    figure.draw_without_rendering()  # a missing glyph would warn
    assert len(figure.axes[0].xaxis.label.get_fontfamily()) == 2

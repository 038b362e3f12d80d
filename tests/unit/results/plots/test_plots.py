import numpy as np
from matplotlib import pyplot

import daskdep
from tests.sample_table import TABLE, X, fit_cca


def test_color_series_is_aligned_by_sample_label():
    result = fit_cca(TABLE)
    is_positive = result["x/scores"][:, 1].to_series() > 0
    figure = daskdep.plot(result, component=1, color=is_positive[::-1])
    _, negative, positive = figure.axes[1].collections
    assert negative.get_offsets()[:, 0].max() <= 0 < positive.get_offsets()[:, 0].min()
    pyplot.close(figure)


def test_mosaic_draws_each_image_at_its_grid_position():
    result = daskdep.kernel_sort(X[:12], grid=[3, 4])
    figure = daskdep.plot(result, images=np.arange(12.0)[:, None, None] * np.ones((2, 2)))
    mosaic = figure.axes[0].images[0].get_array()[::2, ::2]
    np.testing.assert_allclose(mosaic[tuple(result["position"].values.T)], np.arange(12) / 11)
    pyplot.close(figure)


def test_report_escapes_html_and_mathtext_in_labels(tmp_path):
    table = TABLE.set_axis(["$x^$", "b", "c", "d"], axis=1).assign(**{"<script>": 1})
    daskdep.report(fit_cca(table), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "data:image/png" in page

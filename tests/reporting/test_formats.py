import csv
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from markdown_it import MarkdownIt

from cltoolkit import InputError
from cltoolkit.reporting import plots, read_report, tables, write_report
from tests.reporting.folders import write_run

pytestmark = pytest.mark.xdist_group("formats")  # one process draws the report that they share

TEXTS = [
    '=HYPERLINK("x")',
    "+1",
    "-2+3",
    "@SUM(1)",
    "<script>alert(1)</script> &amp;",
    r"[x] \input{y} 50% a_b #1 ~ ^ & --",
    r"$\frac$ and $x^$",
    "a|b *c* `d` [e](f) _g_ ![h](i)",
    "_first",
]


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.cells, self.links = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if self.lasttag == "td" and data.strip():
            self.cells.append(data)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("<b>sweep")
    for number, text in enumerate(TEXTS):
        write_run(folder / f"run{number}", {"strategy.name": text})
    failed = write_run(folder / "=<i>failed\n\\relax", {"strategy.name": TEXTS[0], "seed": 1}, None)
    (failed / "failure.txt").write_text("<img src=x> *went* wrong")
    report = read_report(folder)
    write_report(report)
    return report


def read(report, name):
    return (report.folder / "report" / name).read_text(encoding="utf-8")


def test_csv_holds_no_formula_and_its_numbers_stay_numbers(report):
    rows = list(csv.DictReader(read(report, "summary.csv").splitlines()))
    assert {row["strategy.name"] for row in rows} == {"'" + t for t in TEXTS[:4]} | set(TEXTS[4:])
    assert float(rows[0]["backward_transfer_mean"]) == pytest.approx(-0.3)
    assert rows[0]["final_accuracy_std"] == ""
    runs = list(csv.DictReader(read(report, "runs.csv").splitlines()))
    assert (runs[0]["folder"], runs[0]["state"]) == ("'=<i>failed\\n\\relax", "failed")
    assert len(runs) == len(TEXTS) + 1


def test_markdown_renders_as_the_users_text(report):
    parsed = Parsed(MarkdownIt().enable("table").render(read(report, "summary.md")))
    assert set(TEXTS) <= set(parsed.cells)
    assert parsed.tags == {"p", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}


def test_the_page_shows_the_users_text_and_holds_all_its_images(report):
    parsed = Parsed(read(report, "report.html"))
    assert set(TEXTS) <= set(parsed.cells) and not parsed.tags & {"script", "b", "i", "link"}
    assert [link[:22] for link in parsed.links] == ["data:image/png;base64,"] * 4


def test_latex_escapes_each_special_character():
    table = tables.Table(["a_b", "Final"], [[r"[x] \y 5% #$ ~^&{} er-ace --", "-1.00 ± 2.00"]], 1)
    assert (
        r"{[}x{]} \textbackslash{}y 5\% \#\$ \textasciitilde{}\textasciicircum{}\&\{\} er-ace "
        r"{-}{-} & $-1.00 \pm 2.00$ \\"
    ) in tables.latex(table, []).splitlines()


def test_latex_has_notes_only_as_comments_and_each_row_on_one_line(report):
    lines = [line for line in read(report, "summary.tex").splitlines() if not line.startswith("%")]
    assert len(lines) == len(TEXTS) + 6 and "relax" not in "".join(lines)
    assert all(line.count(" & ") == 5 for line in lines[4:-2])


def test_every_group_is_in_a_legend_and_no_panel_repeats_a_colour(report):
    figure = plots.accuracy(report.groups)
    texts = [text.get_text() for text in figure.legends[0].get_texts()]
    assert sorted(text.replace("\n", " ") for text in texts) == sorted(TEXTS)
    for axes in figure.axes:
        assert len({line.get_color() for line in axes.lines}) == len(axes.lines)


def test_plots_show_means_and_deviations_over_the_runs_that_reach_each_experience(tmp_path):
    write_run(tmp_path / "a", {"seed": 0}, [[0.9], [0.7, 0.8], [0.5, 0.6, 0.7]])
    write_run(tmp_path / "b", {"seed": 1}, [[0.7], [0.3, 0.8]])
    groups = read_report(tmp_path).groups

    (axes,) = plots.accuracy(groups).axes
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[1, 80], [2, 65], [3, 60]])
    band = axes.collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(80 + 200**0.5) and band[:, 0].max() == 2
    np.testing.assert_allclose(
        plots.matrix(groups).axes[0].images[0].get_array().filled(-1),
        [[80, -1, -1], [50, 80, -1], [50, 60, 70]],
    )
    assert plots.forgetting(groups).axes[0].patches[0].get_width() == pytest.approx((30 + 40) / 2)
    rates, waits = plots.throughput(groups).axes
    np.testing.assert_allclose(rates.lines[0].get_xydata(), [[50, 1000], [100, 1000]])
    np.testing.assert_allclose(waits.lines[0].get_ydata(), [10, 10])


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_a_hundred_experiences_beside_one_are_drawn_whatever_the_users_style(tmp_path):
    long = [[0.5] * (row + 1) for row in range(100)]
    write_run(tmp_path / "long", {"benchmark.experiences": 100}, long)
    write_run(tmp_path / "short", {"benchmark.experiences": 1}, [[0.5]], rows=[])
    with matplotlib.rc_context({"text.usetex": True, "pdf.fonttype": 3}):
        drawn = plots.draw(read_report(tmp_path).groups)
    assert [plot.name for plot in drawn] == ["accuracy", "matrix", "forgetting", "throughput"]
    assert all(b"/CIDFontType2" in plot.pdf and b"/Type3" not in plot.pdf for plot in drawn)


def test_with_no_finished_run_there_are_tables_and_no_stale_plots(tmp_path):
    write_run(tmp_path / "run", matrix=None)
    (tmp_path / "report").mkdir()
    (tmp_path / "report" / "accuracy.png").touch()
    path = write_report(read_report(tmp_path))
    assert "0 of 1" in Parsed(path.read_text(encoding="utf-8")).cells
    assert not list(path.parent.glob("*.png"))


def test_an_output_that_cannot_be_written_names_the_option(report, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--output"):
        write_report(report, tmp_path / "file")

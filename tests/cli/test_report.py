import base64
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

from raypipe.cli import plots
from raypipe.cli.overview import take_overview
from tests import command, writers
from tests.command import BYTES, ESCAPED, HOSTILE
from tests.plan.test_cohorts import files_in_each, groups, shuffled
from tests.support import numbered, pipeline, run

pytestmark = pytest.mark.slow


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    sources = [
        {"path": writers.parquet(tmp_path / "a.parquet", text=[HOSTILE] * 9), "name": HOSTILE, "weight": 1},
        {"path": writers.llmq(tmp_path / "b.bin", range(99), vocab_size=259), "weight": {0: 1, 3: 0}},
    ]
    config = command.config(tmp_path, sources, BYTES, epoch_steps=5).rename(tmp_path / "<b>.yaml")
    command.text("report", config, "-o", tmp_path / "report.html", "--step", 7)
    page = (tmp_path / "report.html").read_text()
    assert ESCAPED.replace("<", "&lt;").replace(">", "&gt;") in page
    assert "Step 7: rows 0 to 3 of 4." in page
    assert page.replace("\n", "").isprintable()
    assert not re.search(r"<script|<b>|href|url\(|://", page)
    images = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', page)
    assert len(images) == page.count("src=") == 5
    assert all(ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg") for image in images)


def test_the_plots_show_the_stream(tmp_path):
    sources = [
        {"path": writers.megatron(tmp_path / "a.bin", numbered([4] * 40)), "weight": 1},
        {"path": writers.megatron(tmp_path / "b.bin", numbered([8] * 40)), "weight": {0: 1, 2: 3}},
    ]
    mixture = pipeline(sources, epoch_steps=4)
    overview = take_overview(mixture.config, step=3, steps=None)
    assert [lengths.tolist() for lengths in overview.lengths] == [[4] * 40, [8] * 40]
    assert overview.dealt.tolist() == [
        [batch.step, "ab".index(s.source), (s.record + 0.5) / 40, s.length]
        for batch in run(mixture)
        for s in batch.segments()
    ]
    plots.mixture(figure := Figure(), overview)
    dealt, planned = (axes.patches[-1].get_data() for axes in figure.axes)
    assert dealt.values.tolist() == [0.5, 0.5, 0.25, 0.25]
    assert (planned.values.tolist(), planned.edges.tolist()) == ([0.5, 0.25], [0, 2, 4])
    plots.batch(figure := Figure(), overview)
    assert sorted(line[0, 0] for line in figure.axes[0].collections[1].get_segments()) == [4, 8, 8, 8, 8]


@pytest.mark.parametrize("sampler", ["shuffle", "sequential"])
def test_the_planned_order_is_that_of_the_loader(tmp_path, sampler):
    chunks = pipeline(writers.llmq(tmp_path / "a.bin", range(1600)), window_bytes=1024, splits=2, sampler=sampler)
    when, _, places = take_overview(chunks.config, step=0, steps=None).order.T
    records = [segment.record for batch in run(chunks) for segment in batch.segments()]
    assert places[np.argsort(when)].tolist() == [(record + 0.5) / 200 for record in records]


def test_the_plan_foresees_the_pieces_in_a_step_and_the_report_plots_them(tmp_path):
    source = shuffled(groups(tmp_path), shuffle_bytes=2**20)
    overview, dealt = take_overview(source.config, step=0, steps=None), files_in_each(run(source))
    plots.pieces(figure := Figure(), overview)
    assert figure.axes[0].patches[0].get_data().values.tolist() == dealt
    assert overview.forecast.step_pieces.value == pytest.approx(np.median(dealt), rel=0.05)


def test_a_missing_matplotlib_is_explained(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("matplotlib")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delattr("raypipe.cli.plots")
    for name in "raypipe.cli.page", "raypipe.cli.plots":
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert "raypipe[report]" in command.text("report", "config.yaml", "-o", tmp_path / "a.html", status=1)

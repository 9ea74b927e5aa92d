from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from hotrow.common.report import Series, line_chart, paragraph, table, write_report


def test_users_text_is_escaped(tmp_path):
    text = '<script>"'
    chart = line_chart(text, [Series(text, [1, 2], [3, 4])], text, text, note=text)
    write_report(tmp_path / "r.html", text, [paragraph(text), table(text, [text], [[text]]), chart])
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;&quot;") == 12


@given(st.lists(st.tuples(st.integers(-5, 10**9), st.floats(-10, 10, width=16))), st.booleans())
def test_every_point_that_can_be_shown_lies_inside_the_chart(points, log_x):
    series = Series("s", [x for x, _ in points], [y for _, y in points], "points")
    chart = line_chart("h", [series], "x", "y", log_x=log_x)
    circles = ElementTree.fromstring(chart[chart.index("<svg") : chart.index("<p>")]).iter("circle")
    places = [(float(circle.get("cx")), float(circle.get("cy"))) for circle in circles]
    assert len(places) == sum(x > 0 or not log_x for x, _ in points)
    assert all(0 < x < 480 and 0 < y < 300 for x, y in places)

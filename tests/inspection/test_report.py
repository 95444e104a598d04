import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from chromium import start_chromium
from random_models import build_random_model, wrap_model
from read_tables import LEARNERS, database, fitted, source
from sample_trees import (
    MARKUP_TREE,
    build_chain_tree,
    build_grouped_model,
    build_multiclass_stump,
    build_node,
    build_regression_stump,
    build_stump,
)
from selenium.webdriver.common.by import By
from sklearn.metrics import confusion_matrix

import sqltree
from sqltree.estimators.loading import build_estimator
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import RangeSplit

pytestmark = pytest.mark.filterwarnings("ignore:.*category that the model has not seen")
CHURN_TREE = build_stump(
    RangeSplit(0, ("5",), 1), [(39, 41), (861, 59)], classes=("stayed", "went")
)
LEAF_TREE = replace(CHURN_TREE.replace_metadata(classes=("only",)), nodes=(build_node([3]),))


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as driver:
        yield driver


@pytest.fixture
def open_report(browser, tmp_path):
    def open_page(model, *holdout, width=1100, **options):
        path = tmp_path / "report.html"
        model.report(path, *holdout, replace=True, **options)
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get("about:blank")
        browser.get_log("performance")
        browser.get(path.as_uri())
        return browser

    return open_page


def write_report(model, directory, *holdout, **options):
    model.report(directory / "report.html", *holdout, replace=True, **options)
    return (directory / "report.html").read_text(encoding="utf-8")


def read_headline(tree, directory, *holdout):
    return re.search("<h1>(.*)</h1>", write_report(build_estimator(tree), directory, *holdout))[1]


def find_texts(page, selector):
    return [element.text for element in page.find_elements(By.CSS_SELECTOR, selector)]


def read_curves(page, chart_id):
    """Return the y values of each curve, by interpolating between the labels of the y axis."""
    chart = page.find_element(By.ID, chart_id)
    grid_lines = chart.find_elements(By.CLASS_NAME, "grid")
    pixels = [float(re.match("M0 (.*)h", line.get_attribute("d"))[1]) for line in grid_lines]
    values = [float(label.rstrip("%")) for label in find_texts(chart, ".grid + text")]
    return [
        np.interp(
            [float(point.split(",")[1]) for point in curve.get_attribute("points").split()],
            pixels[::-1],
            values[::-1],
        ).tolist()
        for curve in chart.find_elements(By.CLASS_NAME, "curve")
    ]


def test_headlines(tmp_path):
    assert read_headline(CHURN_TREE, tmp_path) == "8% of rows hold 41% of the cases where y is went"
    assert (
        read_headline(build_regression_stump(), tmp_path)
        == "The tree explains 96% of the variance of y"
    )
    assert (
        read_headline(build_multiclass_stump(), tmp_path) == "The tree gets y right for 15% of rows"
    )
    assert read_headline(LEAF_TREE, tmp_path) == "The tree gets y right for 100% of rows"


def test_the_holdout_does_not_choose_the_segments(tmp_path):
    rows = pd.DataFrame({"x": [1, 1, 9, 9, 9], "y": ["went", "went", "went", "stayed", "stayed"]})
    assert read_headline(CHURN_TREE, tmp_path, rows).startswith("40% of rows hold 67%")
    rows["x"] = 10 - rows["x"]
    assert read_headline(CHURN_TREE, tmp_path, rows) == "The tree gets y right for 20% of rows"


def test_regression_errors_are_named_correctly(tmp_path):
    model = build_estimator(build_regression_stump())
    rows = pd.DataFrame({"x": [0] * 100, "y": [10.0] * 99 + [110.0]})
    html = write_report(model, tmp_path, rows)
    assert "mean absolute error is 1.00. Its root mean squared error (RMSE) is 10.0," in html
    html = write_report(model, tmp_path)
    assert "(RMSE) is 2.00," in html and "typically" not in html and "absolute error" not in html


def test_average_leaves_are_not_top_segments(tmp_path):
    tree = build_stump(RangeSplit(0, ("1", "2"), 0), [(950, 50), (7960, 2040), (60, 140)])
    html = write_report(build_estimator(tree), tmp_path)
    assert re.findall(r"(Leaf \d+) .* ([\d.]+) times", html) == [("Leaf 3", "3.5")]


def test_tree_shows_the_positive_rate_node_ids_and_edits(open_report):
    root, *leaves = CHURN_TREE.nodes
    tree = replace(CHURN_TREE, nodes=(replace(root, edit="forced"), *leaves))
    page = open_report(build_estimator(tree))
    assert find_texts(page, ".prediction b") == ["went 10.0%", "went 51.2%", "went 6.4%"]
    assert find_texts(page, ".condition")[:2] == ["all rows #0 forced split", "x <= 5 #1"]
    page = open_report(build_estimator(tree.replace_metadata(positive=0)))
    assert find_texts(page, ".prediction b")[0] == "stayed 90.0%"
    assert find_texts(page, "h1")[0].endswith("y is stayed")


def test_only_a_verified_holdout_is_called_one(tmp_path):
    training, held_out = source(1, "train").holdout(0.3, key="id")
    model = sqltree.SLIQClassifier(max_depth=2, pruning=None).fit(training, "y", exclude=["id"])
    assert "Measured on a holdout of" in write_report(model, tmp_path, held_out)
    assert "holdout" not in write_report(model, tmp_path, source(1, "train"))
    with pytest.raises(sqltree.SqlTreeError, match="not held out"):
        write_report(fitted("SLIQClassifier", 1), tmp_path, held_out)


def test_calibration_and_stability_charts_plot_the_observed_rates(open_report):
    cases = [(1, "went", 1), (1, "stayed", 1), (9, "stayed", 1), (9, "stayed", 1)]
    cases += [(1, "went", 2), (1, "went", 2), (9, "went", 2), (9, "stayed", 2), (9, "stayed", 2)]
    rows = pd.DataFrame(cases, columns=["x", "y", "month"])
    model = build_estimator(CHURN_TREE)
    page = open_report(model, rows, by="month")
    [calibration] = read_curves(page, "calibration")
    assert calibration == pytest.approx([20, 75], abs=0.01)
    observed, predicted = read_curves(page, "stability")
    assert observed == pytest.approx([25, 60], abs=0.01)
    expected = pd.Series(model.predict_proba(rows)[:, 1] * 100).groupby(rows["month"]).mean()
    assert predicted == pytest.approx(list(expected), abs=0.01)
    training = np.array([0.08, 0.92])
    shares = np.array([[2 / 4, 2 / 4], [2 / 5, 3 / 5]])
    psi = ((shares - training) * np.log(shares / training)).sum(axis=1)
    assert read_curves(page, "drift") == [pytest.approx(psi, abs=0.01)]
    assert find_texts(open_report(model), "#calibration, #stability") == []
    with pytest.raises(sqltree.SqlTreeError, match="by refers to the holdout"):
        open_report(model, by="month")


def test_grouped_report_lists_each_tree(open_report):
    other = build_stump(RangeSplit(0, ("2",), 1), [(50, 0), (49, 1)])
    overall = build_stump(
        RangeSplit(0, ("5",), 1), [(89, 41), (910, 60)], classes=CHURN_TREE.classes
    )
    page = open_report(build_estimator(build_grouped_model({"n": CHURN_TREE, "s": other}, overall)))
    headings = [text.split(":")[0] for text in find_texts(page, ".group > summary")]
    assert headings == ["region = n", "region = s", "region is unseen"]
    assert find_texts(page, ".segment li") == ["region = n", "x <= 5"]


def test_a_node_folds_with_no_error_and_no_request(open_report):
    page = open_report(fitted("SLIQClassifier", 1))
    grandchild, parent = (
        page.find_element(By.CSS_SELECTOR, f"#node-{node_id} .condition") for node_id in (2, 1)
    )
    assert grandchild.is_displayed()
    parent.click()
    assert not grandchild.is_displayed() and "leaves" in parent.text
    parent.click()
    assert grandchild.is_displayed()
    assert page.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in page.get_log("performance")]
    requests = [
        event["params"] for event in events if event["method"] == "Network.requestWillBeSent"
    ]
    assert [event["request"]["url"] for event in requests] == [page.current_url]


def test_markup_stays_text(open_report):
    page = open_report(build_estimator(MARKUP_TREE), title="</title><script>x</script>")
    assert page.title == "</title><script>x</script>"
    assert page.find_elements(By.CSS_SELECTOR, "script, img, u, new") == []
    text = page.find_element(By.TAG_NAME, "body").text
    for expected in (
        "<b>y</b>",
        "R&D <new>",
        "<script>alert(1)</script>",
        "<i>id</i>",
        "&lt;",
        "年龄",
    ):
        assert expected in text
    assert page.get_log("browser") == []


@pytest.mark.parametrize("learner", LEARNERS)
def test_metrics_come_from_the_given_rows_and_the_sql_runs(open_report, learner):
    model, fresh = fitted(learner, 1), source(1, "fresh")
    page = open_report(model, fresh)
    assert page.find_element(By.CLASS_NAME, "basis").text == "Measured on 200 rows of fresh."
    segment = page.find_element(By.CLASS_NAME, "segment")
    where = segment.find_element(By.TAG_NAME, "pre").get_property("textContent")
    [(rows,)] = database(1).sql(f"SELECT count(*) FROM fresh {where}").fetchall()
    assert re.search(rf"measured: \S+ in {rows} row" if rows else "measured: no rows", segment.text)
    if learner != "SLIQRegressor":
        cells = page.find_elements(By.CSS_SELECTOR, ".matrix td:not(.axis, .right)")
        expected = confusion_matrix(fresh.df()["y"], model.predict(fresh))
        assert [int(cell.text) for cell in cells] == list(expected.flat)
    basis = open_report(model, source(1, "train")).find_element(By.CLASS_NAME, "basis")
    assert "fitted to" in basis.text


def test_a_right_to_left_name_stays_between_its_thresholds(open_report):
    split, counts = RangeSplit(0, ("1", "5"), 0), [(2, 0), (0, 1), (1, 0)]
    page = open_report(
        build_estimator(build_stump(split, counts, column=Column("גיל", DataType.INTEGER)))
    )
    x_coordinates = page.execute_script("""
        const text = document.querySelector('#node-2 .condition').firstChild, range = new Range();
        return ['1', 'ג', '5'].map(char => {
            range.setStart(text, text.data.indexOf(char));
            range.setEnd(text, text.data.indexOf(char) + 1);
            return range.getBoundingClientRect().left;
        });""")
    assert x_coordinates[0] < x_coordinates[1] < x_coordinates[2]


@pytest.mark.parametrize(
    "tree", [MARKUP_TREE, build_multiclass_stump(), build_chain_tree(1200), LEAF_TREE], ids=repr
)
def test_page_fits_a_phone_screen(open_report, tree):
    page = open_report(build_estimator(tree), width=360)
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("learner", [*LEARNERS, None])
def test_nothing_in_a_picture_overlaps_or_overflows(browser, tmp_path, learner):
    model = fitted(learner, 1) if learner else build_estimator(MARKUP_TREE)
    (tmp_path / "tree.svg").write_text(model.to_svg(max_depth=4), encoding="utf-8")
    browser.get((tmp_path / "tree.svg").as_uri())
    overflow_counts = browser.execute_script("""
        const all = query => [...document.querySelectorAll(query)];
        const box = element => element.getBoundingClientRect();
        const inside = (a, b) =>
            a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
        const overlap = (a, b) =>
            a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
        const frame = element =>
            element.closest('.node')?.querySelector('.box') ?? document.documentElement;
        const boxes = all('.box').map(box);
        return [
            all('text').filter(text => !inside(box(text), box(frame(text)))).length,
            boxes.filter(rect => !inside(rect, box(document.documentElement))).length,
            boxes.filter(a => boxes.some(b => a !== b && overlap(a, b))).length,
        ];""")
    assert overflow_counts == [0, 0, 0]


@pytest.mark.parametrize("kind", ["forest", "boosting"])
@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_ensemble_has_a_summary_and_a_report(open_report, kind, class_count):
    model = build_random_model(kind, class_count)
    trees = tuple(
        replace(tree, nodes=tuple(replace(node, gain=1.0) for node in tree.nodes))
        for tree in model.trees
    )
    losses = (0.6, 0.4, 0.5) if kind == "boosting" else ()
    estimator = wrap_model(replace(model, trees=trees, validation_losses=losses))
    text = estimator.to_text()
    assert f"{len(trees)} trees, {estimator.get_n_leaves()} leaves" in text.splitlines()[0]
    assert f"{max(estimator.feature_importances_):.1%}" in text.splitlines()[3]
    page = open_report(estimator, width=360)
    assert len(find_texts(page, "#effects figure")) == len(find_texts(page, "#importances tr")) == 3
    assert find_texts(page, "#tree, #segments, #gains") == []
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360
    if losses:
        assert read_curves(page, "validation") == [pytest.approx(losses, abs=0.001)]
        assert "0.4000 at its minimum, after iteration 2" in text
    with pytest.raises(sqltree.SqlTreeError, match="rules needs a single tree"):
        estimator.rules()

"""The pages of `compare`, `engine`, `accuracy`, `tune` and `quantize`."""

import re

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import trtregions
from tests import engines
from tests.graphs import AWKWARD_NAMES, Net, conv_chain, resnet
from tests.layers import MOCK, PREDICT, profile
from tests.mistakes import MISTAKES
from tests.report.conftest import assert_fits_a_laptop
from tests.runtime import samples


def two_sizes(is_mended):
    net, axis = Net(), 0 if is_mended else None
    x = net.relu(net.qconv(net.input(8, 64, 56, 56), 64, 64))
    for name, k in (("small", 1), ("large", 7)):
        x = net.relu(net.qconv(x, 64, 64, k, axis=axis, name=name))
        x = net.relu(net.qconv(net.relu(net.qconv(x, 64, 64)), 64, 64))
    return net.model(x)


def selected(page):
    panes = page.locator(".pane").all()
    return [pane.locator(".node.selected title").all_text_contents() for pane in panes]


def test_a_comparison_lists_the_changed_nodes_by_their_gain(show):
    result = trtregions.compare(two_sizes(False), two_sizes(True), PREDICT)
    page = show(result)
    assert page.inner_text("h1") == "B is better"
    cards = page.locator(".card.change").all_inner_texts()
    assert [card.split()[1] for card in cards] == ["large", "small"]
    assert all("fp16 → int8" in card for card in cards)
    gains = [float(re.search(r"B is faster by ~([\d.]+)", card)[1]) for card in cards]
    a, b = (result.signals[side].estimated_ms for side in "ab")
    assert sum(gains) == pytest.approx(a - b, rel=0.01)


def test_one_side_follows_the_other_or_clears(show):
    page = show(trtregions.compare(two_sizes(False), two_sizes(True), PREDICT))
    page.click(".card.change:has-text('small')")
    assert all("small" in names for names in selected(page))
    page.click(".finding:has-text('wasted-qdq')")
    assert selected(page) == [["large"], ["large"]]
    page.click(".table >> nth=0 >> tbody tr >> nth=-1")  # a copy, which has no node
    assert selected(page) == [[], []]


def test_the_copy_that_went_is_told_from_one_of_the_same_size_that_stayed():
    result = trtregions.compare(resnet(), resnet(skips=True), PREDICT)
    kept = {kernel.name for kernel in trtregions.validate(resnet(skips=True), PREDICT).kernels}
    lost = [kernel.name for kernel in result.kernels_lost if not kernel.nodes]
    assert lost
    assert kept.isdisjoint(lost)


def test_the_engine_page_lists_the_slowest_first_and_filters(show, save):
    layers = engines.layers(AWKWARD_NAMES[0])
    paths = save({"Layers": layers}, "l.json"), save(profile(layers, engines.TIMES), "p.json")
    page = show(trtregions.inspect_engine(paths[0], profile=paths[1], gpu="a100"))
    rows = page.locator(".kernels tbody tr")
    assert "0.3 ms" in page.inner_text("header") and "33.3%" in page.inner_text(".split >> nth=1")
    assert "nms" in rows.first.inner_text()
    assert AWKWARD_NAMES[0] in page.inner_text(".kernels")
    page.click(".finding:has-text('attention-not-fused')")
    assert rows.count() == 3
    page.click(".share:has-text('plugin')")
    assert rows.count() == 1
    page.click(".card.everything")
    assert rows.count() == len(layers)


def test_the_accuracy_page_colours_the_kernel_that_loses_most(show):
    model = conv_chain(lambda n, x: n.qconv(x, scale=2.0, name="coarse"))
    result = trtregions.measure_accuracy(model, samples(model, 4))
    page = show(result)
    assert f"{result.accuracy:.4f}" in page.inner_text("header")
    page.click(".card.pair >> nth=0")
    assert page.text_content(".culprit title").split() == list(result.sensitivity[0].qdq)
    page.click(".node:has-text('coarse')")
    kernel = re.search(r"#(\d+)", page.inner_text(".details"))[1]
    assert page.get_attribute(f"[data-kernel='{kernel}']", "fill") == "hsl(5 90% 64%)"


def test_the_tune_page_shows_before_after_and_the_trade(show, tmp_path):
    model = MISTAKES["wrong axis"][0]
    result = trtregions.tune(model, tmp_path / "out.onnx", PREDICT, calib=samples(model, 4))
    page = show(result)
    points = page.locator(".trade title").all_text_contents()
    assert [point.split(":")[0] for point in points] == ["Before", "After"]
    assert f"accuracy {result.frontier[0].accuracy:.4f}" in points[1]
    assert "After is faster" in page.inner_text(".card.change")
    page.click(".card.edit:has-text('requantize-weight')")
    assert all("conv" in names for names in selected(page))


def test_the_quantize_page_shows_the_choices_that_missed_the_floor(show, tmp_path):
    net = Net("float32")
    x = net.input(8, 64, 28, 28)
    for _ in range(4):
        x = net.relu(net.conv(x, 64, 64))
    model, out = net.model(x), tmp_path / "out.onnx"
    free = trtregions.quantize(model, out, PREDICT, precision="int8", calib=samples(model, 4))
    floor = (1 + free.accuracy) / 2
    page = show(
        trtregions.quantize(
            model, out, PREDICT, precision="int8", calib=samples(model, 4), min_accuracy=floor
        )
    )
    points = page.locator(".trade title").all_text_contents()
    assert [point[:5] for point in points[-2:]] == ["FP16:", "INT8:"]
    assert points[0].startswith("INT8 for 100%: ~") and points[0].endswith("(not built)")
    assert f"floor {floor:.4f}" in page.text_content(".trade")
    assert "would allow INT8 for " in page.inner_text("body")
    assert page.locator(".card.edit:has-text('return-to-float')").count() == 1


@pytest.mark.parametrize("command", ["tune", "quantize", "accuracy"])
def test_each_command_takes_html(cli, save, tmp_path, command):
    net = Net("float32")
    model = net.model(net.conv(net.input(1, 32, 8, 8))) if command == "quantize" else conv_chain()
    np.savez(tmp_path / "data.npz", **samples(model, 4))
    edit = "--calib", tmp_path / "data.npz", "-o", tmp_path / "out.onnx", "--backend", "mock"
    flags = ("--data", tmp_path / "data.npz") if command == "accuracy" else edit
    cli(command, save(model), *flags, "--html", tmp_path / "page.html")
    assert '"panes"' in (tmp_path / "page.html").read_text()


def test_a_result_without_a_page_says_so(tmp_path):
    with pytest.raises(trtregions.InputError, match="no HTML page"):
        trtregions.save_html(trtregions.coverage(conv_chain(), MOCK), tmp_path / "page.html")


def test_recordings_with_profiles_are_compared_by_their_measured_times(show, save, tmp_path):
    sources = []
    for name, is_mended in (("a", False), ("b", True)):
        built, layers = trtregions.validate(two_sizes(is_mended), MOCK), tmp_path / f"{name}.json"
        trtregions.save_layer_info(built, layers)
        # Against the estimate, the small convolution is the slow one here.
        times = [0.9 if "small" in k.nodes and not is_mended else 0.1 for k in built.kernels]
        entries = profile([{"Name": kernel.name} for kernel in built.kernels], times)
        sources.append(trtregions.Recording(layers, save(entries, f"{name}.profile.json")))
    page = show(trtregions.compare(two_sizes(False), two_sizes(True), tuple(sources)))
    assert page.locator("header .figure.measured").count() == 2
    first = page.locator(".card.change").first
    assert "small" in first.inner_text() and "~" not in first.inner_text()
    first.click()
    assert all("small" in names for names in selected(page))


@pytest.fixture(params=["made up", "recorded"])
def engine(request, save):
    if request.param == "recorded":
        stem = request.getfixturevalue("shared") / "recordings/rtdetr_qdq_10.7_best"
        paths = f"{stem}.graph.json", f"{stem}.profile.json"
    else:
        layers = engines.layers("a_long_name/" * 20)
        paths = save({"Layers": layers}, "l.json"), save(profile(layers, engines.TIMES), "p.json")
    return trtregions.inspect_engine(paths[0], profile=paths[1], gpu="a100")


def test_the_engine_page_cuts_nothing_off_and_searches(show, engine):
    page = show(engine)
    assert_fits_a_laptop(page, ".finding")
    is_cut = "all => all.filter((cell) => cell.scrollWidth > cell.clientWidth).length"
    assert page.eval_on_selector_all(".kernels td, .scroll", is_cut) == 0
    text = page.inner_text(".kernels")
    assert all(kernel.name in text and (kernel.reason or "") in text for kernel in engine.kernels)
    assert "Of peak bandwidth" in text
    page.fill("input[type=search]", "CONCAT writer")
    copies = [kernel for kernel in engine.kernels if "Concat, whose" in (kernel.reason or "")]
    assert page.locator(".kernels tbody tr").count() == len(copies) > 0


def test_a_reformats_row_opens_its_reason_and_its_neighbours(show, engine):
    page = show(engine)
    at, kernel = next((i, k) for i, k in enumerate(engine.kernels) if k.reason and k.sources)
    page.click(f"[data-row='{at}']")
    text = page.inner_text(".details")
    assert kernel.reason in text
    assert all(engine.kernels[i].name in text for i in (*kernel.sources, *kernel.sinks))
    page.click(".details .members button >> nth=0")
    assert page.get_attribute("tr.selected", "data-row") == str(kernel.sources[0])
    page.go_back()
    expect(page.locator("tr.selected")).to_have_attribute("data-row", str(at))


def test_an_edit_shows_its_removed_pair_and_its_effects(show, tmp_path):
    model = conv_chain(lambda net, x: net.op("Add", net.qdq(net.qconv(x)), net.qdq(x)))
    result = trtregions.tune(model, tmp_path / "out.onnx", PREDICT, calib=samples(model, 8))
    (edit,) = (edit for edit in result.edits if edit.kind == "remove-pair")
    (pair,) = edit.pairs
    written = {node.name for node in onnx.load(tmp_path / "out.onnx").graph.node}
    assert pair.change == "removed" and written.isdisjoint(pair.nodes)
    page = show(result)
    assert_fits_a_laptop(page, ".card.edit")
    page.click(".card.edit:has-text('remove-pair')")
    assert "ms estimated" in page.inner_text(".details .effect")
    assert f"accuracy {edit.accuracy_change:+.2g}" in page.inner_text(".details .effect")
    assert page.inner_text(".details .pairs") == ", ".join(pair.nodes)
    assert page.text_content(".pane >> nth=0 >> .culprit title").split() == list(pair.nodes)


def test_a_pane_of_a_repaired_model_says_so(show, save, tmp_path):
    net = Net(np.float32)
    model = net.model(net.conv(net.input(1, 32, 8, 8)))
    quantized = trtregions.quantize(
        model, tmp_path / "a.onnx", PREDICT, precision="int8", calib=samples(model, 4)
    )
    page = show(quantized)
    assert_fits_a_laptop(page, ".card.edit")
    assert page.inner_text(".bar .name >> nth=0").endswith(", converted")
    path = save(conv_chain(lambda net, x: net.conv(net.qdq(x, zero=3))), "shifted.onnx")
    page = show(trtregions.tune(path, tmp_path / "out.onnx", PREDICT))
    assert page.inner_text(".bar .name >> nth=0") == "Repaired: shifted.onnx, repaired"


def test_the_answer_of_compare_and_accuracy_is_in_view_on_a_laptop(show):
    a, b = two_sizes(False), two_sizes(True)
    assert_fits_a_laptop(show(trtregions.compare(a, b, PREDICT)), ".card.change")
    model = conv_chain()
    assert_fits_a_laptop(show(trtregions.measure_accuracy(model, samples(model, 4))), ".card")

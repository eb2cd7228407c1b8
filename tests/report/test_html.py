"""The page of `validate`: on a prediction, on a timed engine and on a classic recording."""

import dataclasses
import re

import pytest
from playwright.sync_api import expect

import trtregions
from tests.graphs import AWKWARD_NAMES, Net, conv_chain, float_cnn, renamed, resnet
from tests.layers import CLASSIC, MOCK, PREDICT, RTX, float_cnn_layers, profile
from tests.mistakes import MISTAKES
from tests.report.conftest import assert_fits_a_laptop
from trtregions.engine.records import Latency
from trtregions.report.terminal import Terminal

ROWS = ".kernels tbody tr"
# The points of each edge that lie inside a caption.
CROSSINGS = """() => {
  const boxes = [...document.querySelectorAll('.caption')].map((text) => text.getBBox());
  return [...document.querySelectorAll('.edge')].flatMap((edge) => {
    const length = edge.getTotalLength();
    const points = Array.from({ length: 13 }, (_, i) => edge.getPointAtLength((length * i) / 12));
    return points.filter(({ x, y }) =>
      boxes.some((b) => x > b.x && x < b.x + b.width && y > b.y + 1 && y < b.y + b.height - 1));
  }).length;
}"""


def long_model():
    net = Net()
    x = net.input(1, 32, 16, 16)
    for _ in range(12):
        x = net.relu(net.qconv(x))
    return net.model(net.conv(net.qdq(x), name="wasteful"))


def timed(result, save, tmp_path):
    """The same kernels with a profile and a latency, as a timed build has them."""
    trtregions.save_layer_info(result, tmp_path / "layers.json")
    layers = [{"Name": kernel.name} for kernel in result.kernels]
    times = save(profile(layers, [0.01 * (1 + i % 5) for i in range(len(layers))]), "p.json")
    again = trtregions.validate(resnet(), trtregions.Recording(tmp_path / "layers.json", times))
    return dataclasses.replace(again, latency=Latency(0.5, 0.49, 0.52, 100))


@pytest.fixture(params=["predicted", "timed", "recorded"])
def result(request, save, tmp_path):
    if request.param == "recorded":
        stem = request.getfixturevalue("shared") / "recordings/rtdetr_qdq_10.7_best"
        source = trtregions.Recording(f"{stem}.graph.json", f"{stem}.profile.json")
        return trtregions.validate(f"{stem}.skeleton.onnx", source)
    if request.param == "timed":
        return timed(trtregions.validate(resnet(), MOCK), save, tmp_path)
    return trtregions.validate(resnet(), PREDICT)


def in_view(page, selector):
    box, frame = (page.locator(s).first.bounding_box() for s in (selector, ".canvas"))
    return all(
        frame[at] < box[at] + box[size] and box[at] < frame[at] + frame[size]
        for at, size in (("x", "width"), ("y", "height"))
    )


def unfold(page):
    if page.locator(".fold-toggle").count():
        page.uncheck(".fold-toggle")


def test_the_time_leads_and_its_charts_filter_the_table_and_the_graph(show, result):
    page, time = show(result), result.time
    is_measured = time.basis == "profile"
    total = f"{time.measured_ms:.4g} ms" if is_measured else f"~{time.estimated_ms:.3g} ms"
    assert total in page.inner_text("header")
    assert "F1" not in page.inner_text("header")
    assert page.locator("header .figure.measured").count() == is_measured + bool(result.latency)
    assert page.locator(f".split.{time.basis}").count() == 2
    bar = page.locator(".split >> nth=1").locator(".share:has-text('convolution')")
    assert f"{time.by_kind['convolution'] / sum(time.by_kind.values()):.1%}" in bar.inner_text()
    unfold(page)
    bar.click()
    wanted = [kernel for kernel in result.kernels if kernel.kind == "convolution"]
    assert page.locator(ROWS).count() == page.locator(".kernel:not(.dim)").count() == len(wanted)
    page.click(".share:has-text('int8')")
    assert page.locator(ROWS).count() == sum(kernel.precision == "int8" for kernel in wanted)
    page.click(".filter")
    assert (page.locator(ROWS).count(), page.locator(".dim").count()) == (len(result.kernels), 0)


def test_a_row_frames_its_kernel_and_lists_its_nodes_beside_the_graph(show, result):
    page = show(result)
    page.click("th:has-text('Share') button")
    order = [int(text) for text in page.locator(f"{ROWS} td:first-child").all_inner_texts()]
    times = [result.kernels[i].ms or result.kernels[i].estimated_ms for i in order]
    assert times == sorted(times, reverse=True)
    largest = max(order, key=lambda i: len(result.kernels[i].nodes))
    page.locator(ROWS).nth(order.index(largest)).click()
    assert page.get_attribute(".kernel.selected", "data-kernel") == str(largest)
    assert in_view(page, ".kernel.selected")
    listed = [text.split()[-1] for text in page.locator(".members li").all_inner_texts()]
    assert sorted(listed) == sorted(result.kernels[largest].nodes)
    graph, details = (page.locator(s).bounding_box() for s in (".canvas", ".details"))
    assert graph["x"] + graph["width"] <= details["x"]
    assert 0 <= details["y"] < details["y"] + details["height"] <= 600
    assert graph["height"] > 300


def test_every_kernel_has_a_box_and_no_edge_crosses_a_caption(show, result):
    page = show(result)
    unfold(page)
    drawn = page.eval_on_selector_all(".kernel", "all => all.map((k) => +k.dataset.kernel)")
    assert sorted(drawn) == list(range(len(result.kernels)))
    assert page.locator(".kernel.loose").count() > 2
    assert page.evaluate(CROSSINGS) == 0


def test_a_reformat_lies_between_its_neighbours(show):
    page = show(trtregions.validate(MISTAKES["float island"][0], PREDICT))
    tops = page.eval_on_selector_all(
        ".kernel", "all => all.map((k) => [k.getBBox().y, +k.dataset.kernel])"
    )
    assert page.locator(".kernel.loose").count() >= 2
    assert [kernel for _, kernel in sorted(tops)] == list(range(len(tops)))


def test_a_finding_steps_through_its_places_with_the_edge_marked(show, result):
    page = show(result)
    found = next(f for f in result.findings if f.code == "unquantized-residual")
    page.click(".finding:has-text('unquantized-residual')")
    assert found.message in page.inner_text(".details")
    seen = []
    for place in range(1, found.count + 1):
        assert page.inner_text(".position") == f"{place} of {found.count}"
        assert in_view(page, ".edge.marked")
        seen.append(page.get_attribute(".edge.marked >> nth=-1", "d"))
        page.click("[aria-label='Next place']")
    assert len(set(seen)) == found.count > 1
    page.click("[aria-label='Previous place']")
    assert page.get_attribute(".edge.marked >> nth=-1", "d") == seen[-1]


def test_the_keyboard_alone_sorts_opens_pans_and_closes(show, result):
    page = show(result)
    page.focus("th:has-text('Moves') button")
    page.keyboard.press("Enter")
    assert page.get_attribute("th:has-text('Moves')", "aria-sort") == "descending"
    for _ in range(8):
        if not page.locator("tr:focus").count():
            page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    second = page.inner_text(f"{ROWS} >> nth=1 >> td >> nth=0")
    assert page.inner_text(".details h3") == f"Kernel #{second}"
    before = page.locator(".kernel.selected").bounding_box()
    for _ in range(8):
        if not page.locator(".canvas:focus").count():
            page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowDown")
    assert page.locator(".kernel.selected").bounding_box()["y"] == pytest.approx(before["y"] - 80)
    page.keyboard.press("Escape")
    assert page.is_hidden(".details")
    assert page.locator(".selected").count() == 0


def test_search_finds_a_tensor_a_kernel_and_two_words(show, result):
    page, graph = show(result), result._attribution.graph
    conv = graph.working_nodes({"Conv"})[4]
    kernel = result.nodes[conv.id].kernel
    for words, title in (
        (conv.output, conv.name),
        (f"#{kernel}", f"Kernel #{kernel}"),
        (f"conv {conv.name.upper()}", conv.name),
    ):
        page.fill("input[type=search]", words)
        expect(page.locator(".details h3")).to_have_text(title)
        assert in_view(page, ".selected")
    page.fill("input[type=search]", "no such thing")
    assert page.inner_text(".matches") == "no match"


def test_colour_by_time_makes_the_slowest_kernel_the_darkest(show, result):
    page = show(result)
    unfold(page)
    page.select_option("select", "time")
    fills = page.eval_on_selector_all(
        ".kernel", "all => all.map((k) => [k.getAttribute('fill'), +k.dataset.kernel])"
    )
    darkest = min(fills, key=lambda fill: float(re.findall(r"[\d.]+", fill[0])[-1]))[1]
    times = [kernel.ms or kernel.estimated_ms or 0 for kernel in result.kernels]
    assert times[darkest] == max(times)


def test_the_header_has_every_note_of_the_terminal(show, result, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    Terminal(False).validation(result)
    notes = re.findall(r"^Note +(.*)", capsys.readouterr().out, re.MULTILINE)
    header = show(result).inner_text("header")
    assert notes
    assert [note for note in notes if note not in header] == []


def test_only_the_faulty_pair_is_marked(show):
    def two_faults(net, x):
        x = net.relu(net.qconv(x, axis=1, name="conv"))
        return net.op("Add", net.qconv(net.relu(net.qconv(x))), x)

    result = trtregions.validate(conv_chain(two_faults), PREDICT)
    page = show(result)
    assert page.locator(".mark.flagged").count() > 1
    page.click(".finding:has-text('wasted-qdq')")
    (pair,) = (found.qdq for found in result.findings if found.code == "wasted-qdq")
    assert page.locator(".culprit title").all_text_contents() == ["\n".join(pair)]
    assert page.is_visible(".culprit") and in_view(page, ".culprit")
    assert all(name in page.inner_text(".details") for name in pair)
    fills = "all => new Set(all.map((pill) => getComputedStyle(pill).fill)).size"
    assert page.eval_on_selector_all(".mark:not(.culprit) rect", fills) == 1


@pytest.mark.rtx
def test_a_node_shows_the_deployed_engines_types_apart_from_the_files(show):
    page = show(trtregions.validate(resnet(), CLASSIC))
    page.fill("input[type=search]", "a2")
    expect(page.locator(".details h3")).to_have_text("a2")
    engine, file = page.text_content(".details").split("In the ONNX file")
    assert "Writesfp16" in engine and "fp32" not in engine
    assert "Outputsfp32" in file
    assert "RTX build" in page.inner_text(".score")


@pytest.mark.rtx
def test_jargon_is_explained_where_it_stands(show):
    page = show(trtregions.validate(conv_chain(), RTX))
    assert "convolution" in page.get_attribute("td abbr:text-is('correlation') >> nth=0", "title")
    page.click(f"{ROWS}:has-text('kgen') >> nth=0")
    assert "Myelin generated" in page.inner_text(".details")
    assert page.locator(".details h2").all_text_contents() == ["1 node"]


def test_repeats_fold_and_search_unfolds_them(show):
    page = show(trtregions.validate(long_model(), MOCK))
    assert "mock" in page.inner_text("header")
    assert (page.locator(".fold").count(), page.locator(".node").count()) == (1, 3)
    page.fill("input[type=search]", "CONV7")
    expect(page.locator(".details h3")).to_have_text("conv7")
    assert (page.locator(".node").count(), page.locator(".mark").count()) == (25, 25)


def test_the_mouse_pans_and_zooms_and_a_mismatch_shows_its_regions(show, save):
    source = trtregions.Recording(save({"Layers": float_cnn_layers()}, "l.json"))
    search = trtregions.SearchOptions(search="structural")
    page = show(trtregions.validate(float_cnn(), source, search))
    node = page.locator(".node:has-text('conv2')")
    node.click()
    for fact in ("#1 conv2 + add1 + relu2", "fp16 1x32x16x16", "Region"):
        assert fact in page.text_content(".details")
    node.hover()
    before = node.bounding_box()
    page.mouse.down()
    page.mouse.move(before["x"] - 20, before["y"] + 5)
    page.mouse.up()
    assert node.bounding_box()["x"] < before["x"] - 50
    page.mouse.wheel(0, -300)
    page.wait_for_function(
        f"() => document.querySelector('.node').getBoundingClientRect().width"
        f" > {before['width'] * 1.5}"
    )
    page.click(".card.mismatch >> nth=0")
    assert page.locator(".region.marked:visible").count() == 2


def test_names_stay_text(show):
    names = [*AWKWARD_NAMES, "/*DATA*/"]
    page = show(trtregions.validate(renamed(float_cnn(), names.__getitem__), MOCK))
    assert {*AWKWARD_NAMES[:4], "/*DATA*/"} <= set(page.locator(".node title").all_text_contents())
    page.click(f"{ROWS}:has-text('Conv') >> nth=0")
    assert AWKWARD_NAMES[0] in page.inner_text(".details")
    assert page.locator("img").count() == 0


def test_the_answer_and_the_start_of_the_table_are_in_view_on_a_laptop(show, result):
    page = show(result)
    assert page.inner_text("h1") == result.headline
    assert_fits_a_laptop(page, ".finding")


def test_each_place_has_its_own_fix_and_its_kernel_selected(show, result):
    page = show(result)
    for index, found in enumerate(result.findings):
        page.locator(".finding").nth(index).click()
        for place in found.places[:4]:
            assert page.inner_text(".details .fix") == f"Fix: {place.fix}"
            ids = page.eval_on_selector_all(
                ".kernel.selected", "k => k.map(k => +k.dataset.kernel)"
            )
            assert set(ids) == set(place.kernels)
            assert in_view(page, f"[data-kernel='{place.kernels[0]}']")
            if found.count > 1:
                page.click("[aria-label='Next place']")


def test_places_with_different_fixes_each_give_theirs(show, capsys):
    def two_skips(net, x):
        first = net.relu(net.op("Add", net.qconv(x), x))
        return net.relu(net.op("Add", net.qconv(first), net.input(1, 32, 16, 16, name="side")))

    result = trtregions.validate(conv_chain(two_skips), PREDICT)
    (found,) = (each for each in result.findings if each.code == "unquantized-residual")
    first, second = (place.fix for place in found.places)
    Terminal(False).validation(result)
    assert first != second and f"Fix at {found.places[1].nodes[0]}: " in capsys.readouterr().out
    page = show(result)
    page.click(".finding:has-text('unquantized-residual')")
    page.click("[aria-label='Next place']")
    assert page.inner_text(".details .fix") == f"Fix: {second}"


def test_going_back_returns_to_the_same_place(show, result):
    def state():
        marked = page.eval_on_selector_all(".selected", "all => all.map((k) => k.outerHTML)")
        view = page.get_attribute(".canvas > g", "transform")
        return page.inner_text(".details"), page.locator(".card.active").count(), view, marked

    page = show(result)
    page.click(".finding:has-text('unquantized-residual')")
    page.click("[aria-label='Next place']")
    before = state()
    for go_back in (page.go_back, page.locator(".back").click):
        page.click(".details .members button >> nth=0")
        assert state() != before
        go_back()
        expect(page.locator(".position")).to_contain_text("2 of")
        assert state() == before
    page.go_forward()
    expect(page.locator(".position")).to_have_count(0)


def test_a_cards_gain_is_marked_as_an_estimate_with_its_gpu_and_shapes(show, result):
    text = show(result).inner_text(".finding >> nth=0")
    gpu = "the profiled GPU" if result.time.measured_ms else f"an {result.time.gpu}"
    expected = rf"estimated gain [\d.]+%, ~.*estimated for {gpu} with \w+ at \d+x"
    assert re.search(expected, text, re.S)

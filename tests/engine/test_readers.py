import contextlib
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtregions
from tests.graphs import conv_chain, float_cnn
from tests.layers import RTX, float_cnn_layers, kernel_groups, profile
from trtregions import InputError, Recording
from trtregions.engine import layer_info, logs
from trtregions.engine.inspector import metadata_of, parse_metadata
from trtregions.engine.kernels import kernels_of
from trtregions.engine.layer_info import read_layer_info

GROUPS = [["conv1", "relu1"], ["conv2", "add1", "relu2"], ["maxpool1"]]
STAMP = "[01/02/2026-03:04:05] [V] [TRT] "


def dump(layers):
    def tensors(items):
        return ", ".join(
            f"{{ Name: {t['Name']}, Location: Device, Dimensions: [1,32,16,16], "
            "Format/Datatype: Channel major FP16 format where channel % 8 == 0 }"
            for t in items
        )

    lines = [
        f"Name: {x['Name']}, LayerType: {x['LayerType']}, Inputs: [ {tensors(x['Inputs'])}], "
        f"Outputs: [ {tensors(x['Outputs'])}], TacticName: t, StreamId: 0, "
        f"Metadata: {x['Metadata']}"
        for x in layers
    ]
    return "\n".join([f"{STAMP}Layers:", *lines, "", "Bindings:", "x", ""])


def build_log(layers, tensor="{} (Half[1,32:8,16,16])"):
    def side(items):
        return ", ".join(tensor.format(t["Name"]) for t in items)

    lines = [
        f"Layer({x['LayerType']}): {x['Name']}, Tactic: 0x1, "
        f"{side(x['Inputs'])} -> {side(x['Outputs'])}"
        for x in layers
    ]
    return "\n".join(
        [
            f"{STAMP}TensorRT version: 8.6.1",
            f"{STAMP}Engine Layer Information:",
            *lines,
            f"{STAMP}done",
            "",
        ]
    )


def version_11(layers):
    text = json.dumps({"Layers": layers, "I/O Tensors": [{"Name": "x", "DataType": "Half"}]})
    return text.replace('"Format/Datatype"', '"Format": "(Linear) Row major", "Datatype"')


FORMS = {
    "detailed": lambda x: json.dumps({"Layers": x, "Bindings": ["x"]}, indent=1),
    "raw separators": lambda x: json.dumps({"Layers": x}).replace("\\u001e", "\x1e"),
    "inside a log": lambda x: f"{STAMP}start\n{json.dumps({'Layers': x})}\n{STAMP}end",
    "11.0": version_11,
    "dump": dump,
    "CI log": lambda x: "".join(
        f"2026-01-02T03:04:05.6Z \x1b[32m{line}\x1b[0m\n" for line in dump(x).split("\n")
    ),
    "build log": build_log,
    "8.0 build log": lambda x: build_log(x, "{}[Half(-2,32,16,16)]"),
    "build log then dump": lambda x: build_log(x) + dump(x),
    "names": lambda x: json.dumps({"Layers": [layer["Name"] for layer in x]}),
    "names dump": lambda x: "\n".join(
        [f"{STAMP}Layers:", *(layer["Name"] for layer in x), "", "Bindings:", "x"]
    ),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_kernels(form, encoding, save):
    text = FORMS[form](float_cnn_layers())
    data = (text if encoding == "utf-8" else text.replace("\n", "\r\n")).encode(encoding)
    result = trtregions.validate(float_cnn(), Recording(save(data, "layers.any")))
    assert kernel_groups(result) == GROUPS
    assert {k.precision for k in result.kernels} == {None if "names" in form else "fp16"}
    assert not any("Used build" in note for note in result.evidence.notes)


def test_a_log_with_two_builds_says_which_it_used(save):
    path = save(build_log(float_cnn_layers()[:1]) + build_log(float_cnn_layers()), "two.log")
    last, first = read_layer_info(path), read_layer_info(path, build=1)
    assert (len(last.layers), len(first.layers), last.evidence.version) == (3, 1, "8.6.1")
    assert "build 2 of 2" in last.evidence.notes[0]
    with pytest.raises(InputError, match="holds 2 build"):
        read_layer_info(path, build=3)


def test_profiles_are_told_apart_where_only_some_names_are_marked(save):
    names = [
        "__myl_Move_myl0_0",
        "conv_myl0_1",
        "__myl_Move_myl1_0",
        "conv [profile 1]_myl1_1",
        "__myl_Tran_myl1_2",
    ]
    path = save({"Layers": names}, "layers.json")
    assert [x.name for x in read_layer_info(path).layers] == names[:2]
    assert [x.name for x in read_layer_info(path, opt_profile=1).layers] == names[2:]
    assert "profile 0 of 2" in read_layer_info(path).evidence.notes[0]


def table(layers, name_first):
    header = (
        "Layer   Time (ms)   Avg. Time (ms)   Time %"
        if name_first
        else "Time(ms)  Avg.(ms)  Median(ms)  Time(%)  Layer"
    )
    rows = [
        f"{x['Name']}   9.0   {i}.5   1.0" if name_first else f"9.0  7.0  {i}.5  1.0  {x['Name']}"
        for i, x in enumerate(layers)
    ]
    total = "Total 1 1 100" if name_first else "1 1 1 100 Total"
    return "\n".join(
        f"[01/02/2026-03:04:05] [I]   {row}"
        for row in ["=== Profile (9 iterations ) ===", header, *rows, total]
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda x: profile(x, [0.5, 1.5, 2.5]),
        lambda x: json.dumps(profile(x, [0.5, 1.5, 2.5])).replace('\\"', '"'),
        lambda x: table(x, name_first=True),
        lambda x: table(x, name_first=False),
    ],
)
def test_times_join_on_layer_names(write, save):
    layers = float_cnn_layers()
    layers[0]["Name"] = 'a "quoted" name'
    source = Recording(save({"Layers": layers}, "l.json"), save(write(layers), "p.json"))
    assert [k.ms for k in trtregions.validate(float_cnn(), source).kernels] == [0.5, 1.5, 2.5]


@pytest.mark.parametrize(
    ("layers", "times", "message"),
    [
        ("", None, "is empty"),
        ("some other log", None, "no TensorRT layer information"),
        ('{"Layers": [{"Name": "a', None, "cut off"),
        ({"Layers": [{"Name": 3}]}, None, "malformed"),
        (profile(float_cnn_layers(), [1, 1, 1]), None, "is a profile"),
        ({"Layers": float_cnn_layers()}, {"Layers": []}, "It is layer info"),
        ({"Layers": float_cnn_layers()}, profile([{"Name": "other"}], [1]), "another engine"),
        ({"Layers": ["a"], "trtregions": {"schema": 2}}, None, "newer trtregions"),
    ],
)
def test_a_wrong_file_is_named(layers, times, message, save):
    with pytest.raises(InputError, match=message):
        trtregions.validate(float_cnn(), Recording(save(layers, "l"), times and save(times, "p")))


@given(st.lists(st.text(min_size=1).filter(lambda t: "[ONNX" not in t), min_size=1, unique=True))
def test_metadata_returns_any_names(names):
    assert parse_metadata(metadata_of(names)["Metadata"]) == tuple(names)


@given(
    st.sampled_from(sorted(FORMS)),
    st.lists(st.tuples(st.integers(0, 900), st.integers(0, 40), st.text(max_size=5)), max_size=4),
)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, form, damage):
    text = FORMS[form](float_cnn_layers())
    for start, length, noise in damage:
        text = text[:start] + noise + text[start + length :]
    assert all(listing.records for listing in logs.find_listings(text))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_text(text, "utf-8")
    with contextlib.suppress(InputError):
        assert layer_info.read_layer_info(path).layers


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        (
            {"Format/Datatype": "Thirty-two wide channel vectorized row major Int8 format"},
            "NC/32HW32",
        ),
        ({"Format/Datatype": "Two wide channel vectorized row major FP16 format"}, "NC/2HW2"),
        ({"Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}, "NHWC8"),
        ({"Format/Datatype": "Row major linear FP32"}, "linear"),
        ({"Datatype": "Half", "Format": "(NHWC) Channel major format"}, "NHWC"),
        ({"Format/Datatype": "Half"}, None),
    ],
)
def test_kernels_and_their_formats_need_no_graph(described, expected, save):
    record = {"Name": "a", "LayerType": "Reformat", "Inputs": [{"Name": "x", **described}]}
    path = save({"Layers": [{"Name": "b", "LayerType": "NoOp"}, record]}, "layers.json")
    (kernel,) = kernels_of(layer_info.read_layer_info(path))
    assert (kernel.layer.inputs[0].format, kernel.nodes) == (expected, ())


@pytest.mark.rtx
def test_formats_that_dynamic_shapes_hide_decide_nothing(tmp_path):
    model, whole, hidden = conv_chain(), tmp_path / "whole.json", tmp_path / "hidden.json"
    trtregions.save_layer_info(trtregions.validate(model, RTX), whole)
    text = re.sub(r'(Datatype": ")[^"]*', r"\1N/A due to dynamic shapes", whole.read_text())
    hidden.write_text(text)
    result = trtregions.compare(model, model, (Recording(whole), Recording(hidden)))
    assert result.verdict == "needs-timing"
    seen = trtregions.validate(model, Recording(hidden))
    assert {kernel.bytes for kernel in seen.kernels} == {None}
    assert "N/A due to dynamic shapes" in " ".join(seen.evidence.notes)

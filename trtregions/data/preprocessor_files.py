"""Reads a pre-processing from Hugging Face's preprocessor_config.json or DeepStream's nvinfer."""

import configparser
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from trtregions.data.preprocessing import PRESETS, Colour, Preprocessing
from trtregions.errors import InputError
from trtregions.files.inputs import PathLike, read_text

_ADVICE = (
    f"--preprocess takes {', '.join(PRESETS)}, a Hugging Face preprocessor_config.json, or a "
    "DeepStream nvinfer configuration."
)
_SMALLEST_UNCROPPED = 384  # ConvNeXt's processor stretches from this size on.
_LONGEST_CAUSE = 200
_NVINFER_KEYS = {"net-scale-factor", "offsets", "model-color-format", "onnx-file"}


def read_preprocessing(path: PathLike) -> Preprocessing:
    """Return the recipe in a file, whose suffix says which kind it is."""
    if not Path(path).is_file():
        raise InputError(f"There is no preset or file named {path}. {_ADVICE}")
    text, suffix = read_text(path, "pre-processing"), Path(path).suffix.lower()
    try:
        if suffix == ".json":
            return _from_hugging_face(json.loads(text))
        sections = yaml.safe_load(text) if suffix in (".yml", ".yaml") else _sections(text)
        return _from_nvinfer((sections or {})["property"])
    except KeyError as error:
        raise InputError(f"{path} has no {error.args[0]}. {_ADVICE}") from None
    except _READ_ERRORS as error:
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE].rstrip(".")
        raise InputError(f"Cannot read the pre-processing in {path}: {cause}. {_ADVICE}") from None


_READ_ERRORS = (
    ValueError, TypeError, AttributeError, ArithmeticError, configparser.Error, yaml.YAMLError,
)  # fmt: skip


def _sections(text: str) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(
        strict=False, interpolation=None, inline_comment_prefixes=("#",)
    )
    parser.read_file(line.strip() for line in text.splitlines())  # Indents continue no value here.
    return parser


def _from_nvinfer(section: Mapping[str, Any]) -> Preprocessing:
    given = {key: value for key, value in section.items() if value not in (None, "")}
    if not _NVINFER_KEYS & set(given):
        raise KeyError("net-scale-factor")
    if "mean-file" in given:
        raise ValueError("a mean-file is not supported; give its colour with --mean")
    dims = _numbers(given.get("infer-dims", ""))
    return Preprocessing(
        resize="letterbox" if int(given.get("maintain-aspect-ratio", 0)) else "stretch",
        mean=_numbers(given.get("offsets", "")) or (0.0,),
        std=(1 / float(given.get("net-scale-factor", 1)),),
        is_bgr=int(given.get("model-color-format", 0)) == 1,
        border=(0.0,),
        is_centred=bool(int(given.get("symmetric-padding", 0))),
        size=(int(dims[1]), int(dims[2])) if len(dims) == 3 else None,
    )


def _numbers(text: object) -> Colour:
    return tuple(map(float, re.findall(r"[^;\s]+", str(text))))


def _from_hugging_face(config: Mapping[str, Any]) -> Preprocessing:
    given = {key: value for key, value in config.items() if value is not None}
    if not {"size", "crop_size", "image_mean"} & set(given):
        raise KeyError("size or image_mean")
    factor = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
    is_normalized = given.get("do_normalize", "image_mean" in given)
    mean, std = (given["image_mean"], given["image_std"]) if is_normalized else (0, 1)
    mean, std = (
        tuple((np.array(each, float, ndmin=1) / float(factor)).tolist()) for each in (mean, std)
    )
    resample = Image.Resampling(given.get("resample", Image.Resampling.BILINEAR))
    is_bgr = bool(given.get("do_flip_channel_order"))
    return _sizing(given)._replace(
        mean=mean, std=std, border=mean, is_bgr=is_bgr, resample=resample
    )


def _sizing(given: Mapping[str, Any]) -> Preprocessing:
    """Return how an image processor resizes. Older files give a size as one number."""
    size, crop = given.get("size", {}), _height_and_width(given.get("crop_size"))
    whole = _height_and_width(size)
    edge = size.get("shortest_edge") if isinstance(size, dict) else min(whole or (0,))
    if crop and given.get("do_center_crop", True):
        kept = min(min(crop) / (edge or min(whole or crop)), 1)
        return Preprocessing("crop" if edge else "stretch", kept=kept, size=crop)
    if edge and "crop_pct" in given and edge < _SMALLEST_UNCROPPED:
        return Preprocessing("crop", kept=given["crop_pct"], size=(edge, edge))
    has_limit = "max_size" in given or (not whole and {"longest_edge", "max_height"} & set(size))
    if has_limit:
        return Preprocessing("letterbox", is_centred=False)
    if whole or not edge or "crop_pct" in given:
        return Preprocessing("stretch", size=whole or _height_and_width(edge))
    return Preprocessing("crop", size=(edge, edge))


def _height_and_width(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        return (int(size["height"]), int(size["width"])) if "height" in size else None
    height, width = size if isinstance(size, list) else (size, size)
    return (int(height), int(width)) if size else None

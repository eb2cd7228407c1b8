"""Reads another tool's regions, so that they can be scored."""

import json
import os
from collections.abc import Sequence
from typing import Any

from trtregions.errors import InputError
from trtregions.files.inputs import PathLike, read_text
from trtregions.graph.model import Graph
from trtregions.regions.model import Region, make_regions

RegionsLike = PathLike | Sequence[Sequence[str]]


def external_regions(graph: Graph, source: RegionsLike) -> list[Region]:
    """Read regions from a JSON file or from lists of node names.

    The regions may overlap, and need not cover the graph.
    """
    label, data = "The regions", source
    if isinstance(source, str | os.PathLike):
        label = str(source)
        try:
            data = json.loads(read_text(source, "regions file"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{label} is not valid JSON: {error}.") from None
    groups = _name_lists(data)
    if groups is None:
        raise InputError(
            f"{label} must be a list of lists of node names, or the JSON of `trtregions inspect`."
        )
    missing = [name for group in groups for name in group if name not in graph.by_name]
    if missing:
        raise InputError(
            f"{label}: {len(missing)} names, such as {missing[0]}, are not nodes of "
            f"{graph.label}. Use regions that were made for this model."
        )
    return make_regions(graph, [list({graph.by_name[n].id for n in g}) for g in groups if g])


def _name_lists(data: Any) -> list[list[str]] | None:
    try:
        if isinstance(data, dict):
            data = [region["nodes"] for region in data["regions"] if region["kind"] == "leaf"]
        if all(not isinstance(g, str | dict) and all(isinstance(n, str) for n in g) for g in data):
            return [list(group) for group in data]
    except (KeyError, TypeError):
        pass
    return None

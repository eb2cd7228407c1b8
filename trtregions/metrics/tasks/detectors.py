"""Recognises a detector's outputs by their values: a raw head, or the table after TopK or NMS."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.metrics.examples import Examples
from trtregions.metrics.sets import Table
from trtregions.metrics.tasks.detections import (
    THRESHOLD,
    DetectionTask,
    Layout,
    lowest_score,
    spans_of,
)
from trtregions.metrics.tasks.undecoded import undecoded_heads

_SOFTMAX_THRESHOLD = 0.7  # the score from which DETR's own examples draw a box
_MOST_QUERIES = 1000  # A head with more rows has anchors, and so finds each object several times.
_FEWEST_RAW_ROWS, _MOST_COLUMNS = 8, 2048
_NEARLY_ALL = 0.95


def find_detector(
    examples: Examples, sets: Sequence[Table], is_asked: bool
) -> DetectionTask | None:
    """Return the task of a detector. Unless `is_asked`, most of a raw head has to be empty."""
    for table in sets:
        if layout := _layout(examples, table, is_selected=True):
            return _after_selection(examples, layout)
    tables = list(_raw_tables(examples))
    decoded = (_layout(examples, table, is_selected=False) for table in tables)
    tasks = (_before_selection(examples, each) for each in decoded if each and each.scores)
    for task in itertools.chain(tasks, undecoded_heads(examples, tables)):
        layout, pairs = task.layout, zip(examples.inputs, examples.samples, strict=True)
        scores = np.concatenate([layout.decode(layout.arranged(*pair)).scores for pair in pairs])
        if is_asked or np.mean(scores > task.threshold) < 0.5:
            return task
    return None


def _before_selection(examples: Examples, layout: Layout) -> DetectionTask:
    rows = len(layout.table.rows(examples.samples[0]))
    has_queries = bool(layout.activation) and rows <= _MOST_QUERIES
    threshold = _SOFTMAX_THRESHOLD if has_queries and layout.activation == "softmax" else THRESHOLD
    reason = f"its rows are boxes with scores; those above {threshold:g} count"
    reason += "" if has_queries else ", after NMS"
    return DetectionTask(layout, reason, threshold, needs_nms=not has_queries)


def _after_selection(examples: Examples, layout: Layout) -> DetectionTask:
    best = max(layout.decode(sample).scores.max(initial=0) for sample in examples.samples)
    threshold = THRESHOLD if best > THRESHOLD else 0.0
    reason = "a TopK or an NMS chooses its rows, which are boxes"
    reason += f"; scores above {threshold:g} count" if layout.scores else ""
    lowest = (lowest_score(layout, sample) for sample in examples.samples)
    cutoff = min((score for score in lowest if score is not None), default=None)
    return DetectionTask(layout, reason, threshold, needs_nms=False, cutoff=cutoff)


def _raw_tables(examples: Examples) -> Iterator[Table]:
    """Yield the ways to read outputs as one row for each anchor or query."""
    shapes = {name: array.shape for name, array in examples.samples[0].items()}
    for name, shape in shapes.items():
        long_axes = [axis for axis, size in enumerate(shape) if size > 1]
        for rows, columns in itertools.permutations(long_axes) if len(long_axes) == 2 else ():
            if shape[rows] < _FEWEST_RAW_ROWS or not 4 <= shape[columns] <= _MOST_COLUMNS:
                continue
            if shape[columns] == 4:
                others = {
                    other: 1 + own[1:].index(shape[rows])
                    for other, own in shapes.items()
                    if shape[rows] in own[1:] and np.prod(own) <= shape[rows] * _MOST_COLUMNS
                }
                yield Table(others | {name: rows})
            elif (maker := examples.maker(name, ops.SAME_VALUES)) and maker.op not in ops.SOFTMAX:
                yield Table({name: rows})


def _layout(examples: Examples, table: Table, is_selected: bool) -> Layout | None:
    tables = [table.rows(sample) for sample in examples.samples]
    if len({rows.shape[1] for rows in tables}) > 1:
        return None
    rows, spans = np.vstack(tables), spans_of(table, examples.samples[0])
    rows = rows[~np.isin(rows, (0, -1)).all(1)]  # what fills a table up to a fixed length
    if not len(rows) or not np.isfinite(rows).all():
        return None
    is_whole = (rows == np.round(rows)).all(0)
    if is_whole.all():  # These are indices.
        return None
    if not (found := _boxes(rows, spans, is_whole, is_selected)):
        return None
    rest = [column for column in range(rows.shape[1]) if column not in found[0]]
    alone = [span.start for span in spans.values() if len(span) == 1]
    labels = tuple(c for c in dict.fromkeys([*rest[:3], *alone]) if is_whole[c])
    layout = Layout(table, spans, *found, scores=range(0), labels=labels)
    rest = [column for column in rest if column not in labels]
    return _with_scores(layout, rows, rest, is_selected) if rest else layout


def _boxes(
    rows: Array, spans: Mapping[str, range], is_whole: Array, is_selected: bool
) -> tuple[range, bool] | None:
    """Return the four columns that hold boxes, and whether as centres and sizes."""
    own = [span for span in spans.values() if len(span) == 4]
    starts = range(4) if is_selected else range(1)  # An image, a label and a score may come first.
    inner = [span[i : i + 4] for span in spans.values() for i in starts if len(span) >= i + 4]
    for has_centres, columns in itertools.product((False, True), own or inner):
        boxes = rows[:, columns]
        sizes = boxes[:, 2:] if has_centres else boxes[:, 2:] - boxes[:, :2]
        centres = boxes[:, :2] if has_centres else boxes[:, :2] + sizes / 2
        reach = np.abs(boxes).max(0)
        is_alike = len(set(is_whole[columns])) == 1 and 8 * reach[:2].min() >= reach[:2].max()
        is_spread = is_selected or (np.median(centres, 0) > 0.2 * centres.max(0)).all()
        is_sound = np.mean((sizes >= 0).all(1) & (centres >= 0).all(1)) >= _NEARLY_ALL
        if is_sound and is_alike and is_spread:
            return columns, has_centres
    return None


def _with_scores(layout: Layout, rows: Array, rest: list[int], is_selected: bool) -> Layout | None:
    """Add the scores, which are among the `rest` of the columns."""
    is_unit = (((rows >= 0) & (rows <= 1)) | (rows == -1)).all(0)
    span = next(span for span in layout.spans.values() if rest[0] in span)
    is_joined = layout.boxes[0] in span
    own = [column for column in span if column in rest]
    if is_joined or is_unit[own].all():
        # Keypoints or mask coefficients may follow the scores.
        run = itertools.takewhile(lambda c: c in own and is_unit[c], range(own[0], span.stop))
        if count := len(list(run)):
            return _with_probabilities(layout, rows, range(own[0], own[0] + count))
        if not is_selected:
            return None
    columns = range(own[0], own[0] + 1 if is_joined else span.stop)
    logits = rows[:, columns]
    if len(columns) == 1 or np.median(logits.max(1)) < 0:
        return replace(layout, scores=columns, activation="sigmoid")
    if (background := _background(logits)) is None:
        return None
    return replace(layout, scores=columns, activation="softmax", background=background)


def _with_probabilities(layout: Layout, rows: Array, columns: range) -> Layout:
    scores, layout = rows[:, columns], replace(layout, scores=columns)
    if len(columns) == 1:
        return layout
    if np.allclose(scores.sum(1), 1, atol=0.02):
        return replace(layout, background=_background(scores))
    # Beside an objectness, class scores are high where there is no object too.
    first, others = (np.mean(x > THRESHOLD) for x in (scores[:, 0], scores[:, 1:].max(1)))
    return replace(layout, has_objectness=bool(others > max(0.1, 2 * first)))


def _background(scores: Array) -> int | None:
    """Return the last or the first class, if it wins most rows."""
    winners = scores.argmax(1)
    return next((c for c in (scores.shape[1] - 1, 0) if np.mean(winners == c) > 0.5), None)

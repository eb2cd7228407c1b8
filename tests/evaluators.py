"""Sets up the evaluator that `quantize` and `tune` would have."""

from trtregions.accuracy.evaluator import Evaluator
from trtregions.accuracy.float_reference import reference_for
from trtregions.accuracy.options import MeasureOptions
from trtregions.data.split import unsplit
from trtregions.graph.load import load_graph
from trtregions.plan.lift import lift


def evaluated(model, data, **options):
    """The model's plan, and an evaluator that uses all of the data for everything."""
    graph, measure = load_graph(model), MeasureOptions(**options)
    samples = measure.read(data, graph)
    outputs, plan, *_ = reference_for(lift(graph), None, samples, unsplit(samples), measure)
    return plan, Evaluator(outputs)

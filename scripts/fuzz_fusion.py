"""Compares the fusion search with TensorRT-RTX on random graphs, and groups the disagreements.

Usage: fuzz_fusion.py [COUNT] [--seed FIRST] [--shrink]
With --shrink, each graph that disagrees is cut down to the fewest steps that still do.
"""

import argparse
import statistics
from collections import defaultdict

from quick_build import LISTING, outcome
from random_graphs import Recipe

import trtregions
from trtregions.engine.layer_info import engine_info
from trtregions.engine.logs import find_listings
from trtregions.evidence.sources import Engines
from trtregions.graph.load import load_graph
from trtregions.match.attribute import attribute
from trtregions.report.wording import mismatch
from trtregions.results.validation import validation_of
from trtregions.targets.target import Target

EVIDENCE = trtregions.Evidence("rtx-plan", target="sm89", compiler="rtx")


def validated(recipe):
    """None where the graph does not build."""
    model = recipe.model()
    if not (said := outcome(model)).startswith(LISTING) or not (listings := find_listings(said)):
        return None
    built = attribute(
        load_graph(model), engine_info(listings[-1].records, EVIDENCE), Target("rtx", 89)
    )
    return validation_of(Engines(built, built), None)


def shrunk(recipe, result):
    for step in reversed(recipe.steps):
        smaller = recipe._replace(steps=tuple(other for other in recipe.steps if other is not step))
        if smaller.steps and (found := validated(smaller)) and found.mismatches:
            recipe, result = smaller, found
    return recipe, result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true")
    arguments = parser.parse_args()
    scores, causes = [], defaultdict(list)
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        if result := validated(recipe := Recipe.seeded(seed)):
            scores.append(result.score.f1)
            if result.mismatches and arguments.shrink:
                recipe, result = shrunk(recipe, result)
                cause = " ".join(name for name, _ in recipe.steps)
                causes[cause].append((seed, mismatch(result.mismatches[0])))
    for cause, found in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"{len(found):4} {cause}; seed {found[0][0]}: {found[0][1]}")
    exact = sum(score == 1 for score in scores)
    print(f"{len(scores)} graphs build; mean F1 {statistics.mean(scores):.3f}; {exact} are exact.")

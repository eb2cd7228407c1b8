"""Writes the manual's tables of fusion rules and of facts about targets, from the source.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. A test fails when one is stale.
"""

import re
from pathlib import Path

from trtregions.regions.fusion.rules import RULE_SETS
from trtregions.targets import facts
from trtregions.targets.gpus import GPUS, power_modes
from trtregions.targets.target import Fact

DOCS = Path(__file__).resolve().parents[1] / "docs"


def fact_rows():
    yield "Question", "Holds for", "Answer", "Source"
    for fact in (value for value in vars(facts).values() if isinstance(value, Fact)):
        for index, (value, source, scope) in enumerate(fact.answers):
            where = [
                {"rtx": "RTX", "tensorrt": "Classic", None: "Both"}[scope.compiler],
                scope.before and "before {}.{}".format(*scope.before),
                scope.sms and f"on SM {', '.join(map(str, scope.sms))}",
            ]
            answer = "x".join(map(str, value)) if type(value) is tuple else str(value)
            answer = {"True": "yes", "False": "no", "None": "unknown"}.get(answer, answer)
            yield "" if index else fact.question, " ".join(filter(None, where)), answer, source


def gpu_rows():
    yield "SM", "`--gpu`, the typical one first", "Power modes"
    for sm in dict.fromkeys(gpu.sm for gpu in GPUS.values()):
        own = {key: gpu for key, gpu in GPUS.items() if gpu.sm == sm}
        modes = [mode for gpu in own.values() for mode in power_modes(gpu)]
        yield str(sm), *(", ".join(f"`{key}`" for key in keys) for keys in (own, modes))


def rows_of(name):
    if name == "principles":
        return [("Principle", "Source"), *facts.PRINCIPLES.items()]
    if name in ("facts", "gpus"):
        return list(fact_rows() if name == "facts" else gpu_rows())
    rules = RULE_SETS[name.removesuffix(" rules")]
    return [("Rule", "Reason", "Evidence"), *((f"`{r.name}`", r.reason, r.evidence) for r in rules)]


def table(found):
    header, *rows = rows_of(found[1])
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    return "\n".join([f"<!-- table: {found[1]} -->", *lines, "<!-- end -->"])


def refreshed(text):
    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", table, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text("utf-8")), "utf-8")

"""Remembers a run's builds. The search is deterministic, so replaying them resumes it."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from trtregions.engine.layer_info import make_plan
from trtregions.engine.layers import Evidence, Latency, Plan
from trtregions.errors import BuildError, InputError
from trtregions.files import write_file

SCHEMA = 1


class Journal:
    def __init__(self, path: Path, identity: str) -> None:
        """State from another model, other options or other data is not used."""
        self._path, self._identity = path, identity
        self._builds: dict[str, Any] = {}
        try:
            state = json.loads(path.read_bytes())
            if state["schema"] > SCHEMA:
                raise InputError(f"A newer trtregions wrote {path}. Upgrade, or delete the file.")
            if state["identity"] == identity:
                self._builds = {key: _restore(entry) for key, entry in state["builds"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            self._builds = {}  # absent or damaged: start afresh

    def recall(self, key: str) -> Plan | BuildError | None:
        found: Plan | BuildError | None = self._builds.get(key)
        return found

    def record(self, key: str, outcome: Plan | BuildError) -> None:
        self._builds[key] = outcome
        builds = {name: _store(entry) for name, entry in self._builds.items()}
        state = {"schema": SCHEMA, "identity": self._identity, "builds": builds}
        write_file(self._path, json.dumps(state))

    def close(self) -> None:
        self._path.unlink(missing_ok=True)


def _store(outcome: Plan | BuildError) -> dict[str, Any]:
    if isinstance(outcome, BuildError):
        return {"error": str(outcome)}
    return {
        "evidence": dataclasses.asdict(outcome.evidence),
        "layers": outcome.records,
        "ms": [layer.ms for layer in outcome.layers],
        "latency": outcome.latency,
        "input_shapes": outcome.input_shapes,
    }


def _restore(entry: dict[str, Any]) -> Plan | BuildError:
    if "error" in entry:
        return BuildError(entry["error"])
    plan = make_plan(
        entry["layers"],
        Evidence(**entry["evidence"] | {"notes": tuple(entry["evidence"]["notes"])}),
        entry["latency"] and Latency(*entry["latency"]),
        {name: tuple(dims) for name, dims in entry["input_shapes"].items()},
    )
    layers = [x._replace(ms=ms) for x, ms in zip(plan.layers, entry["ms"], strict=True)]
    return dataclasses.replace(plan, layers=layers)

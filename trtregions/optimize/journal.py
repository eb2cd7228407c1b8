"""Remembers a run's builds. The search is deterministic, so replaying them resumes it."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trtregions._version import __version__
from trtregions.engine.cache import cache_key
from trtregions.engine.inspector import records_of
from trtregions.engine.layer_info import engine_info
from trtregions.engine.layers import EngineInfo
from trtregions.engine.options import BuildOptions
from trtregions.engine.records import Evidence, Latency
from trtregions.errors import BuildError, InputError
from trtregions.files.outputs import write_file

SCHEMA = 1
# The first release stored these as if the model were at fault.
_NO_VERDICT = re.compile(
    r"The build (timed out|process crashed \(signal (9|15))|Cannot run the build"
)


class _Settings(NamedTuple):
    options: BuildOptions

    def __repr__(self) -> str:
        """Without the later options that are not set, so that the first release's state fits."""
        options, default = (
            dataclasses.replace(self.options, timeout=1.0, cache=True),
            BuildOptions(),
        )
        names = list(vars(options))
        first = names[: names.index("timeout") + 1]
        shown = [n for n in names if n in first or getattr(options, n) != getattr(default, n)]
        return f"BuildOptions({', '.join(f'{n}={getattr(options, n)!r}' for n in shown)})"


class Journal:
    def __init__(
        self,
        path: Path | None,
        options: BuildOptions,
        compiler: object,
        data_files: list[tuple[str, int]],
    ) -> None:
        """State from another model, other options or other data is not used."""
        identity = cache_key(__version__, _Settings(options), compiler, sorted(data_files))
        self._path, self._identity = path, identity
        self._builds: dict[str, Any] = {}
        self._measurements: dict[str, Any] = {}
        try:
            state = json.loads(path.read_bytes() if path else b"")
            if state["schema"] > SCHEMA:
                raise InputError(f"A newer trtregions wrote {path}. Upgrade, or delete the file.")
            if state["identity"] == identity:
                self._builds = {
                    key: _restore(entry)
                    for key, entry in state["builds"].items()
                    if not _NO_VERDICT.match(entry.get("error", ""))
                }
                self._measurements = dict(state.get("measurements", {}))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            self._builds = {}  # absent or damaged: start afresh

    def recall(self, key: str) -> EngineInfo | BuildError | None:
        found: EngineInfo | BuildError | None = self._builds.get(key)
        return found

    def record(self, key: str, outcome: EngineInfo | BuildError) -> None:
        self._builds[key] = outcome
        self._save()

    def remembered(self, key: str, measure: Callable[[], Any]) -> Any:
        if (short := cache_key(key)) not in self._measurements:
            self._measurements[short] = measure()
            self._save()
        return self._measurements[short]

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)

    def _save(self) -> None:
        builds = {name: _store(entry) for name, entry in self._builds.items()}
        state = {"schema": SCHEMA, "identity": self._identity, "builds": builds}
        if self._path:
            write_file(self._path, json.dumps(state | {"measurements": self._measurements}))


def _store(outcome: EngineInfo | BuildError) -> dict[str, Any]:
    if isinstance(outcome, BuildError):
        return {"error": str(outcome)}
    return {
        "evidence": dataclasses.asdict(outcome.evidence),
        "layers": records_of(outcome),
        "ms": [layer.ms for layer in outcome.layers],
        "latency": outcome.latency,
        "input_shapes": outcome.input_shapes,
    }


def _restore(entry: dict[str, Any]) -> EngineInfo | BuildError:
    if "error" in entry:
        return BuildError(entry["error"])
    stored = entry["evidence"]
    tuples: dict[str, Any] = {k: tuple(v) for k, v in stored.items() if isinstance(v, list)}
    evidence = Evidence(**stored | tuples)
    latency = entry["latency"] and Latency(*entry["latency"])
    return engine_info(entry["layers"], evidence, latency, entry["input_shapes"], entry["ms"])

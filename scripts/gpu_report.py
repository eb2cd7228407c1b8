"""Runs the GPU tests, and packs their log, their layer info and the versions into one file.

Usage: gpu_report.py OUT.zip        The bundle holds the tests' own small models' layers only.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from trtregions.engine.gpu import current_gpu
from trtregions.files.outputs import replacing

ROOT = Path(__file__).resolve().parents[1]


def versions():
    packages = (f"{d.name} {d.version}" for d in importlib.metadata.distributions())
    relevant = sorted(
        p for p in packages if re.search("tensorrt|onnx|polygraphy|cuda|trtregions|numpy", p)
    )
    return "\n".join([platform.platform(), sys.version, f"GPU: {current_gpu()}", *relevant, ""])


def main(bundle):
    with tempfile.TemporaryDirectory() as records:
        tests = subprocess.run(
            [sys.executable, "-m", "pytest", "-v", "tests/test_on_gpu.py"],
            cwd=ROOT,
            env={**os.environ, "TRTREGIONS_GPU_RECORDS": records},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        with (
            replacing(bundle) as scratch,
            zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            archive.writestr("versions.txt", versions())
            archive.writestr("pytest.log", tests.stdout)
            for record in Path(records).iterdir():
                archive.write(record, record.name)
    print(tests.stdout)
    print(f"Wrote {bundle}. It holds version numbers and local paths; attach it to your report.")
    return tests.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    sys.exit(main(parser.parse_args().output))

"""Runs the commands of a page of the manual, and compares their output with what the page shows.

Numbers may differ, since they vary with the machine. `...` stands for lines that are left out.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RUN_BY_CI = ("pip install .", "scripts/demo", "scripts/test")


def commands(page):
    """Each command, with the lines of its output that the page shows."""
    found = []
    for kind, block in re.findall(r"```(sh|console)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        for line in block.splitlines():
            if kind == "sh" or line.startswith("$ "):
                found.append((shlex.split(line.removeprefix("$ "), comments=True), []))
            elif line != "...":
                found[-1][1].append(line)
    return [(words, shown) for words, shown in found if " ".join(words) not in RUN_BY_CI]


def without_numbers(line):
    return re.sub(r"(?<![\w/.])[-+]?\d[\d.,]*(e[-+]\d+)?", "#", " ".join(line.split()))


def check(page, folder, host_flags=()):
    """Return how many commands ran. Raise an AssertionError at the first that disagrees.

    Commands with --host also get `host_flags`.
    """
    programs = {"trtregions": [sys.executable, "-m", "trtregions"], "python": [sys.executable]}
    environment, found = os.environ | {"COLUMNS": "200"}, commands(page)
    for (program, *arguments), shown in found:
        if program == "cd":
            folder /= arguments[0]
            continue
        arguments = [ROOT / word if word.startswith("scripts/") else word for word in arguments]
        command = [*programs.get(program, [program]), *arguments]
        command += host_flags if "--host" in arguments else ()
        run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, f"{command}\n{run.stdout}{run.stderr}"
        printed = map(without_numbers, run.stdout.splitlines())
        for line in shown:  # They have to come in this order.
            assert without_numbers(line) in printed, f"{command} lacks\n{line}\nin\n{run.stdout}"
    return len(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        print(check(parser.parse_args().page, Path(scratch)), "commands agree with the page.")

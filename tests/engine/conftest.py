import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def script(path, *command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


class Trtexec:
    def __init__(self, folder):
        self.folder, program = folder, ROOT / "tests/stand_ins/trtexec.py"
        self.path = script(folder / "bin/trtexec", sys.executable, "-I", program, folder)
        self.set()

    def set(self, version="10.3.0", **settings):
        (self.folder / "settings.json").write_text(json.dumps({"version": version, **settings}))

    @property
    def calls(self):
        log = self.folder / "calls.jsonl"
        return list(map(json.loads, log.read_text().split("\n")[:-1])) if log.exists() else []


@pytest.fixture
def trtexec(tmp_path, monkeypatch):
    if sys.platform == "win32":
        pytest.skip("the stand-in is a shell script")
    monkeypatch.setenv("TRTREGIONS_CACHE_DIR", str(tmp_path / "cache"))
    return Trtexec(tmp_path / "Tensor RT's $folder")


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """A folder with an `ssh` whose configuration names our own server `jetson`."""
    server, client = shutil.which("sshd", path="/usr/sbin:/usr/bin"), shutil.which("ssh")
    if not server or not client:
        pytest.skip("OpenSSH's client and server are not installed")
    folder = tmp_path_factory.mktemp("sshd")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile {folder}/pid\n"
        f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
        "KbdInteractiveAuthentication no\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "client").write_text(
        f"Host stranger\nIdentityFile {folder}/host\nHost jetson\nIdentityFile {folder}/user\n"
        "RemoteCommand tmux attach\n"  # as people set it, and ssh refuses beside a command
        f"Host *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nBatchMode yes\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    process = subprocess.Popen([server, "-D", "-f", folder / "server", "-E", folder / "log"])
    while not (folder / "pid").exists():
        assert process.poll() is None, (folder / "log").read_text()
        time.sleep(0.02)
    yield script(folder / "bin/ssh", client, "-F", folder / "client").parent
    process.terminate()
    process.wait()


@pytest.fixture
def host(sshd, monkeypatch):
    monkeypatch.setenv("PATH", f"{sshd}{os.pathsep}{os.environ['PATH']}")
    return "jetson"

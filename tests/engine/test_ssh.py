"""--host, through a real sshd on the loopback address."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trtregions
from tests.graphs import conv_chain, float_cnn
from trtregions import BackendError, BuildError, BuildOptions, InputError
from trtregions.engine.ssh import Host


def quiet(_):
    pass


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def left_nothing(call):
    try:
        is_running = ") Z " not in Path(f"/proc/{call['pid']}/stat").read_text()
    except OSError:
        is_running = False
    return not is_running and not Path(call["folder"]).exists()


def test_arguments_and_files_arrive_as_they_are(host):
    words = ["a b", "it's", '"$HOME" `id` $(id)', "*", "two\nlines", "back\\slash", "", "ü;", "{}"]
    content = bytes(range(256)) * 9000
    with Host(host) as machine:
        assert machine.run(["printf", "%s|", *words], 9, quiet) == (0, "|".join(words) + "|")
        machine.put("a 'file'", len(content), [content[:7], content[7:]], quiet)
        assert machine.take("a 'file'") == content and machine.take("a 'file'") == b""
        assert machine.run(["sh", "-c", "exit 7"], 9, quiet)[0] == 7
        assert machine.run(["sh", "-c", "kill -SEGV $$"], 9, quiet)[0] == -signal.SIGSEGV
        with pytest.raises(BackendError, match="Cannot write a file"):
            machine.put("no/folder", 5, [b"exit\n"], quiet)
        assert machine.find("absent", ["/usr/b*/env"]) == "/usr/bin/env"
        folder = Path(machine.path(""))
        assert folder.is_dir()
    assert not folder.exists()


def test_a_host_that_refuses_gives_sshs_reason(host):
    with pytest.raises(BackendError, match=r"Cannot connect to stranger.*Permission denied"):
        trtregions.validate(float_cnn(), BuildOptions(host="stranger"))
    with pytest.raises(InputError, match="me@jetson"):
        trtregions.validate(float_cnn(), BuildOptions(host="-v"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopping_here_ends_the_build_there(host, trtexec, save, how):
    trtexec.set(hangs_at=1)
    words = ["validate", save(float_cnn()), "--host", host, "--trtexec", trtexec.path]
    with subprocess.Popen([sys.executable, "-m", "trtregions", *words]) as process:
        eventually(lambda: trtexec.calls)
        process.send_signal(how)
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    eventually(lambda: left_nothing(trtexec.calls[0]))


def test_a_timeout_ends_that_build_and_not_the_connection(host):
    with Host(host) as machine:
        with pytest.raises(BuildError, match="timed out"):
            machine.run(["sleep", "60"], 0.2, quiet)
        assert machine.run(["echo", "still here"], 9, quiet) == (0, "still here\n")


@pytest.mark.rtx
def test_tune_resumes_after_a_lost_connection(host, trtexec, tmp_path):
    model, output = conv_chain(lambda net, x: net.conv(net.qdq(x))), tmp_path / "tuned.onnx"
    options = BuildOptions(host=host, trtexec=trtexec.path, time=True)
    trtexec.set(hangs_at=2)

    def cut_the_line(_):
        if len(trtexec.calls) == 2:
            for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
                if b"ServerAliveInterval" in Path(f"/proc/{child}/cmdline").read_bytes():
                    os.kill(int(child), signal.SIGKILL)

    with pytest.raises(BackendError, match="connection to jetson was lost") as caught:
        trtregions.tune(model, output, options, progress=cut_the_line)
    assert not isinstance(caught.value, BuildError) and not output.exists()
    eventually(lambda: left_nothing(trtexec.calls[1]))
    result = trtregions.tune(model, output, options)
    assert result.edits and len(trtexec.calls) == result.builds + 1


def test_doctor_looks_at_the_host(host, trtexec, cli):
    shown = cli("doctor", "--host", host, "--trtexec", trtexec.path).output
    assert "RTX 4090 (sm89) on jetson" in shown and "auto takes trtexec" in shown
    assert "ssh -v stranger true" in cli("doctor", "--host", "stranger", code=3).output

"""`fastpatch run` as a parent process: what it starts, and how signals and the exit status pass through it."""

import inspect
import os
import pty
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import fastpatch
from fastpatch import patcher
from fastpatch_launcher import flags

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="run needs Linux")

RUN = sys.executable, "-m", "fastpatch_launcher", "run"
SHOW = "import sys; print(sys.argv[1:], sys.stdin.read())"
# It says which signals it gets, until the line that it waits for has come.
LISTENER = """
import os, signal, sys
for name in sys.argv[1:]:
    signal.signal(getattr(signal, name), lambda number, _: os.write(1, b"got %d\\n" % number))
print("ready", flush=True)
input()
sys.exit(5)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(fastpatch.__file__).parents[1]))


def run(*words, launcher=RUN, **options):
    return subprocess.run([*launcher, *words], capture_output=True, text=True, timeout=120, **{"input": ""} | options)


def listen(*names, launcher=RUN, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([*launcher, sys.executable, "-c", LISTENER, *names], text=True, **pipes | options)
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.mark.parametrize("words", [["my script.py"], ["-m", "show"], ["--strict", "--", sys.executable, "show.py"]])
def test_a_script_a_module_or_a_command_gets_its_arguments_and_streams(words):
    Path("my script.py").write_text(SHOW), Path("show.py").write_text(SHOW)
    arguments = ["--kinds", "-m", "--help", "--", "$HOME *", ""]
    result = run(*words, *arguments, input="piped")
    assert (result.returncode, result.stdout) == (0, f"{arguments} piped\n")
    assert "nothing was patched" in result.stderr
    assert not list(Path().glob("fastpatch-*"))


def test_a_command_of_our_environment_is_found_without_activating_it(monkeypatch):
    if not Path(sysconfig.get_path("scripts"), "pytest").exists():
        pytest.skip("pytest is installed elsewhere")
    monkeypatch.setenv("PATH", "/nowhere")
    result = run("pytest", "--version")
    assert result.returncode == 0 and pytest.__version__ in result.stdout + result.stderr


def test_a_process_without_a_model_is_as_it_would_have_been(monkeypatch):
    Path("site").mkdir(), Path("site/sitecustomize.py").write_text("MINE = 1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], os.path.abspath("site")]))
    facts = "sys.path, sitecustomize.MINE, 'torch' in sys.modules, signal.pthread_sigmask(signal.SIG_BLOCK, [])"
    command = sys.executable, "-c", f"import signal, sitecustomize, sys; print({facts})"
    assert run(*command).stdout == run(*RUN, *command).stdout == run(*command, launcher=()).stdout != ""


def test_the_launcher_does_not_import_torch():
    assert "torch" not in run("true", launcher=(sys.executable, "-X", "importtime", *RUN[1:])).stderr


def test_an_inherited_descriptor_reaches_the_command():
    source, sink = os.pipe()
    os.write(sink, b"as from <(...)"), os.close(sink)
    assert run("cat", f"/dev/fd/{source}", pass_fds=[source]).stdout == "as from <(...)"
    os.close(source)


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -KILL $$", -9), ("kill -PIPE $$", -13)])
def test_it_ends_as_the_command_did(script, status):
    result = run("sh", "-c", script)
    assert result.returncode == status and "nothing was patched" in result.stderr


@pytest.mark.parametrize("launcher", [RUN, (sys.executable, "-m", "fastpatch", "run")], ids=["command", "module"])
def test_signals_reach_the_command_which_may_outlive_them(launcher):
    names = "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"
    process = listen(*names, launcher=launcher)
    with process:
        for number in (getattr(signal, name) for name in names):
            process.send_signal(number)
            assert process.stdout.readline() == f"got {number}\n"
        assert process.communicate("\n")[0] == "" and process.returncode == 5


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_that_ends_it_leaves_no_command_running(number):
    process = listen()
    with process:
        process.send_signal(number)
        assert process.wait(60) == -number
        assert process.stdout.read() == ""  # The pipe ends only once the command has gone.


def test_ctrl_c_at_a_terminal_reaches_the_command_once():
    keyboard, terminal = pty.openpty()
    process = listen("SIGINT", "SIGUSR1", launcher=("setsid", "--ctty", *RUN), stdin=terminal)
    with process:
        # While the launcher is stopped, a second signal from it cannot merge with the terminal's.
        process.send_signal(signal.SIGSTOP)
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == f"got {signal.SIGINT}\n"
        process.send_signal(signal.SIGCONT), process.send_signal(signal.SIGUSR1)
        after = process.stdout.readline()
        os.write(keyboard, b"\n")
    os.close(keyboard), os.close(terminal)
    assert (after, process.returncode) == (f"got {signal.SIGUSR1}\n", 5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "expected a script, -m and a module, or a command, got none"),
        (["missing.py"], "there is no script or command named 'missing.py'"),
        (["./notes.txt"], "expected a .py file or a program that may be executed, got './notes.txt'"),
        (["./no-header"], "Exec format error"),
        (["--kinds=mlp,norm", "true"], "expected none, or any of rms_norm,"),
        (["--fused", "true"], "unrecognized arguments: --fused"),
    ],
)
def test_a_mistake_gets_one_line(words, message):
    Path("notes.txt").touch(), Path("no-header").touch(0o755)
    result = run(*words)
    (line,) = result.stderr.splitlines()
    assert result.returncode == flags.MISTAKE and line.startswith("fastpatch run: error: ") and message in line


def test_the_flags_are_patch_models_options():
    flags.add_patch_options(parser := flags.Parser())
    _, *options = inspect.signature(fastpatch.patch_model).parameters.values()
    defaults = {name: value or None for name, value in vars(parser.parse_args([])).items()}
    assert defaults == {option.name: option.default or None for option in options}
    assert (flags.KINDS, flags.USES) == (patcher.KINDS, patcher.USES)

"""Runs that are cut short. Each must say why, and leave no process and no temporary store.

The driver and the workers are real processes. Most workers hold a stand-in for the trainer or the
rollout, so that they start without JAX; `test_resume.py` kills a real trainer.
"""

import os
import signal
import time

import pytest

STAND_IN = """
import itertools, pathlib, sys, types

class Side:
    def __init__(self, config, store):
        self.store = pathlib.Path(store)

    def publish(self, step):
        sizes = {"sent_bytes": 1, "dense_bytes": 1}
        return {"version": step, "kind": "anchor", "changed": 1, **sizes}

    def pull(self, version):
        return {}

    def fingerprint(self):
        return "same"

    def sample(self, step):
        print("sampling", flush=True)
        FAULT
        for count in itertools.count():  # As a publisher does, it makes directories as it goes.
            try:
                (self.store / "parts").mkdir(parents=True, exist_ok=True)
                (self.store / "parts" / str(count % 100)).touch()
            except OSError:
                pass

for role in ("trainer", "rollout"):
    sys.modules[f"jaxrefit.recipes.{role}"] = types.SimpleNamespace(build=Side)
"""


@pytest.fixture
def customize(tmp_path, monkeypatch):
    """Has every process run some code as it starts."""

    def customize(code):
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    return customize


@pytest.fixture
def busy(customize, start):
    """Starts a run, and returns once its rollout is in a step that never ends."""

    def busy(fault="pass", more=""):
        customize(STAND_IN.replace("FAULT", fault) + more)
        run = start()
        run.read_until("sampling")
        return run

    return busy


def test_an_exception_in_one_process_stops_the_other(busy):
    status, errors = busy("raise KeyError('lost')").finish()
    assert status == 1 and "Traceback" in errors
    assert "stopped the trainer process, because the rollout process failed: KeyError" in errors


REWARD_WITH_PROCESSES = """
import multiprocessing, subprocess, sys

def check():
    sys.exit(7)

def score(completion):
    assert subprocess.check_output(["cat"], timeout=60) == b""
    for method in ("fork", "spawn"):
        process = multiprocessing.get_context(method).Process(target=check)
        process.start()
        process.join(60)
        process.kill()
        print(method, "gave", process.exitcode, flush=True)
"""


def test_a_reward_function_can_start_processes(busy, tmp_path):
    (tmp_path / "graders.py").write_text(REWARD_WITH_PROCESSES)
    name = f"{tmp_path}/graders.py:score"
    imports = "from jaxrefit.recipes.rewards import Reward, Row"
    run = busy(f"{imports}; Reward({name!r})(Row('a.csv:2', 'Hi', None, {{}}), 'Hello')")
    run.read_until("spawn gave")
    assert "fork gave 7\nspawn gave 7\n" in run.output
    assert "returned None" in run.finish()[1]


def test_a_platform_that_is_not_there_says_what_to_do(customize, start):
    customize(f"import sys\nif 'rollout' in sys.orig_argv: exec({STAND_IN!r})")
    status, errors = start("trainer.platform=cuda", "trainer.env.CUDA_VISIBLE_DEVICES=").finish()
    assert status == 1 and "trainer.platform: JAX cannot start cuda" in errors


@pytest.mark.parametrize(("victim", "other"), [("trainer", "rollout"), ("rollout", "trainer")])
def test_a_killed_process_stops_the_other(busy, victim, other):
    run = busy()
    os.kill(run.pid(victim), signal.SIGKILL)
    status, errors = run.finish()
    assert status == 1
    assert f"stopped the {other} process, because the {victim} process was killed by SIG" in errors


@pytest.mark.parametrize(
    ("number", "status", "word"),
    [
        (signal.SIGINT, 130, "interrupted"),
        (signal.SIGTERM, 143, "terminated"),
        (signal.SIGHUP, 129, "hung up"),
    ],
)
def test_a_signal_ends_the_run_with_one_line(busy, number, status, word):
    run = busy()
    os.killpg(run.process.pid, number)
    assert run.finish() == (status, f"jaxrefit: {word}\n")


def test_under_nohup_a_hangup_is_ignored(busy):
    run = busy(more="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    run.process.send_signal(signal.SIGHUP)
    run.process.send_signal(signal.SIGTERM)
    assert run.finish() == (143, "jaxrefit: terminated\n")


def test_more_ctrl_c_does_not_disturb_the_clean_up(busy):
    run = busy()
    while run.process.poll() is None:
        run.process.send_signal(signal.SIGINT)
        time.sleep(0.0005)
    assert run.finish() == (130, "jaxrefit: interrupted\n")


def test_a_first_ctrl_c_in_the_clean_up_does_not_either(busy):
    hook = """
import signal
sys.addaudithook(lambda event, _: event == "shutil.rmtree" and signal.raise_signal(signal.SIGINT))
"""
    status, errors = busy("raise KeyError", more=hook).finish()
    assert status == 130 and errors.endswith("\njaxrefit: interrupted\n")


def test_ctrl_c_in_an_import_that_swallows_it(customize, start):
    customize("""
import signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "pydantic":
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException:
            pass

sys.addaudithook(interrupt)
""")
    run = start()
    assert run.finish() == (130, "jaxrefit: interrupted\n") and run.output == ""


def test_ctrl_c_while_the_real_workers_start(start):
    run = start()
    run.read_until("rollout  pid")
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish() == (130, "jaxrefit: interrupted\n")


@pytest.mark.parametrize("starting", [True, False])
def test_the_workers_of_a_killed_driver_clean_up(start, busy, starting):
    run = start() if starting else busy()
    run.read_until("Step")
    run.process.kill()
    _, errors = run.finish()
    for role in ("trainer", "rollout"):
        assert f"the {role} process stops: its driver is gone" in errors

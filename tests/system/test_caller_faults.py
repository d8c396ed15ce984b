"""Faults in the caller's own process, and `tunepool run --checkpoint-dir`."""

import signal
import sys

import pytest

from support import FAR, Doorbell, run

ROUNDS = {"best": 0, "second": 3, "third": 9}
# In the caller alone, these configs' launches go far out of bounds.
FAULTY = """
def before(name, arguments):
    if in_caller() and name in {}:
        arguments["offset"].fill_(FAR)
"""
# A hook that holds a lock cannot travel, so the search runs in the caller.
UNSENDABLE = """
import threading
lock, unlocked = threading.Lock(), before
def before(name, arguments):
    with lock:
        unlocked(name, arguments)
"""


def relaunching(program, *options):
    program.environment["TUNEPOOL_HOME"] = str(program.folder / "elsewhere")
    return sys.executable, "-m", "tunepool", "run", "--checkpoint-dir", "home", *options, "--"


@pytest.mark.slow
def test_s7_a_winner_that_faults_in_the_caller_gives_way_to_the_runner_up(program):
    program.write(ROUNDS, body=FAULTY.format(["best"]) + "main(0, os.getpid())")  # each run has other indices
    status, output = program.run(sys.executable, "-m", "tunepool", "run", "--")  # which launches nothing again
    assert (status, output) == (-signal.SIGSEGV if program.device == "cpu" else 1, "")
    assert "faulted in this process, and is marked bad" in program.errors
    assert program.statuses() == {"best": "crashed", "second": "ok", "third": "ok"}
    assert "faulted in the caller's own process" in program.stored()["best"]["detail"]

    assert program.run() == (0, "second, 1, pool")
    assert "best" not in program.launches


@pytest.mark.slow
def test_s7_no_kill_from_outside_other_thread_or_exception_blames_the_winner(program):
    bell = Doorbell(program.folder)
    body = """
    import threading

    def before(name, arguments):
        if in_caller() and os.environ.get("RAISE"):
            raise KeyError("the program's own")
        if in_caller() and os.environ.get("ABORT"):
            threading.Thread(target=os.abort).start()
        if in_caller():
            print(file=open("bell", "w"), flush=True)
            signal.pause()
    main()
    """
    program.write(ROUNDS, body=body)
    for number in (signal.SIGKILL, signal.SIGSEGV):
        with program.start() as client:
            bell.wait()
            client.send_signal(number)
        assert (client.returncode, program.launches[-1]) == (-number, "best")
    program.environment["ABORT"] = "1"
    assert program.run() == (-signal.SIGABRT, "")
    program.environment["RAISE"] = "1"
    assert program.run(*relaunching(program)) == (1, "")
    assert program.errors.count("KeyError") == 2  # one traceback
    assert set(program.statuses().values()) == {"ok"}


@pytest.mark.slow
def test_run_launches_again_until_a_winner_holds(program):
    program.write(ROUNDS, body=FAULTY.format(["best"]) + "main()")
    program.environment["TUNEPOOL_FORCE"] = "1"  # which must not forget what the first attempt has found
    assert program.run(*relaunching(program)) == (0, "second, 1, pool")
    assert "Launching it again: attempt 2 of 10" in program.errors
    assert program.statuses() == {"best": "crashed", "second": "ok", "third": "ok"}
    assert not (program.folder / "elsewhere").exists()


@pytest.mark.slow
def test_run_resumes_a_search_in_the_caller_and_gives_up_at_the_limit(program):
    program.write(
        {"slow": 3, "bad": 0, "worse": 0, "best": 0}, body=FAULTY.format(["bad", "worse"]) + UNSENDABLE + "main()"
    )
    assert program.run(*relaunching(program, "--max-attempts", "2")) == (1, "")
    assert "giving up after 2 attempts" in program.errors
    assert program.launches[-2:] == ["bad", "worse"]

    assert program.run(*relaunching(program)) == (0, "best, 1, pool")
    assert set(program.launches) == {"slow", "best"}


@pytest.mark.parametrize("search", ["stored", "in the caller"])
@pytest.mark.slow
def test_s8_a_fault_on_bad_inputs_costs_no_config_its_place_once_they_are_mended(program, search):
    body = "" if search == "stored" else UNSENDABLE
    program.write(ROUNDS, body=body + "main(int(os.environ.get('INDEX', 0)))")
    if search == "stored":
        program.run()
    program.environment["INDEX"] = str(FAR)
    assert program.run()[0] != 0
    assert program.statuses()["best"] == "crashed"
    del program.environment["INDEX"]
    assert program.run() == (0, "best, 1, pool")


@pytest.mark.slow
def test_a_config_that_faults_on_ever_new_inputs_gets_only_one_more_try(program):
    program.write(ROUNDS, body=FAULTY.format(["best"]) + UNSENDABLE + "main(0, os.getpid())")
    assert [program.run()[1] for _ in range(3)] == ["", "", "second, 1, pool"]


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -SEGV $$", -signal.SIGSEGV), ("kill -9 $$", -9)]
)
def test_run_returns_any_other_end_at_once(tmp_path, script, status):
    command = "sh", "-c", f'cat; echo "$TUNEPOOL_HOME" >&2; {script}'
    assert run("--checkpoint-dir", "a b", "--", *command, stdin="in", cwd=tmp_path) == (
        status,
        "in",
        f"{tmp_path}/a b\n",
    )


def test_run_refuses_bad_flags_before_the_command_runs(tmp_path):
    (tmp_path / "file").touch()
    for flags, status, words in [
        (["--max-attempts", "3"], 2, "--max-attempts needs --checkpoint-dir"),
        (["--checkpoint-dir", "new", "--max-attempts", "0"], 2, "Invalid value"),
        (["--checkpoint-dir", "file"], 1, f"cannot write the store {tmp_path}/file"),
    ]:
        found, output, errors = run(*flags, "--", "echo", "ran", cwd=tmp_path)
        assert (found, output) == (status, "")
        assert words in errors
    assert run("--checkpoint-dir", "new", "--", "no-such-program", cwd=tmp_path)[0] == 127

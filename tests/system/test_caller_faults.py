"""Faults in the caller's own process, and `tunepool run --checkpoint-dir`."""

import signal
import sys

import pytest

from support import FAR, Doorbell, tunepool_run

ROUNDS = {"best": 0, "second": 3, "third": 9}
# In the caller alone, these configs' launches go far out of bounds.
FAULTY = """
def before(name, arguments):
    if in_caller() and name in {}:
        arguments["offset"].fill_(FAR)
"""
# A hook that holds a lock cannot be sent to a worker, so the search runs in the caller.
UNSENDABLE = """
import threading
lock, unlocked = threading.Lock(), before
def before(name, arguments):
    with lock:
        unlocked(name, arguments)
"""


def relaunching(program, *options):
    """Return the prefix that runs the program under `tunepool run --checkpoint-dir`, which must override its store."""
    program.environment["TUNEPOOL_HOME"] = str(program.folder / "elsewhere")
    return sys.executable, "-m", "tunepool", "run", "--checkpoint-dir", "home", *options, "--"


@pytest.mark.slow
def test_a_winner_that_faults_in_the_caller_gives_way_to_the_runner_up(program):
    # Each run has other indices. Without --checkpoint-dir, `tunepool run` does not launch the program again.
    program.write(ROUNDS, body=FAULTY.format(["best"]) + "main(0, os.getpid())")
    status, output = program.run(sys.executable, "-m", "tunepool", "run", "--")
    assert status == (-signal.SIGSEGV if program.device == "cpu" else 1)
    assert output == ""
    assert "faulted in this process, and is marked bad" in program.errors
    assert program.statuses() == {"best": "crashed", "second": "ok", "third": "ok"}
    assert "faulted in the caller's own process" in program.stored()["best"]["detail"]

    assert program.run() == (0, "second, 1, pool")
    assert "best" not in program.launches


@pytest.mark.slow
def test_the_winner_is_not_blamed_for_an_outside_signal_another_threads_abort_or_an_exception(program):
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
        assert client.returncode == -number
        assert program.launches[-1] == "best"
    program.environment["ABORT"] = "1"
    assert program.run() == (-signal.SIGABRT, "")
    program.environment["RAISE"] = "1"
    assert program.run(*relaunching(program)) == (1, "")
    assert program.errors.count("KeyError") == 2  # One traceback has the word twice.
    assert set(program.statuses().values()) == {"ok"}


@pytest.mark.slow
def test_run_launches_the_program_again_until_a_winner_does_not_fault(program):
    program.write(ROUNDS, body=FAULTY.format(["best"]) + "main()")
    program.environment["TUNEPOOL_FORCE"] = "1"  # Even so, what the first attempt has found must be kept.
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
def test_a_config_that_faulted_on_bad_inputs_can_win_once_they_are_fixed(program, search):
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
def test_a_config_that_faults_on_new_inputs_each_time_gets_only_one_more_try(program):
    program.write(ROUNDS, body=FAULTY.format(["best"]) + UNSENDABLE + "main(0, os.getpid())")
    assert [program.run()[1] for _ in range(3)] == ["", "", "second, 1, pool"]


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -SEGV $$", -signal.SIGSEGV), ("kill -9 $$", -9)]
)
def test_run_passes_on_any_other_exit_without_launching_again(tmp_path, script, status):
    command = ("sh", "-c", f'cat; echo "$TUNEPOOL_HOME" >&2; {script}')
    returned, output, errors = tunepool_run("--checkpoint-dir", "a b", "--", *command, stdin="in", cwd=tmp_path)
    assert returned == status
    assert output == "in"
    assert errors == f"{tmp_path}/a b\n"


def test_run_refuses_bad_flags_before_the_command_runs(tmp_path):
    (tmp_path / "file").touch()
    for flags, status, words in [
        (["--max-attempts", "3"], 2, "--max-attempts needs --checkpoint-dir"),
        (["--checkpoint-dir", "new", "--max-attempts", "0"], 2, "Invalid value"),
        (["--checkpoint-dir", "file"], 1, f"cannot write the store {tmp_path}/file"),
    ]:
        found, output, errors = tunepool_run(*flags, "--", "echo", "ran", cwd=tmp_path)
        assert found == status
        assert output == ""
        assert words in errors


def test_run_with_a_checkpoint_dir_exits_127_if_the_command_does_not_exist(tmp_path):
    assert tunepool_run("--checkpoint-dir", "new", "--", "no-such-program", cwd=tmp_path)[0] == 127

"""What `tunepool results` prints of resources and of audits, and what it clears of audits, on stores made by hand."""

import json

import pytest

from stores_by_hand import add_audit, add_result
from support import tunepool_command
from tunepool.protocol.types import MemoryKind, Outcome, Resources, Status, digest
from tunepool.recordings import kept
from tunepool.recordings.folder import Contents, Recording, SavedLaunch, SavedRegion
from tunepool.store.records import CLEAN_AUDIT, Record, SaveRecord
from tunepool.store.store import Store

FINDING = {64: Outcome(Status.WRONG_RESULT, "differs"), 32: Outcome(Status.OK), 128: Outcome(Status.OK)}
CLEAN = {32: Outcome(Status.OK)}


def printed(home, *arguments):
    """Return the words of each line that a `tunepool results` command prints."""
    return [line.split() for line in tunepool_command(home, "results", *arguments).splitlines()]


def as_json(home, *arguments):
    return json.loads(tunepool_command(home, "results", *arguments, "--json"))


def all_problems(home):
    with Store(home, pytest.fail).opened("read") as database:
        return database.problems(with_empty=True)


def keep_inputs(home, problem, recording):
    """Save a launch for the problem in the recording, whose only tensor holds the problem's id."""
    tensor = Contents.of(lambda: [problem.encode()])
    texts = dict.fromkeys(("name", "module", "source", "key", "model", "python", "triton", "run"), "")
    launch = SavedLaunch(
        id=problem,
        problem=problem,
        is_variant=False,
        configs=1,
        recorded_at=0,
        variables={},
        own_modules=[],
        pickle=tensor.data,
        regions=[SavedRegion(MemoryKind.HOST, 0, tensor.data.size, tensor.data)],
        **texts,
    )
    recording.create()
    recording.add(launch, [tensor], {}, limit=1 << 20)
    kept.note(home, problem, recording, launch.id)


def tensors_in(recording):
    return sorted(file.read_text() for file in (recording.path / "data").iterdir())


def test_show_has_columns_for_resources_only_if_some_trial_has_them(tmp_path):
    add_result(tmp_path, 8, 32, failed=[64, 128])
    assert ["trial", "status", "us", "config"] in printed(tmp_path, "show")

    outcomes = {
        32: Outcome(Status.OK, samples=(5.0,), resources=Resources(255, 1200, 0, 0.125)),
        64: Outcome(Status.TOO_LARGE, resources=Resources(shared_memory=262144)),
    }
    (problem,) = all_problems(tmp_path)
    records = [Record(digest(repr(block)), "", f"BLOCK: {block}", outcome) for block, outcome in outcomes.items()]
    Store(tmp_path, pytest.fail).apply([SaveRecord(problem, record) for record in records])
    assert [words[1:] for words in printed(tmp_path, "show")[-5:-1]] == [
        ["status", "us", "registers", "spills", "shared", "occupancy", "config"],
        ["ok", "5.00", "255", "1,200", "0", "12.5%", "BLOCK:", "32"],
        ["wrong_result", "BLOCK:", "128"],
        ["too_large", "262,144", "BLOCK:", "64"],
    ]
    (shown,) = as_json(tmp_path, "show")
    resources = [[trial[name] for name in Resources.__struct_fields__] for trial in shown["trials"]]
    assert resources == [[255, 1200, 0, 0.125], [None] * 4, [None, None, 262144, None]]


def test_an_audit_has_passed_configs_and_neither_times_nor_a_winner(tmp_path):
    add_audit(tmp_path, "size=1000", FINDING)
    add_audit(tmp_path, "size=1024", CLEAN, origin=CLEAN_AUDIT)
    (listed,) = as_json(tmp_path, "list")
    assert [listed[name] for name in ("origin", "timed", "passed", "failed", "best")] == ["audit", 0, 2, 1, None]
    assert printed(tmp_path, "list")[1][-5:] == ["0", "1", "audit,", "2", "passed"]
    shown = printed(tmp_path, "show")
    assert shown[1:3] == [["audit:", "2", "passed,", "1", "failed"], ["trial", "status", "config"]]
    assert [words[1] for words in shown[3:6]] == ["ok", "ok", "wrong_result"]


@pytest.mark.parametrize("by", ["name", "id"])
def test_an_audit_that_is_not_listed_can_be_cleared(tmp_path, by):
    clean = add_audit(tmp_path, "size=1024", CLEAN, origin=CLEAN_AUDIT)
    other = add_audit(tmp_path, "size=1024", CLEAN, origin=CLEAN_AUDIT, name="other")
    output = tunepool_command(tmp_path, "results", "clear", "scale" if by == "name" else clean[:8])
    assert output == "Cleared 0 results.\nForgot 1 audit that had found nothing.\n"
    assert [problem.id for problem in all_problems(tmp_path)] == [other]


@pytest.mark.parametrize("the_rest", [["--all"], ["--older-than", "0"], ["scale"]])
def test_clear_deletes_the_inputs_that_the_store_holds_and_none_of_the_users(tmp_path, the_rest):
    home = tmp_path / "home"
    own = kept.own_recording(home)
    users = Recording(tmp_path / "job")
    first, second, third = (add_audit(home, f"size={size}", FINDING) for size in (1, 2, 3))
    for problem, recording in ((first, own), (second, own), (third, users)):
        keep_inputs(home, problem, recording)

    assert as_json(home, "clear", first) == {"cleared": [first]}
    assert tensors_in(own) == [second]
    as_json(home, "clear", *the_rest)
    assert tensors_in(own) == []
    assert tensors_in(users) == [third]
    assert [path.name for path in (home / "inputs").iterdir()] == ["recording"]


def test_if_the_inputs_cannot_be_deleted_the_result_stays_and_can_be_cleared_later(tmp_path):
    own = kept.own_recording(tmp_path)
    first, second = (add_audit(tmp_path, f"size={size}", FINDING) for size in (1, 2))
    for problem in (first, second):
        keep_inputs(tmp_path, problem, own)
    own.path_of(second).write_text("{")

    output = tunepool_command(tmp_path, "results", "clear", first, status=1)
    assert "so no result is cleared" in output
    assert f"{own.path_of(second)} is damaged" in output
    assert len(as_json(tmp_path, "list")) == 2
    as_json(tmp_path, "clear", "--all")
    assert tensors_in(own) == all_problems(tmp_path) == []


@pytest.mark.parametrize("command", ["clear", "repro"])
def test_an_id_that_fits_two_trials_of_one_result_needs_more_characters(tmp_path, command):
    add_result(tmp_path, 8, 32)
    (problem,) = all_problems(tmp_path)
    records = [Record("abcd" + digit * 28, "", f"BLOCK: {digit}", Outcome(Status.CRASHED)) for digit in "12"]
    Store(tmp_path, pytest.fail).apply([SaveRecord(problem, record) for record in records])
    options = ["-o", tmp_path / "bug"] if command == "repro" else []

    output = tunepool_command(tmp_path, "results", command, problem.id, "--trial", "abcd", *options, status=1)
    assert "matches 2 trials: give more of the id" in output

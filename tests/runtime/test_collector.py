"""A full garbage collection is put off until a block's end, and the program's collector is otherwise left as it is."""

import gc
import os
import sys
import threading

import pytest

from support import run_script
from tunepool.runtime.host.processes import full_collections_put_off

COLLECTIONS = """
import gc
from tunepool.runtime.host.processes import full_collections_put_off

gc.enable()
gc.set_threshold(700, 10, 10)
generations = []
gc.collect()
gc.callbacks.append(lambda phase, info: generations.append(info["generation"]))
with full_collections_put_off():
    kept = [[] for _ in range(1_000_000)]
    print(sorted(set(generations)))
print(2 in generations)

generations.clear()
with full_collections_put_off():
    pass
print(2 in generations)
"""


@pytest.fixture(autouse=True)
def threshold():
    before = gc.get_threshold()
    gc.set_threshold(900, 11, 12)
    yield gc.get_threshold()
    gc.set_threshold(*before)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector may have no third generation")
def test_a_full_collection_runs_at_the_end_and_only_if_it_is_due(tmp_path):
    output, _ = run_script(tmp_path, COLLECTIONS)
    assert output.splitlines() == ["[0, 1]", "True", "False"]


def test_the_threshold_is_back_after_an_error(threshold):
    with pytest.raises(KeyboardInterrupt), full_collections_put_off():
        raise KeyboardInterrupt
    assert gc.get_threshold() == threshold


def test_a_threshold_that_the_program_sets_meanwhile_stays():
    with full_collections_put_off():
        gc.set_threshold(800, 5, 6)
        chosen = gc.get_threshold()
    assert gc.get_threshold() == chosen


def test_a_raised_threshold_that_the_program_has_set_again_lasts_only_until_the_next_block(threshold):
    with full_collections_put_off():
        saved = gc.get_threshold()
    gc.set_threshold(*saved)
    with full_collections_put_off():
        pass
    assert gc.get_threshold() == threshold


def test_the_threshold_is_back_after_blocks_that_overlap(threshold):
    has_entered = threading.Event()
    may_leave = threading.Event()

    def other():
        with full_collections_put_off():
            has_entered.set()
            may_leave.wait()

    thread = threading.Thread(target=other)
    with full_collections_put_off():
        thread.start()
        has_entered.wait()
    may_leave.set()
    thread.join()
    assert gc.get_threshold() == threshold


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_has_the_programs_threshold(threshold):
    with full_collections_put_off():
        pid = os.fork()
        if not pid:
            os._exit(gc.get_threshold() != threshold)
    assert os.waitpid(pid, 0) == (pid, 0)

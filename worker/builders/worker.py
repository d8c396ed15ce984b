"""The compile worker: turns a Compile into an artifact, without a GPU."""

import os
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from tunepool.protocol.messages import Build, Built, Failed, Fatal, Message, Ready
from tunepool.protocol.types import Blob, Builder, Outcome, Status
from tunepool.runtime.build import call_build
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import is_crash
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.triton import compile as triton_compile
from tunepool.worker import failures
from tunepool.worker.assignment import Assignment
from tunepool.worker.post import Post
from tunepool.worker.shared_state import SharedState

# Timing, and the caller's own program, come before compiling.
_NICENESS = 5


_BUILDERS: dict[Builder, Callable[[Any, Any], Blob]] = {
    Builder.TRITON: triton_compile.compile_binary,
    Builder.PYTHON: call_build,
}


def warm_up() -> None:
    triton_compile.warm_up()


def run(assignment: Assignment, state: SharedState) -> NoReturn:
    os.nice(_NICENESS)
    env.untune_compilers_malloc()  # a user's `build` gets the variables that the user or the node has
    post = Post(assignment, state)
    post.serve(Ready(), lambda order: _build(order, post) if isinstance(order, Build) else None, chore=None)


def _build(order: Build, post: Post) -> Message:
    task = order.compile
    post.adopt(order.environment)
    if task.builder is Builder.TRITON:
        env.tune_compilers_malloc()
    try:
        code, request = pickle.loads(task.code.data), pickle.loads(task.request.data)
    except Exception as error:
        return Failed(failures.outcome_of(error, Status.ERROR))
    with post.turn():
        try:
            return Built(_BUILDERS[task.builder](code, request))
        except CannotSend as error:
            return Failed(Outcome(Status.ERROR, str(error)))
        except (Exception, SystemExit) as error:
            returncode = failures.killed_tool(error)
            if returncode is None:
                return Failed(failures.outcome_of(error, Status.COMPILE_ERROR))
            if is_crash(returncode):
                return Failed(Outcome(Status.COMPILE_CRASH, failures.describe(error)))
            lost = Fatal(Outcome(Status.ERROR, failures.describe(error)))
    post.give_up(lost)

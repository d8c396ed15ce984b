"""A compile worker turns each Compile into an artifact, without a GPU."""

import os
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec import structs

from tunepool.protocol.messages import Build, Built, Failed, Fatal, Message, Ready
from tunepool.protocol.types import Builder, Outcome, Status
from tunepool.runtime.build import call_build
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import is_crash
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.triton import compile as triton_compile
from tunepool.runtime.triton import compiler_files
from tunepool.runtime.triton.resources import resources_of, resources_of_refused
from tunepool.worker import errors
from tunepool.worker.loop import WorkerLoop
from tunepool.worker.spec import SharedState, WorkerSpec

_NICENESS = 5  # timing, and the caller's own program, come before compiling


def _build_with_triton(kernel: Any, specialization: triton_compile.Specialization) -> Built:
    artifact = triton_compile.compile_binary(kernel, specialization)
    return Built(artifact, resources_of(artifact, specialization.target))


def _build_with_python(build: Any, request: Any) -> Built:
    return Built(call_build(build, request))


_BUILDERS: dict[Builder, Callable[[Any, Any], Built]] = {
    Builder.TRITON: _build_with_triton,
    Builder.PYTHON: _build_with_python,
}


def preload() -> None:
    """Do once, in the fork server, what every compile worker would otherwise do at its first compile."""
    triton_compile.warm_up()


def run(spec: WorkerSpec, state: SharedState) -> NoReturn:
    """Serve as a compile worker until this process is killed."""
    os.nice(_NICENESS)
    env.untune_compilers_malloc()  # a user's `build` gets the variables that the user or the node has
    loop = WorkerLoop(spec, state)

    def handle(request: Message) -> Message | None:
        return _build(request, loop) if isinstance(request, Build) else None

    loop.serve(Ready(), handle)


def _build(request: Build, loop: WorkerLoop) -> Message:
    task = request.compile
    loop.adopt(request.environment)
    compiler_files.receive(task.files)
    if task.builder is Builder.TRITON:
        env.tune_compilers_malloc()
    try:
        code = pickle.loads(task.code.data)
        specialization = pickle.loads(task.request.data)
    except Exception as error:
        return Failed(errors.outcome_of(error, Status.ERROR))
    with loop.device_locked():
        try:
            return _BUILDERS[task.builder](code, specialization)
        except CannotSend as error:
            return Failed(Outcome(Status.ERROR, str(error)))
        except (Exception, SystemExit) as error:
            returncode = errors.killed_tool(error)
            if returncode is None:
                outcome = errors.outcome_of(error, Status.COMPILE_ERROR)
                return Failed(structs.replace(outcome, resources=resources_of_refused(error)))
            if is_crash(returncode):
                return Failed(Outcome(Status.COMPILE_CRASH, errors.describe(error)))
            # The tool was killed from outside, which says nothing about the config.
            report = Fatal(Outcome(Status.ERROR, errors.describe(error)))
    loop.give_up(report)

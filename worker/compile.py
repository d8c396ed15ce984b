"""A compile worker turns each Compile into an artifact, without a GPU."""

import os
import pickle
from typing import Any, NoReturn

from msgspec import structs

from tunepool.protocol.messages import Build, Built, Failed, Fatal, Lowered, Message, Postponed, Ready
from tunepool.protocol.types import Builder, Outcome, Status
from tunepool.runtime.build import call_build
from tunepool.runtime.host import env
from tunepool.runtime.host.processes import is_crash
from tunepool.runtime.payload.code import CannotSend
from tunepool.runtime.triton import compile as triton_compile
from tunepool.runtime.triton import compiler_files, lowering
from tunepool.runtime.triton.resources import resources_of, resources_of_refused
from tunepool.worker import errors
from tunepool.worker.loop import WorkerLoop
from tunepool.worker.spec import SharedState, WorkerSpec

_NICENESS = 5  # timing, and the caller's own program, come before compiling


def _build_with_triton(
    kernel: Any, specialization: triton_compile.Specialization, order: Build, loop: WorkerLoop
) -> Built | Postponed:
    def report(pressure: int) -> None:
        loop.send(Lowered(pressure))

    plan = lowering.LoweringPlan(report if order.wants_pressure else None, order.may_postpone, loop.waiting)
    try:
        artifact = triton_compile.compile_binary(kernel, specialization, plan)
    except lowering.Postponed:
        return Postponed()
    return Built(artifact, resources_of(artifact, specialization.target))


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
            if task.builder is Builder.TRITON:
                return _build_with_triton(code, specialization, request, loop)
            return Built(call_build(code, specialization))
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

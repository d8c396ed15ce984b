"""Time a whole script that tunes eight RMSNorm configs from empty caches, in three ways. Needs a GPU."""

import random
import statistics

from harness import (
    TUNEPOOL,
    argument_parser,
    describe_machine,
    fresh_environment,
    print_rows,
    require_gpu,
    run_child,
    scratch_folder,
)

CONFIGS = 8
TRITON = "triton.autotune"
DECORATOR = "tunepool.autotune"
RUN = "tunepool run"


def script(decorates: bool, tiny: bool) -> dict:
    """Import, decorate, make the inputs and launch, in the order in which a user's script does."""
    import tunepool
    from searches import time_checked_launch, triton_autotune
    from workloads import get_workload

    workload = get_workload("rms_norm", tiny)
    configs = workload.configs()
    configs = random.Random(0).sample(configs, min(CONFIGS, len(configs)))
    autotune = tunepool.autotune if decorates else triton_autotune
    tuned = autotune(configs, key=[])(workload.kernel)
    inputs = workload.make_inputs()
    return {"seconds": time_checked_launch(lambda: tuned[inputs.grid](*inputs.args), inputs)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="how many processes each way has")
    parser.add_argument("--warm", action="store_true", help="PYTHONPYCACHEPREFIX is filled already")
    options = parser.parse_args()
    require_gpu(options.tiny)
    print(describe_machine(), flush=True)
    runs = {way: [] for way in (TRITON, DECORATOR, RUN)}
    with scratch_folder() as scratch:
        if not (options.tiny or options.warm):
            run_child(script, fresh_environment(scratch, "warm-up"), decorates=True, tiny=False)
        for repeat in range(1 if options.tiny else options.repeats):
            for way, results in runs.items():
                environment = fresh_environment(scratch, f"{way} {repeat}")
                wrapper = [*TUNEPOOL, "run", "--"] if way == RUN else []
                arguments = {"decorates": way == DECORATOR, "tiny": options.tiny}
                results.append(run_child(script, environment, wrapper=wrapper, **arguments))

    def median(way: str, figure: str) -> float:
        return statistics.median(result[figure] for result in runs[way])

    print_rows(
        [
            {
                "Way": way,
                "First launch": f"{median(way, 'seconds'):.2f} s",
                "Whole script": f"{median(way, 'process_seconds'):.2f} s",
                "Sooner by": f"{median(TRITON, 'process_seconds') / median(way, 'process_seconds'):.2f}x",
            }
            for way in runs
        ]
    )


if __name__ == "__main__":
    main()

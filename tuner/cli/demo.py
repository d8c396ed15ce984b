"""The command `tunepool demo` tunes a small kernel, and shows that a crashing config does not end the program."""

import typer

from tunepool.pool import local
from tunepool.pool.pool import Pool
from tunepool.runtime.host import env


def demo() -> None:
    """Tune a Triton kernel that has a crashing config among its candidates."""
    import torch

    gpu = local.current_gpu() if torch.cuda.is_available() and not env.interpreting() else None
    if gpu is None:
        typer.echo("No GPU is in use: tuning on two cpu workers, in Triton's interpreter.")
        env.start_interpreting()
    else:
        typer.echo(f"Tuning on the GPU: {gpu.model}.")
    typer.echo("One config stores a terabyte out of bounds, and will kill its worker.")
    with Pool(["cpu", "cpu"] if gpu is None else [gpu.id]):
        # Triton reads TRITON_INTERPRET as the kernel is defined, so its module cannot be imported any earlier.
        from tunepool.cli.demo_kernel import add_in_place

        total = torch.rand(1 << 13) if gpu is None else torch.rand(1 << 24, device="cuda")
        addend = torch.rand_like(total)
        expected = total + addend
        add_in_place(total, addend)
    if not torch.equal(total, expected):
        typer.echo("The winner's result is wrong.", err=True)
        raise typer.Exit(1)
    typer.echo("This process survived, and the winner ran exactly once on its tensors: the result is right.")

"""This program trains one model with random weights under `torch.compile`. It does not mention tunepool.

It saves its first step's loss and gradients, and prints that step's time and how many configs Inductor's own coordinate
descent has timed. Then, for each line on its standard input, it prints the time of a steady step.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from harness import DEVICE, ON_GPU

STEADY_STEPS = 20 if ON_GPU else 1
DTYPE = torch.bfloat16 if ON_GPU else torch.float32

Job = tuple[nn.Module, tuple[torch.Tensor, ...]]  # a model that returns its loss, and its inputs


class FeedForward(nn.Module):
    """This is a gated feed-forward block with RMSNorm, and its loss."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        y = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return functional.mse_loss(y.float(), target.float())


class LanguageModelLoss(nn.Module):
    """This is the loss of a model from transformers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


class ConvNet(nn.Module):
    """This is a small image classifier with its loss. Each stage is a convolution, a batch norm and a ReLU."""

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in zip([3, *widths], widths, strict=False):
            stride = 1 if before == after else 2
            layers += [nn.Conv2d(before, after, 3, stride, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        self.stages = nn.Sequential(*layers)
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        features = self.stages(images).mean((2, 3))
        return functional.cross_entropy(self.head(features).float(), labels)


def block(tokens: int = 4096, width: int = 2048, inner: int = 2816) -> Job:
    x, target = torch.randn(2, tokens, width, dtype=DTYPE)
    return FeedForward(width, inner), (x.clone().requires_grad_(), target.clone())


def tiny() -> Job:
    return block(tokens=16, width=16, inner=16)


def llama() -> Job:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=2, num_attention_heads=16, vocab_size=5632
    )
    return LanguageModelLoss(LlamaForCausalLM(config)), (torch.randint(config.vocab_size, (2, 2048)),)


def convnet() -> Job:
    images = torch.randn(64, 3, 128, 128, dtype=DTYPE)
    return ConvNet([64, 128, 128], classes=1000), (images, torch.randint(1000, (64,)))


MODELS: dict[str, Callable[[], Job]] = {model.__name__: model for model in (block, llama, convnet, tiny)}


def timed_step(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[float, torch.Tensor]:
    """Run forward and backward, and return the seconds that they took and the loss."""
    model.zero_grad()
    began = time.perf_counter()
    loss = model(*inputs)
    loss.backward()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began, loss.detach()


def make_job(name: str) -> Job:
    """Return the model and its inputs, which have the same values in every process."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, inputs = MODELS[name]()
    return model.to(DTYPE), inputs


def loss_and_gradients(model: nn.Module, loss: torch.Tensor) -> list[torch.Tensor]:
    return [loss.cpu(), *(parameter.grad.cpu() for parameter in model.parameters())]


def results_in_fp64(name: str) -> list[torch.Tensor]:
    """Return the first step's loss and gradients from the same weights and inputs, uncompiled and in fp64."""
    model, inputs = make_job(name)
    inputs = tuple(each.double() if each.is_floating_point() else each for each in inputs)
    _, loss = timed_step(model.double(), inputs)
    return loss_and_gradients(model, loss)


def main(name: str, mode: str, file: str) -> None:
    model, inputs = make_job(name)
    # Without a GPU, Inductor would spend a minute on building C++, which tests nothing here.
    model.compile(**{"mode": mode} if ON_GPU else {"backend": "eager"})
    seconds, loss = timed_step(model, inputs)
    torch.save(loss_and_gradients(model, loss), file)
    print(json.dumps([seconds, torch._dynamo.utils.counters["inductor"]["coordesc_tuning_bench"]]), flush=True)
    for _ in sys.stdin:
        print(json.dumps(statistics.median(timed_step(model, inputs)[0] for _ in range(STEADY_STEPS))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Reading tensors without torch's operators gives what torch gives."""

import random

import pytest
import torch

from tunepool.runtime.payload.tensors import element_bytes, is_all_zeros, small_integers


@pytest.mark.parametrize("seed", range(40))
def test_any_view_is_read_as_torch_reads_it(device, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("tunepool.runtime.payload.tensors._WIDE_STRIDE", rng.choice([8, 1 << 16]))
    shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))]
    strides = [rng.choice([0, 1, 3, 50]) for _ in shape]
    memory = torch.arange(-500, 500, dtype=rng.choice([torch.int32, torch.int64]), device=device)
    view = memory.as_strided(shape, strides, rng.randrange(400))
    assert element_bytes(view) == view.cpu().numpy().tobytes()
    assert set(small_integers(view).flatten().tolist()) == set(view.flatten().tolist())


def test_one_value_anywhere_is_not_all_zeros(device):
    x = torch.zeros((3 << 18) + 5, device=device)  # its last piece is a short one
    assert is_all_zeros(x)
    for position in (0, 5000, -1):
        x.zero_()[position] = 1
        assert not is_all_zeros(x)

"""A large storage is held once, and still restored and checked exactly. Host memory stands in for a GPU's."""

import random

import pytest
import torch

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.backends.cpu import CpuBackend
from tunepool.runtime.check import Check
from tunepool.runtime.payload.tensors import View, tensor_layout
from tunepool.worker.device.checks.base import LaunchOutputs, WrongResult
from tunepool.worker.device.checks.comparison import Rules
from tunepool.worker.device.checks.majority import MajorityChecker
from tunepool.worker.device.checks.outputs import OutputFinder
from tunepool.worker.device.checks.reference import ReferenceChecker
from tunepool.worker.device.copies import BLOCK_BYTES, BlockCopy, WholeCopy
from tunepool.worker.device.workspace import Workspace

ROWS = 201
WIDTH = BLOCK_BYTES // 8 + 6  # the storage's size is no multiple of a block's
RULES = Rules(Check(), 0)


class LargeStorage:
    """A LargeStorage is a workspace with one storage that counts as large, and the given views of it."""

    def __init__(self, monkeypatch, views, ignored=(), needs_shapes=False):
        monkeypatch.setattr("tunepool.worker.device.workspace.LARGE_BYTES", 1)
        self.original = torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        data = self.original.numpy().tobytes()
        self.workspace = Workspace(CpuBackend())
        assert self.workspace.fill((Region(MemoryKind.GPU, 1024, len(data)),), (Blob(data),))
        for name, index in views.items():
            view = self.original[index]
            self.workspace.views.append(View(name, 0, view.storage_offset() * 8, tensor_layout(view)))
        self.cells = self.workspace.copies[0].working.view(torch.float64).view(ROWS, WIDTH)
        self.outputs = OutputFinder(self.workspace, set(ignored), needs_shapes)

    def launch(self, *changes):
        """Act as a launch that adds each amount at its index, and return the outputs."""
        self.workspace.restore()
        for index, amount in changes:
            self.cells[index] += amount
        self.workspace.note_changes()
        return LaunchOutputs(self.outputs.changed(), {})


WHOLE = {"pool": slice(None)}
COLUMN = {"layer": (slice(None), 1)}


def test_any_writes_are_undone_and_little_is_kept(monkeypatch):
    storage = LargeStorage(monkeypatch, WHOLE)
    rng = random.Random(0)
    edits = [
        lambda row: row.neg_(),
        lambda row: row.copy_(row.flip(0)),
        lambda row: row[rng.randrange(WIDTH)].zero_(),
        lambda row: row[-2:].neg_(),
    ]
    for row in [ROWS - 1, 0, *rng.sample(range(ROWS), 8)]:
        rng.choice(edits)(storage.cells[row])
        storage.workspace.note_changes()
        assert list(storage.outputs.changed()) == ["pool"]
        storage.workspace.restore()
        assert torch.equal(storage.cells, storage.original)
        assert storage.workspace.damage() is None
    assert len(storage.workspace.copies[0].pristine_blocks(torch.uint8)) <= 21 * BLOCK_BYTES


def test_a_store_into_the_saved_blocks_is_reported(monkeypatch):
    storage = LargeStorage(monkeypatch, WHOLE)
    storage.launch((5, 1))
    storage.workspace.copies[0].pristine_blocks(torch.int64)[-1] += 1
    assert "pristine copy" in storage.workspace.damage()


def test_configs_are_grouped_alike_while_the_written_part_grows(monkeypatch):
    storage = LargeStorage(monkeypatch, WHOLE)
    checker = MajorityChecker()
    launches = [[(50, 1)], [(50, 1), (7, 1)], [(50, 1 + 1e-12)], [(50, 1), (7, 1)], [(50, 2)]]
    groups = [checker.check(job, storage.launch(*changes), RULES)["pool"].group for job, changes in enumerate(launches)]
    assert [groups.index(group) for group in groups] == [0, 1, 0, 1, 4]


def test_a_reference_is_compared_in_blocks_that_it_has_not_written(monkeypatch):
    storage = LargeStorage(monkeypatch, WHOLE)
    checker = ReferenceChecker(storage.launch((50, 1)), RULES)
    for wrong in ([(50, 1), (7, 1)], []):
        with pytest.raises(WrongResult, match="pool: in the parts of its storage that are written"):
            checker.check(0, storage.launch(*wrong), RULES)
    assert checker.check(0, storage.launch((50, 1)), RULES)["pool"].informative


def test_a_large_argument_that_is_handed_back_is_not_copied(monkeypatch):
    storage = LargeStorage(monkeypatch, WHOLE)

    def handed_back(*changes):
        return LaunchOutputs(storage.launch(*changes).changed, storage.outputs.returned(storage.cells))

    (output,) = handed_back((50, 1)).returned.values()
    assert output.before is None
    assert list(MajorityChecker().check(0, handed_back((50, 1)), RULES)) == ["pool"]
    updated = storage.original.clone()
    updated[50] += 1
    for checker in (
        ReferenceChecker(handed_back((50, 1)), RULES),
        ReferenceChecker(LaunchOutputs({}, storage.outputs.returned(updated)), RULES),
    ):
        assert checker.check(0, handed_back((50, 1)), RULES)
        with pytest.raises(WrongResult):
            checker.check(0, handed_back((50, 2)), RULES)


def test_a_small_view_keeps_its_shape_and_its_surroundings_are_an_output_too(monkeypatch):
    storage = LargeStorage(monkeypatch, COLUMN)
    ((name, output),) = storage.launch(((3, 1), 1)).changed.items()
    assert name == "layer"
    assert (output.values - output.before).round().nonzero().tolist() == [[3]]
    assert list(storage.launch(((3, 1), 1), ((3, 2), 1)).changed) == ["layer", "the storage around layer"]
    (handed_back,) = storage.outputs.returned(storage.cells[3, :4]).values()
    assert (handed_back.values - handed_back.before).round().tolist() == [0, 1, 1, 0]
    assert isinstance(storage.workspace.copies[0], BlockCopy)


def test_an_ignored_view_is_no_output(monkeypatch):
    storage = LargeStorage(monkeypatch, COLUMN | {"scratch": (slice(None), 2)}, ignored=["scratch"])
    assert not storage.launch(((3, 2), 1)).changed


@pytest.mark.parametrize(
    ("views", "options", "rows"),
    [
        (WHOLE, {}, slice(None, 100)),
        (WHOLE, {"needs_shapes": True}, 5),
        ({"pool": slice(None, 100), "scratch": slice(100, None)}, {"ignored": ["scratch"]}, 5),
    ],
)
def test_a_storage_is_held_twice_where_its_blocks_cannot_stand_for_it(monkeypatch, views, options, rows):
    storage = LargeStorage(monkeypatch, views, **options)
    assert not storage.launch().changed
    assert isinstance(storage.workspace.copies[0], BlockCopy)
    assert storage.launch((rows, 1)).changed["pool"].values.shape[1] == WIDTH
    assert isinstance(storage.workspace.copies[0], WholeCopy)
    storage.workspace.restore()
    assert torch.equal(storage.cells, storage.original)
    assert storage.workspace.damage() is None

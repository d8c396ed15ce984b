"""A large storage is held once, and still restored and checked exactly. Host memory stands in for a GPU's."""

import random

import pytest
import torch

from tunepool.protocol.types import Blob, MemoryKind, Region
from tunepool.runtime.check import Check
from tunepool.runtime.payload.tensors import View, tensor_layout
from tunepool.worker.device.comparison import Rules
from tunepool.worker.device.copies import BLOCK_BYTES, BlockCopy, WholeCopy
from tunepool.worker.device.cpu import CpuBackend
from tunepool.worker.device.grouping import Grouping
from tunepool.worker.device.outputs import Outputs
from tunepool.worker.device.produced import Produced, WrongResult
from tunepool.worker.device.reference import Reference
from tunepool.worker.device.workspace import Workspace

ROWS, WIDTH = 201, BLOCK_BYTES // 8 + 6  # its size is no multiple of a block's
RULES = Rules(Check(), 0)


class Loaded:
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
        self.outputs = Outputs(self.workspace, set(ignored), needs_shapes)

    def launch(self, *changes):
        self.workspace.restore()
        for index, amount in changes:
            self.cells[index] += amount
        self.workspace.note_changes()
        return Produced(self.outputs.changed(), {})


WHOLE, COLUMN = {"pool": slice(None)}, {"layer": (slice(None), 1)}


def test_any_writes_are_undone_and_little_is_kept(monkeypatch):
    loaded, chance = Loaded(monkeypatch, WHOLE), random.Random(0)
    edits = [
        lambda row: row.neg_(),
        lambda row: row.copy_(row.flip(0)),
        lambda row: row[chance.randrange(WIDTH)].zero_(),
        lambda row: row[-2:].neg_(),
    ]
    for row in [ROWS - 1, 0, *chance.sample(range(ROWS), 8)]:
        chance.choice(edits)(loaded.cells[row])
        loaded.workspace.note_changes()
        assert list(loaded.outputs.changed()) == ["pool"]
        loaded.workspace.restore()
        assert torch.equal(loaded.cells, loaded.original)
        assert loaded.workspace.damage() is None
    assert len(loaded.workspace.copies[0].pristine_blocks(torch.uint8)) <= 21 * BLOCK_BYTES


def test_a_store_into_the_kept_blocks_is_damage(monkeypatch):
    loaded = Loaded(monkeypatch, WHOLE)
    loaded.launch((5, 1))
    loaded.workspace.copies[0].pristine_blocks(torch.int64)[-1] += 1
    assert "pristine copy" in loaded.workspace.damage()


def test_configs_are_grouped_alike_while_the_written_part_grows(monkeypatch):
    loaded, judge = Loaded(monkeypatch, WHOLE), Grouping()
    launches = [[(50, 1)], [(50, 1), (7, 1)], [(50, 1 + 1e-12)], [(50, 1), (7, 1)], [(50, 2)]]
    groups = [judge.judge(job, loaded.launch(*changes), RULES)["pool"].group for job, changes in enumerate(launches)]
    assert [groups.index(group) for group in groups] == [0, 1, 0, 1, 4]


def test_a_reference_judges_blocks_that_it_has_not_written(monkeypatch):
    loaded = Loaded(monkeypatch, WHOLE)
    judge = Reference(loaded.launch((50, 1)), RULES)
    for wrong in ([(50, 1), (7, 1)], []):
        with pytest.raises(WrongResult, match="pool: in the parts of its storage that are written"):
            judge.judge(0, loaded.launch(*wrong), RULES)
    assert judge.judge(0, loaded.launch((50, 1)), RULES)["pool"].informative


def test_a_large_argument_that_is_handed_back_is_not_copied(monkeypatch):
    loaded = Loaded(monkeypatch, WHOLE)

    def handed_back(*changes):
        return Produced(loaded.launch(*changes).changed, loaded.outputs.returned(loaded.cells))

    (output,) = handed_back((50, 1)).returned.values()
    assert output.before is None
    assert list(Grouping().judge(0, handed_back((50, 1)), RULES)) == ["pool"]
    updated = loaded.original.clone()
    updated[50] += 1
    for judge in (
        Reference(handed_back((50, 1)), RULES),
        Reference(Produced({}, loaded.outputs.returned(updated)), RULES),
    ):
        assert judge.judge(0, handed_back((50, 1)), RULES)
        with pytest.raises(WrongResult):
            judge.judge(0, handed_back((50, 2)), RULES)


def test_a_small_view_keeps_its_shape_and_its_surroundings_are_an_output_too(monkeypatch):
    loaded = Loaded(monkeypatch, COLUMN)
    ((name, output),) = loaded.launch(((3, 1), 1)).changed.items()
    assert (name, (output.values - output.before).round().nonzero().tolist()) == ("layer", [[3]])
    assert list(loaded.launch(((3, 1), 1), ((3, 2), 1)).changed) == ["layer", "the storage around layer"]
    (handed_back,) = loaded.outputs.returned(loaded.cells[3, :4]).values()
    assert (handed_back.values - handed_back.before).round().tolist() == [0, 1, 1, 0]
    assert isinstance(loaded.workspace.copies[0], BlockCopy)


def test_an_ignored_view_is_no_output(monkeypatch):
    loaded = Loaded(monkeypatch, COLUMN | {"scratch": (slice(None), 2)}, ignored=["scratch"])
    assert not loaded.launch(((3, 2), 1)).changed


@pytest.mark.parametrize(
    ("views", "options", "rows"),
    [
        (WHOLE, {}, slice(None, 100)),
        (WHOLE, {"needs_shapes": True}, 5),
        ({"pool": slice(None, 100), "scratch": slice(100, None)}, {"ignored": ["scratch"]}, 5),
    ],
)
def test_it_is_held_twice_where_blocks_cannot_stand_for_it(monkeypatch, views, options, rows):
    loaded = Loaded(monkeypatch, views, **options)
    assert not loaded.launch().changed
    assert isinstance(loaded.workspace.copies[0], BlockCopy)
    assert loaded.launch((rows, 1)).changed["pool"].values.shape[1] == WIDTH
    assert isinstance(loaded.workspace.copies[0], WholeCopy)
    loaded.workspace.restore()
    assert torch.equal(loaded.cells, loaded.original)
    assert loaded.workspace.damage() is None

"""Tags keep stored ids, stored pickles and messages the same when a class or function is moved or renamed.

The files `data/*_5f47eb7.*` were written by the release of that commit, which had no tags.
"""

import functools
import importlib
import importlib.util
import inspect
import json
import pickle
import pickletools
import sys
from pathlib import Path

import pytest

import tunepool
from tunepool.protocol import messages, tags
from tunepool.protocol.types import Target
from tunepool.runtime.build import build_from_files, build_to_files, call_build
from tunepool.runtime.payload.fingerprint import fingerprint

DATA = Path(__file__).parents[1] / "data"
# By tag. The fingerprint is None for those that need an optional package.
RELEASED_FINGERPRINTS = json.loads((DATA / "tag_fingerprints_5f47eb7.json").read_text())
BUILT_VALUES = {
    "files": tunepool.Files({"kernel.cubin": b"binary"}),
    "check": tunepool.Check(rtol=0.01, ignore=["scratch"]),
    "target": Target(90, 232448),
}
MESSAGE_TAGS = """
AddJobs AskPackages AskStatus Build Built CancelAnswer CancelSearch Chunk CompileWanted ContentsWanted Dismissed
Failed Fatal FinishSearch Forget ForgetBlobs Forgotten Goodbye Heartbeat Load Lowered NodeJoined NodeLeaving Notice
OpenSearch PackageVersions Postponed Progress Queued Ready Refusal RegionContents Release ReserveRoom RestartRequested
RoomReserved Run SearchCancelled SearchDone SearchFailed StartOver StartWorker StatusReport StopWorker
StoreUpdates Straggling Timed Timeline TrialDone Welcome WorkerCount WorkerExited
"""


def find_or_skip(tag):
    """Return what has this tag, or skip the test if that needs a kernel language that is not installed."""
    try:
        return tags.find(tag)
    except ImportError:
        for package in ("helion", "tilelang"):
            if package in tag and importlib.util.find_spec(package) is None:
                pytest.skip(f"needs {package}")
        raise


def stored_pickle_of(value):
    artifact = call_build(lambda config: value, (None, None))
    return build_to_files(artifact.data)["build.pickle"]


def own_modules_named_in(pickled):
    strings = [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)]
    return {string for string in strings if string.partition(".")[0] == "tunepool"}


def double_by_value():
    """Return a function that is pickled by value."""
    return lambda x: 2 * x


@pytest.mark.parametrize("tag", tags.LOCATIONS)
def test_each_location_is_where_its_class_or_function_is_defined(tag):
    assert tags.tag_of(find_or_skip(tag)) == tag


def test_a_method_has_a_tag_through_its_class():
    assert tags.tag_of(tunepool.Space.shuffled) == "search.space:Space.shuffled"
    assert tags.find("search.space:Space.shuffled") is tunepool.Space.shuffled


@pytest.mark.parametrize("module", [tunepool, tunepool.compat, tunepool.export], ids=lambda module: module.__name__)
def test_every_exported_class_and_function_has_a_tag(module):
    exported = [getattr(module, name) for name in module.__all__]
    untagged = [value for value in exported if not inspect.ismodule(value) and tags.tag_of(value) is None]
    assert untagged == []


def test_no_released_tag_has_been_removed():
    assert RELEASED_FINGERPRINTS.keys() <= tags.LOCATIONS.keys()


@pytest.mark.parametrize("tag", [tag for tag, released in RELEASED_FINGERPRINTS.items() if released])
def test_a_tagged_class_or_function_has_its_released_fingerprint(tag):
    assert fingerprint(find_or_skip(tag)) == RELEASED_FINGERPRINTS[tag]


def test_values_in_a_released_build_pickle_still_load():
    loaded = build_from_files({"build.pickle": (DATA / "build_values_5f47eb7.pickle").read_bytes()})
    assert loaded == BUILT_VALUES
    assert type(loaded["files"]) is tunepool.Files


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickle holds the bytecode of Python 3.11")
def test_a_function_in_a_released_build_pickle_still_loads():
    # It is `double(x) + 1`, where `double` is under `functools.lru_cache`.
    function = build_from_files({"build.pickle": (DATA / "build_function_5f47eb7.pickle").read_bytes()})
    assert function(20) == 41


def test_a_new_build_pickle_names_none_of_our_modules_but_that_of_the_tags():
    pickled = stored_pickle_of((BUILT_VALUES, double_by_value(), tunepool.Space.shuffled))
    assert own_modules_named_in(pickled) == {"tunepool.protocol.tags"}
    values, double, method = build_from_files({"build.pickle": pickled})
    assert values == BUILT_VALUES
    assert double(21) == 42
    assert method is tunepool.Space.shuffled


def test_a_users_wrapper_is_not_stored_as_the_tagged_function_whose_name_it_took():
    wrapper = functools.wraps(tunepool.build_target)(double_by_value())
    loaded = build_from_files({"build.pickle": stored_pickle_of(wrapper)})
    assert loaded(21) == 42


def test_the_tags_of_messages_have_not_changed():
    current = [kind.__struct_config__.tag for kind in messages.Message.__subclasses__()]
    assert sorted(current) == MESSAGE_TAGS.split()


def test_a_result_that_the_release_has_pickled_still_loads_and_can_be_exported(tmp_path):
    result = pickle.loads((DATA / "result_5f47eb7.pickle").read_bytes())
    assert isinstance(result, tunepool.Result)
    assert (result.best.config, result.best.status) == ("fast", "ok")
    assert result.built == tunepool.Files(name=b"fast")
    assert result.gain > 1
    assert (result.best.registers, result.best.spills, result.best.shared_memory, result.best.occupancy) == (None,) * 4
    exported = json.loads(tunepool.export.to_json(result, tmp_path / "result.json").read_text())
    assert "compile" in {each["doing"] for each in exported["cases"][0]["timeline"]}


def test_a_module_that_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tunepool.client.nothing")

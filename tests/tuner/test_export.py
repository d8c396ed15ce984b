"""These tests cover the exports to JSON, CSV and the config files of vLLM and SGLang."""

import collections
import csv
import enum
import errno
import inspect
import json
import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import triton

from results_by_hand import START, failed, failed_case, needing, result, small_sweep, timed, triton_result
from support import contents
from tunepool import export
from tunepool.reports import sglang
from tunepool.runtime.host import env

FORMAT_1 = Path(__file__).parents[1] / "data" / "export_format_1.json"
WRITERS = [export.to_json, export.to_csv, export.to_html]
MOE = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3}


def strict_json(path):
    """Parse a file, and fail if it holds NaN or Infinity."""
    return json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_json_holds_every_case_with_its_trials_and_timeline(tmp_path):
    document = strict_json(export.to_json(small_sweep(), str(tmp_path / "new" / "sweep.json")))
    first, second, third = document.pop("cases")
    assert document == {"kind": "tunepool.export", "format": 1}
    assert (first["label"], first["best"], first["baseline"], first["gain"]) == (16, 0, 1, 2.5)
    assert first["trials"][1] == {
        "config": {"BLOCK": 32, "warps": 4},
        "status": "ok",
        "time_us": 25,
        "samples_us": [25, 24, 26],
        "compile_s": 0,
        "detail": "",
    }
    assert first["timeline"][2] == {
        "doing": "trial",
        "place": "GPU-0",
        "worker": "device-1",
        "began": START + 2,
        "ended": START + 3,
        "subject": "BLOCK 256",
        "failure": "crashed",
    }
    assert (second["label"], second["gain"], second["trials"][3]["status"]) == ([32, "causal"], None, "too_large")
    assert (third["label"], third["best"], third["error"]) == ("größer", None, "the arguments did not fit\nsecond line")


def test_json_is_written_byte_for_byte_as_format_1_was_released(tmp_path):
    assert export.to_json(small_sweep(), tmp_path / "sweep.json").read_bytes() == FORMAT_1.read_bytes()


@pytest.mark.parametrize(
    ("config", "written"),
    [
        ({"a": math.nan, "b": [-math.inf], "c": 2**70}, {"a": "nan", "b": ["-inf"], "c": 2**70}),
        ({"a\udc80": "b\ud800"}, {"a\\udc80": "b\\ud800"}),
        ({"a": np.int64(3), "b": np.float32(0.5), "c": torch.float16}, {"a": 3, "b": 0.5, "c": "torch.float16"}),
        ({"a": {1: 2}, "b": {"c": (1, None)}, "d": b"x"}, {"a": "{1: 2}", "b": {"c": [1, None]}, "d": "b'x'"}),
        ({"a": enum.IntEnum("Layout", "ROWS").ROWS, "b": sorted}, {"a": "Layout.ROWS", "b": "sorted"}),
        ({"a": np.arange(2)}, {"a": "[0 1]"}),
        ({"a": str.upper, "b": "x at 0x1f", "c": 10**400}, {"a": "str.upper", "b": "x at 0x1f", "c": 10**400}),
        (collections.namedtuple("Tile", "m n")(1, 2), {"m": 1, "n": 2}),
        (7, {"config": 7}),
    ],
)
def test_any_config_becomes_strict_json(tmp_path, config, written):
    (case,) = strict_json(export.to_json(result(timed(config, 1)), tmp_path / "one.json"))["cases"]
    assert case["label"] is None
    assert case["trials"][0]["config"] == written


def test_an_infinite_time_and_its_gain_become_null(tmp_path):
    one = result(timed(0, 1), timed(1, math.inf), baseline=1)
    (case,) = strict_json(export.to_json(one, tmp_path / "one.json"))["cases"]
    assert case["gain"] is None
    assert case["trials"][1]["time_us"] is None
    assert case["trials"][1]["samples_us"] == []


def test_a_lone_surrogate_in_a_message_is_escaped(tmp_path):
    one = result(timed(0, 1), failed(1, "\udcff"))
    (case,) = strict_json(export.to_json(one, tmp_path / "one.json"))["cases"]
    assert case["trials"][1]["detail"] == "\\udcff"


def test_numpy_times_are_written_as_numbers(tmp_path):
    trial = replace(timed(0, 1), time_us=np.float64(1.5), samples=(np.float32(1.5),))
    (case,) = strict_json(export.to_json(result(trial), tmp_path / "one.json"))["cases"]
    assert (case["trials"][0]["time_us"], case["trials"][0]["samples_us"]) == (1.5, [1.5])


def test_csv_has_a_row_for_each_trial_and_failed_case(tmp_path):
    path = export.to_csv(small_sweep(), tmp_path / "sweep.csv")
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    table = [[row[name] for name in ("case", "status", "time_us", "best", "baseline", "BLOCK")] for row in rows(path)]
    assert len(table) == 9
    assert table[:2] == [["16", "ok", "10.0", "True", "False", "64"], ["16", "ok", "25.0", "False", "True", "32"]]
    assert table[6] == ['[32, "causal"]', "crashed", "", "False", "False", "256"]
    assert table[8] == ["größer", "case_failed", "", "False", "False", ""]
    assert rows(path)[8]["detail"] == "the arguments did not fit\nsecond line"


def test_json_and_csv_have_the_resources_that_are_known(tmp_path):
    names = ["registers", "spills", "shared_memory", "occupancy"]
    (case,) = strict_json(export.to_json(triton_result(), tmp_path / "one.json"))["cases"]
    assert [case["trials"][2][name] for name in names] == [255, 100, 131072, 0.0625]
    assert case["trials"][0]["spills"] == 0
    assert case["trials"][3].keys() & names == {"shared_memory"}
    table = rows(export.to_csv(triton_result(), tmp_path / "one.csv"))
    assert list(table[0])[-4:] == names
    assert [[row[name] for name in names] for row in table[2:]] == [
        ["255", "100", "131072", "0.0625"],
        ["", "", "262144", ""],
    ]


def test_a_parameter_named_occupancy_keeps_its_column_beside_the_resources(tmp_path):
    trial = timed({"occupancy": 2}, 1)
    assert rows(export.to_csv(result(trial), tmp_path / "one.csv"))[0]["occupancy"] == "2"
    (row,) = rows(export.to_csv(result(needing(trial, 32, 0, 0, 0.5)), tmp_path / "one.csv"))
    assert (row["occupancy"], row["trial.occupancy"]) == ("2", "0.5")


def test_parameters_do_not_take_the_place_of_fixed_columns(tmp_path):
    one = result(timed({"status": "a", "config.status": "b", "best": "c"}, 1), timed({"other": "d"}, 2))
    first, second = rows(export.to_csv(one, tmp_path / "one.csv"))
    headings = "status", "config.config.status", "config.status", "best", "config.best", "other"
    assert [first[heading] for heading in headings] == ["ok", "a", "b", "True", "c", ""]
    assert second["other"] == "d"


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\tx", "\rx", " =A1", "\uff1dA1", "'x", "007", "1e5", "3/4", "TRUE"]
)
def test_text_stays_text_in_a_spreadsheet(tmp_path, text):
    (row,) = rows(export.to_csv({text: failed_case(text)}, tmp_path / "case.csv"))
    assert row["case"] == row["detail"] == f"'{text}"
    (row,) = rows(export.to_csv(result(timed({text: text}, 1), name=text), tmp_path / "config.csv"))
    assert row[f"'{text}"] == row["name"] == f"'{text}"


def test_numbers_and_harmless_text_are_left_alone(tmp_path):
    one = result(timed({"a": -3, "b": np.float64(-0.5), "c": "128x64", "d": 'x,"y"', "e": "\0\x1b"}, 1))
    assert ',-3,-0.5,"128x64","x,""y""","\\x00\\x1b",' in export.to_csv(one, tmp_path / "one.csv").read_text("utf-8")


@pytest.mark.parametrize("write", WRITERS)
def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch, write):
    def fsync_on_a_full_disk(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "out").write_text("old")
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fsync_on_a_full_disk)
    with pytest.raises(OSError, match=r"cannot write .*out: No space"):
        write(small_sweep(), tmp_path / "out")
    assert contents(tmp_path) == before


def test_a_link_and_the_mode_of_its_file_survive(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    assert export.to_json(small_sweep(), tmp_path / "link").is_symlink()
    assert strict_json(tmp_path / "real")["format"] == 1
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("results", "name", "message"),
    [
        ({}, "out", "no results"),
        ([result(timed(1, 1))], "out", "dict of them by label, not list"),
        ({3: None}, "out", "case 3 holds NoneType"),
        (replace(result(timed(1, 1)), trials=[]), "out", "not among its result's trials"),
        ({3: result(timed(1, -1))}, "out", r"case 3 cannot be exported: .*trials\[0\].time_us"),
        (small_sweep(), "", "is a folder"),
        (small_sweep(), "file/out", "file is no folder"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(tmp_path, write, results, name, message):
    (tmp_path / "file").touch()
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        write(results, tmp_path / name)
    assert os.listdir(tmp_path) == ["file"]


def test_vllm_gets_each_winner_by_batch_size(tmp_path, caplog):
    wide = triton.Config({name: np.int64(32) for name in list(MOE)[:4]}, num_warps=8, num_stages=2)
    results = {np.int64(128): result(timed(wide, 1), timed(MOE, 2)), 16: result(timed(MOE, 1))}
    assert list(strict_json(export.to_vllm(results, tmp_path / "new", experts=8, size=64)).items()) == [
        ("triton_version", triton.__version__.partition("+")[0]),
        ("16", MOE),
        ("128", dict.fromkeys(MOE, 32) | {"num_warps": 8, "num_stages": 2}),
    ]
    assert not caplog.records


def test_parameters_that_vllm_does_not_take_are_left_out_with_a_warning(tmp_path, caplog):
    results = {1: result(timed(MOE | {"SPLIT_K": 1, "UNROLL": 2}, 1))}
    assert strict_json(export.to_vllm(results, tmp_path, experts=8, size=64))["1"] == MOE | {"SPLIT_K": 1}
    assert "leaves out ['UNROLL']" in caplog.text


@pytest.mark.parametrize(
    ("gpu", "options", "ending"),
    [
        ("NVIDIA H100 80GB HBM3", {}, "NVIDIA_H100_80GB_HBM3.json"),
        ("NVIDIA H200 NVL", {"dtype": "fp8_w8a8"}, "NVIDIA_H200,dtype=fp8_w8a8.json"),
        ("NVIDIA GH200 480GB", {"block_shape": (128, 64)}, "NVIDIA_GH200_480GB,block_shape=[128,64].json"),
        ("../A100  PCIe/x", {}, ".._A100_PCIe_x.json"),
    ],
)
def test_the_file_has_the_name_that_vllm_looks_for(tmp_path, gpu, options, ending):
    path = export.to_vllm({1: result(timed(MOE, 1), gpu=gpu)}, tmp_path, experts=8, size=14336, **options)
    assert list(tmp_path.iterdir()) == [path] == [tmp_path / f"E=8,N=14336,device_name={ending}"]


GOOD = result(timed(MOE, 1))


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        (GOOD, {}, "pass {batch_size: result}"),
        ({1: GOOD, 2: failed_case("no memory")}, {}, r"sizes \[2\] have no winner.*no memory"),
        *(({label: GOOD}, {}, "batch size, must be an integer") for label in ("16", (1, 2), 0, True, 1.5)),
        ({1: result(timed({"num_warps": 4}, 1))}, {}, "batch size 1 lacks BLOCK_SIZE_M, .*num_stages"),
        ({1: result(timed(MOE | {"num_warps": "4"}, 1))}, {}, "num_warps of batch size 1 must be an integer"),
        ({1: GOOD, 2: replace(GOOD, gpu="NVIDIA L4")}, {}, "one model of GPU.*L4"),
        ({1: replace(GOOD, gpu="")}, {}, "do not name their GPU"),
        ({1: GOOD}, {"dtype": "int4_w4a16"}, "lacks SPLIT_K"),
        ({1: GOOD}, {"dtype": "../x"}, "must be a word"),
        ({1: GOOD}, {"dtype": torch.bfloat16}, "have dtype=None"),
        ({1: GOOD}, {"experts": "8/"}, "experts must be an integer"),
        ({1: GOOD}, {"block_shape": 128}, "two numbers"),
        ({1: GOOD}, {"down": True}, "only for dtype='fp8_w8a8' and block_shape"),
        ({1: GOOD}, {"down": True, "dtype": "fp8_w8a8", "block_shape": (128, 128)}, "lacks USE_TMA"),
    ],
)
def test_results_and_options_that_vllm_could_not_use_are_refused(tmp_path, results, options, message):
    with pytest.raises(ValueError, match=message):
        export.to_vllm(results, tmp_path, **{"experts": 8, "size": 64} | options)
    assert not os.listdir(tmp_path)


# The names and contents below are those that the loaders of vLLM 0.36.0 and SGLang 1.0.1 have read.
LAYER = {"experts": 8, "size": 512}
WEIGHT = {"n": 1536, "k": 7168}
BLOCK_FP8 = {"dtype": "fp8_w8a8", "block_shape": (128, 128)}
TRITON_FOLDER = "configs/triton_" + triton.__version__.partition("+")[0].replace(".", "_")


def sweep_of(gpu="NVIDIA H200 NVL", **parameters):
    return {16: result(timed(MOE | parameters, 1), gpu=gpu)}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "E=8,N=512,device_name=NVIDIA_H200_NVL.json"),
        ({"down": True}, "E=8,N=512,device_name=NVIDIA_H200_NVL_down.json"),
        ({"dtype": "int4_w4a16"}, "E=8,N=256,device_name=NVIDIA_H200_NVL,dtype=int4_w4a16.json"),
        (BLOCK_FP8, "E=8,N=512,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128, 128].json"),
        (
            {"dtype": "int8_w8a8", "per_channel_quant": True, "down": True},
            "E=8,N=512,device_name=NVIDIA_H200_NVL,dtype=int8_w8a8,per_channel_quant=True_down.json",
        ),
    ],
)
def test_sglang_gets_only_the_winners_under_the_name_that_it_looks_for(tmp_path, caplog, options, name):
    path = export.to_sglang(sweep_of(USE_TMA=np.True_, SPLIT_K=1), tmp_path, **LAYER, **options)
    assert list(tmp_path.rglob("*.json")) == [path] == [tmp_path / TRITON_FOLDER / name]
    assert strict_json(path) == {"16": MOE | {"USE_TMA": True}}
    assert not caplog.records


def test_sglangs_folder_has_only_the_numbers_of_tritons_version(tmp_path, monkeypatch):
    monkeypatch.setattr(env, "triton_source", lambda: "__version__ = '3.7.0rc1+git5a'")
    monkeypatch.setattr(sglang, "own_versions", inspect.unwrap(env.own_versions))
    assert export.to_sglang(sweep_of(), tmp_path, **LAYER).parent == tmp_path / "configs" / "triton_3_7_0"
    monkeypatch.setattr(env, "triton_source", lambda: "")
    with pytest.raises(ValueError, match="Triton is not installed"):
        export.to_sglang(sweep_of(), tmp_path, **LAYER)


@pytest.mark.parametrize(("down", "ending"), [(False, "].json"), (True, "]_down.json")])
def test_vllm_gets_use_tma_for_block_fp8_even_if_it_is_false(tmp_path, down, ending):
    path = export.to_vllm(sweep_of(USE_TMA=0), tmp_path, **LAYER, **BLOCK_FP8, down=down)
    assert path.name == f"E=8,N=512,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128{ending}"
    assert strict_json(path)["16"]["USE_TMA"] is False


def test_vllm_gets_no_use_tma_for_other_schemes(tmp_path, caplog):
    path = export.to_vllm(sweep_of(USE_TMA=True, SPLIT_K=1), tmp_path, **LAYER, dtype="int4_w4a16")
    assert strict_json(path)["16"] == MOE | {"SPLIT_K": 1}
    assert "leaves out ['USE_TMA']" in caplog.text


@pytest.mark.parametrize(("write", "dtype"), [(export.to_vllm, "int8_w8a8"), (export.to_sglang, "fp8_w8a16")])
def test_a_dtype_that_the_engine_does_not_know_is_written_with_a_warning(tmp_path, caplog, write, dtype):
    assert write(sweep_of(), tmp_path, **LAYER, dtype=dtype).name.endswith(f",dtype={dtype}.json")
    assert f"may never look for dtype='{dtype}'" in caplog.text


@pytest.mark.parametrize(
    ("write", "block"), [(export.to_vllm_block_fp8, "[128,128]"), (export.to_sglang_block_fp8, "[128, 128]")]
)
def test_a_dense_file_has_the_gpus_full_name_and_only_what_the_kernel_takes(tmp_path, caplog, write, block):
    path = write(sweep_of(SPLIT_K=1, SWAP_AB=False, USE_TMA=True), tmp_path, **WEIGHT)
    assert path == tmp_path / f"N=1536,K=7168,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape={block}.json"
    assert strict_json(path) == {"16": MOE}
    assert "leaves out ['USE_TMA']" in caplog.text


def test_sglangs_dense_file_has_the_parameters_of_its_hopper_kernel(tmp_path):
    path = export.to_sglang_block_fp8(sweep_of(SPLIT_K=4, SWAP_AB=True), tmp_path, **WEIGHT)
    assert strict_json(path) == {"16": MOE | {"SPLIT_K": 4, "SWAP_AB": True}}


@pytest.mark.parametrize(
    ("write", "results", "options", "message"),
    [
        (export.to_sglang, GOOD, LAYER, "SGLang needs the batch size"),
        (export.to_sglang, sweep_of("../A100"), LAYER, "take the slash for a folder"),
        (export.to_sglang, sweep_of(USE_TMA="no"), LAYER, "USE_TMA of batch size 16 must be True or False"),
        (export.to_sglang, sweep_of(), LAYER | {"down": sweep_of()}, "down must be True or False"),
        (export.to_sglang, sweep_of(), LAYER | {"size": 7, "dtype": "int4_w4a16"}, "size must be even"),
        (export.to_sglang, sweep_of(BLOCK_SIZE_K=256), LAYER | BLOCK_FP8, "is 256.*only if it divides 128"),
        (export.to_vllm_block_fp8, sweep_of(BLOCK_SIZE_K=256), WEIGHT, "is 256.*only if it divides 128"),
        (export.to_vllm_block_fp8, sweep_of(), WEIGHT | {"k": 0}, "k must be an integer"),
        (export.to_sglang_block_fp8, sweep_of(), WEIGHT | {"block_shape": (128, 64)}, "only if it divides 64"),
        (export.to_sglang_block_fp8, sweep_of(SPLIT_K=3), WEIGHT, "power of two, not 3"),
        (export.to_sglang_block_fp8, sweep_of("NVIDIA B200", SWAP_AB=True), WEIGHT, "only on Hopper, not NVIDIA B200"),
    ],
)
def test_a_file_that_the_engine_could_not_find_or_launch_is_refused(tmp_path, write, results, options, message):
    with pytest.raises(ValueError, match=message):
        write(results, tmp_path, **options)
    assert not os.listdir(tmp_path)

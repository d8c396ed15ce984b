"""These functions write a `Result`, or a sweep's `{label: Result}`, to a file."""

from tunepool.reports.json_file import to_json
from tunepool.reports.page import to_html
from tunepool.reports.sglang import to_sglang, to_sglang_block_fp8
from tunepool.reports.spreadsheet import to_csv
from tunepool.reports.vllm import to_vllm, to_vllm_block_fp8

__all__ = ["to_csv", "to_html", "to_json", "to_sglang", "to_sglang_block_fp8", "to_vllm", "to_vllm_block_fp8"]

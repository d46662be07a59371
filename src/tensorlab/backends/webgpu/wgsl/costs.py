"""Bounds how long a kernel runs, in turns of its loops.

That keeps a submission short of a display's watchdog, and a thread short of the point at which
Mesa's software driver silently leaves every loop.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorlab.backends.gpu.plans import THREADS, ceil_div

_TREE = 9  # turns of one reduction over a team
_FIXED = {"elementwise": 16, "elementwise_each": 128, "sort_merge": 128, "optimizer_step": 128}
_ROWS = ("softmax", "softmax_backward", "cross_entropy", "cross_entropy_backward")
_TILED = ("attention", "attention_queries", "attention_keys")


def turns(kernel: str, size: Mapping[str, int]) -> int:
    """The turns of one thread, over all its loops. A turn is about 16 multiply-adds or a load."""
    if kernel == "gemm":
        return ceil_div(size["k"], 16) * 19 + 32
    if kernel == "gemv":
        return ceil_div(size["k"], 4 * size["team"]) * (2 + min(size["m"], 4)) + 2 * _TREE
    if kernel in ("reduce", "arg_reduce", "scan", "sort_runs", "norm_parameters"):
        extent = min(size["chunk"], size.get("extent") or size["rows"])
        return extent if kernel == "sort_runs" else 2 * ceil_div(extent, size["team"]) + 2 * _TREE
    if kernel in (*_ROWS, "norm", "norm_backward"):
        return 4 * ceil_div(size["width"], size["team"]) + 6 * _TREE
    if kernel in _TILED:
        streamed = size["queries"] if kernel == "attention_keys" else size["keys"]
        tiles = ceil_div(streamed, 16) * (size["sharing"] if kernel == "attention_keys" else 1)
        products = ceil_div(size["width"], 64) * 19 + (25 if size["width"] <= 64 else 50)
        tile = (1 if kernel == "attention" else 2) * products + 32
        return tiles * tile + size["width"] + 200
    if kernel == "attention_decode":
        tile = size["width"] // 4 + THREADS // size["team"] + 2 * _TREE
        return ceil_div(size["keys"], size["parts"] * THREADS) * tile + 3 * _TREE
    if kernel == "scatter_add":  # if all indices are equal
        picks, block = size["picks"], size["block"]
        walked = picks // block + 2 * block if size["has_block_sums"] else picks
        return min(size["width"], size["inner"]) * (walked + 1) + 32
    if kernel == "select_runs":  # if every element is a candidate
        return 17 * size["team"] + 48
    if kernel == "select_merge":
        return 16 * (size["old_keep"].bit_length() + 1)
    if kernel == "scatter_blocks":
        return 4 * size["block"]
    if kernel == "attention_combine":
        return 2 * size["parts"]
    return _FIXED.get(kernel, 32)

"""Decoding and prefill of a real model, beside llama.cpp at the nearest precision."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensorlab as tl
from tensorlab.benchmark import peers
from tensorlab.benchmark.llama_cpp import LlamaCpp, mixed_file
from tensorlab.benchmark.workload import Contender, Settings, Trial, Work, Workload
from tensorlab.models.loading.pretrained import from_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_IMPORTS = ("huggingface_hub", "tokenizers")
_LLAMA_CPP = ("llama_cpp", "gguf")
_COMPARED = 8  # tokens
_STORY = "The ferry left the harbour before dawn, and nobody on board knew where it was going. "


class _Precision(NamedTuple):
    dtype: str
    quantize: str | None
    ggml: str
    same_file: bool = False  # we read llama.cpp's file too


_PRECISIONS = {
    "float32": _Precision("float32", None, "F32"),
    "bfloat16": _Precision("bfloat16", None, "BF16"),
    "int8": _Precision("bfloat16", "int8", "Q8_0"),
    "nf4": _Precision("bfloat16", "nf4", "Q4_0"),
    "int4": _Precision("bfloat16", "int4", "Q4_K_M"),
    "gguf": _Precision("float32", None, "Q4_K_M", same_file=True),
}


def _trial(
    settings: Settings, stream: Callable[[list[int], int], Iterator[int]], nbytes: int
) -> Trial:
    """Times the prompt and its first token if no more are wanted, and else only those after it."""
    length, count = settings.sizes["prompt"], settings.sizes.get("tokens", 0)
    # Text whose continuation is so plain that every precision must agree on it.
    text = "1 2 3 4 5 6 7 8 9 " * length
    prompt = tl.models.Tokenizer(MODEL).encode(text)[:length]

    def run() -> tuple[list[int], float]:
        start = time.perf_counter()
        tokens = stream(prompt, count + 1)
        first = next(tokens)
        start = time.perf_counter() if count else start
        return [first, *tokens], time.perf_counter() - start

    return Trial(
        run,
        read=lambda result: np.array(result[0][:_COMPARED], np.float64),
        seconds=lambda result: result[1],
        work=Work(tokens=count, bytes_read=count * nbytes) if count else Work(tokens=length),
    )


def _loaded(precision: _Precision) -> Any:
    source = mixed_file(MODEL, precision.ggml) if precision.same_file else MODEL
    return from_pretrained(source, dtype=precision.dtype, quantize=precision.quantize)


def _tensorlab(settings: Settings, precision: _Precision) -> Trial:
    model = _loaded(precision)
    weights = {x._buffer: x.nbytes for x in model.state_dict().values()}  # a tied one counts once

    def stream(prompt: list[int], count: int) -> Iterator[int]:
        yield from model.stream(prompt, max_new_tokens=count, stop_at_eos=False)

    return _trial(settings, stream, sum(weights.values()))


def _llama_cpp(settings: Settings, precision: _Precision) -> Trial:
    peers.require_cpu(settings)
    tokens = sum(settings.sizes.values()) + 1
    model = LlamaCpp(MODEL, precision.ggml, tokens=tokens, threads=settings.threads)
    return _trial(settings, model.stream, model.nbytes)


def _workload(job: str, summary: str, sizes: dict[str, int], name: str) -> Workload:
    precision = _PRECISIONS[name]
    ours, theirs = (partial(setup, precision=precision) for setup in (_tensorlab, _llama_cpp))
    needs = (*_IMPORTS, *peers.TENSORLAB_COMPILED)
    halves = partial(_tensorlab, precision=precision._replace(dtype="bfloat16"))
    return Workload(
        name=f"{job}-{name}",
        summary=f"SmolLM2-135M, {summary}",
        contenders=(
            Contender("tensorlab", ours, needs),
            *[Contender("tensorlab bfloat16", halves, needs)] * precision.same_file,
            Contender(f"llama.cpp {precision.ggml}", theirs, (*_IMPORTS, *_LLAMA_CPP)),
        ),
        sizes=sizes,
        precision=precision.ggml if precision.same_file else name,
        tolerance=0,
    )


def _batch_trial(settings: Settings, precision: _Precision, together: bool) -> Trial:
    """Whole calls of `generate`, prompts included. Both ways must give all the same tokens."""
    model, sizes = _loaded(precision), settings.sizes
    ids = tl.models.Tokenizer(MODEL).encode(_STORY * (sizes["prompts"] + sizes["prompt"]))
    prompts = [ids[3 * n :][: sizes["prompt"] + n % 3] for n in range(sizes["prompts"])]
    generate = partial(model.generate, max_new_tokens=sizes["tokens"], stop_at_eos=False)
    return Trial(
        partial(generate, prompts) if together else lambda: list(map(generate, prompts)),
        read=lambda replies: np.array(replies, np.float64),
        work=Work(tokens=sizes["prompts"] * sizes["tokens"]),
    )


def _batch_workload(name: str) -> Workload:
    precision = _PRECISIONS[name]
    needs = (*_IMPORTS, *peers.TENSORLAB_COMPILED)
    return Workload(
        name=f"batch-{name}",
        summary="SmolLM2-135M, greedy replies to several prompts: at once, and one after another",
        contenders=tuple(
            Contender(label, partial(_batch_trial, precision=precision, together=together), needs)
            for label, together in (("tensorlab", True), ("tensorlab one by one", False))
        ),
        sizes={"prompts": 8, "prompt": 6, "tokens": 64},
        precision=precision.ggml if precision.same_file else name,
        tolerance=0,
    )


_SAMPLERS: dict[str, dict[str, float]] = {
    "greedy": {},
    "temperature": {"temperature": 1.0},
    "top_k 40": {"temperature": 1.0, "top_k": 40},
    "top_p 0.9": {"temperature": 1.0, "top_p": 0.9},
}


def _sampling_trial(settings: Settings, options: dict[str, float]) -> Trial:
    """Times the tokens after the first. A story leaves many tokens likely, as a list would not."""
    model, count = _loaded(_PRECISIONS["int4"]), settings.sizes["tokens"]
    prompt = tl.models.Tokenizer(MODEL).encode(_STORY)

    def run() -> float:
        tl.manual_seed(0)
        tokens = model.stream(prompt, max_new_tokens=count + 1, stop_at_eos=False, **options)
        next(tokens)
        start = time.perf_counter()
        list(tokens)
        return time.perf_counter() - start

    return Trial(run, seconds=float, work=Work(tokens=count))


_SAMPLING = Workload(
    name="sampling",
    summary="SmolLM2-135M in int4, sampled tokens beside greedy ones",
    contenders=tuple(
        Contender(
            f"tensorlab {name}",
            partial(_sampling_trial, options=options),
            (*_IMPORTS, *peers.TENSORLAB_COMPILED),
        )
        for name, options in _SAMPLERS.items()
    ),
    sizes={"tokens": 64},
    precision="int4",
)
_JOBS = (
    ("decode", "greedy tokens after a short prompt", {"prompt": 8, "tokens": 64}),
    ("prefill", "a long prompt and its first token", {"prompt": 512}),
)
WORKLOADS = [
    *(_workload(*job, name) for job in _JOBS for name in _PRECISIONS),
    *map(_batch_workload, _PRECISIONS),
    _SAMPLING,
]

"""Runs a Llama checkpoint in llama.cpp, through the C interface of llama-cpp-python."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tensorlab.backends.gpu.cache import cache_folder
from tensorlab.benchmark.workload import UnavailableError
from tensorlab.io.safetensors import Reader
from tensorlab.models.families import family_of
from tensorlab.models.families.llama import LlamaConfig
from tensorlab.models.loading.hub_config import Settings
from tensorlab.models.loading.source import Source, read_json

MIXES = ("Q4_K_M",)  # kinds for which llama.cpp's quantizer chooses each matrix's type


def write_gguf(model: str, kind: str, path: str) -> None:
    """Convert a checkpoint, with every matrix as the GGML type `kind`, and with no tokenizer."""
    import gguf

    source = Source(model)
    settings = Settings(model, read_json(source.path("config.json")))
    config = family_of(settings).config(settings)
    assert isinstance(config, LlamaConfig)
    width = config.dim // config.heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.mlp_dim)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads or config.heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    with Reader(source.path("model.safetensors")) as file:
        for key in file.entries:
            x = file.read(key).astype(np.float32)
            if key.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs are adjacent
                x = x.reshape(-1, 2, width // 2, config.dim).swapaxes(1, 2).reshape(x.shape)
            stored = gguf.GGMLQuantizationType[kind if x.ndim == 2 else "F32"]
            name = names.get_name(key, try_suffixes=(".weight",))
            writer.add_tensor(name, gguf.quants.quantize(x, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_mix(model: str, kind: str, path: str) -> None:
    import llama_cpp as api

    write_gguf(model, "F16", f"{path}.f16")
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(f"{path}.f16".encode(), path.encode(), options):
        raise RuntimeError(f"llama.cpp did not quantize {model}")


def _convert(model: str, kind: str, folder: str) -> Path:
    """In another process, so that the conversion's memory is not counted as a contender's."""
    path = Path(folder) / "model.gguf"
    command = [sys.executable, "-m", __name__, model, kind, str(path)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"converting {model} to {kind} failed: {result.stderr[-500:]}")
    return path


def mixed_file(model: str, kind: str) -> Path:
    """The file that llama.cpp's quantizer makes. It is kept, so that all contenders read it."""
    path = cache_folder() / f"{model.replace('/', '--')}-{kind}.gguf"
    if not path.is_file():
        for name in ("llama_cpp", "gguf"):
            if importlib.util.find_spec(name) is None:
                raise UnavailableError(f"making the {kind} file needs {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _convert(model, kind, folder).replace(path)
    return path


class LlamaCpp:
    """A model with llama.cpp's own defaults, which samples greedily."""

    def __init__(self, model: str, kind: str, *, tokens: int, threads: int) -> None:
        import llama_cpp as api
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        api.llama_backend_init()
        options = api.llama_model_default_params()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = mixed_file(model, kind) if kind in MIXES else _convert(model, kind, folder)
            self._model = api.llama_model_load_from_file(bytes(path), options)
        if not self._model:
            raise RuntimeError(f"llama.cpp did not load {model}")
        setup = api.llama_context_default_params()
        setup.n_ctx = setup.n_batch = tokens
        setup.n_threads = setup.n_threads_batch = threads
        self._api, self._context = api, api.llama_init_from_model(self._model, setup)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self.nbytes: int = api.llama_model_size(self._model)

    def stream(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        api, fed = self._api, list(prompt)
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        for _ in range(count):
            ids = (api.llama_token * len(fed))(*fed)
            if api.llama_decode(self._context, api.llama_batch_get_one(ids, len(fed))):
                raise RuntimeError("llama_decode failed")
            logits = api.llama_get_logits_ith(self._context, -1)
            fed = [int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())]
            yield fed[0]


if __name__ == "__main__":
    (_write_mix if sys.argv[2] in MIXES else write_gguf)(*sys.argv[1:])

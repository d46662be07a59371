"""LoRA adapters as PEFT keeps them: a folder with a config and a file of weights."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tensorlab.core.errors import FormatError, UnsupportedError
from tensorlab.io.safetensors import Reader, check_data, save_folder, writer
from tensorlab.models.families import family_for
from tensorlab.models.loading.hub_config import Settings
from tensorlab.models.loading.source import Origin, json_bytes, read_json
from tensorlab.nn.lora import Adapted, linear_layers, weight_shape
from tensorlab.nn.module import Module
from tensorlab.nn.quantized import QuantizedLayer

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Settings that we apply, that the tensors show, or that matter only for training. Any other that
# is switched on is a variant of LoRA with other results.
_KNOWN = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "modules_to_save",
    "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "runtime_config", "target_modules", "task_type", "use_rslora",
}  # fmt: skip


class Factors(NamedTuple):
    a: Any  # [rank, in]
    b: Any  # [out, rank]
    alpha: float


class Adapter(NamedTuple):
    """Tensors or arrays, under the model's own names."""

    factors: dict[str, Factors]  # of each layer
    whole: dict[str, Any]  # parameters that take the place of the model's
    frozen: tuple[str, ...] = ()  # those of them that are not trained
    dropout: float = 0.0
    task_type: str | None = None  # PEFT's, which chooses its class for the model
    labels: tuple[str, ...] = ()  # their names, if the model had any


def labels_metadata(adapter: Adapter) -> dict[str, str]:
    """Both layouts keep the labels in the file of weights, where PEFT ignores them."""
    return {"labels": json.dumps(adapter.labels)} if adapter.labels else {}


def read_labels(file: Reader) -> tuple[str, ...]:
    with suppress(ValueError, RecursionError):
        names = json.loads(file.metadata.get("labels", "[]"))
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return tuple(names)
    raise FormatError(f"{file.path}: the labels in the metadata are no list of names")


class _Names:
    """Translates between the names of a model's tensors and those in transformers' module."""

    def __init__(self, model: Module) -> None:
        self._family, self._config = family_for(model), getattr(model, "config", None)

    def theirs(self, name: str) -> str:
        family = self._family
        return name if family is None else family.module_path(family.key(self._config, name))

    def layer(self, name: str) -> str:
        return self.theirs(f"{name}.weight").removesuffix(".weight")

    def ours(self, key: str) -> str:
        return (self._family and self._family.weight_name(key)) or key

    def is_transposed(self, name: str) -> bool:
        return self._family is not None and self._family.transposed(name)

    def auto_mapping(self) -> dict[str, str] | None:
        """The class by which every `AutoPeftModel` loads the base model."""
        if self._family is None:
            return None
        (name,) = self._family.describe(self._config)["architectures"]
        return {"base_model_class": name, "parent_library": "transformers"}

    def check_untied(self, where: str, name: str) -> None:
        """PEFT trains a copy of a whole layer, which would part a tied weight from its twin."""
        tied = self._family.tied(self._config) if self._family else {}
        if name in (*tied, *tied.values()):
            raise UnsupportedError(f"{where}: {name} is tied, but PEFT would train a copy of it")


def _task_heads(model: Module) -> list[str]:
    """The head of a text model, which PEFT's class for its task needs even if it is frozen."""
    is_text = family_for(model) is not None and hasattr(vars(model)["config"], "vocab_size")
    return [
        name
        for name, head in model.named_children()
        if is_text
        and name in ("pre_classifier", "classifier", "score", "qa_outputs")
        and not any(isinstance(x, (Adapted, QuantizedLayer)) for x in head.modules())
    ]


def write(model: Module, adapter: Adapter, folder: Path) -> None:
    op, names, layers = "save_adapter", _Names(model), linear_layers("save_adapter", model)
    tensors, ranks, alphas = {}, {}, {}
    for name, (a, b, alpha) in adapter.factors.items():
        path, (_, *inputs) = names.layer(name), weight_shape(layers[name])
        tensors[f"{path}.lora_A.weight"] = a.reshape(len(a), *inputs)
        tensors[f"{path}.lora_B.weight"] = b.reshape(*b.shape, *[1] * (len(inputs) - 1))
        ranks[path], alphas[path] = len(a), alpha
    owners, copied = set(), []
    for name, x in adapter.whole.items():
        owner, _, key = name.rpartition(".")
        if owner in adapter.factors:  # PEFT's layer has the original inside it
            path = f"{names.layer(owner)}.base_layer.{key}"
            tensors[path] = x.T if names.is_transposed(name) else x
        elif name in adapter.frozen:
            tensors[names.theirs(name)] = x.T if names.is_transposed(name) else x
        else:
            owners.add(owner)
    for head in _task_heads(model):
        owners = {x for x in owners if not x.startswith(f"{head}.")} | {head}
    for owner, module in model.named_modules():
        if owner in owners:
            state = {f"{owner}.{key}": x for key, x in module.state_dict().items()}
            if not owner or any(x.endswith((".lora_a", ".weight_codes")) for x in state):
                raise UnsupportedError(
                    f"{op}: {owner or 'the model'} has parameters that are not frozen, and PEFT "
                    "keeps those only for an adapted layer, or a whole module of plain layers"
                )
            copied.append(names.layer(owner))
            for name, x in state.items():
                names.check_untied(op, name)
                tensors[names.theirs(name)] = x.T if names.is_transposed(name) else x
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    # PEFT matches the ends of names, which in a plain model may be those of further layers.
    paths = [names.layer(name) for name, _ in model.named_modules() if name]
    is_clear = not any(x not in ranks and x.endswith(f".{y}") for x in paths for y in ranks)
    origin = getattr(model, "_origin", Origin())
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": origin.name,
        "revision": origin.commit or origin.revision,  # a branch may move on to other weights
        "task_type": adapter.task_type,
        "auto_mapping": names.auto_mapping(),
        "lora_dropout": adapter.dropout,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(ranks) if is_clear else "|".join(map(re.escape, ranks)),
        "rank_pattern": {f"^{path}": n for path, n in ranks.items() if n != rank},
        "alpha_pattern": {f"^{path}": n for path, n in alphas.items() if n != alpha},
        "modules_to_save": copied or None,
        "fan_in_fan_out": any(names.is_transposed(f"{name}.weight") for name in adapter.factors),
        "inference_mode": True,
    }
    if not check_data(op, tensors):
        return
    metadata = {"format": "pt"} | labels_metadata(adapter)
    stored = writer({_PREFIX + key: x for key, x in tensors.items()}, metadata)
    save_folder(folder, {WEIGHTS: stored, CONFIG: json_bytes(config)}, tensors.values(), [CONFIG])


def _settings(folder: Path) -> Settings:
    settings = Settings(str(folder / CONFIG), read_json(folder / CONFIG))
    settings.one_of("peft_type", "LORA")
    # The other ways to start change the model's own weights.
    settings.one_of("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for key, value in settings.values.items():
        if value and key not in _KNOWN:
            settings.one_of(key, None)
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise UnsupportedError(
            f"{folder} has its weights only as a pickle, which could run any code and is never "
            "loaded; convert it to safetensors"
        )
    return settings


def _alpha(settings: Settings, path: str, rank: int) -> float:
    """The alpha of a layer, whose update is scaled by alpha / rank."""
    patterns, alpha = settings.section("alpha_pattern"), settings.number("lora_alpha", 8)
    for pattern in patterns:
        # Names, and few repeats of any character: a free regular expression could run for ever.
        if not re.fullmatch(r"\^?(\w|\\?\.|(?<!\\)\.\*)+", pattern) or pattern.count("*") > 2:
            raise UnsupportedError(f"{settings.where}: alpha_pattern takes names, not {pattern!r}")
        if re.fullmatch(rf"(.*\.)?({pattern})", path):
            alpha = Settings(settings.where, patterns).number(pattern)
            break
    return alpha * math.sqrt(rank) if settings.flag("use_rslora", False) else alpha


def _matrix(x: Any) -> Any:
    return x.reshape(len(x), math.prod(x.shape[1:])) if x.ndim == 4 else x


def read(model: Module, folder: Path) -> Adapter:
    settings, names, adapter = _settings(folder), _Names(model), Adapter({}, {})
    listed, frozen = settings.get("modules_to_save"), []
    copied = [f"{x}." for x in listed] if isinstance(listed, list) else []
    with Reader(folder / WEIGHTS) as file:
        for key in file.entries:
            path = key.removeprefix(_PREFIX)
            if found := re.fullmatch(r"(.*)\.lora_([AB])\.weight", path):
                pair = [f"{key.rpartition('.lora_')[0]}.lora_{side}.weight" for side in "AB"]
                if not set(pair) <= file.entries.keys():
                    raise FormatError(f"{file.path}: {key!r} lacks its other factor")
                if found[2] == "A":
                    a, b = (_matrix(file.read(x)) for x in pair)
                    name = names.ours(f"{found[1]}.weight").removesuffix(".weight")
                    alpha = _alpha(settings, found[1], len(a) if a.ndim else 0)
                    adapter.factors[name] = Factors(a, b, alpha)
            elif ".lora_" in path:
                raise UnsupportedError(
                    f"{file.path}: {key!r} is not supported; tensorlab adapts linear layers and "
                    "convolutions"
                )
            else:
                name, values = names.ours(path.replace(".base_layer.", ".")), file.read(key)
                if any(x in path for x in copied):
                    names.check_untied(file.path, name)
                elif not name.endswith("bias"):  # such as the weight under a LoRA on lm_head
                    frozen.append(name)
                adapter.whole[name] = values.T if names.is_transposed(name) else values
    if not adapter.factors:
        raise FormatError(f"{file.path}: this is not an adapter, with lora_A and lora_B pairs")
    task = settings.get("task_type")
    return adapter._replace(
        frozen=tuple(frozen),
        dropout=settings.rate("lora_dropout", 0),
        task_type=task if isinstance(task, str) else None,
        labels=read_labels(file),
    )

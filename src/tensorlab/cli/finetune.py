"""`tensorlab finetune`: train a LoRA adapter on a text or on chats."""

from __future__ import annotations

import json
import time
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import tensorlab as tl
from tensorlab.cli.forecast import forecasting
from tensorlab.cli.generate import show
from tensorlab.cli.progress import counter_table, showing
from tensorlab.cli.scripts import Gpus
from tensorlab.core import checks
from tensorlab.core.errors import InvalidValueError


@forecasting
def command(
    model: Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")],
    data: Annotated[Path, Option(help="Text, or chats as JSON lines. Its end is held out.")],
    out: Annotated[Path, Option(help="A folder for the adapter, checkpoint and metrics.")],
    gguf_file: Annotated[str | None, Option(help="One of the model's GGUF files.")] = None,
    backend: Annotated[str | None, Option(help="The device.")] = None,
    quantize: Annotated[str | None, Option(help="int4, nf4 or int8, for frozen weights.")] = None,
    dtype: Annotated[str | None, Option(help="By default, the checkpoint's.")] = None,
    encoding: Annotated[str | None, Option(help="Of the text; else its BOM, or UTF-8.")] = None,
    format: Annotated[str | None, Option(help="text or chat. By default, as it looks.")] = None,
    rank: Annotated[int, Option(min=1, help="Of each adapter.")] = 8,
    alpha: Annotated[float | None, Option(help="Scales the adapters by alpha / rank.")] = None,
    targets: Annotated[str | None, Option(help="As in q_proj,v_proj. By default, all.")] = None,
    gradient_checkpointing: Annotated[
        bool, Option("--gradient-checkpointing", help="Save memory: backward recomputes blocks.")
    ] = False,
    shard: Annotated[bool, Option("--shard", help="Divide the model among ranks.")] = False,
    gpus: Gpus = None,
    steps: Annotated[int, Option(min=1, help="The step to stop at.")] = 100,
    batch: Annotated[int, Option(min=1, help="Sequences a step, on all ranks.")] = 2,
    context: Annotated[
        int | None, Option(min=1, help="Tokens in a sequence; else 128 of a text, or a whole chat.")
    ] = None,
    lr: Annotated[float, Option(help="The peak learning rate.")] = 2e-3,
    seed: Annotated[int, Option(help="Of the adapters and the batches.")] = 0,
    eval_every: Annotated[int, Option(min=0, help="Steps between held-out losses.")] = 100,
    save_every: Annotated[int, Option(min=0, help="Steps between checkpoints.")] = 100,
    resume: Annotated[bool, Option("--resume", help="Go on with --out's run.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train a LoRA adapter, which `tensorlab generate --adapter` uses."""
    arguments = dict(locals())
    from tensorlab import distributed
    from tensorlab.models import adapters
    from tensorlab.models.loading.gguf_file import located
    from tensorlab.models.loading.pretrained import load_decoder
    from tensorlab.training import finetuning
    from tensorlab.training import loop as training
    from tensorlab.training.chat_data import holds_chats
    from tensorlab.training.folder import CHECKPOINT, read_run
    from tensorlab.training.text_data import Text

    started, group = time.perf_counter(), distributed.init()
    if format is not None:
        checks.choice("finetune", "--format", format, finetuning.FORMATS)
    if batch % group.size:
        raise InvalidValueError(
            f"--batch {batch} is for all {group.size} ranks together, so it must be a "
            f"multiple of {group.size}"
        )
    checkpoint = read_run(out) if resume else None
    if not resume and any((out / name).exists() for name in (adapters.FILE_NAME, CHECKPOINT)):
        raise InvalidValueError(f"{out} holds a run already; add --resume, or use another --out")
    with Text(data, context=1, encoding=encoding) as text:
        if format is None and checkpoint is not None:
            arguments["format"] = finetuning.saved_settings(checkpoint)["format"]
        elif format is None:
            arguments["format"] = "chat" if holds_chats(text) else "text"
        if context is None and checkpoint is not None:
            arguments["context"] = finetuning.saved_settings(checkpoint)["context"]
        fields = finetuning.Tuning.__dataclass_fields__
        tuning = finetuning.Tuning(**{name: arguments[name] for name in fields})
        device, where = group.device(backend), located(model, gguf_file, None)
        network = load_decoder(
            where, device=device, dtype=dtype, quantize=quantize, gguf_file=gguf_file, shard=shard
        )
        if gradient_checkpointing:
            network.gradient_checkpointing_enable()
        tokenizer = tl.models.Tokenizer(where, gguf_file=gguf_file)
        job = finetuning.lora_job(network, tokenizer, text, tuning, steps, lr, resumes=resume)
    if checkpoint is not None:
        finetuning.check_resumable(checkpoint, job.settings)
    job.finish = lambda: adapters.save_adapter(network, out)
    quiet = as_json or group.rank > 0
    trained = sum(p.size for p in network.parameters() if p.requires_grad)
    before = None if job.evaluate is None else job.evaluate()  # the adapters have no effect yet
    if before is None and group.rank == 0:
        warnings.warn(
            f"{data} is too short or only repeats itself: nothing is held out", stacklevel=1
        )
    if not quiet:
        show(f"backend {device.name}: {device.device_name}\n{trained:,} parameters to train\n")
    options = training.RunOptions(
        steps=steps, out=out, save_every=save_every, eval_every=eval_every
    )
    with showing(steps, start=checkpoint.extra["step"] if checkpoint else 0, quiet=quiet) as report:
        progress = training.train(job, options, resume=checkpoint, group=group, report=report)
    if group.rank > 0:
        return

    if as_json:
        summary = {
            "backend": device.name,
            "parameters": trained,
            "steps": progress.step,
            "stopped_by": progress.stopped_by,
            "first_loss": progress.first_loss,
            "final_loss": progress.loss,
            "base_held_out_loss": before,
            "held_out_loss": progress.held_out_loss,
            "tokens_per_second": progress.tokens_per_second,
            "seconds": time.perf_counter() - started,
            "stats": device.stats().as_dict(),
        }
        print(json.dumps(summary))
        return
    show(f"\n{counter_table(device.stats(), progress.stats_per_step)}\n\n")
    if progress.stopped_by:
        show(f"stopped by {progress.stopped_by} at step {progress.step}; go on with --resume\n")
    if before is not None and progress.held_out_loss is not None:
        show(f"held-out loss {before:.3f} before, {progress.held_out_loss:.3f} after\n")
    show(f"saved {out / adapters.FILE_NAME}\n")

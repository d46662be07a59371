"""`tensorlab generate`: stream a model's text or hold a conversation, then say how fast it was."""

from __future__ import annotations

import codecs
import io
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import tensorlab as tl
from tensorlab.cli.forecast import forecasting
from tensorlab.core.errors import InvalidValueError, ShapeError, TensorlabError
from tensorlab.core.labels import Role, profiled_as
from tensorlab.core.text import printable
from tensorlab.models.adapters import FILE_NAME
from tensorlab.models.decoding.sampling import Sampler


def show(text: str) -> None:
    """Write a model's or a user's text, with escapes for what would steer the terminal."""
    print(printable(text, keep="\n\t\u00a0\u200c\u200d\u3000"), end="", flush=True)


def _note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


class _Speed:
    """The tokens and the seconds of all prompts, and of what followed the first token of each."""

    def __init__(self) -> None:
        self.prompted = self.made = self.replies = 0
        self.seconds = [0.0, 0.0]
        self.is_full = False

    @profiled_as(
        Role.USER
    )  # so that a forecast finds `stream` below it, and takes a token as a step
    def timed(self, prompt: int, tokens: Iterator[int], room: int | None = None) -> Iterator[int]:
        start, self.is_full = time.perf_counter(), False
        self.prompted += prompt
        for number, token in enumerate(tokens, 1):
            now = time.perf_counter()
            self.seconds[number > 1] += now - start
            start, self.is_full = now, number == room
            self.made += 1
            self.replies += number == 1
            yield token

    def lines(self) -> list[str]:
        first, rest = (
            f", {count / seconds:.1f} tokens/s" if seconds else ""
            for count, seconds in zip(
                (self.prompted, self.made - self.replies), self.seconds, strict=True
            )
        )
        full = "; the context is full" * self.is_full
        return [
            f"prompt: {self.prompted} tokens{first}",
            f"generated: {self.made} tokens{rest}{full}",
        ]


class _Speaker:
    """A model with its tokenizer, and the options of `stream`."""

    def __init__(self, network: Any, tokenizer: Any, most: int, options: dict[str, Any]) -> None:
        self.network, self.tokenizer, self.most, self.options = network, tokenizer, most, options
        self.speed = _Speed()

    def pieces(self, ids: list[int], cache: Any = None) -> Iterator[str]:
        context = self.network.config.context
        room = context - len(ids)
        if room < 1:
            raise ShapeError(
                f"a prompt of {len(ids)} tokens leaves no room in the model's context of "
                f"{context}; shorten it"
            )
        count = min(self.most, room)
        tokens = self.network.stream(ids, max_new_tokens=count, cache=cache, **self.options)
        pieces: Iterator[str] = self.tokenizer.stream(
            self.speed.timed(len(ids), tokens, room), after=ids
        )
        return pieces

    def converse(self, opening: list[dict[str, str]]) -> None:
        """Answer each line of standard input. Ctrl-C cuts a reply short, or ends the wait."""
        context, cache = self.network.config.context, self.network.new_cache()
        longest, turns = context - min(self.most, context // 2), list[dict[str, str]]()
        self.tokenizer.encode_chat([*opening, {"role": "user", "content": "."}])  # fails early
        for line in _typed_lines():
            kept = [*turns, {"role": "user", "content": line}]
            try:
                self.tokenizer.encode(line)  # so that an error's position is one in the line
                while len(ids := self.tokenizer.encode_chat(opening + kept)) > longest and kept[2:]:
                    kept = kept[2:]
                pieces, reply = self.pieces(ids, cache), ""
            except TensorlabError as error:  # the conversation so far is not lost
                _note(printable(f"error: {error}"))
                continue
            if dropped := (len(turns) + 1 - len(kept)) // 2:
                _note(f"(the context is full; oldest turns dropped: {dropped})")
            try:
                for piece in pieces:
                    reply += piece
                    show(piece)
            except KeyboardInterrupt:
                pass
            show("\n")
            turns = [*kept, {"role": "assistant", "content": reply}]


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # a stray byte must spoil only its own line
        sys.stdin.reconfigure(errors="surrogateescape")
    try:
        while True:
            _note("> " * sys.stdin.isatty(), end="")
            if line := input().removeprefix("\ufeff").strip():
                yield line
    except (EOFError, KeyboardInterrupt):
        return


@forecasting
def command(
    model: Annotated[str, typer.Argument(help="A folder, a GGUF file, a Hub name or a run.")],
    prompt: Annotated[str | None, typer.Option(help="The text to continue, or to answer.")] = None,
    backend: Annotated[str | None, typer.Option(help="The device.")] = None,
    quantize: Annotated[str | None, typer.Option(help="int4, nf4 or int8.")] = None,
    dtype: Annotated[str | None, typer.Option(help="By default, the checkpoint's.")] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of the Hub.")
    ] = None,
    gguf_file: Annotated[str | None, typer.Option(help="One of the model's GGUF files.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Use the chat template; without --prompt, converse.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="The system message of a chat.")] = None,
    adapter: Annotated[Path | None, typer.Option(help="The --out folder of finetune.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Fewer if the context is full.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Draw from this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw from this much probability.")] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Draw from tokens with this share of the top probability.")
    ] = None,
    repetition_penalty: Annotated[float, typer.Option(help="Above 1, repeat less.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Continue a prompt, or with --chat alone converse; speed and counters go to standard error."""
    from tensorlab.models.loading.gguf_file import located
    from tensorlab.models.loading.pretrained import load_decoder
    from tensorlab.training.folder import CHECKPOINT

    if prompt is None and not chat:
        raise InvalidValueError("give a --prompt to continue, or --chat for a conversation")
    if system is not None and not chat:
        raise InvalidValueError("--system needs --chat")
    sampler = Sampler.checked("generate", temperature, top_k, top_p, min_p, repetition_penalty)
    device, sampling, speaker = tl.get_backend(backend), sampler._asdict(), None
    opening = [] if system is None else [{"role": "system", "content": system}]
    pieces: Iterator[str] = iter(())
    if os.path.isfile(Path(model, CHECKPOINT)) and not os.path.isfile(Path(model, "config.json")):
        from tensorlab.training.byte_model import load_run, sliding_stream

        if os.path.isfile(Path(model, FILE_NAME)):
            raise InvalidValueError(f"{model} holds an adapter; name its model, and add --adapter")
        if quantize or dtype or chat or adapter or revision or gguf_file:
            raise InvalidValueError(
                "a run of `tensorlab train` takes no --quantize, --dtype, --chat, --adapter, "
                "--gguf-file or --revision"
            )
        run, ids, speed = (
            load_run(model, device=device),
            list(os.fsencode(prompt or "\n")),
            _Speed(),
        )
        tokens = speed.timed(len(ids), sliding_stream(run, ids, max_new_tokens, **sampling))
        pieces = codecs.iterdecode((bytes([n]) for n in tokens), "utf-8", "replace")
    else:
        where = located(model, gguf_file, revision)
        network = load_decoder(
            where, device=device, dtype=dtype, quantize=quantize, gguf_file=gguf_file
        )
        if adapter is not None:
            tl.models.load_adapter(network, adapter)
        tokenizer = tl.models.Tokenizer(where, gguf_file=gguf_file)
        speaker = _Speaker(network, tokenizer, max_new_tokens, sampling)
        speed = speaker.speed
        if prompt is not None:
            messages = [*opening, {"role": "user", "content": prompt}]
            ids = tokenizer.encode_chat(messages) if chat else tokenizer.encode(prompt)
            pieces = speaker.pieces(ids)
    if seed is not None:
        tl.manual_seed(seed)
    device.reset_stats()
    if prompt is not None:
        show("" if chat else prompt)
        for piece in pieces:
            show(piece)
        show("\n")
    elif speaker is not None:
        speaker.converse(opening)
    name = f"device: {device.name}, {printable(device.device_name)}"
    _note("\n".join(["", *speed.lines(), name, str(device.stats())]))

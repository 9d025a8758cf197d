"""Any program that prints its figures: one run of it is one repeat."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.base.units import SECOND
from benchlock.engines import process
from benchlock.engines.adapter import (
    Adapter,
    Generator,
    Lengths,
    Pace,
    Prompt,
    Reply,
    Task,
    length_of,
)
from benchlock.engines.client.transcript import Chunk, Transcript
from benchlock.engines.command import figures
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.records.reasons import CodedError
from benchlock.records.samples import Measurement


def takes_prompt(engine: Engine) -> bool:
    return bool(engine.placeholders & {"prompt", "prompt_file"})


def refusal(params: Params, engine: Engine, _source: ModelSource) -> str | None:
    """Refuse a cell with a parameter that the command would never receive."""
    if params.chat:
        return "a command has no chat; give it the program's own flag in args"
    if (params.prompt or params.shared_prefix_tokens) and not takes_prompt(engine):
        return "the command takes no {prompt} or {prompt_file}"
    if "port" in engine.placeholders:
        return '{port} is for a server, whose kind is "openai"'
    for key in ("depth", "batch_size"):
        if getattr(params, key) and key not in engine.placeholders:
            return f"the command takes no {{{key}}}"
    return None


class Command(Generator):
    """The user's program, which is run once for each prompt."""

    chats = caches = False

    def __init__(self, task: Task) -> None:
        self._task = task
        self.takes_prompts = takes_prompt(task.engine)
        task.note(command=[*(task.engine.command or ()), *task.params.args], load_clock="engine")

    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        return [self._run(str(text), length_of(tokens, n)) for n, text in enumerate(prompts)]

    def after(self, prompt: str) -> None:
        """Run the command for one token, which shows what else is in its decode time."""
        params = self._task.params
        if "output_tokens" in self._task.engine.placeholders and params.output_tokens:
            one = self._run(prompt, 1).measured
            rate = (one.rates or {}).get("decode_tok_s")
            claimed = round((params.batch_size or 1) * SECOND / rate) if rate else None
            if one.output_tokens in (None, params.batch_size or 1):
                decode_ns = claimed if one.decode_ns is None else one.decode_ns
                self._task.note(one_token_decode_ns=decode_ns)

    def _run(self, prompt: str, tokens: int) -> Reply:
        task = self._task
        file = task.scratch / "prompt.txt"
        file.write_text(prompt, encoding="utf-8")
        values = {"prompt": prompt, "prompt_file": str(file), "output_tokens": str(tokens)}
        words = [*task.filled(task.engine.command or (), **values), *task.params.args]
        fields: dict[str, Any] = {"start_ns": task.clock()}
        try:
            output = process.run(task, words)
            fields["end_ns"] = task.clock()
            printed = figures.read(task.engine, output)
        except LaunchError as error:
            fields |= {"end_ns": task.clock(), **CodedError.of(error).fields}
            return Reply(Measurement(**fields), fatal=tokens > 1)
        text = printed.pop("text", "")
        if task.engine.streams:
            transcript = Transcript()
            for at_ns, written in output.writes:
                transcript.add(Chunk(at_ns, written if written.strip("\n") else ""))
            transcript.reconcile()
            fields |= transcript.timing()
            text = text or output.stdout
        return Reply(Measurement(**fields | figures.as_fields(printed)), text)


ADAPTER = Adapter(refusal, lambda task: nullcontext(Command(task)))

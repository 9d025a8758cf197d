"""The adapter for any program that prints its own figures. One run of it is one repeat."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.base.files import replace_lone_surrogates, without_escapes
from benchlock.base.units import MILLISECOND, SECOND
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
from benchlock.engines.process import Output
from benchlock.manifest.engine import FIGURES, Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.records.reasons import CodedError
from benchlock.records.samples import Measurement

_PROMPT = {"prompt", "prompt_file"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def read(engine: Engine, output: Output) -> dict[str, Any]:
    """Return the last value of each figure. A figure that is missing is an error, and never 0."""
    printed_text = without_escapes("\n".join(line.text for line in output.lines))
    values: dict[str, Any] = {}
    for pattern in engine.patterns:
        matches = list(re.finditer(pattern, printed_text, re.MULTILINE))
        if not matches:
            raise LaunchError(f"nothing that the command printed matches {pattern}")
        values |= {name: text for name, text in matches[-1].groupdict().items() if text is not None}
    documents = list(_json_values(replace_lone_surrogates(output.stdout)))
    for name, path in engine.json_.items():
        candidates = (_value_at(document, path) for document in reversed(documents))
        if (value := next((value for value in candidates if value is not None), None)) is None:
            raise LaunchError(f'no JSON that the command printed has "{path}"')
        values[name] = value
    if not (engine.patterns or engine.json_ or engine.streams):
        for document in documents:
            values |= {
                key: document[key] for key in FIGURES if _value_at(document, key) is not None
            }
        if not values.keys() - {"text"}:
            raise LaunchError('the command printed no figure; name them in "patterns" or "json"')
    return {name: _parse_figure(name, value) for name, value in values.items()}


def _json_values(text: str) -> Iterator[Any]:
    """Yield the JSON values that begin a line, among whatever else is printed."""
    decoder = json.JSONDecoder()
    end = 0
    for start in re.finditer(r"^[ \t]*(?=[{\[])", text, re.MULTILINE):
        if start.end() >= end:
            try:
                value, end = decoder.raw_decode(text, start.end())
            except (ValueError, RecursionError):
                continue
            yield value


def _value_at(value: Any, path: str) -> Any:
    for part in path.split("."):
        try:
            value = value[int(part) if isinstance(value, list) else part]
        except (LookupError, TypeError, ValueError):
            return None
    return value


def _parse_figure(name: str, value: object) -> float | str:
    if name == "text":
        return str(value)
    text = str(value).strip()
    try:
        number = float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e12 or (name.endswith("_tokens") and number % 1):
        raise LaunchError(f'the command gave "{text[:40]}" for {name}, which is not a valid value')
    return number


def as_fields(values: dict[str, float]) -> dict[str, Any]:
    """Convert a command's figures to the fields of a sample."""
    fields: dict[str, Any] = {}
    for name, number in values.items():
        phase, _, unit = name.partition("_")
        if unit == "tokens":
            fields[name] = int(number)
        elif unit == "tok_s":
            fields["rates"] = fields.get("rates", {}) | {name: number}
        else:
            fields[f"{phase}_ns"] = round(number * (SECOND if unit == "s" else MILLISECOND))
    return fields | {"decode_tokens": fields.get("output_tokens")}


def refusal(params: Params, engine: Engine, _source: ModelSource) -> str | None:
    """Return why a cell cannot run, if it has a parameter that the command would never receive."""
    if params.chat:
        return "a command has no chat; give it the program's own flag in args"
    if (params.prompt or params.shared_prefix_tokens) and not engine.placeholders & _PROMPT:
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
        self.takes_prompts = bool(task.engine.placeholders & _PROMPT)
        task.note(command=[*(task.engine.command or ()), *task.params.args], load_clock="engine")

    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        return [self._run(str(text), length_of(tokens, n)) for n, text in enumerate(prompts)]

    def after(self, prompt: str) -> None:
        """Run the command for one token, to reveal any fixed cost in its decode time."""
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
            printed = read(task.engine, output)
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
        return Reply(Measurement(**fields | as_fields(printed)), text)


ADAPTER = Adapter(refusal, lambda task: nullcontext(Command(task)))

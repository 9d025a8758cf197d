"""The requests of a launch that are not measured: they fit its prompts and probe its engine."""

from dataclasses import dataclass

from benchlock.analysis.checks.coherence import COUNTING, PROBE_TOKENS, counts_on
from benchlock.base.errors import LaunchError
from benchlock.engines.adapter import Generator, Pace, Prompt, Reply, Task
from benchlock.measure.prompts import Ruler
from benchlock.records.samples import Probe

PROBES = {False: COUNTING, True: f"Go on with this list of numbers: {COUNTING}"}
KEPT_CHARACTERS = 1000


def _written(reply: Reply) -> str:
    """Without the prompt, which some engines repeat and which would pass for counting."""
    return reply.text.rpartition(COUNTING)[2][:KEPT_CHARACTERS]


@dataclass(frozen=True)
class Setup:
    task: Task
    generator: Generator

    def ask(self, prompt: Prompt, tokens: int, chat: bool) -> Reply:
        [reply] = self.generator.send([prompt], tokens, chat, Pace())
        if reply.fatal:
            raise LaunchError(reply.error)
        if reply.error:
            self.generator.raise_if_died([reply.error])
            self.task.note(setup_errors=[*self.task.evidence.setup_errors, reply.error])
        return reply

    def prompt_tokens(self, prompt: str, chat: bool) -> int | None:
        """As the engine counts them, with BOS and the template."""
        counted = self.ask(prompt, 1, chat).measured.prompt_tokens
        return counted or self.generator.count(prompt)

    def ruler(self, chat: bool) -> Ruler:
        tokens = self.task.params.prompt_tokens or 1
        return Ruler.of(lambda text: self.prompt_tokens(text, chat), tokens, chat)

    def fixed_tokens(self, chat: bool) -> int:
        """What stands before every prompt's own prefix."""
        if not chat:
            shape = self.task.weights and self.task.weights.shape
            return int(shape.adds_bos) if shape else 1
        if head := self.generator.template_head():
            return self.prompt_tokens(head, chat=False) or 0
        # Where the template is not to be seen, all of it stands for its start.
        return (self.prompt_tokens("a", chat=True) or 1) - 1

    def probe(self, chat: bool) -> None:
        """A model may follow only one of completion and chat, so the other is tried too."""
        short = self.ask(PROBES[chat], 1, chat)
        reply = self.ask(PROBES[chat], PROBE_TOKENS, chat)
        texts, start_ns = [_written(reply)], reply.measured.start_ns
        if self.generator.chats and not reply.error and not counts_on(texts[0]):
            [other] = self.generator.send([PROBES[not chat]], PROBE_TOKENS, not chat, Pace())
            texts += [] if other.error else [_written(other)]
        times = {}
        if reply.chunk_times and not short.error:
            times = {
                "one_token_ns": short.measured.end_ns - short.measured.start_ns,
                "first_token_ns": reply.chunk_times[0] - start_ns,
                "last_token_ns": reply.chunk_times[-1] - start_ns,
            }
        self.task.note(probe=Probe(texts=[] if reply.error else texts, error=reply.error, **times))

"""The requests of a launch that are not measured: they fit its prompts and probe its engine."""

from dataclasses import dataclass

from benchlock.analysis.checks.coherence import COUNTING, PROBE_TOKENS, counts_on
from benchlock.engines.adapter import Generator, Pace, Prompt, Reply, Task
from benchlock.measure.prompts import Ruler
from benchlock.records.samples import Probe

PROBES = {False: COUNTING, True: f"Go on with this list of numbers: {COUNTING}"}
KEPT_CHARACTERS = 1000


def _written(reply: Reply) -> str:
    """Return the answer without the prompt, which some engines repeat and which counts too."""
    return reply.text.rpartition(COUNTING)[2][:KEPT_CHARACTERS]


@dataclass(frozen=True)
class Setup:
    """The sender of a launch's unmeasured requests."""

    task: Task
    generator: Generator

    def ask(self, prompt: Prompt, tokens: int, chat: bool) -> Reply:
        """Send one request. An error is shown and recorded, and a lasting one fails the launch."""
        [reply] = self.generator.send([prompt], tokens, chat, Pace())
        if reply.fatal:
            raise reply.failure()
        if reply.error:
            self.task.warn(reply.error)
            self.generator.raise_if_died([reply])
            self.task.note(setup_errors=[*self.task.evidence.setup_errors, reply.error])
        return reply

    def prompt_tokens(self, prompt: Prompt, chat: bool) -> int | None:
        """Return the prompt's tokens as the engine counts them, with BOS and the template."""
        counted = self.ask(prompt, 1, chat).measured.prompt_tokens
        return counted or (self.generator.count(prompt) if isinstance(prompt, str) else None)

    def ruler(self, chat: bool) -> Ruler:
        tokens = self.task.params.prompt_tokens or 1
        return Ruler.of(lambda text: self.prompt_tokens(text, chat), tokens, chat)

    def fixed_tokens(self, chat: bool) -> int:
        """Return the number of tokens, such as BOS, that come before every prompt's own prefix."""
        if not chat:
            shape = self.task.weights and self.task.weights.shape
            return int(shape.adds_bos) if shape else 1
        if head := self.generator.template_head():
            return self.prompt_tokens(head, chat=False) or 0
        # If the start of the template cannot be seen, the whole template is counted.
        return (self.prompt_tokens("a", chat=True) or 1) - 1

    def probe(self, chat: bool) -> None:
        """Ask the model to count on, and try the other of completion and chat if it does not."""
        short = self.ask(PROBES[chat], 1, chat)
        reply = self.ask(PROBES[chat], PROBE_TOKENS, chat)
        texts = [_written(reply)]
        start_ns = reply.measured.start_ns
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

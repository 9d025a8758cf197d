"""A server of known timing that speaks as OpenAI and as Ollama, and goes wrong on request.

    inference.py PORT [SECONDS_TO_LOAD]

The model's name says how it behaves, as in `cut` or `chunks=8-1,tokenizer`; see `Answer`.
$STANDIN_AS is put before every name. A word is a token.
The file $STANDIN_FUSE counts down with each answer of over 25 tokens; it dies in the last one.
GET /log gives the requests since it was last asked, and their true times.
"""

import asyncio
import functools
import heapq
import itertools
import json
import os
import random
import re
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import uvloop

WORDS = "and the old road went on to a town by the sea where it was quiet at night".split()
TEMPLATE_HEAD, TEMPLATE_TAIL = ["<s>", "system", "be", "kind", "<user>"], ["<assistant>"]
TIMING = {"first": 20, "step": 2}
ALWAYS = os.environ.get("STANDIN_AS", "")
SHA256 = "ab" * 32
log, seen, asked, loaded = [], defaultdict(set), Counter(), {"someone-elses:latest": 1.0}
slots_free_at = {}


@functools.cache
def long_text():
    """Python's language reference, with its prose, code and punctuation, cut as by a tokenizer."""
    from pydoc_data.topics import topics

    return re.findall(r" ?\w{1,8}| ?[^\w\s]{1,2}|\s+", "\n".join(topics.values()))


class Answer:
    """One request's events, each with the milliseconds after which it is due."""

    refused = False

    def __init__(self, route, body):
        self.name = body["model"].removesuffix(":latest")
        self.how = dict(part.partition("=")[::2] for part in f"{ALWAYS},{self.name}".split(","))
        self.ollama, self.chat = route.startswith("/api"), "chat" in route
        contents = [m["content"] for m in body["messages"]] if self.chat else [body["prompt"]]
        text = " ".join(each if isinstance(each, str) else each[0]["text"] for each in contents)
        self.prompt = [*TEMPLATE_HEAD, *text.split(), *TEMPLATE_TAIL] if self.chat else text.split()
        self.prompt = self.prompt[: int(self.how.get("keeps", len(self.prompt)))]
        limits = body.get("options", body)
        names = ("num_predict", "max_tokens", "max_completion_tokens")
        known = (name for name in names if name != self.how.get("ignores"))
        self.wanted = next(filter(None, map(limits.get, known)), 64)
        self.is_probe = text.endswith("24,")
        words = itertools.cycle(WORDS)
        if self.is_probe and "deaf" not in self.how:
            words = (f"{number}," for number in itertools.count(25))
        if "garbage" in self.how:
            words = itertools.repeat("GGG")
        count = min(self.wanted, int(self.how.get("stops", self.wanted)))
        if "eos" in self.how and not body.get("ignore_eos"):
            count = min(count, int(self.how["eos"]))
        self.tokens = [f" {word}" for word in itertools.islice(words, count)]
        self.identity = {"id": "x"}
        if count > 30 and "varied" in self.how:
            draw = random.Random(asked[self.name])
            start = draw.randrange(len(long_text()) - count)
            self.tokens[1:] = long_text()[start : start + count - 1]
            self.identity = {"id": f"chatcmpl-{draw.getrandbits(128):032x}"}
            self.identity |= {"created": int(time.time()), "system_fingerprint": "b9222-standin"}
        if count > 30 and "textless" in self.how:
            start, end = map(int, self.how["textless"].split("-"))
            self.tokens[start:end] = [""] * (end - start)
        if count > 30 and "loops" in self.how:
            self.tokens = [" la"] * count
        self.first_ms, self.step_ms = (float(self.how.get(k, v)) for k, v in TIMING.items())
        self.cached = self._remember() if "cache" in self.how else 0
        asked[self.name] += 1
        if "hits" in self.how:
            self.cached = len(self.prompt) - 1
        if "slow_start" in self.how and asked[self.name] <= 2:
            self.first_ms *= 40
        if "per_token" in self.how:
            self.first_ms += float(self.how["per_token"]) * (len(self.prompt) - self.cached)
        elif self.cached > len(self.prompt) / 2:
            self.first_ms = self.step_ms
        self.first_ms += self._queued_ms(int(self.how["slots"])) if "slots" in self.how else 0

    def _queued_ms(self, slots):
        """First come, first served. Its times are worked out, so a busy machine changes none."""
        now, free_at = time.monotonic(), slots_free_at.setdefault(self.name, [0] * slots)
        start = max(now, free_at[0])
        self.refused = start > now and "no_queue" in self.how
        if not self.refused:
            takes_ms = self.first_ms + self.step_ms * (len(self.tokens) - 1)
            heapq.heapreplace(free_at, start + takes_ms / 1000)
        return 1000 * (start - now)

    def _remember(self):
        """Count the cached start of the prompt, and cache the prompt with its answer."""
        words = [*self.prompt[:-1], *(token.strip() for token in self.tokens)]
        _, *starts = itertools.accumulate(words, lambda *both: hash(both), initial=0)
        known = sum(start in seen[self.name] for start in starts[: len(self.prompt) - 1])
        seen[self.name].update(starts)
        return known

    def chunks(self):
        """The last size of `chunks=` repeats. A chunk is due when its last token is made."""
        sizes = [int(size) for size in self.how.get("chunks", "1").split("-")]
        made = int(self.how.get("hides", 0)) if len(self.tokens) > 30 else 0
        for size in itertools.chain(sizes, itertools.repeat(sizes[-1])):
            if not (tokens := self.tokens[made : made + size]):
                return
            made += len(tokens)
            due = self.first_ms + self.step_ms * (made - 1)
            if "replays" in self.how:
                due = self.first_ms + self.step_ms * len(self.tokens) + made * 0.3
            if "pauses" in self.how and made > 25:
                due += 2200
            yield due, "".join(tokens), made

    def events(self):
        """Each is its time, its content, and the tokens that have been sent with it."""
        # As llama-swap's loading state: reasoning that no count includes.
        for line in range(int(self.how.get("proxy_lines", 0))):
            yield (
                line,
                self._choice(
                    {"reasoning_content": "loading\n", "content": "" if self.chat else "."}
                ),
                0,
            )
        if self.chat and not self.ollama:
            yield 0, self._choice({"role": "assistant", "content": ""}), 0
        due, rendered = self.first_ms, {}
        for due, text, made in self.chunks():
            # vLLM sends a chunk for a token without text. SGLang's chat route sends none.
            if not text and "unsent" in self.how:
                continue
            if made > 31 and "loops" in self.how:
                return
            if made == 26 and (fuse := os.environ.get("STANDIN_FUSE")):
                Path(fuse).write_text(left := str(int(Path(fuse).read_text()) - 1))
                if left == "0":
                    os._exit(9)
            if made > 25 and self.how.keys() & {"cut", "closes", "hangs", "errs"}:
                if "errs" in self.how:
                    yield due, {"error": self.how["errs"] or {"message": "it broke"}}, 0
                    yield due, "[DONE]", 0
                return
            if text not in rendered or self.how.keys() & {"thinks", "running_usage"}:
                rendered[text] = json.dumps(self._text(text, made))
            yield due, rendered[text], made
        yield from ((due, event, 0) for event in self._ending())

    def _choice(self, said, reason=None, **more):
        choice = {"delta": said} if self.chat else {"text": said.get("content", "")}
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        choices = [{"index": 0, **choice, "finish_reason": reason}]
        model = self.how.get("answers_as", self.name)
        if "alternates" in self.how:
            model += "!" * (asked[self.name] % 2)
        return {**self.identity, "object": kind, "model": model, "choices": choices, **more}

    def _text(self, text, made):
        if self.ollama:
            return {"message": {"content": text}} if self.chat else {"response": text}
        key = self.how["thinks"] if "thinks" in self.how and made < 30 else "content"
        more = {"usage": self._usage(made)} if "running_usage" in self.how else {}
        return self._choice({key: text}, **more)

    def _usage(self, made):
        usage = {"prompt_tokens": len(self.prompt), "completion_tokens": made}
        usage["total_tokens"] = len(self.prompt) + made
        if "tells" in self.how:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached}
        return usage

    def _ending(self):
        made = len(self.tokens)
        reason = "length" if made == self.wanted else "stop"
        decode_ms = self.step_ms * (made - 1) * float(self.how.get("clock", 1))
        prefill_ms = 0.1 if self.cached > len(self.prompt) / 2 else self.first_ms
        if self.ollama:
            last = {"done": True, "done_reason": reason, "eval_count": made}
            last |= {"eval_duration": round(decode_ms * 1e6) or 1000, "load_duration": 5000}
            last["prompt_eval_duration"] = round(prefill_ms * 1e6)
            last |= {} if "uncounted" in self.how else {"prompt_eval_count": len(self.prompt)}
            yield last | ({"prompt_eval_cached_count": self.cached} if "tells" in self.how else {})
            return
        counts = {} if "uncounted" in self.how else {"usage": self._usage(made)}
        if "timings" in self.how:
            timings = {"cache_n": self.cached, "prompt_n": len(self.prompt) - self.cached}
            timings["prompt_n"] += self.cached if "inclusive" in self.how else 0
            timings |= {"prompt_ms": prefill_ms, "predicted_n": made, "predicted_ms": decode_ms}
            counts["timings"] = timings
        yield self._choice({}, reason, **(counts if "usage_beside" in self.how else {}))
        if counts and "usage_beside" not in self.how:
            yield self._choice({}) | {"choices": [], **counts}
        yield "[DONE]"

    def whole(self):
        choice = {"text": "".join(self.tokens), "finish_reason": "length"}
        choice["message"] = {"role": "assistant", "content": choice["text"]}
        return {"choices": [choice], "usage": self._usage(len(self.tokens))}


def control(route, body):
    """The answer of a route that generates nothing."""
    name = str(body.get("model"))
    if route == "/log":
        entries, log[:] = log[:], []
        return entries
    if route == "/tokenize" and "tokenizer" in ALWAYS + name:
        return {"tokens": body["content"].split()}
    if route == "/api/generate" and body.get("keep_alive") == 0:
        log.append({"unloaded": name})
        return {"done": bool(loaded.pop(name, True))}
    resident = [{"name": n, "size": 1000, "size_vram": int(1000 * s)} for n, s in loaded.items()]
    show = {"modelfile": f"FROM /blobs/sha256-{SHA256}\n"}
    if "forwarded" in name:
        show = {"remote_host": "https://example.invalid", "remote_model": "large"}
    return {
        "/health": {},
        # vLLM's entrypoints/serve/instrumentator/basic.py, and SGLang's entrypoints/http_server.py.
        "/version": {"version": "0.36.0"} if "vllm" in ALWAYS else None,
        "/server_info": {"version": "0.5.23", "frontend": "python"} if "sglang" in ALWAYS else None,
        "/book": " ".join(WORDS * 2000) if route == "/book" else None,
        "/v1/models": {"data": []},
        "/api/version": {"version": "0.0.1"},
        "/api/ps": {"models": resident},
        "/api/show": show | {"model_info": {"general.parameter_count": 7_000_000_000}},
    }.get(route)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.data = transport, b""

    def data_received(self, data):
        received, self.data = time.monotonic(), self.data + data
        head, blank, body = self.data.partition(b"\r\n\r\n")
        first, *lines = head.decode().split("\r\n")
        headers = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
        if blank and len(body) >= int(headers.get("content-length", 0)):
            self.data, self.closing = b"", headers.get("connection") == "close"
            # Later, so that requests which came together are all stamped first.
            asyncio.get_running_loop().call_soon(
                self.respond, first.split()[1], body, headers, received
            )

    def send(self, status, content):
        data = json.dumps(content, indent=1).encode()
        head = (
            f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        )
        self.transport.write(f"{head}\r\n\r\n".encode() + data)

    def respond(self, route, body, headers, received):
        body = json.loads(body or "{}")
        if time.monotonic() < ready_at:
            return self.send(503, {"error": "loading"})
        if (key := os.environ.get("STANDIN_KEY")) and headers.get(
            "authorization"
        ) != f"Bearer {key}":
            return self.send(401, {"error": f"{headers.get('authorization')} is not the key"})
        if (not body.get("prompt") and not body.get("messages")) or route == "/tokenize":
            content = control(route, body)
            return self.send(404, {"error": "no"}) if content is None else self.send(200, content)
        answer = Answer(route, body)
        how = answer.how
        if answer.ollama:
            loaded[body["model"]] = float(how.get("offloads", 1))
        if "breaks" in how:
            return self.send(500, {"error": "it broke"}) if asked[answer.name] == 1 else None
        if "strict" in how and "ignore_eos" in body:
            return self.send(400, {"error": {"message": "unknown field ignore_eos"}})
        if set(how.get("refuses", "").split("+")) & {*body, *body.get("stream_options", ())}:
            return self.send(422, {"detail": "the request is not valid"})
        if answer.refused or "too_long" in how or ("busy" in how and asked[answer.name] % 2):
            return self.send(400 if "too_long" in how else 503, {"error": "not this one"})
        if "whole" in how or not body.get("stream"):
            due = (answer.first_ms + answer.step_ms * len(answer.tokens)) / 1000
            return asyncio.get_running_loop().call_later(due, self.send, 200, answer.whole())
        self.framed = not how.keys() & {"unframed", "closes"}
        framing = "Transfer-Encoding: chunked" if self.framed else "Connection: close"
        self.transport.write(
            f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n{framing}\r\n\r\n".encode()
        )
        entry = {"model": answer.name, "received": received, "prompt": " ".join(answer.prompt[:20])}
        if "echo" in how:
            entry |= {"body": body, "headers": headers}
        self.loop = asyncio.get_running_loop()
        if "endless" in how:
            return self.flood(b'data: {"choices": [{"text": " on"}]}\n\n' * 2000)
        return self.stream(answer, answer.events(), entry, None)

    def flood(self, data):
        if not self.transport.is_closing():
            if not self.transport.get_write_buffer_size():
                self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.loop.call_soon(self.flood, data)

    def stream(self, answer, events, entry, waiting):
        for due, event, made in itertools.chain([waiting] if waiting else [], events):
            at = entry["received"] + due / 1000
            if self.transport.is_closing():
                return
            if at > time.monotonic():
                later = (self.stream, answer, events, entry, (due, event, made))
                self.loop.call_later(at - time.monotonic() + 0.0005, *later)
                return
            text = event if isinstance(event, str) else json.dumps(event)
            data = (f"{text}\n" if answer.ollama else f"data: {text}\n\n").encode()
            if made:
                entry |= {"last": time.monotonic(), "tokens": made}
                entry.setdefault("first", entry["last"])
                entry.setdefault("first_tokens", made)
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self.framed else data)
        log.append(entry)
        unfinished = entry.get("tokens", 0) < len(answer.tokens)
        if unfinished and "hangs" in answer.how:
            return
        is_cut = unfinished and "cut" in answer.how
        if self.framed and not is_cut:
            self.transport.write(b"0\r\n\r\n")
        if self.closing or is_cut or not self.framed:
            self.transport.close()


async def serve(port):
    server = await asyncio.get_running_loop().create_server(
        Connection, "127.0.0.1", port, backlog=4096
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    if "varied" in ALWAYS:
        long_text()
    ready_at = time.monotonic() + float([*sys.argv, 0][2])
    uvloop.run(serve(int(sys.argv[1])))

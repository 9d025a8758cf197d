"""An engine with a command line: cli.py STYLE TOKENS PROMPT [FILE_TO_WRITE]

It loads for 0.15 s, whatever is asked, and then makes a token every 5 ms; slower if it streams.
"""

import itertools
import json
import sys
import time
from pathlib import Path

style, tokens, prompt = sys.argv[1], int(sys.argv[2]), sys.argv[3]
for name in sys.argv[4:]:
    Path(name).write_text(f"{prompt}\nat {Path.home()}/secret")
words = [f" {number}," for number in itertools.islice(itertools.count(25), tokens)]
time.sleep(0.15)
if style == "streams":
    time.sleep(0.4)
    for word in words:
        time.sleep(0.04)
        print(word, end="", flush=True)
elif style == "json":
    print("a banner {")
    report = {"text": "".join(words), "usage": [len(prompt.split()), tokens]}
    print(json.dumps(report | {"ms": {"load": 150, "prefill": 8, "decode": 5 * tokens}}, indent=1))
elif style == "lines":
    print("warming up: 1 tokens in 999 ms", file=sys.stderr)
    print(f"\x1b[1m{tokens}\x1b[0m tokens in {5 * tokens} ms", file=sys.stderr)
elif style == "whole-run":
    print(json.dumps({"output_tokens": tokens, "decode_tok_s": tokens / (0.15 + 0.005 * tokens)}))
elif style == "echoes":
    print(json.dumps({"text": prompt + "G" * tokens, "decode_ms": 5 * tokens}))
elif style == "crash":
    sys.exit("error: no such kernel")

"""A command that prints its arguments, variables and prompt in many encodings, and then a speed.

With --fail, it ends with an error that quotes them.
"""

import json
import os
import sys
from urllib.parse import quote

prompt, *arguments = sys.argv[1:]
known = [prompt, *arguments, *(value for name, value in os.environ.items() if name.startswith("V"))]
for text in known:
    print(text, repr(text), ascii(text), json.dumps(text), quote(text), file=sys.stderr)
print("tokens:", *prompt, prompt.encode().hex(), file=sys.stderr)
if "--fail" in arguments:
    sys.exit(f"error: {' '.join(known)}")
print(json.dumps({"decode_tok_s": 100 + len(arguments), "text": prompt}))

"""A command that claims a known speed, so that no test of a verdict rests on a clock.

Its launches are counted in the file $COUNTER. They jitter by 0.3%, each loses $DRIFT of the speed,
and those in $FAIL fail. From the launch $HANG on, it waits while the file $COUNTER.hang exists.
"""

import json
import os
import random
import sys
import time
from pathlib import Path

counter = Path(os.environ["COUNTER"])
with counter.open("a") as file:
    file.write("x")
number = counter.stat().st_size
if str(number) in os.environ.get("FAIL", "").split():
    sys.exit("error: a fault")
while number >= int(os.environ.get("HANG", "0")) and counter.with_suffix(".hang").exists():
    time.sleep(0.05)
jitter = random.Random(number).uniform(-1, 1) * float(os.environ.get("JITTER", "0.003"))
speed = float(os.environ["SPEED"]) * (1 + jitter - number * float(os.environ.get("DRIFT", "0")))
print(json.dumps({"decode_tok_s": speed}))

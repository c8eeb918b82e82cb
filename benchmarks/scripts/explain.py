"""KEYS: the time of explain() with these JSON keywords, once its imports are done."""

import json
import sys
import time

from synergy_cli import explain

keys = json.loads(sys.argv[1])
explain(**keys | {"rows": 0})
start = time.perf_counter()
values = explain(**keys).values
print(json.dumps({"seconds": time.perf_counter() - start}))

"""SPEC: the time of one explanation, once the imports are done and the model is loaded."""

import json
import sys
import time

from synergy_cli import Explainer

explainer = Explainer(spec=sys.argv[1])
start = time.perf_counter()
explainer.explain()
print(json.dumps({"seconds": time.perf_counter() - start}))

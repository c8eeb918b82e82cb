"""Runs the snippets of docs/exporting.md, and prints each library's probabilities of class 1 for ten rows."""

import json
import re
from pathlib import Path

page = Path(__file__).parents[2] / "docs/exporting.md"
namespace = {}
exec("".join(re.findall(r"^```py\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)), namespace)
rows, frame = namespace["X"][15:25], namespace["frame"][15:25]
fitted = {"sklearn": namespace["pipeline"]} | {name: namespace[name] for name in ("xgboost", "lightgbm", "catboost")}
probabilities = {
    name: model.predict_proba(rows if name == "sklearn" else frame)[:, 1].tolist() for name, model in fitted.items()
}
print(json.dumps(probabilities | {"torch": namespace["network"](namespace["torch"].from_numpy(rows))[:, 1].tolist()}))

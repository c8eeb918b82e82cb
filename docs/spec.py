"""Print docs/spec.md from the spec's one definition. `make docs` runs it."""

from pydantic import BaseModel

from synergy_cli.spec.loader import NESTED_KEYS
from synergy_cli.spec.schema import Spec

INTRODUCTION = """\
# The spec

<!-- Made by `make docs` from synergy_cli/spec/schema.py. Edit that file, or docs/spec.py. -->

A spec is a YAML file. Paths in it are relative to it. An unknown or repeated key is refused with its line.

```yaml
model: ../sample_models/quadratic.onnx
inputs: [{x1: 1, x2: 1, x3: 1}]
baseline: zeros
method: shapley-taylor
order: 2
```

Every key is also a flag (`model_output` is `--model-output`) and a keyword of [`explain()`](python.md).
Flags override the spec, and a run needs no spec file. Lists are separated by commas, or the flag is repeated;
a name with a comma goes in double quotes. Nested values are inline YAML, and inline rows are JSON or numbers.

```sh
synergy run configs/quadratic.yaml --method shapley,banzhaf --baseline 0,1,0
synergy run configs/quadratic.yaml --groups '{ends: [x1, x3]}' --inputs '[{"x1": 2, "x2": 0, "x3": 5}]'
synergy schema > synergy.schema.json  # for completion in an editor
```

A spec is only data. No tag is run, and a value keeps the meaning it shows: `no` is text, `1e-3` is a number,
and `10:20` is a range of rows.
"""


def format_table(schema: type[BaseModel]) -> str:
    lines = ["| key | meaning | default |", "|---|---|---|"]
    for name, field in schema.model_fields.items():
        description, _, default = field.description.replace("|", "\\|").replace("*", "\\*").partition(" Default: ")
        if field.is_required():
            default = "required"
        elif not default and field.default not in (None, [], {}):
            values = field.default if isinstance(field.default, list | tuple) else [field.default]
            default = "off" if field.default is False else f"`{', '.join(map(str, values))}`"
        lines.append(f"| `{name}` | {description} | {default.rstrip('.')} |")
    return "\n".join(lines)


print(f"{INTRODUCTION}\n## Keys\n\n{format_table(Spec)}")
for key, nested in NESTED_KEYS.items():
    print(f"\n## Keys under `{key}`\n\n{format_table(nested)}")

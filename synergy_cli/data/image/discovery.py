"""Find the image files that `inputs` or `baseline` names."""

import os
import re
from pathlib import Path

from synergy_cli.core.errors import SynergyError
from synergy_cli.core.files import expand_pattern

IMAGE_NAME = re.compile(r"\.(png|jpe?g|webp|bmp)$", re.IGNORECASE)


def list_image_paths(value: object) -> list[str]:
    """Return the images among files, directories and globs. Other files in the last two are skipped."""
    patterns = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        return []
    by_pattern = {pattern: sorted(filter(IMAGE_NAME.search, _list_files(pattern))) for pattern in map(str, patterns)}
    if any(by_pattern.values()) or any(map(IMAGE_NAME.search, by_pattern)):
        for pattern in (pattern for pattern, names in by_pattern.items() if not names):
            raise SynergyError(f"There is no PNG or JPEG image at {pattern}. Correct it, or leave it out.")
    return list(dict.fromkeys(name for names in by_pattern.values() for name in names))


def _list_files(pattern: str) -> list[str]:
    if not Path(pattern).is_dir():
        return expand_pattern(pattern)
    paths = (path.relative_to(pattern) for path in Path(pattern).rglob("*"))
    return [str(pattern / path) for path in paths if not any(part.startswith(".") for part in path.parts)]

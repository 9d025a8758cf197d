"""The {name} placeholders in a command's words and in an engine's variables."""

import re
from collections.abc import Iterable, Mapping

from benchlock.manifest.params import SETTINGS, Params, lacked_by, layer_count

_SETTINGS = [key for key in SETTINGS if key not in lacked_by("command")]
OF_PARAMS = ("prompt_tokens", "output_tokens", "depth", "batch_size", "device", *_SETTINGS)
NAMES = ("model", "prompt", "prompt_file", "port", "artifacts", *OF_PARAMS)
# {{name}} is an escape for the text {name}, and a shell's ${NAME} is no placeholder.
_PLACEHOLDER = re.compile(r"\{(\{\w+})}|(?<!\$)\{(\w+)}")


def used(words: Iterable[str]) -> set[str]:
    return {match[2] for word in words for match in _PLACEHOLDER.finditer(word) if match[2]}


def of_params(params: Params) -> dict[str, str]:
    """Return the text of each placeholder that a cell's parameters give."""
    values = {name: getattr(params, name) for name in OF_PARAMS}
    values["gpu_layers"] = "auto" if params.gpu_layers == "auto" else layer_count(params)
    return {name: str(value).lower() for name, value in values.items() if value is not None}


def filled(word: str, values: Mapping[str, str]) -> str:
    """Return a word with its placeholders replaced. A value is never searched for more of them."""
    return _PLACEHOLDER.sub(lambda match: match[1] or values.get(match[2], match[0]), word)

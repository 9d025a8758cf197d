"""The words that tell a run's cells apart."""

import re
from collections.abc import Iterator, Sequence
from operator import itemgetter

from benchlock.manifest.params import OPTIONAL, PROTOCOL, SETTINGS, Params, manner, short_name

# These keys are part of a test's name, so they are never shown as KEY=VALUE.
_IN_NAME = {
    "workload",
    "prompt_tokens",
    "output_tokens",
    "depth",
    "batch_size",
    "sequence_length",
    "prompt_sha256",
    "task",
    "ignore_eos",
    "concurrency",
    "rate",
    "chat",
    "start",
    "shared_prefix_tokens",
    *("spread_percent", "turns", "turn_tokens", "pause_s", "prompt_cache"),
    "gradient_checkpointing",
    "optimizer",
}
# These mostly follow from other keys, and are shown only where nothing else tells cells apart.
_LAST_RESORT = (
    *("context", "slots", "requests", "gpu_layers", "format", "draft_model", "draft_tokens"),
    *("prompt", "reference", "chunks", *PROTOCOL),
)
_QUANT_NAME = re.compile(r"(.+?-)((UD-|i1-)?([IT]?Q\d\w*|B?F(16|32))|reference)")
_SHORT_KEYS = {key: row.label for key, row in SETTINGS.items() if row.label}


def labels_of(cells: Sequence[Params]) -> tuple[list[str], list[list[str]]]:
    """Return the column titles and a row of labels for each cell.

    The engine and the model have a column only where the cells differ in them.
    """
    values = _distinct_values(cells)
    varying = [key for key in values if len(values[key]) > 1]
    columns = [key for key in ("engine", "model") if key in varying]
    named = (*columns, *_LAST_RESORT)
    extra = [key for key in varying if key not in named]
    if values["gpu_layers"] - {0, "all"} and "gpu_layers" in varying:
        extra.append("gpu_layers")

    tests = [" ".join([short_name(params), *manner(params)]) for params in cells]
    stem = _common_stem(list(map(str, values["model"])))
    # A default is shown only where another cell of the same test has a different value.
    unusual = {
        (test, key)
        for key in extra
        for test, params in zip(tests, cells, strict=True)
        if key not in SETTINGS or getattr(params, key) != SETTINGS[key].default
    }

    def row(test: str, params: Params) -> list[str]:
        names = {"engine": params.engine, "model": params.model.removeprefix(stem)}
        keys = [key for key in extra if (test, key) in unusual or key in _LAST_RESORT]
        return [*map(names.__getitem__, columns), " ".join([test, *_setting_words(params, keys)])]

    def rows() -> list[list[str]]:
        return list(map(row, tests, cells))

    labels = rows()
    for key in (name for name in _LAST_RESORT if name in varying and name not in extra):
        if (distinct := len(set(map(tuple, labels)))) == len(cells):
            break
        extra.append(key)
        if len(set(map(tuple, longer := rows()))) > distinct:
            labels = longer
        else:
            extra.pop()
    return [*columns, "test"], labels


def _common_stem(models: Sequence[str]) -> str:
    """Return the prefix that the models' names share, if they come from one list of quants."""
    stems = {match and match[1] for match in map(_QUANT_NAME.fullmatch, models)}
    return (stems.pop() or "") if len(stems) == 1 else ""


def _distinct_values(cells: Sequence[Params]) -> dict[str, set[object]]:
    """Return the values that the cells have for each key that is not part of a test's name."""
    keys = [key for key in Params.model_fields if key not in (*_IN_NAME, "args")]
    # Most cells agree in all of them, so whole rows are told apart first.
    rows = set(map(itemgetter(*keys), map(vars, cells)))
    values = {key: {row[index] for row in rows} - {None} for index, key in enumerate(keys)}
    # For an optional setting, leaving it to the engine counts as a value.
    for key in OPTIONAL:
        values[key] = {row[keys.index(key)] for row in rows}
    return values | {"args": {tuple(params.args) for params in cells}}


def _setting_words(params: Params, keys: list[str]) -> Iterator[str]:
    for key in keys:
        value = getattr(params, key)
        if isinstance(value, list):
            yield from value
        elif key == "speculation" and value:
            yield "plain" if value == "none" else value
        elif key in ("device", "arrival") and value:
            yield str(value)
        elif value is not None:
            text = {True: "on", False: "off"}[value] if isinstance(value, bool) else value
            yield f"{_SHORT_KEYS.get(key, key)}={text}"

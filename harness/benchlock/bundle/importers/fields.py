"""A row's engine, model and settings. Whatever the row does not state stays unknown."""

import math
import re
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any, get_args

from benchlock.bundle.importers.rows import Row
from benchlock.manifest.params import CacheType
from benchlock.records.weights import Look

ON = ("1", "1.0", "true", "on", "yes")
OFF = ("0", "0.0", "false", "off", "no")
_ATTENTION = dict.fromkeys(ON, True) | dict.fromkeys(OFF, False) | {"": None}
_NO_GPU = {"CPU", "BLAS", "RPC", "ZENDNN"}
UNNAMED = "an unnamed model"
# llama-bench's default for -fa became auto in this build, with pull request 23714. It was off.
_FIRST_AUTO_ATTENTION_BUILD = 9437
# Old builds have a true-or-false field for each of these, named in lower case.
_OLD_BACKENDS = ("CUDA", "Vulkan", "Metal", "SYCL", "OpenCL", "Kompute")
_ABSENT = {"", "-", "n/a", "none", "null", "nan", "-nan", "inf", "-nan(ind)"}
_THOUSANDS = r"[1-9]\d{0,2}([,. '\u202f])\d{3}(?:\1\d{3})*"
_GROUPED = re.compile(_THOUSANDS)
_WITH_FRACTION = re.compile(rf"{_THOUSANDS}(?:(?!\1)[.,]\d+|(?<=[ '\u202f]\d{{3}}))")


def text(row: Row, *keys: str) -> str:
    """Return the first of these fields that a row has, or an empty string."""
    return str(next(filter(None, map(row.values.get, keys)), "")).strip()


def number(row: Row, key: str) -> float | None:
    """Return a field as a number, with decimal commas and marks between thousands allowed."""
    written = str(row.values.get(key)).strip()
    if written.lower() in _ABSENT:
        return None
    grouped = _WITH_FRACTION.fullmatch(written)
    with suppress(ValueError):
        value = float((written.replace(grouped[1], "") if grouped else written).replace(",", "."))
        if math.isfinite(value):
            return value
    raise ValueError(f"{key} is {written[:40]}, which is no number")


def count(row: Row, key: str) -> int | None:
    """Return a field as a whole number, in which a mark before three digits groups thousands."""
    if grouped := _GROUPED.fullmatch(written := text(row, key)):
        if re.fullmatch(r"\d+[.,]000", written):
            raise ValueError(
                f"{key} is {written}, which may be {written[:-4]} or {written[:-4]}000"
            )
        return int(written.replace(grouped[1], ""))
    value = number(row, key)
    return None if value is None else round(value)


def backend(row: Row) -> str:
    """Return the backends that a row names, or an empty string if it names none."""
    flags = {name: str(row.values.get(name.lower())).lower() for name in _OLD_BACKENDS}
    unflagged = "CPU" if flags["CUDA"] in OFF else ""
    old = (name for name, flag in flags.items() if flag in ON)
    return str(row.values.get("backends") or next(old, unflagged))


def gpu_backends(row: Row) -> list[str]:
    """Return the row's backends that run on a GPU, in upper case."""
    return [name for name in re.findall(r"\w+", backend(row).upper()) if name not in _NO_GPU]


def engine_name(row: Row) -> str:
    return f"llama.cpp {row.values.get('build_commit') or ''}".strip()


def file_name(row: Row) -> str:
    """Return the name of the model's file, without the publisher's folder."""
    return PureWindowsPath(text(row, "model_filename")).name


def look_of(row: Row) -> Look:
    name = str(row.values.get("model_type") or file_name(row) or UNNAMED)
    if size := count(row, "model_size"):
        return Look.of(name, size, count(row, "model_n_params") or 0)
    texts = (text(row, key).replace(",", ".") for key in ("size", "params"))
    return Look(name=name, size=next(texts), parameters=next(texts))


def model_name(row: Row) -> str:
    look = look_of(row)
    described = f"{look.name}, {look.size}" if look.size else look.name
    return re.sub(r"(?i)\.gguf$", "", file_name(row)) or described


def unlisted_cache_types(row: Row) -> list[str]:
    """Return the fields whose KV cache type benchlock lacks, as with some of ik_llama.cpp's."""
    listed = (*get_args(CacheType), "")
    return [k for k in ("type_k", "type_v") if text(row, k).lower() not in listed]


def _device(row: Row, named: str | None) -> str:
    """Return "cpu" or "gpu", or "server" if nothing shows which of them the row ran on."""
    # With --device none, a GPU build runs on the CPU: see pull request 10497 of llama.cpp.
    has_none = text(row, "devices", "dev").lower() == "none"
    if has_none or 0 in (count(row, "n_gpu_layers"), count(row, "offloaded")):
        return "cpu"
    if backend(row):
        return "gpu" if gpu_backends(row) else "cpu"
    # The tools print n_gpu_layers even where they were built for no GPU.
    if name := text(row, "gpu_info") or (row.banner[0].title if row.banner else named):
        return "cpu" if name.upper().startswith("CPU") else "gpu"
    return "gpu" if "offloaded" in row.values else "server"


def _flash_attention(row: Row) -> bool | str | None:
    if "flash_attn" in row.values:
        return _ATTENTION.get(str(row.values["flash_attn"]).lower(), "auto")
    if "gpu_blas" in row.values:
        return False  # Only the builds from before flash attention have this field.
    # A table has no column for a setting that was left at its default.
    is_recent = row.is_rounded and (count(row, "build_number") or 0) >= _FIRST_AUTO_ATTENTION_BUILD
    return "auto" if is_recent else None


def settings(row: Row, hardware: str | None) -> dict[str, Any]:
    """Return the row's settings under the names of benchlock's parameters."""
    layers = count(row, "n_gpu_layers") or 0
    device = _device(row, hardware)
    # People write 99 for all layers, and -1 leaves the number to llama.cpp.
    gpu_layers = "all" if layers >= 99 else layers if layers > 0 else None
    unlisted = unlisted_cache_types(row)
    return {
        "device": device,
        "gpu_layers": {"cpu": 0, "gpu": gpu_layers}.get(device),
        "flash_attention": _flash_attention(row),
        "threads": count(row, "n_threads"),
        "ubatch": count(row, "n_ubatch"),
    } | {
        f"cache_{key}": text(row, key).lower()
        for key in ("type_k", "type_v")
        if text(row, key) and key not in unlisted
    }

"""A cell's settings as llama.cpp's flags, in the spelling of the build at hand."""

import re
import subprocess
from functools import cache
from pathlib import Path

from benchlock.base.errors import LaunchError
from benchlock.engines.adapter import Task, environment
from benchlock.manifest.params import ALL_LAYERS, OPTIONAL, SETTINGS, Params, speculates
from benchlock.manifest.workloads import DRAFT_KINDS

_KIND = "llama.cpp"
_LOGICAL_BATCH = 2048
# An n-gram must match this many tokens. llama.cpp drops any draft that is shorter than that; see
# common_ngram_simple_draft in its common/ngram-map.cpp.
_NGRAM_TOKENS = 12
# benchlock sets these flags. A second one in `args` would add tests or falsify the parameters.
_OWN_FLAGS = {
    "model": "-m --model -hf -hfr --hf-repo -hff --hf-file",
    "prompt_tokens": "-p --n-prompt -pg -npp -pps",
    "output_tokens": "-n --n-gen --n-predict -ntg -tgs",
    "depth": "-d --n-depth",
    "batch_size": "-npl",
    "repeats": "-r --repetitions",
    "url": "--host --port",
} | {key: flags for key, row in SETTINGS.items() if isinstance(flags := row.spelling(_KIND), str)}


def clash(params: Params) -> str | None:
    """Return the reason to refuse `args` that hold a flag which benchlock sets itself."""
    for key, flags in _OWN_FLAGS.items():
        is_free = key in OPTIONAL and getattr(params, key) is None
        if not is_free and (both := set(flags.split()) & set(params.args)):
            return f'args holds {min(both)}, which benchlock sets; use the key "{key}"'
    return None


def program(task: Task, name: str) -> list[str]:
    """Return the command that starts one of llama.cpp's tools, or its subcommand of `llama`."""
    single = task.program("llama")
    if single.is_file() and not task.program(name).exists():
        return [str(single), "serve" if name == "llama-server" else name.removeprefix("llama-")]
    return [str(task.program(name))]


def usage(task: Task, name: str) -> str:
    """Return the program's `--help`, since flags change between builds."""
    env = {name: value for name, value in task.env.items() if str(task.artifacts) not in value}
    return _usage(tuple(program(task, name)), tuple(env.items()))


@cache
def _usage(words: tuple[str, ...], env: tuple[tuple[str, str], ...]) -> str:
    path = Path(words[0])
    try:
        done = subprocess.run(
            [*words, "--help"],
            env=environment(path.parent, dict(env)),
            capture_output=True,
            check=False,
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = getattr(error, "strerror", "it hangs")
        raise LaunchError(f"{path.name} cannot be started: {reason}") from error
    return (done.stdout + done.stderr).decode(errors="replace")


def settings(task: Task, usage: str) -> list[str]:
    """Return the flags for all of the cell's settings, since defaults change between builds."""
    params = task.params
    words = {True: "on", False: "off", "auto": "auto", None: "auto"}
    if re.search(r"--flash-attn <0\|1>", usage):
        words = {True: "1", False: "0", "auto": "0", None: "0"}
    flags = {"-m": task.model(), **task.settings, "-fa": words[params.flash_attention]}
    for spelled_below in ("--mmap", "--spec-type", "--spec-draft-n-max"):
        flags.pop(spelled_below, None)
    if (params.device, params.split_mode) == ("cpu", "none"):
        del flags["-sm"]  # llama.cpp would look for the one GPU to use.
    if params.cpu_moe_layers == "all" and task.weights and task.weights.shape:
        flags["-ncmoe"] = task.weights.shape.layers
    if "-c" in flags:
        flags["-c"] *= params.slots or 1  # llama-server divides the context among its slots.
    switches = []
    if re.search(r"--flash-attn +enable", usage):
        del flags["-fa"]
        if params.flash_attention is True:
            switches.append("-fa")
    if not {"-b", "--batch-size"} & set(params.args):
        flags.setdefault("-b", max(_LOGICAL_BATCH, params.ubatch or 0))
    if params.gpu_layers == "auto" and "--fit-target" not in usage:
        raise task.skip(
            'this build of llama.cpp has no fitting to the GPU, for gpu_layers = "auto"'
        )
    if params.device == "cpu" and "--device" in usage:
        flags["-dev"] = "none"
    if not {"-lm", "--load-mode", "-mmp", "--mmap", "--no-mmap"} & set(params.args):
        # On an integrated GPU, mapped weights would be in memory twice, and ROCm pins them slowly.
        is_integrated = any(gpu.integrated for gpu in task.gpus)
        mmap = not is_integrated if params.mmap is None else params.mmap
        if "--load-mode" in usage:
            flags["--load-mode"] = "mmap" if mmap else "none"
        elif "--mmap <0|1>" in usage:
            flags["--mmap"] = int(mmap)
        elif not mmap and "--no-mmap" in usage:
            switches.append("--no-mmap")
    if speculates(params):
        flags |= _speculation(task, usage)
    return [*(str(word) for pair in flags.items() for word in pair), *switches]


def _speculation(task: Task, usage: str) -> dict[str, object]:
    params = task.params
    tokens = params.draft_tokens or 1
    flags: dict[str, object] = {}
    if params.speculation in DRAFT_KINDS:
        kind = "draft-simple" if params.speculation == "draft" else f"draft-{params.speculation}"
        if re.search(rf"{kind}\b", usage):
            flags["--spec-type"] = kind
        elif params.speculation != "draft":
            raise task.skip(f"this build of llama.cpp has no {params.speculation} speculation")
        if params.draft_model:
            flags["-md"] = task.link_weights(task.models[params.draft_model], "draft")
            flags |= {"-devd": "none"} if params.device == "cpu" else {"-ngld": ALL_LAYERS}
        # Older builds end a draft at the first token whose probability is under 0.75.
        if not {"--draft-p-min", "--spec-draft-p-min"} & set(params.args):
            flags["--draft-p-min"] = 0
    elif "ngram-simple" in usage:
        stem = "--spec-ngram-simple" if "--spec-ngram-simple-size-m" in usage else "--spec-ngram"
        flags = {"--spec-type": "ngram-simple", f"{stem}-size-n": min(_NGRAM_TOKENS, tokens)}
        flags[f"{stem}-size-m"] = tokens
    else:
        raise task.skip("this build of llama.cpp has no n-gram speculation")
    flags["--spec-draft-n-max" if "--spec-draft-n-max" in usage else "--draft-max"] = tokens
    return flags


def known_to(usage: str, args: list[str]) -> list[str]:
    """Return the llama-bench arguments that another program has too, in that program's form."""
    groups: list[list[str]] = []
    for word in args:
        if re.match(r"--?[a-z]", word) or not groups:
            groups.append([])
        groups[-1].append(word)
    kept = []
    for flag, *values in groups:
        # A line of the help lists a flag's spellings, and then its value if it takes one.
        line = rf"(?m)^ *(?:-[\w-]+, +)*{re.escape(flag)}(?![\w-])(?:, +-[\w-]+)*( [^ \n]+)?"
        match = re.search(line, usage)
        if match and match[1]:
            kept += [flag, *values]
        elif match and values != ["0"]:
            kept.append(flag)  # llama-bench gives its switches a 0 or a 1.
    return kept

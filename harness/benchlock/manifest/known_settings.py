"""This module decides which values of a command, an environment or a request may be stored.

The rules here are allowlists. A value that no rule recognizes is withheld.
"""

import re
import shlex

from benchlock.base.errors import BadInputError
from benchlock.manifest.params import SETTINGS

# Engines and build tools take these values from fixed lists.
_WORDS = frozenset(
    """true false on off yes no auto all none default cpu gpu cuda hip rocm vulkan metal mps xpu
    layer row tensor distribute isolate numactl half float float16 float32 bfloat16 awq gptq gguf
    safetensors eager sdpa greedy json jsonl text csv md debug info warn warning error trace low
    medium high release relwithdebinfo run serve server build install exec bench benchmark generate
    chat profile record stat ninja make cmake cargo uv env python python3 node sh bash vllm sglang
    llama-server llama-cli llama-bench localhost 127.0.0.1 0.0.0.0 application/json""".split()
)
# These parts of a URL's path name a standard route. Any other may be an account or a key.
ROUTES = re.compile(r"|v\d\w{0,6}|api|openai|engines|models|health\w{0,10}|ready|ping|version|tags")
_TYPE = re.compile(r"(b?f|fp|int)\d{1,2}(_e\dm\d)?|i?q\d(_[a-z0-9]{1,3}){1,2}|cuda:\d", re.I)
# A PIN has four digits or more, so a shorter number is a setting whatever it is called.
_SMALL_NUMBER = re.compile(
    r"-?\d{1,3}(\.\d{1,3})?(e-?\d)?[kKmMgG%]?|\d\d?([,/]\d\d?)+|\d\d?-\d\d?(,\d\d?-\d\d?)*"
)
_POWERS_OF_TWO = frozenset(str(1 << exponent) for exponent in range(10, 25))
_NUMBERS = re.compile(r"-?\d+(\.\d+)?[a-zA-Z]{0,3}([,/]\d+)*")
# A name that ends in one of these words is a quantity, so any number is a setting there.
_QUANTITIES = frozenset(
    """tokens len length size ctx context batch ubatch depth predict prompt gen keep threads layers
    seqs slots parallel jobs workers port seed steps iterations iters repeats count limit budget
    timeout delay ms us ns seconds bytes kb mb gb mib gib memory temp temperature penalty fraction
    utilization scale base rate speed target min max""".split()
)
_QUANTITY_FLAGS = frozenset(("-c", "-n", "-b", "-ub", "-d", "-fitt", "-npp", "-ntg", "-npl"))
# Any single word is a setting under these names, and under the engines' names for our settings.
_NAMES = frozenset(
    """-m --model --model-path --served-model-name --tokenizer --dtype --kv-cache-dtype
    --quantization --load-format --attention-backend --backend --device -dev -ot --override-tensor
    --numa --cpu-mask --cpu-range --rope-scaling --samplers --reasoning-format --reasoning-parser
    --tool-call-parser --chat-template --target --bin --example --features --config --preset
    CMAKE_BUILD_TYPE CMAKE_CUDA_ARCHITECTURES CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES
    ROCR_VISIBLE_DEVICES GGML_VK_VISIBLE_DEVICES HSA_OVERRIDE_GFX_VERSION OMP_PROC_BIND OMP_PLACES
    OMP_WAIT_POLICY OLLAMA_LLM_LIBRARY OLLAMA_KEEP_ALIVE OLLAMA_GPU_OVERHEAD LLAMA_ARG_SPLIT_MODE
    PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF TORCH_CUDA_ARCH_LIST VLLM_ATTENTION_BACKEND
    VLLM_CPU_OMP_THREADS_BIND LANG LC_ALL reasoning_effort service_tier keep_alive""".split()
) | {
    name
    for setting in SETTINGS.values()
    for spelling in setting.spellings.values()
    if isinstance(spelling, str)
    for name in spelling.split()
    # Other programs use the shortest flags for other things, such as -t for a token.
    if len(name) > len("-t")
}
_FILE = re.compile(
    r"(~|\.\.?)(/[\w.+-]*)+|\.\.?|[\w+][\w.+/-]*\."
    r"(py|pyz|sh|js|mjs|ts|jar|jl|pl|rb|wasm|c|cpp|cu|rs|go|so|gguf|apr|onnx|safetensors|bin"
    r"|json|jsonl|toml|ya?ml|txt|jinja|csv|log|prof)"
)
FLAG = re.compile(r"--|--[a-z][a-z0-9]*([-_.][a-z0-9]+)*|-[a-zA-Z]{1,5}|-[a-zA-Z]\d\d?")
# A value under such a name is withheld even if it looks like a setting or a file's name.
_CREDENTIALS = frozenset("key apikey token secret password passwd pass pin auth code".split())
_SWITCH = re.compile(r"\d\d?|true|false|on|off|--[a-z-]+")
_CMAKE_OPTION = re.compile(r"-D([A-Z_][A-Z0-9_]*|[A-Z]\w*_[A-Z0-9_]+)(?::[A-Z]+)?(?:=(.*))?", re.S)
# A build's options may name these folders, tools and platforms, each with or without a version.
_BUILD_WORDS = """local include share targets stubs toolchain source cmake origin cuda rocm vulkan
    intel oneapi latest compiler llvm clang nvcc hipcc amdclang icpx glslc ccache sccache gold mold
    linux conda openblas flame 64lp generic thin full fast address undefined thread minsizerel size
    speed balance native major real virtual aarch armv compute znver haswell broadwell skylake
    cascadelake icelake alderlake sapphirerapids server neoverse cortex dotprod i8mm avx gfx lib
    sm""".split()
# A word of up to three characters, such as usr or gcc, is too short to be a secret.
_BUILD_WORD = re.compile(rf"(?i)({'|'.join(_BUILD_WORDS)})\d{{0,4}}[a-f]?|[a-z0-9]{{0,3}}")
# This matches a compiler's or a linker's flag. The group is its value, which is checked apart.
_COMPILER_FLAG = re.compile(
    r"-m(?:no-)?(?:avx|amx|sse|ssse|bmi|fma|f16c)[a-z0-9.-]{0,12}"
    r"|-(?:pthread|static|rdynamic|lineinfo|isystem|allow-unsupported-compiler)"
    r"|(?:-[ILBl]|-Wl,-rpath[,=]|-Wl,(?=-)|(?:-[fmWX-][a-z_-]+|-std|-arch)(?:=|$))(.*)"
)


def _last_word(name: str) -> str:
    return re.split(r"[-_.]", name.lower())[-1]


def may_be_credential(name: str, value: str) -> bool:
    """Return whether the name says that its value is a credential, whatever that looks like."""
    return _last_word(name) in _CREDENTIALS and not _SWITCH.fullmatch(value)


def is_setting(name: str, value: str) -> bool:
    """Return whether the value of a flag, variable, header or field is known to be a setting.

    The name is empty for a word of a command that follows no flag.
    """
    if value.lower() in _WORDS or value in _POWERS_OF_TWO or not value:
        return True
    if any(pattern.fullmatch(value) for pattern in (_SMALL_NUMBER, _TYPE, _FILE)):
        return True
    if name in _NAMES:
        return not re.search(r"\s|@|://|^/", value)
    is_quantity = name in _QUANTITY_FLAGS or _last_word(name) in _QUANTITIES
    return is_quantity and bool(_NUMBERS.fullmatch(value))


def _is_build_value(name: str, value: str) -> bool:
    """Return whether a value of a build option is a setting, a standard path or a known tool."""
    if is_setting("" if name in _NAMES else name, value) and not _FILE.fullmatch(value):
        return True
    return all(map(_BUILD_WORD.fullmatch, re.split(r"[/;,._+$-]", value)))


def _is_compiler_flag(flag: str) -> bool:
    if not (match := _COMPILER_FLAG.fullmatch(flag)):
        return is_cmake_setting(flag) or (flag.startswith("/") and _is_build_value("", flag))
    name = flag.partition("=")[0]
    value = match[1] or ""
    if value.startswith("-"):
        return _is_compiler_flag(value)
    return _is_build_value(name, value) and not (value and may_be_credential(name, value))


def is_cmake_setting(option: str) -> bool:
    """Return whether an argument for CMake, such as -DNAME=VALUE, is known to be a setting."""
    if not (match := _CMAKE_OPTION.fullmatch(option)):
        return bool(FLAG.fullmatch(option))
    name, value = match.groups("")
    if "_FLAGS" in name:
        return all(map(_is_compiler_flag, value.split()))
    return _is_build_value(name, value) and not may_be_credential(name, value)


def require_cmake_settings(options: str, source: str) -> None:
    """Refuse CMake options that are not known to be settings.

    They are part of a build's identity, so a run cannot withhold them as it does other values.
    """
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise BadInputError(f"{source}: {error}. Check its quotes.") from error
    for number, option in enumerate(words, 1):
        if not is_cmake_setting(option):
            raise BadInputError(
                f"{source}: option {number} is not a known setting of the form -DNAME=VALUE, and "
                "it would be stored in the run and its bundle. Only standard paths and common "
                "compiler flags are known. Drop the option, or build llama.cpp yourself and name "
                "that build with --engine."
            )

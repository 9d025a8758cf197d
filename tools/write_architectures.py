"""Write images/architectures.toml, which says what models each pinned engine cannot load.

Run it after changing the pin of llama.cpp, of a prebuilt llama.cpp or of Ollama. It installs the
prebuilt engines' own packages, without their dependencies, and looks for each name in them.
"""

import json
import re
import sys
from pathlib import Path

import tomli_w

from benchlock.base import shipped
from benchlock.builds import compiling, steps
from benchlock.recipes.build_inputs import TODAY, BuildInputs, lock_file, pins
from benchlock.sources.model_support import names_type

HEAD = "# Written by tools/write_architectures.py, from the engines' own source and binaries.\n"
# These are the tensor types that ggml has gained since the oldest prebuilt llama.cpp.
NEWER_TYPES = ["NVFP4", "Q1_0", "Q2_0", "F8_E4M3"]


def package_alone(lock: str, name: str) -> Path:
    """Install one package of a lock, and return its prefix."""
    data = json.loads(TODAY.text(lock_file(lock)))
    data["packages"] = [TODAY.packages(lock)[name]]
    return steps.installed(lock, BuildInputs({lock_file(lock): json.dumps(data)}))


def main() -> None:
    source = Path(sys.argv[1]) if sys.argv[1:] else compiling.pinned_source(TODAY)
    text = (source / "src/llama-arch.cpp").read_text(encoding="utf-8")
    names = sorted(re.findall(r'\{ *LLM_ARCH_\w+, *"([^"(]+)" *\}', text))
    lacks: dict[str, dict[str, list[str]]] = {"llama.cpp": {}, "ollama": {}}
    for lock in pins().prebuilt:
        libraries = package_alone(lock, "llama.cpp") / "lib"
        llama = (libraries / "libllama.so").read_bytes()
        ggml = (libraries / "libggml-base.so").read_bytes()
        lacks["llama.cpp"][TODAY.with_prebuilt(lock).version("llama.cpp")] = [
            *(name for name in names if f"{name}\0".encode() not in llama),
            *(name for name in NEWER_TYPES if not names_type(ggml, name)),
        ]
    # Go's strings have no terminator, so a name counts as known wherever it stands.
    ollama = (package_alone("ollama", "ollama") / "bin/ollama").read_bytes()
    lacks["ollama"][TODAY.version("ollama")] = [
        *(name for name in names if name.encode() not in ollama),
        *(name for name in NEWER_TYPES if not names_type(ollama, name)),
    ]
    table = {
        "commit": pins().llama_cpp.commit,
        "architectures": names,
        "newer_types": NEWER_TYPES,
        "lacks": lacks,
    }
    (shipped.IMAGES / "architectures.toml").write_text(HEAD + tomli_w.dumps(table), "utf-8")


if __name__ == "__main__":
    main()

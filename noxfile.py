"""The nox sessions: benchmarks, checks and builds. Arguments after `--` reach the command."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import tomllib
import venv
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
# One environment serves every session, so that a second card or command installs nothing.
ENVIRONMENT = ROOT / ".nox" / "benchlock"
PYTHON = str(ENVIRONMENT / "bin" / "python")
CARDS = tomllib.loads((ROOT / "images/hardware.toml").read_text(encoding="utf-8"))["cards"]
# The plain list has no room for every card. `--list --json` and `--session` know them all.
SHOWN_CARDS = ("5090", "4090", "3090", "7900xtx", "strix-halo", "h100")
DOWNLOADS = 3
WORDS = set(sys.argv[1:])
IS_LIST = bool(WORDS & {"-l", "--list", "--list-sessions"})
IS_PLAIN_LIST = IS_LIST and WORDS.isdisjoint({"--json", "-s", "--session", "--sessions"})

# Many container images set this. Without bytecode, each start would compile SciPy again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
nox.options.default_venv_backend = "none"
# As JSON, nox lists only the sessions that are selected.
if not (IS_LIST and "--json" in WORDS):
    nox.options.sessions = ["lint", "types", "tests"]


def side_by_side(*commands: list[str]) -> None:
    children = [subprocess.Popen(each, stdout=sys.stderr) for each in commands]
    if any([child.wait() for child in children]):  # noqa: C419
        sys.exit(3)


def downloaded(pip: list[str], requirements: Path, scratch: Path) -> list[str]:
    """The lock's files, checked by hash. One pip would wait for each package's page in turn."""
    entries = requirements.read_text(encoding="utf-8").replace("\\\n", " ").splitlines()
    parts = [scratch / f"{number}.txt" for number in range(DOWNLOADS)]
    for number, part in enumerate(parts):
        part.write_text("\n".join(entries[number::DOWNLOADS]), encoding="utf-8")
    download = [*pip, "download", "--no-deps", "--require-hashes", "--dest", str(scratch / "files")]
    side_by_side(*([*download, "--requirement", str(part)] for part in parts))
    return list(map(str, (scratch / "files").iterdir()))


def install(lock: str) -> None:
    requirements = ROOT / "requirements" / f"{lock}.txt"
    stamp, wanted = ENVIRONMENT / f"{lock}.installed", bytes(ROOT) + requirements.read_bytes()
    if Path(PYTHON).exists() and stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing requirements/{lock}.txt, once.", file=sys.stderr)
    if not Path(PYTHON).exists():
        venv.create(ENVIRONMENT, symlinks=True, clear=True)
    # A first figure need not wait for a second pip, nor for bytecode that it never uses.
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", PYTHON]
    if lock == "dev" or not find_spec("pip") or int(version("pip").partition(".")[0]) < 23:
        subprocess.run([PYTHON, "-m", "ensurepip"], stdout=subprocess.DEVNULL, check=True)
        pip = [PYTHON, "-m", "pip", "--quiet"]
    add = [*pip, "install", "--no-deps", "--no-compile"]
    with tempfile.TemporaryDirectory(dir=ENVIRONMENT) as scratch:
        side_by_side([*add, *downloaded(pip, requirements, Path(scratch))])
    side_by_side([*add, "--no-build-isolation", "--editable", str(ROOT)])
    # Python 3.11 reads this file in the locale's encoding, which may lack the folder's letters.
    for path in ENVIRONMENT.glob("lib/*/site-packages/*benchlock.pth"):
        path.write_text(os.path.relpath(ROOT / "harness", path.parent), encoding="ascii")
    stamp.write_bytes(wanted)


def tool(session: nox.Session, name: str, *arguments: str) -> None:
    install("dev")
    path = f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}"
    session.run(str(ENVIRONMENT / "bin" / name), *arguments, env={"PATH": path})


def command(name: str, about: str, *arguments: str, lock: str = "run", **defaults: str) -> None:
    """A session that is one call of benchlock, in the caller's folder and with its exit code."""

    def call(session: nox.Session) -> None:
        install(lock)
        default = {f"BENCHLOCK_{key.upper()}": value for key, value in defaults.items()}
        nox_script = os.path.relpath(ROOT / "nox", session.invoked_from)
        default["BENCHLOCK_CALLED_AS"] = f"./{shlex.quote(nox_script)} -s benchlock --"
        words = [PYTHON, "-P", "-m", "benchlock", *arguments, *session.posargs]
        with subprocess.Popen(words, cwd=session.invoked_from, env=os.environ | default) as child:
            # Ctrl-C reaches benchlock too, which needs a moment to remove its container.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if child.returncode:
            sys.exit(child.returncode)

    call.__doc__ = about
    nox.session(name=name)(call)


CPU = ("run", "--hardware", "cpu", "--runtime")
command(
    "bench-quick", "A first figure on the CPU; needs no Docker.", *CPU, "native", manifest="quick"
)
command(
    "bench-cpu",
    "llama.cpp and Ollama on the CPU, in a container.",
    *CPU,
    "container",
    manifest="small",
)
command(
    "bench", "Benchmark the card that is present.", "run", "--hardware", "gpu", manifest="standard"
)
for card in SHOWN_CARDS if IS_PLAIN_LIST else CARDS:
    on_card = ("run", "--hardware", card, "--runtime", "container")
    about = f"Benchmark the {CARDS[card]['title']}, in a container."
    command(f"bench-{card}", about, *on_card, manifest="standard")
command("cards", f"List all {len(CARDS)} cards. Each has a session, bench-NAME.", "cards")
command(
    "bench-fleet",
    "Every host of fleet.toml, in one table.",
    "run",
    manifest="standard",
    fleet="fleet.toml",
)
command("ab", "A paired A/B of two builds: -- --repo DIR", "ab", manifest="pascal-ab")
command("tune", "Find the fastest settings: -- --model FILE", "tune", manifest="which-flags")
command("capacity", "Find how many users: -- --model FILE", "capacity", manifest="how-many-users")
command("bisect", "Find the commit: -- --repo DIR --good REF", "bisect", manifest="standard")
command("reproduce", "Rebuild a bundle's stack and run it again: -- BUNDLE", "reproduce")
command("push", "Send an image to a registry: -- IMAGE REGISTRY/NAME", "push")
command("build", "Build an image: -- IMAGE", "build")
command("publish", "Verify a bundle and file it under results/: -- BUNDLE", "publish")
command("site", "Build the leaderboard from results/.", "site")
command("doctor", "List the GPUs and check the machine.", "doctor")
command("benchlock", "Any benchlock command: -- show RUN")
command("pins", "Check the pins; refresh the locks and Dockerfiles.", "pins", lock="dev")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, the layers, and hadolint."""
    tool(session, "ruff", "check")
    tool(session, "ruff", "format", "--check")
    tool(session, "lint-imports")
    tool(session, "hadolint", *sorted(map(str, Path("images").glob("*/Dockerfile"))))


@nox.session
def types(session: nox.Session) -> None:
    """mypy --strict."""
    tool(session, "mypy")


def plain_tests(session: nox.Session, marked: str) -> None:
    chosen = ["-m", f"{marked} and not image and not builds and not gpu"]
    # By file, since the tests of a file share the runs that its fixtures make.
    two_at_a_time = ["--numprocesses=logical", "--maxprocesses=2", "--dist=loadfile"]
    tool(session, "pytest", *(session.posargs or [*chosen, *two_at_a_time]))


@nox.session
def tests(session: nox.Session) -> None:
    """The quick tests. Arguments choose among the slow ones too."""
    plain_tests(session, "not slow")


@nox.session(name="slow-tests")
def slow_tests(session: nox.Session) -> None:
    """Real Ollama, PyTorch and Slurm, and whole A/Bs, studies and reproductions."""
    plain_tests(session, "slow")


@nox.session(name="image-tests")
def image_tests(session: nox.Session) -> None:
    """Build images/cpu and benchmark a real model in it."""
    tool(session, "pytest", "-m", "image and not builds", *session.posargs)


@nox.session(name="build-tests")
def build_tests(session: nox.Session) -> None:
    """The GPU images, checked without a card, and the other ways to build. It takes hours."""
    tool(session, "pytest", "-m", "builds", *session.posargs)


@nox.session(name="gpu-check")
def gpu_check(session: nox.Session) -> None:
    """Run the GPU tests natively on the card that is present, and print what they proved."""
    tool(session, "pytest", "-m", "gpu", "tests/test_on_gpu.py", *session.posargs)


@nox.session(name="offline-kit")
def offline_kit(session: nox.Session) -> None:
    """Pack what a machine with no network needs to check its card: -- --python 3.12"""
    tool(session, "python", "kit/pack.py", *session.posargs)


@nox.session
def schemas(session: nox.Session) -> None:
    """Write schemas/ from the models."""
    tool(session, "python", "-m", "benchlock.records.write_schemas")

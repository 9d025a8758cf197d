"""The nox sessions: benchmarks, checks and builds. Arguments after `--` reach the command."""

import os
import shlex
import signal
import subprocess
import sys
import tomllib
import venv
from importlib.util import find_spec
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
# One environment serves every session, so that a second card or command installs nothing.
ENVIRONMENT = ROOT / ".nox" / "benchlock"
PYTHON = str(ENVIRONMENT / "bin" / "python")
CARDS = tomllib.loads((ROOT / "images/hardware.toml").read_text(encoding="utf-8"))["cards"]
# A plain `--list` has no room for every card. `--list --json` and `--session` know them all.
SHOWN_CARDS = ("5090", "4090", "3090", "7900xtx", "strix-halo", "h100")
WORDS = set(sys.argv[1:])
IS_LIST = bool(WORDS & {"-l", "--list", "--list-sessions"})
IS_PLAIN_LIST = IS_LIST and WORDS.isdisjoint({"--json", "-s", "--session", "--sessions"})

# Many container images set this. Without bytecode, each start would compile SciPy again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
nox.options.default_venv_backend = "none"
# As JSON, nox lists only the sessions that are selected.
if not (IS_LIST and "--json" in WORDS):
    nox.options.sessions = ["lint", "types", "tests"]


def install(lock: str) -> None:
    """Install a lock of requirements/ and benchlock itself, unless that was done already."""
    requirements = ROOT / "requirements" / f"{lock}.txt"
    stamp = ENVIRONMENT / f"{lock}.installed"
    wanted = bytes(ROOT) + requirements.read_bytes()
    if Path(PYTHON).exists() and stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing requirements/{lock}.txt, once.", file=sys.stderr)
    if not Path(PYTHON).exists():
        venv.create(ENVIRONMENT, symlinks=True, clear=True)
    # A nox that the user installed may come without uv.
    has_uv = find_spec("uv") and find_spec("pip")
    with_uv = [sys.executable, str(ROOT / "tools/uv_install.py"), "--python", PYTHON]
    add = with_uv if has_uv else [PYTHON, "-m", "pip", "install", "--no-compile"]
    if not has_uv:
        subprocess.run([PYTHON, "-m", "ensurepip"], stdout=subprocess.DEVNULL, check=True)
    locked = ["--require-hashes", "--requirement", str(requirements)]
    for packages in (locked, ["--no-build-isolation", "--editable", str(ROOT)]):
        if subprocess.call([*add, "--quiet", "--no-deps", *packages], stdout=sys.stderr):
            sys.exit(3)
    # Python 3.11 reads this file in the locale's encoding, which may lack the folder's letters.
    for path in ENVIRONMENT.glob("lib/*/site-packages/*benchlock.pth"):
        path.unlink()  # It may be a hard link into uv's cache.
        path.write_text(os.path.relpath(ROOT / "harness", path.parent), encoding="ascii")
    stamp.write_bytes(wanted)


def tool(session: nox.Session, name: str, *arguments: str) -> None:
    install("dev")
    path = f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}"
    session.run(str(ENVIRONMENT / "bin" / name), *arguments, env={"PATH": path})


def command(name: str, about: str, *arguments: str, lock: str = "run", **defaults: str) -> None:
    """Define a session that calls benchlock in the caller's folder, and ends with its exit code."""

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


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff and hadolint, and check the import layers."""
    tool(session, "ruff", "check")
    tool(session, "ruff", "format", "--check")
    tool(session, "lint-imports")
    tool(session, "hadolint", *sorted(map(str, Path("images").glob("*/Dockerfile"))))


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy --strict."""
    tool(session, "mypy")


def plain_tests(session: nox.Session, *marked: str) -> None:
    chosen = ["-m", " and ".join([*marked, "not image", "not builds", "not gpu"])]
    # Distribute by file, since the tests of a file share the runs that its fixtures make.
    two_at_a_time = ["--numprocesses=logical", "--maxprocesses=2", "--dist=loadfile"]
    tool(session, "pytest", *(session.posargs or [*chosen, *two_at_a_time]))


@nox.session
def tests(session: nox.Session) -> None:
    """Run the quick tests. Arguments can select slow tests too."""
    plain_tests(session, "not slow")


@nox.session(name="slow-tests")
def slow_tests(session: nox.Session) -> None:
    """Test real Ollama, PyTorch and Slurm, interruptions, and the longer runs and studies."""
    plain_tests(session, "slow")


@nox.session(name="all-tests")
def all_tests(session: nox.Session) -> None:
    """Run the quick and the slow tests together, which lets them share their fixtures."""
    plain_tests(session)


@nox.session(name="image-tests")
def image_tests(session: nox.Session) -> None:
    """Build images/cpu and benchmark a real model in it."""
    tool(session, "pytest", "-m", "image and not builds", *session.posargs)


@nox.session(name="build-tests")
def build_tests(session: nox.Session) -> None:
    """Test the GPU images without a GPU, and the other ways to build. This takes hours."""
    tool(session, "pytest", "-m", "builds", *session.posargs)


@nox.session(name="gpu-check")
def gpu_check(session: nox.Session) -> None:
    """Run the GPU tests natively on the card that is present, and print what they proved."""
    tool(session, "pytest", "-m", "gpu", "tests/test_on_gpu.py", *session.posargs)


@nox.session(name="offline-kit")
def offline_kit(session: nox.Session) -> None:
    """Pack a GPU check for a machine with no network, as in `-- --python 3.12`."""
    tool(session, "python", "kit/pack.py", *session.posargs)


@nox.session
def schemas(session: nox.Session) -> None:
    """Write schemas/ from the models."""
    tool(session, "python", "tools/write_schemas.py")


@nox.session
def pins(session: nox.Session) -> None:
    """Check the pins, and refresh the locks and Dockerfiles."""
    install("dev")
    if code := subprocess.call([PYTHON, "tools/refresh_pins.py", *session.posargs]):
        sys.exit(code)

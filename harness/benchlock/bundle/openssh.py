"""Signatures, by ssh-keygen. Agents, passphrases and hardware keys are its business."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.bundle.archive import FlawError

NAMESPACE = "benchlock"


def _keygen(*words: str | Path, data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["ssh-keygen", *words], input=data, capture_output=True, check=False)
    except FileNotFoundError as error:
        raise MissingRequirementError(
            "Signatures need OpenSSH's ssh-keygen. Install it (openssh-client on Debian)."
        ) from error


def check_key(key: Path) -> None:
    """As far as that can be done without asking for a passphrase."""
    if not key.is_file() or _keygen("-l", "-f", key).returncode:
        raise BadInputError(
            f"--key {key}: this is no SSH key. Name your private key, or the .pub of one in your "
            "agent; `ssh-keygen -t ed25519` makes one."
        )


def public_key(private_key: Path) -> str:
    return _keygen("-y", "-f", private_key).stdout.decode()


def signature(data: bytes, key: Path) -> bytes:
    # From stdin: given a file, ssh-keygen would keep an old signature and exit with 0.
    done = _keygen("-Y", "sign", "-n", NAMESPACE, "-f", key, data=data)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        said = lines[-1].rstrip(".") if lines else "ssh-keygen gives no reason"
        raise BadInputError(
            f"--key {key}: {said}. A private key must be readable by you alone, "
            "and a .pub needs its key in the agent (ssh-add)."
        )
    return done.stdout


@contextmanager
def _files(*contents: bytes) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory(prefix="benchlock-") as folder:
        paths = [Path(folder, str(number)) for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        yield paths


def fingerprint(data: bytes, signed: bytes) -> str:
    """Of the key that made a valid signature. Anyone's key can."""
    with _files(signed) as [file]:
        done = _keygen("-Y", "check-novalidate", "-n", NAMESPACE, "-s", file, data=data)
    if b"namespace does not match" in done.stderr:
        raise FlawError(f'it was signed for another namespace than "{NAMESPACE}"')
    if done.returncode or not (found := re.search(rb"SHA256:\S+", done.stdout)):
        raise FlawError("the signature is not that of this list of hashes")
    return found[0].decode()


def signer(data: bytes, signed: bytes, allowed: str) -> str | None:
    """The name under which a list of allowed signers trusts the key, for this namespace and now."""
    with _files(signed, allowed.encode()) as [file, signers]:
        given = ("-s", file, "-f", signers)
        for name in _keygen("-Y", "find-principals", *given).stdout.decode().splitlines():
            done = _keygen("-Y", "verify", "-n", NAMESPACE, "-I", name, *given, data=data)
            if not done.returncode:
                return name
    return None

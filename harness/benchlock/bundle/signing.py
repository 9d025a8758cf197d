"""Signing a bundle's list of hashes with ssh-keygen, and checking who signed it."""

import hashlib
import logging
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import read_json, read_text
from benchlock.bundle.archive import FlawError

log = logging.getLogger(__name__)
_KEY = re.compile(r"(ssh|ecdsa|sk)-[\w@.-]+[ \t]+AAAA[\w+/]{40,}=*(?!\S)")
_NAME = re.compile(r"[\w@.+-]+")
NAMESPACE = "benchlock"
SUMS = "SHA256SUMS"
SIGNATURE = "SHA256SUMS.sig"


def text_for(members: Mapping[str, bytes]) -> bytes:
    """Return the list of the members' hashes, in the format of sha256sum."""
    lines = (f"{hashlib.sha256(members[n]).hexdigest()}  {n}\n" for n in sorted(members))
    return "".join(lines).encode()


def _parse_hashes(members: Mapping[str, bytes]) -> list[tuple[str, str]]:
    if SUMS not in members:
        raise FlawError(f"it has no {SUMS}")
    listed = []
    for number, line in enumerate(members[SUMS].decode(errors="replace").splitlines(), 1):
        if not (match := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?(.+)", line)):
            raise FlawError(f"line {number} of {SUMS} is not a hash and a file name")
        listed.append((match[2], match[1]))
    return listed


def check_hashes(members: Mapping[str, bytes]) -> str:
    listed = _parse_hashes(members)
    for name, sha256 in listed:
        if name not in members:
            raise FlawError(f"{name} is listed, but was removed")
        if hashlib.sha256(members[name]).hexdigest() != sha256:
            raise FlawError(f"{name} was changed")
    return f"{len(listed)} files have their listed hashes"


def check_nothing_unlisted(members: Mapping[str, bytes]) -> str:
    """Check that no file was added to the bundle, which `sha256sum -c` would not notice."""
    if unlisted := members.keys() - dict(_parse_hashes(members)).keys() - {SUMS, SIGNATURE}:
        raise FlawError(f"{min(unlisted)} was added: it is not in {SUMS}")
    return "every file is listed"


def _keygen(*words: str | Path, data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["ssh-keygen", *words], input=data, capture_output=True, check=False)
    except FileNotFoundError as error:
        raise MissingRequirementError(
            "Signatures need OpenSSH's ssh-keygen. Install it (openssh-client on Debian)."
        ) from error


def check_key(key: Path) -> None:
    """Check that the file is an SSH key, as far as is possible without its passphrase."""
    if not key.is_file() or _keygen("-l", "-f", key).returncode:
        raise BadInputError(
            f"--key {key}: this is no SSH key. Name your private key, or the .pub of one in your "
            "agent; `ssh-keygen -t ed25519` makes one."
        )


def signature(data: bytes, key: Path) -> bytes:
    # The data goes to stdin. Given a file, ssh-keygen would keep an old signature and exit with 0.
    done = _keygen("-Y", "sign", "-n", NAMESPACE, "-f", key, data=data)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1].rstrip(".") if lines else "ssh-keygen gives no reason"
        raise BadInputError(
            f"--key {key}: {reason}. A private key must be readable by you alone, "
            "and a .pub needs its key in the agent (ssh-add)."
        )
    return done.stdout


@contextmanager
def _temporary_files(*contents: bytes) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory(prefix="benchlock-") as folder:
        paths = [Path(folder, str(number)) for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        yield paths


def fingerprint(data: bytes, signature: bytes) -> str:
    """Check a signature, and return the fingerprint of its key, whether trusted or not."""
    with _temporary_files(signature) as [file]:
        done = _keygen("-Y", "check-novalidate", "-n", NAMESPACE, "-s", file, data=data)
    if b"namespace does not match" in done.stderr:
        raise FlawError(f'it was signed for another namespace than "{NAMESPACE}"')
    if done.returncode or not (match := re.search(rb"SHA256:\S+", done.stdout)):
        raise FlawError("the signature does not match the list of hashes")
    return match[0].decode()


def signer(data: bytes, signature: bytes, allowed: str) -> str | None:
    """Return the signer's name, if the list of allowed signers trusts its key for bundles now."""
    with _temporary_files(signature, allowed.encode()) as [file, signers]:
        options = ("-s", file, "-f", signers)
        for name in _keygen("-Y", "find-principals", *options).stdout.decode().splitlines():
            done = _keygen("-Y", "verify", "-n", NAMESPACE, "-I", name, *options, data=data)
            if not done.returncode:
                return name
    return None


def signer_line(key: Path, name: str | None) -> str:
    """Return the line that lists a key as an allowed signer, without the key's comment."""
    if not _NAME.fullmatch(name := name or key.stem):
        raise BadInputError(f'A signer cannot be called "{name}". Give one word with --name.')
    check_key(key)
    public = next(filter(Path.is_file, (Path(f"{key}.pub"), key)))
    match = _KEY.search(read_text(public)) or _KEY.search(_keygen("-y", "-f", key).stdout.decode())
    if not match:
        raise BadInputError(f"--key {key}: its public key cannot be read. Name its .pub file.")
    return f'{name} namespaces="{NAMESPACE}" {match[0]}\n'


def allowed_signers(path: Path, name: str | None) -> str:
    """Read a file as a list of allowed signers, naming a bare key `name` or after the file."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        keys = (item.get("key") if isinstance(item, dict) else item for item in read_json(path))
        text = "\n".join(map(str, keys))
    if "PRIVATE KEY-----" in text:
        raise BadInputError(
            f"{path} is a private key. Name its .pub, and keep this one to yourself."
        )
    name = name or path.stem
    lines = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (key := _KEY.search(line)):
            raise BadInputError(
                f"{path}, line {number}: there is no whole public key. "
                "Write each as NAME ssh-ed25519 AAAA..., on one line."
            )
        if not key.start() and not _NAME.fullmatch(name):
            raise BadInputError(
                f"{path}, line {number}: the key needs a name of one word. Give one with --name."
            )
        lines.append(line if key.start() else f"{name} {line}")
    if not lines:
        log.warning("%s lists no key, so no signer is trusted.", path)
    return "".join(f"{line}\n" for line in lines)

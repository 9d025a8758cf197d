"""Who is trusted: OpenSSH's allowed signers, or bare keys as GitHub serves them."""

import logging
import re
from pathlib import Path

from benchlock.base.errors import BadInputError
from benchlock.base.files import read_json, read_text
from benchlock.bundle import openssh

log = logging.getLogger(__name__)
_KEY = re.compile(r"(ssh|ecdsa|sk)-[\w@.-]+[ \t]+AAAA[\w+/]{40,}=*(?!\S)")
_NAME = re.compile(r"[\w@.+-]+")


def line_for(key: Path, name: str | None) -> str:
    """Return the line that lists a key as an allowed signer, without the key's comment."""
    if not _NAME.fullmatch(name := name or key.stem):
        raise BadInputError(f'A signer cannot be called "{name}". Give one word with --name.')
    openssh.check_key(key)
    public = next(filter(Path.is_file, (Path(f"{key}.pub"), key)))
    if not (match := _KEY.search(read_text(public)) or _KEY.search(openssh.public_key(key))):
        raise BadInputError(f"--key {key}: its public key cannot be read. Name its .pub file.")
    return f'{name} namespaces="{openssh.NAMESPACE}" {match[0]}\n'


def allowed(path: Path, name: str | None) -> str:
    """The file as a list of allowed signers. A bare key gets `name`, or else the file's own."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        keys = (each.get("key") if isinstance(each, dict) else each for each in read_json(path))
        text = "\n".join(map(str, keys))
    if "PRIVATE KEY-----" in text:
        raise BadInputError(
            f"{path} is a private key. Name its .pub, and keep this one to yourself."
        )
    lines = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (key := _KEY.search(line)):
            raise BadInputError(
                f"{path}, line {number}: there is no whole public key. "
                "Write each as NAME ssh-ed25519 AAAA..., on one line."
            )
        if not key.start() and not _NAME.fullmatch(name or path.stem):
            raise BadInputError(
                f"{path}, line {number}: the key needs a name of one word. Give one with --name."
            )
        lines.append(line if key.start() else f"{name or path.stem} {line}")
    if not lines:
        log.warning("%s lists no key, so no signer is trusted.", path)
    return "".join(f"{line}\n" for line in lines)

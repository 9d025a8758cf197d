"""The marks that stand in a stored run for values that are not stored, and filling them in again.

A mark such as `<withheld:3fa9c1d2>` holds an HMAC of its value, under a key that never leaves the
user's account. Equal values get equal marks, so `--resume` notices a change, but nobody without the
key can test a guess, even of a PIN. `<number:...>` stands for a JSON number, and `<folder:...>` for
the folder of an absolute path.
"""

import getpass
import hmac
import json
import os
import re
import secrets
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchlock.base.errors import BadInputError
from benchlock.base.files import sha256_of, write_atomically
from benchlock.manifest import known_settings, placeholders

MARK = re.compile(r"<(withheld|number|folder):([0-9a-f]{8})>")
SERVER_MARK = re.compile(r"server-[0-9a-f]{4}\.invalid")
# These folders are the same on every machine, so a path in them says nothing about the user.
SYSTEM_FOLDERS = frozenset(("usr", "bin", "sbin", "lib", "lib64", "etc", "dev", "sys", "proc"))
_PUBLIC_PLACE = re.compile(
    r"https://(github\.com|gitlab\.com|codeberg\.org)/[\w./-]+|(docker|ghcr|quay|nvcr)\.io|[\w./-]+/[\w./-]*"
)
_ASSIGNMENT = re.compile(r"(--[a-z][a-z0-9_.-]*|(?:-D)?[A-Z][A-Z0-9_]*(?::[A-Z]+)?)=([^=].*)", re.S)


def _private_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state, "benchlock/private")


def _remember(name: str, value: str) -> None:
    with suppress(OSError):
        if not (record := _private_folder() / name).exists():
            write_atomically(record, os.fsencode(value))


@cache
def _key(folder: Path) -> bytes:
    """Return the account's key, or one for this process alone if none can be saved."""
    fresh = secrets.token_bytes(32)
    path = folder / "key"
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = path.with_name(f"key.{os.getpid()}")
            write_atomically(draft, fresh)
            # Linking fails if another process has saved a key meanwhile, and that key is used.
            with suppress(FileExistsError):
                path.hardlink_to(draft)
            draft.unlink()
        return path.read_bytes()
    return fresh


def keyed_hash(value: str) -> str:
    """Return a short hash of a value, which only this account can compute."""
    return hmac.new(_key(_private_folder()), os.fsencode(value), "sha256").hexdigest()[:8]


def _is_absolute_path(text: str) -> bool:
    """Return whether the text is a path, and not a key or a script that begins with a slash."""
    top = re.fullmatch(r"(/[^/\s]+)(/[\w./+@-]*)?", text)
    return os.path.isdir(top[1]) if top else text.startswith("/") and os.path.exists(text)  # noqa: PTH110, PTH112  # pathlib raises on a long word


class Withholder:
    """A Withholder replaces values that may be private with marks, and lists what it replaced."""

    def __init__(self, public: Collection[str] = ()) -> None:
        self._public = public
        self.words: dict[str, str] = {}
        """The stored form of each whole value or word that has a mark in it."""
        self.values: set[str] = set()
        self.folders: dict[str, str] = {}
        """The mark that stands for each withheld folder."""
        self.names: set[str] = set()
        """The flags, variables, headers and fields whose values are withheld."""

    def path(self, text: str) -> str:
        """Return a path with a mark in place of its folder, if it is absolute."""
        path = Path(text)
        if path == Path.home():
            return "~"
        if not path.is_absolute() or not path.parts[2:] or path.parts[1] in SYSTEM_FOLDERS:
            return text
        folder = str(path.parent)
        self.folders[folder] = f"<folder:{keyed_hash(folder)}>"
        return self._record_word(text, f"{self.folders[folder]}/{path.name}")

    def _record_word(self, word: str, stored: str) -> str:
        if stored != word:
            self.words[word] = stored
        return stored

    def _mark(self, name: str, value: str, kind: str = "withheld") -> str:
        self.names.add(name)
        self.values.add(value)
        return self._record_word(value, f"<{kind}:{keyed_hash(value)}>")

    def _value(
        self, key: str, name: str, value: str, kind: str = "withheld", is_suspect: bool = False
    ) -> str:
        """Return the stored form of a value. `key` is the manifest's key that holds it.

        A suspect value is withheld whole, even if it looks like a path or a setting.
        """
        if MARK.search(value):
            return value
        is_public = any(word in self._public for word in (key, name, value))
        if (is_suspect or known_settings.may_be_credential(name, value)) and not is_public:
            return self._mark(name, value, kind)
        for paths in (value.split(":"), [value]):
            if all(map(_is_absolute_path, paths)):
                return self._record_word(value, ":".join(map(self.path, paths)))
        # Placeholders are filled by benchlock, so only the text around them is the user's.
        example = dict.fromkeys(placeholders.NAMES, "1") | {"artifacts": "."}
        plain = placeholders.filled(value, example).removeprefix("127.0.0.1:")
        if is_public or known_settings.is_setting(name, plain):
            return value
        return self._mark(name or key, value, kind)

    def arguments(self, key: str, words: Sequence[str]) -> list[str]:
        """Return the stored form of a program's arguments."""
        stored = []
        flag = ""
        for word in words:
            is_credential = known_settings.may_be_credential(flag, word)
            if known_settings.FLAG.fullmatch(word) and not is_credential:
                stored.append(word)
                flag = word
                continue
            assignment = _ASSIGNMENT.fullmatch(word)
            if assignment and (word.startswith("--") or not is_credential):
                name = assignment[1].removeprefix("-D").partition(":")[0]
                is_cmake_option = key == "build" and word.startswith("-D")
                is_suspect = is_cmake_option and not known_settings.is_cmake_setting(word)
                value = self._value(key, name, assignment[2], is_suspect=is_suspect)
                stored.append(self._record_word(word, f"{assignment[1]}={value}"))
            else:
                stored.append(self._value(key, flag, word))
            flag = ""
        return stored

    def _field(self, key: str, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for inner_name, inner in value.items():
                self._field(key, name if name in self._public else inner_name, inner)
        elif isinstance(value, list):
            for item in value:
                self._field(key, name, item)
        elif isinstance(value, str):
            self._value(key, name, value)
        elif type(value) in (int, float):
            self._value(key, name, json.dumps(value), "number")

    def _route(self, key: str, text: str) -> None:
        path = urlsplit(text).path if key == "url" else text
        parts = (
            part
            if known_settings.ROUTES.fullmatch(part) or key in self._public or MARK.search(part)
            else self._mark(key, part)
            for part in path.split("/")
        )
        self._record_word(text, text.removesuffix(path) + "/".join(parts))

    def _source(self, text: str) -> None:
        """Withhold a repository or an image registry, unless it is a well-known public one."""
        if match := re.fullmatch(r"(git:)([^#]+)(.*)|(image:)([^/]*[.:][^/]*)(/.*)", text, re.I):
            prefix, place, rest = (part for part in match.groups() if part is not None)
            if place.startswith("/"):
                self._record_word(text, prefix + self.path(place) + rest)
            elif (
                re.search(r"[.:]\w|://", place)
                and not _PUBLIC_PLACE.fullmatch(place)
                and not MARK.search(place)
            ):
                self._record_word(text, prefix + self._mark("source", place) + rest)

    def engine(self, table: dict[str, Any]) -> None:
        """Record every value of an engine's table that is to be withheld."""
        for key, value in table.items():
            if key in ("path", "cwd"):
                self.path(value)
            elif key in ("command", "build"):
                self.path(value[0])
                self.arguments(key, value[1:])
            elif key == "source" and key not in self._public:
                self._source(value)
            elif key in ("url", "health"):
                self._route(key, value)
            elif key in ("env", "headers", "extra_body"):
                for name, field in value.items():
                    if not (isinstance(field, dict) and field.keys() == {"env"}):
                        self._field(key, name, field)

    def remember_folders(self) -> None:
        """Save the folders in the account's state, so that its own runs can be repeated."""
        for folder in self.folders:
            _remember(keyed_hash(folder), folder)


def server_mark(host: str) -> str:
    """Return the name that stands for another machine in a stored URL.

    It has enough of a hash for --resume to tell two servers apart, but not enough to name one.
    """
    return f"server-{sha256_of(host)[:4]}.invalid"


def remember_server(host: str) -> None:
    """Save a server's name in the account's state, so that its own runs can be repeated."""
    _remember(f"{server_mark(host)}/{keyed_hash(host)}", host)


def remembered_server(mark: str) -> str | None:
    """Return the host that a mark stands for in a URL, if this account knows of exactly one."""
    hosts = [record.read_text("utf-8") for record in _private_folder().glob(f"{mark}/[!.]*")]
    if len(hosts) != 1:
        return None
    return f"[{hosts[0]}]" if ":" in hosts[0] else hosts[0]


def map_leaves(data: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a JSON value in which `change` has been applied to every scalar."""
    if isinstance(data, dict):
        return {key: map_leaves(value, change) for key, value in data.items()}
    if isinstance(data, list):
        return [map_leaves(item, change) for item in data]
    return change(data)


def _marks_in(place: str, data: Any) -> Iterator[tuple[re.Match[str], str]]:
    """Yield every mark in a JSON value, with a description of where it stands."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield from _marks_in(f"{place}.{key}", value)
    elif isinstance(data, list):
        for before, item in zip(["", *data], data, strict=False):
            is_flag = isinstance(before, str) and known_settings.FLAG.fullmatch(before)
            yield from _marks_in(f"{place}, after {before}" if is_flag else place, item)
    elif isinstance(data, str):
        for mark in MARK.finditer(data):
            yield mark, place if mark[0] == data else f"{place}, in {data!r}"


def _variable(tag: str) -> str:
    return f"BENCHLOCK_VALUE_{tag.upper()}"


def _known_value(mark: re.Match[str]) -> str | None:
    if (value := os.environ.get(_variable(mark[2]))) is not None:
        return value
    with suppress(OSError):
        return os.fsdecode((_private_folder() / mark[2]).read_bytes())
    return None


def ask_for(needed: Iterable[tuple[str, Any]], source: object) -> None:
    """Ask for the values that are withheld from these parts of a manifest, each under its name."""
    missing: dict[str, tuple[str, str]] = {}
    for name, data in needed:
        for mark, place in _marks_in(name, data):
            if _known_value(mark) is None:
                what = "the folder" if mark[1] == "folder" else "the value"
                printable = "".join(filter(str.isprintable, place))
                missing.setdefault(_variable(mark[2]), (mark[1], f"{what} of {printable}"))
    if missing and not (sys.stdin and sys.stdin.isatty()):
        lines = "".join(f"\n  export {name}=...  # {what}" for name, (_, what) in missing.items())
        raise BadInputError(
            f"{source} was stored without some values that may be private. "
            f"Set these variables to your own, and run the command again:{lines}"
        )
    for variable, (kind, what) in missing.items():
        print(f"Enter {what}, which was not stored:", file=sys.stderr)
        os.environ[variable] = input() if kind == "folder" else getpass.getpass("")


def filled(data: Any) -> Any:
    """Return a JSON value in which every mark whose value has been given is replaced by it."""

    def replacement(mark: re.Match[str]) -> str:
        value = _known_value(mark)
        if value is None:
            return mark[0]
        return str(Path(value).expanduser().absolute()) if mark[1] == "folder" else value

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        text = MARK.sub(replacement, leaf)
        if leaf.startswith("<number:"):
            with suppress(ValueError):
                return json.loads(text)
        return text

    return map_leaves(data, fill)

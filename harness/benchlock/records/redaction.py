"""Removing secrets, private paths, and host and user names from everything that is stored."""

import getpass
import json
import logging
import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

from pydantic import Field

from benchlock.base.validation import Record
from benchlock.manifest import known_settings, placeholders, withheld
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.overrides import parse_value
from benchlock.manifest.params import Params
from benchlock.manifest.withheld import MARK, SYSTEM_FOLDERS, Withholder, map_leaves

log = logging.getLogger(__name__)
# A build inherits the shell's variables. They are never stored, but its errors may echo them.
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASS|PASSWORD|PASSWD|PAT)($|_)", re.I)
# A text of this length does not occur by chance. A shorter one is looked for only as a whole word.
_DISTINCT_LENGTH = 8
# Error messages quote at most this many characters of what an engine said.
_LONGEST_QUOTE = 300
_ALWAYS_REDACTED = {
    r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}": "GPU-<uuid>",
    r"MIG-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}": "MIG-<uuid>",
    r"\bhf_[A-Za-z0-9]{30,}": "<secret>",
    r"(?<=://)[^/@\s]+@": "<secret>@",
}
# Under these keys, records hold the values of a manifest's engines and arguments.
_VALUE_KEYS = frozenset(
    "command build args server_args env headers extra_body request url health".split()
)
# Under these keys, records hold text that an engine, a server or the operating system wrote.
_FOREIGN_KEYS = frozenset(
    """error setup_errors skipped lacks reason report version probe models_answered other_models
    finish_reason unbuilt""".split()
)


def _spellings(value: str) -> Iterator[str]:
    """Yield the forms in which a program may echo a value, or the secret part of one."""
    parts = [value, *re.findall(r"[\w.+/~-]+", value), *re.findall(r"[^\s'\"]+", value)]
    for part in parts:
        is_word = re.fullmatch(r"[a-zA-Z][a-z]{0,11}", part) or known_settings.FLAG.fullmatch(part)
        if part != value and (is_word or known_settings.is_setting("", part)):
            continue
        if len(part.encode(errors="replace")) >= len("1234"):
            yield from (part, json.dumps(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1])
            yield from (repr(part)[1:-1], ascii(part)[1:-1], repr(os.fsencode(part))[2:-1])
            yield from (quote(os.fsencode(part)), quote(os.fsencode(part), safe=""))


def _pattern_for_echo(text: str) -> str:
    """Return a pattern for the text, and for its start where a message was cut short."""
    if len(text) < _DISTINCT_LENGTH and text.isascii():
        return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
    cuts = (re.escape(text[:end]) for end in range(min(len(text), _LONGEST_QUOTE), 3, -1))
    return rf"{re.escape(text)}|(?={re.escape(text[:4])})(?:{'|'.join(cuts) or '(?!)'})(?=$|;)"


@cache
def _announce(names: tuple[str, ...]) -> None:
    log.info(
        "The values of %s may be private, so they are not stored, and `reproduce` will ask for "
        "them. To store those that are not private, list them at the top of the manifest: "
        "public = %s",
        ", ".join(names),
        json.dumps(names[:1]),
    )


@lru_cache(maxsize=256)
def _without_known_patterns(text: str) -> str:
    """Mask what is private on any machine. A plan repeats the same few words in every cell."""
    for pattern, mark in _ALWAYS_REDACTED.items():
        text = re.sub(pattern, mark, text)
    return text


class Redactor(Record):
    """A Redactor rewrites records and logs before they are stored. It is idempotent."""

    secrets: list[str] = Field(repr=False)
    """The values of variables that hold keys, which are replaced wherever they stand."""
    echoes: list[str] = Field(default_factory=list, repr=False)
    """The spellings of withheld values, which are replaced in what an engine or a server said."""
    home: str
    user: str
    host: str
    words: dict[str, str] = Field(default_factory=dict, repr=False)
    """The stored form of each of the manifest's values that is withheld in whole or in part."""
    folders: dict[str, str] = Field(default_factory=dict)
    """The mark for the folder of each absolute path in the manifest."""
    top_folders: list[str] = Field(default_factory=list)
    """The folders at the root of this machine, by which any other absolute path is known."""
    servers: list[str] = Field(default_factory=list)
    """The names of other machines in the manifest's URLs."""

    @classmethod
    def for_this_machine(cls) -> Self:
        """Return the redactor for text that has no manifest, such as an imported table."""
        user = ""
        with suppress(KeyError, OSError):
            user = getpass.getuser()
        secrets = [
            value
            for name, value in os.environ.items()
            if _SECRET_NAME.search(name) and len(value) >= _DISTINCT_LENGTH
        ]
        home = str(Path.home()).rstrip("/")
        return cls(secrets=secrets, home=home, user=user, host=socket.gethostname())

    @classmethod
    def for_manifest(cls, manifest: Manifest, cells: Iterable[Params] = ()) -> Self:
        """Return the redactor for everything that is stored about a run of this manifest.

        The cells matter where they have `args` that the manifest lacks, as an A/B's base may.
        """
        models = manifest.models.values()
        engines = manifest.engines.values()
        model_names = [name for model in models for name in (*model.names, model.hub) if name]
        withholder = Withholder({*manifest.public, *model_names})
        for engine in engines:
            withholder.engine(engine.model_dump(exclude_defaults=True))
        for model in models:
            withholder.path(model.path or "")
        for arguments in {*manifest.argument_lists, *(tuple(params.args) for params in cells)}:
            withholder.arguments("args", arguments)
        withholder.remember_folders()
        if withholder.names:
            _announce(tuple(sorted(withholder.names)))

        machine = cls.for_this_machine()
        variables = (name for engine in engines for name in engine.variables.values())
        keys = [os.environ.get(name, "").strip() for name in variables]
        secrets = {key for key in (*machine.secrets, *keys) if len(key) >= _DISTINCT_LENGTH}
        echoes = {text for value in (*keys, *withholder.values) for text in _spellings(value)}
        # The manifest's names must survive a placeholder key such as "lm-studio".
        names = "\n".join([*manifest.engines, *manifest.models, *model_names])
        hosts = [str(urlsplit(e.url).hostname) for e in engines if e.url and e.external == "remote"]
        for host in hosts:
            withheld.remember_server(host)
        top_folders = {path.name for path in Path("/").glob("*/")} - SYSTEM_FOLDERS
        return machine.model_copy(
            update={
                "secrets": sorted(secret for secret in secrets if secret not in names),
                "echoes": sorted(echo for echo in echoes if echo not in names),
                "words": withholder.words,
                "folders": withholder.folders,
                "top_folders": sorted(top_folders),
                "servers": list(dict.fromkeys(hosts)),
            }
        )

    def data(self, value: Any) -> Any:
        """Return a record's JSON as it may be stored.

        Bare names of the user and the host stay, since a host may be called "llama" or "cpu".
        """
        if isinstance(value, dict):
            return {key: self._field(key, field) for key, field in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if not isinstance(value, str):
            return value
        if value[:4].lower() == "set:":
            return value[:4] + self._setting(value[4:])
        return self._text(value)

    def prose(self, text: str) -> str:
        """Return an engine's log or an error message as it may be stored."""
        text = self._foreign(text)
        hosts = dict.fromkeys((self.host, *self.servers), "<host>")
        for name, mark in ({self.user: "<user>"} | hosts).items():
            if name:
                text = re.sub(rf"(?<![\w.<-]){re.escape(name)}(?![\w-])", mark, text)
        return text

    def _field(self, key: str, value: Any) -> Any:
        if key in _VALUE_KEYS:
            return map_leaves(value, self._word)
        if key in _FOREIGN_KEYS:
            return map_leaves(
                value, lambda leaf: self._foreign(leaf) if type(leaf) is str else leaf
            )
        if key == "source" and isinstance(value, str):
            return self.data(self._known_word(value))
        if key == "settings" and isinstance(value, list):
            return [self._setting(setting) for setting in value]
        return self.data(value)

    def _setting(self, setting: str) -> str:
        """Return the KEY=VALUE of an A/B's side. Its value may be TOML, with escapes."""
        key, equals, text = setting.partition("=")
        value = parse_value(text.strip())
        stored = self.words.get(text.strip()) or map_leaves(value, self._known_word)
        if stored != value:
            text = stored if isinstance(stored, str) else json.dumps(stored, ensure_ascii=False)
        return key + equals + self._foreign(text)

    def _known_word(self, leaf: Any) -> Any:
        return self.words.get(str(leaf), leaf)

    def _word(self, leaf: Any) -> Any:
        if str(leaf) in self.words:
            return self._text(self.words[str(leaf)])
        if not isinstance(leaf, str):
            return leaf
        # In the command that a launch records, the placeholders have been filled.
        for pattern, stored in self._filled_words:
            if pattern.fullmatch(leaf):
                return stored
        return self._without_folders(self._text(leaf))

    def _foreign(self, text: str) -> str:
        if self.echoes:
            text = self._echo_pattern.sub(lambda match: match["mark"] or "<secret>", text)
        return self._without_folders(self._text(text))

    def _without_folders(self, text: str) -> str:
        if not self.top_folders or "/" not in text:
            return text
        tops = "|".join(map(re.escape, self.top_folders))
        return re.sub(rf"(?<![\w.~>}}/-])/({tops})(/[^/\s'\":,]+)*(?=/)", "<folder>", text)

    def _text(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "<secret>")
        folders = self.folders | {self.home: "~"} if "/" in text else {}
        for folder in sorted(filter(None, folders), key=len, reverse=True):
            whole = rf"(?<![\w.~>-]){re.escape(folder)}(?![\w.-])"
            text = re.sub(whole, folders[folder], text)
        if "/" in text and self.user:
            text = re.sub(rf"(/[^/\s]+/){re.escape(self.user)}(?=/)", r"\1<user>", text)
        for server in self.servers:
            named = rf"(?i)(?<=://)\[?{re.escape(server)}]?(?![\w.-])"
            text = re.sub(named, withheld.server_mark(server), text)
        return _without_known_patterns(text)

    @cached_property
    def _echo_pattern(self) -> re.Pattern[str]:
        patterns = map(_pattern_for_echo, sorted(self.echoes, key=len, reverse=True))
        return re.compile("|".join([f"(?P<mark>{MARK.pattern})", *patterns]), re.MULTILINE)

    @cached_property
    def _filled_words(self) -> list[tuple[re.Pattern[str], str]]:
        anything = dict.fromkeys(placeholders.NAMES, "\0")
        templates = ((placeholders.filled(w, anything), s) for w, s in self.words.items())
        return [
            (re.compile(".*".join(map(re.escape, template.split("\0"))), re.DOTALL), stored)
            for template, stored in templates
            if "\0" in template
        ]

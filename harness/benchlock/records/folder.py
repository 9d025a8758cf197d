"""A run's folder, and the journal of launches in it."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlock.base.errors import BadInputError
from benchlock.base.files import read_json, write_atomically
from benchlock.base.validation import parse
from benchlock.records.plan import Plan
from benchlock.records.redaction import Redactor
from benchlock.records.result import OF_JOURNAL, OF_RUN, require_known
from benchlock.records.samples import Entry

log = logging.getLogger(__name__)
# This file marks the folder that holds the run folders of a fleet's hosts.
FLEET = "fleet.json"
_SET_ASIDE = ".damaged"
# This must not match a file manager's "000001 copy.json", which would count its launch twice.
_NUMBERED = re.compile(rf"[0-9]+\.json(\{_SET_ASIDE})?")


def parse_plan(data: Any, source: object) -> Plan:
    return parse(Plan, require_known(data, OF_RUN, source), source)


def parse_entry(data: Any, source: object) -> Entry:
    return parse(Entry, require_known(data, OF_JOURNAL, source), source)


def _entry_in(path: Path) -> Entry | None:
    """Return the journal entry in a file, or None if the file is damaged."""
    try:
        return parse_entry(read_json(path), path)
    except BadInputError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        return None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.json"

    @property
    def lock_file(self) -> Path:
        return self.path / "manifest.lock"

    @property
    def logits(self) -> Path:
        """The folder that holds the references' logits while quality cells are still to run."""
        return self.path / "logits"

    def plan(self) -> Plan:
        return parse_plan(read_json(self.plan_file), self.plan_file)

    def numbered_files(self) -> list[Path]:
        """Return the journal's files, including the damaged ones that were set aside."""
        return sorted(p for p in self.path.glob("journal/*") if _NUMBERED.fullmatch(p.name))

    def journal_files(self) -> list[Path]:
        return [path for path in self.numbered_files() if path.suffix != _SET_ASIDE]

    def journal(self) -> list[Entry]:
        """Return the launches whose files are whole, and warn of the others. No file is changed."""
        entries = {path: _entry_in(path) for path in self.journal_files()}
        for path, entry in entries.items():
            if not entry:
                log.warning("%s is damaged, so its launch is left out. --resume repeats it.", path)
        return list(filter(None, entries.values()))

    def damaged(self) -> list[Path]:
        return [path for path in self.journal_files() if not _entry_in(path)]

    def set_aside_damaged(self) -> None:
        for path in self.damaged():
            kept = path.replace(f"{path}{_SET_ASIDE}")
            log.warning(
                "%s is damaged. It is set aside as %s, and its launch is repeated.", path, kept.name
            )

    def next_number(self) -> int:
        """Return an unused number for a launch, since it seeds prompts that a server may cache."""
        numbers = (int(path.name.partition(".")[0]) for path in self.numbered_files())
        return 1 + max(numbers, default=0)

    def append(self, number: int, entry: Entry, redactor: Redactor) -> None:
        """Write a launch to a file of its own, so that a crash cannot damage an earlier one."""
        data = redactor.data(entry.model_dump(mode="json", exclude_none=True))
        write_atomically(self.path / f"journal/{number:06}.json", json.dumps(data) + "\n")

"""Write the JSON schemas from the pydantic models: `python tools/write_schemas.py [FOLDER]`."""

import json
import sys
from pathlib import Path

from benchlock.base import shipped, validation

if __name__ == "__main__":
    # Only the schemas need the fields' docstrings, and reading them would slow every command.
    for base in (validation.Record, validation.Typed):
        base.model_config["use_attribute_docstrings"] = True
    from benchlock.manifest.manifest import Manifest
    from benchlock.records.result import Result

    folder = Path(sys.argv[1]) if sys.argv[1:] else shipped.SCHEMAS
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    for name, model in (("manifest", Manifest), ("result", Result)):
        text = json.dumps(dialect | model.model_json_schema(), indent=2) + "\n"
        (folder / f"{name}.schema.json").write_text(text, encoding="utf-8")

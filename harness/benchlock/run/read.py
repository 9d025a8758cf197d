"""The read step: find the manifest that the user named, and check it."""

from pathlib import Path

from benchlock.base import shipped
from benchlock.base.errors import BadInputError, MissingRequirementError, nearest
from benchlock.base.spelling import fixed_word
from benchlock.base.toml_text import read_toml
from benchlock.base.validation import parse
from benchlock.manifest.document import Document
from benchlock.manifest.manifest import SCHEMA, Manifest
from benchlock.recipes.card_names import card_name, image_spelled, suggestion
from benchlock.recipes.catalog import catalog


def open_manifest(name: str) -> Document:
    """Return the manifest in the file `name`, or the built-in manifest of that name."""
    built_in = {path.stem: path for path in shipped.MANIFESTS.glob("*.toml")}
    path = Path(name).expanduser()
    if not path.is_file() and not path.suffix and "/" not in name:
        if (stem := fixed_word(name, built_in)) not in built_in:
            raise BadInputError(
                f'No file or built-in manifest is named "{name}". {nearest(name, built_in)}'
            )
        path = built_in[stem]
    data = read_toml(path)
    if isinstance(data.get("schema"), int) and data["schema"] > SCHEMA:
        raise MissingRequirementError(
            f"{path}: schema {data['schema']} needs a later benchlock. Upgrade it."
        )
    manifest = parse(Manifest, data, path)
    names = {table: card_name(table) or image_spelled(table) for table in manifest.hardware}
    document = Document(path, manifest, names)
    # A mistake in an override shows now, and not only on the card or host that it is for.
    for hardware in manifest.hardware:
        if not card_name(hardware) and not catalog().recipe_of(names[hardware]):
            hint = suggestion(hardware, catalog().images)
            raise BadInputError(f'{path}, hardware: unknown card or image "{hardware}". {hint}')
        document.variant([hardware])
    for host in manifest.hosts:
        document.variant([], host=host)
    return document

"""The pydantic base classes: for what benchlock writes, and for what a person types."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class Record(BaseModel):
    """Data that benchlock writes. Unknown fields are ignored, so later releases can add some."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Typed(Record):
    """Data that a person types, in which an unknown key or a wrong type is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, validate_by_name=False)

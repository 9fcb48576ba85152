"""The base class of user settings and stored manifests."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from thyroscope.errors import UsageError


class Settings(BaseModel):
    """An immutable, validated model. An invalid value raises `UsageError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            field_name = " ".join(map(str, first_error["loc"])).replace("_", " ")
            raise UsageError(f"{field_name} cannot be {first_error['input']!r:.60}: {first_error['msg']}.") from None

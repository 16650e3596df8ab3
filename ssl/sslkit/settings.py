"""The base of every component's typed settings, and the field types they share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


class Settings(BaseModel):
    """Keyword-only, immutable, and strict about names."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def parse_seconds(value: Any) -> Any:
    """Read `90s`, `10m`, `1h30m` or `04:00:00`. A bare number is seconds."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text)
    if clock:
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), _SECONDS_PER_UNIT.values(), strict=True))
    if re.fullmatch(f"(?:{_AMOUNT})+", text):
        return sum(float(amount) * _SECONDS_PER_UNIT[unit[0]] for amount, unit in re.findall(_AMOUNT, text))
    raise ValueError("write a time such as 90s, 10m, 1h30m or 04:00:00")


Fraction = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]


def flatten_config(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten_config(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat

"""Frozen settings that accept values as people type them and name the cause when they cannot."""

import dataclasses
import difflib
import functools
import math
import numbers
import re
import types
import typing
from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal, Self

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "none"}


def fold(name: object) -> str:
    """Return `name` without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", str(name)).lower()


def choose(name: object, choices: Iterable[str], what: str) -> str:
    """Return the choice that `name` spells, ignoring letter case, spaces, hyphens and underscores."""
    folded = {fold(choice): choice for choice in choices}
    if fold(name) in folded:
        return folded[fold(name)]
    raise ValueError(_unknown(name, folded.values(), what))


def _unknown(name: object, choices: Iterable[str], what: str) -> str:
    folded = {fold(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(fold(name), folded, n=1)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return f"Unknown {what} {name!r}.{hint} Valid choices: {', '.join(folded.values()) or '(none)'}."


def match_keys(data: Mapping[Any, Any], choices: Iterable[str], what: str) -> dict[str, Any]:
    """Return `data` under the proper spelling of each key."""
    choices = list(choices)
    matched = {}
    for typed, value in data.items():
        key = choose(typed, choices, what)
        if key in matched:
            raise ValueError(f"The {what} {key!r} is given twice.")
        matched[key] = value
    return matched


def _convert(value: Any, kind: Any) -> Any:
    """Return `value` as one type; `dataclasses.MISSING` if it is not of that type."""
    text = value.strip().lower() if isinstance(value, str) else None
    if kind is type(None):
        return None if value is None or text in ("none", "null") else dataclasses.MISSING
    if kind is bool:
        return _TRUTH.get(text or str(value).lower(), dataclasses.MISSING)
    if kind in (int, float):
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            return dataclasses.MISSING
        try:
            number = float(value)
        except (ValueError, OverflowError):
            return dataclasses.MISSING
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            return dataclasses.MISSING
        if kind is int and re.fullmatch(r"\s*[+-]?\d+\s*", str(value)):
            return int(str(value))  # A float would lose the last digits of a long seed.
        return kind(number)
    if typing.get_origin(kind) is Literal:
        return {fold(choice): choice for choice in typing.get_args(kind)}.get(fold(value), dataclasses.MISSING)
    if not isinstance(kind, type) or kind is Any or typing.get_origin(kind):
        return tuple(value) if typing.get_origin(kind) is tuple and isinstance(value, list) else value
    if issubclass(kind, Settings) and isinstance(value, Mapping):
        return kind.from_dict(value)
    return value if isinstance(value, kind) else dataclasses.MISSING


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(kind)))
    return _KINDS.get(kind) or f"a {kind.__name__}"


def coerce(value: Any, annotation: Any, label: str, valid: str | None = None) -> Any:
    """Return `value` as the first type of `annotation` that it can be read as."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    for kind in kinds:
        converted = _convert(value, kind)
        if converted is not dataclasses.MISSING:
            return converted
    raise ValueError(f"{label} must be {valid or ' or '.join(map(_describe, kinds))}, not {value!r}.")


_annotations = functools.cache(typing.get_type_hints)


def one_of(values: Container[Any], valid: str, default: Any) -> Any:
    """Return a field that takes only `values`, which `valid` puts into words."""
    return dataclasses.field(default=default, metadata={"values": values, "valid": valid})


@dataclasses.dataclass(frozen=True)
class Settings:
    """This is the base of frozen dataclasses whose fields are coerced to their annotated types and then validated."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Python's own error for an unknown keyword lists no valid ones.
        for key in kwargs.keys() - cls.field_names():
            raise TypeError(_unknown(key, cls.field_names(), f"{cls.__name__} setting"))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        annotations = _annotations(type(self))  # type: ignore[arg-type]
        for field in dataclasses.fields(self):
            name = field.name
            label = f"{type(self).__name__}: {name}"
            value = coerce(getattr(self, name), annotations[name], label, field.metadata.get("valid"))
            object.__setattr__(self, name, value)
            if "values" in field.metadata:
                self.require(value in field.metadata["values"], name, field.metadata["valid"])
        self.validate()

    def validate(self) -> None:
        """Check the settings' ranges with `require`. Construction calls it, and a subclass overrides it."""

    def require(self, holds: bool, name: str, valid: str) -> None:
        """Refuse a setting unless a condition holds.

        Args:
            holds: The condition.
            name: The setting's name.
            valid: What the setting must be, in words.

        Raises:
            ValueError: The condition is false.
        """
        if not holds:
            raise ValueError(f"{type(self).__name__}: {name} must be {valid}, not {getattr(self, name)!r}.")

    @classmethod
    def field_names(cls) -> list[str]:
        """Return the names of the settings."""
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Build the settings from plain data, such as `to_dict` returns.

        Args:
            data: The values by name. Names ignore letter case, spaces, hyphens and underscores, and values may be text.

        Returns:
            An instance of this class.

        Raises:
            ValueError: A name is unknown or is given twice, or a value is invalid.
        """
        return cls(**match_keys(data, cls.field_names(), f"{cls.__name__} setting"))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as plain data, with a nested dict for nested settings."""
        values = {name: getattr(self, name) for name in self.field_names()}
        return {name: value.to_dict() if isinstance(value, Settings) else value for name, value in values.items()}

"""The forms in which a config is written: presets, spec strings, mappings, and the variable `GRADCOMP_CONFIG`.

A spec string is `name:key=value,...`, then `;pattern=spec` for each override.
"""

import dataclasses
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from gradcomp_lightning.methods import CompressionMethod
from gradcomp_lightning.methods.base import METHODS, method_name
from gradcomp_lightning.settings import Settings, match_keys

PRESETS = {
    "default": "powersgd:bits=4",
    "fast-link": "quantization:bits=2,local_steps=3",
    "slow-link": "signsgd:block_size=256,local_steps=6",
    "very-slow-link": "topk:k=0.0625,block_size=16,bits=1,local_steps=6",
    "auto": "default:auto=true",
}
_NESTED = (Mapping, list, tuple)
# The levels of a config, and the values on one level.
_DEEPEST, _WIDEST = 32, 100_000


def parse_spec(text: str) -> dict[str, Any]:
    """A spec string as a mapping of strings."""
    head, *tails = text.split(";")
    name, _, pairs = head.partition(":") if "=" not in head.partition(":")[0] else ("", "", head)
    data: dict[str, Any] = {"method": name.strip()} if name.strip() else {}
    data.update(_pairs(pairs.split(","), text, "key=value"))
    if overrides := _pairs(tails, text, "pattern=method"):
        data["overrides"] = overrides
    if not data:
        raise ValueError("The compression spec is empty. Write, for example, 'default' or 'topk:k=0.01'.")
    return data


def _pairs(items: Sequence[str], text: str, form: str) -> dict[str, str]:
    pairs = {}
    for item in filter(str.strip, items):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise ValueError(f"In the compression spec {text!r}, {item.strip()!r} must have the form {form}.")
        if key in pairs:
            raise ValueError(f"In the compression spec {text!r}, {key!r} is given twice.")
        pairs[key] = value
    return pairs


def check_nesting(data: object) -> None:
    """Refuse data that no config needs, and that reading or printing would never finish. YAML's aliases can make it."""
    level = [data]
    for _ in range(_DEEPEST):
        parts = (each.values() if isinstance(each, Mapping) else each for each in level if isinstance(each, _NESTED))
        level = list(itertools.islice(itertools.chain.from_iterable(parts), _WIDEST))
        if len(level) == _WIDEST:
            break
    if level:
        raise ValueError("The config refers to itself, or is nested too deeply.")


def load_document(text: str | bytes, is_json: bool = False) -> Any:
    """Parse YAML or JSON. Whatever is wrong with it raises ValueError."""
    try:
        data = json.loads(text) if is_json else yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("The config is nested too deeply.") from None
    check_nesting(data)
    return data


def read_settings(data: Mapping[str, Any], config_keys: Sequence[str]) -> dict[str, Any]:
    """Sort a mapping's keys into the method's and the config's: {"method": instance, config key: value, ...}."""
    check_nesting(data)
    typed = [key for key in data if str(key).strip().lower() == "method"]
    chosen: Any = data[typed[0]] if typed else "default"
    rest = {key: value for key, value in data.items() if key not in typed[:1]}
    if isinstance(chosen, type) and issubclass(chosen, CompressionMethod):
        chosen = chosen.name
    if isinstance(chosen, str) and not set(chosen) & set(":;="):
        name = method_name(chosen, PRESETS)
        chosen = PRESETS.get(name) or METHODS[name]
    if isinstance(chosen, str | Mapping):
        inner = read_settings(parse_spec(chosen) if isinstance(chosen, str) else chosen, config_keys)
        chosen = inner.pop("method")
    elif hasattr(chosen, "codec"):
        inner = {}
    else:
        raise ValueError(f"A compression method must be a method, a spec string or a mapping, not {chosen!r}.")
    own_keys = chosen.field_names()
    settings = match_keys(
        chosen.without_aliases(rest),
        [*own_keys, *(key for key in config_keys if key != "method")],
        f"{chosen.name} setting",
    )
    own = {key: settings.pop(key) for key in own_keys if key in settings}
    method = chosen(**own) if isinstance(chosen, type) else dataclasses.replace(chosen, **own)
    return {"method": method, **inner, **settings}


def read_method(value: object) -> CompressionMethod:
    """A method from an instance, a spec string or a mapping."""
    if isinstance(value, CompressionMethod):
        return value
    return read_settings(value if isinstance(value, Mapping) else {"method": value}, ())["method"]


def _changed(settings: Settings, base: Settings | None = None) -> list[str]:
    """The settings that differ from those of `base`, or else from their defaults."""
    fields = (field for field in dataclasses.fields(settings) if field.name not in ("method", "overrides"))
    values = ((f.name, getattr(settings, f.name), getattr(base, f.name) if base else f.default) for f in fields)
    return [f"{name}={value}" for name, value, usual in values if value != usual]


def _joined(name: str, pairs: list[str], overrides: Mapping[str, CompressionMethod]) -> str:
    tails = "".join(f";{pattern}={format_spec(other, None, {})}" for pattern, other in overrides.items())
    return name + (f":{','.join(pairs)}" if pairs else "") + tails


def format_spec(method: CompressionMethod, config: Settings | None, overrides: Mapping[str, CompressionMethod]) -> str:
    return _joined(method.name, _changed(method) + (_changed(config) if config else []), overrides)


def describe(config: Any) -> str:
    """A `CompressionConfig` as a spec string for messages: as the user wrote it, or else by the name of its preset."""
    if written := getattr(config, "written", ""):
        return written
    for name in PRESETS:
        preset = config.from_dict({"method": name})
        if (preset.method, preset.auto, preset.local_steps > 1) == (config.method, config.auto, config.local_steps > 1):
            return _joined(name, _changed(config, preset), dict(config.overrides))
    return config.to_spec()


VARIABLE = "GRADCOMP_CONFIG"
SECTIONS = COMPRESSION, PROCESSING = "gradient_compression", "gradient_processing"


def read_environment() -> dict[str, Any]:
    """The sections that the variable sets. It holds a spec string, or a YAML or JSON mapping in braces.

    The mapping is of the compression settings, or of the sections as they stand in a config file.
    """
    text = os.environ.get(VARIABLE, "").strip()
    if not text.startswith("{"):
        return {COMPRESSION: text} if text else {}
    try:
        data = load_document(text)
    except ValueError as error:
        raise ValueError(f"{VARIABLE} starts with a brace, but is not a YAML or JSON mapping: {error}") from None
    if any(str(key).lower().startswith("gradient") for key in data):
        return match_keys(data, SECTIONS, f"{VARIABLE} section")
    return {COMPRESSION: data}

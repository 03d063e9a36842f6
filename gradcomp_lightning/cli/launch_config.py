"""The launcher's settings: reading an Accelerate config file that also has our sections, and checking those."""

import contextlib
import pathlib
from collections.abc import Mapping
from typing import Any

from accelerate.utils import DistributedType

from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.integrations.huggingface import internals
from gradcomp_lightning.methods.base import method_name
from gradcomp_lightning.settings import choose, coerce, fold, match_keys
from gradcomp_lightning.spec import COMPRESSION, PRESETS, PROCESSING, SECTIONS, load_document, parse_spec

_TYPES = internals.config_file_types()


def read_config(path: pathlib.Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return Accelerate's settings, as its own reader wants them, and our sections."""
    try:
        data = load_document(path.read_bytes(), is_json=path.suffix == ".json")
    except ValueError as error:
        raise ValueError(f"{path} cannot be parsed: {error}") from None
    if not isinstance(data, dict):
        raise ValueError(f"{path} must hold `key: value` lines, as `accelerate config` writes them.")
    if data.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise ValueError("SageMaker jobs cannot be launched from here. Call enable_compression() in the script.")
    data = match_keys(data, [*SECTIONS, *_TYPES, *internals.CONVERTED_CONFIG_KEYS], "config key")
    sections = {name: data.pop(name) for name in SECTIONS if name in data}
    if "distributed_type" not in data:
        raise ValueError(f"{path} must set distributed_type, for example to MULTI_GPU or MULTI_CPU.")
    settings = {key: _accelerate_value(key, value) for key, value in data.items()}
    return settings, _read_switches(sections)


def _accelerate_value(key: str, value: Any) -> Any:
    if key in ("distributed_type", "mixed_precision") and value is False:  # YAML reads a bare `no` as false.
        value = "no"
    if key == "distributed_type":
        return choose(value, [kind.value for kind in DistributedType], key)
    if value is not None and _TYPES.get(key) in (int, bool, int | None, bool | None):
        return coerce(value, _TYPES[key], key)
    if key == "gpu_ids" and value is not None:
        return str(value)
    return value


def _read_switches(sections: dict[str, Any]) -> dict[str, Any]:
    """A section that is empty, true or false stands for its defaults, or for switching it off."""
    for name, on, off in ((COMPRESSION, "default", "none"), (PROCESSING, {}, None)):
        if name in sections and (sections[name] is None or isinstance(sections[name], bool)):
            sections[name] = off if sections[name] is False else on
    return sections


def check_compression(section: Any) -> list[str]:
    """Check the compression section as far as that is possible without running the script, which may define a method.

    Returns:
        The method names that are unknown here. The keys that may be such a method's own are left to the ranks too.

    Raises:
        ValueError: Anything else is wrong.
    """
    unknown_names: list[str] = []
    checkable, _ = _without_unknown_methods(section, unknown_names)
    resolve_config(checkable)
    return unknown_names


def _without_unknown_methods(settings: Any, unknown_names: list[str]) -> tuple[Any, bool]:
    """Put "none" in the place of each unknown method in a name, spec or mapping, and add its name to the list.

    Returns:
        The new settings, and whether their main method, as opposed to an override, was replaced.
    """
    if isinstance(settings, str) and set(settings) & set(":;="):
        settings = parse_spec(settings)
    if isinstance(settings, str) and settings.strip() and not _is_known(settings):
        unknown_names.append(settings)
        return "none", True
    if not isinstance(settings, Mapping):
        return settings, False

    result, replaced = dict(settings), False
    for key, value in settings.items():
        if fold(key) == "method":
            result[key], replaced = _without_unknown_methods(value, unknown_names)
        elif fold(key) == "overrides":
            with contextlib.suppress(TypeError, ValueError):  # `resolve_config` names what is wrong with them.
                overrides = dict(value).items()
                result[key] = {pattern: _without_unknown_methods(each, unknown_names)[0] for pattern, each in overrides}
    if replaced:
        config_keys = {fold(name) for name in CompressionConfig.field_names()}
        result = {key: value for key, value in result.items() if fold(key) in config_keys}
    return result, replaced


def _is_known(name: str) -> bool:
    try:
        method_name(name, PRESETS)
    except ValueError:
        return False
    return True

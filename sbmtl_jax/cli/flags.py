"""absl flags, generated from the fields of the configuration classes."""

import dataclasses
import re
import types
import typing
import weakref
from collections.abc import Sequence
from typing import Any

from absl import flags

from sbmtl_jax.config import ENCODERS_HELP, Count
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.sets import ImageSet, LabelColumns
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.registry import METHODS

_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
METHOD_CHOICES = f" <{'|'.join(METHODS)}>"
LABELLED_IMAGES = "class folders, a label file, a benchmark's download, tfds:NAME or digits"
_COLUMN_HELP = {
    "image_column": "In a label file, the column of file names.",
    "label_column": "In a label file, the column of classes.",
    "group_column": "In a label file, a column (patient, lesion) whose images must stay together.",
    "image_folder": "The folder of a label file's images.",
}
COLUMNS = tuple(_COLUMN_HELP)
# A second one would silently take the place of the first, where a user means both.
_ONLY_ONCE = (
    "data",
    "validation_data",
    "query",
    "classifier",
    "encoders",
    "episodes_from",
    "audit",
)
_typed: weakref.WeakKeyDictionary[flags.FlagValues, list[str]] = weakref.WeakKeyDictionary()


class _CountParser(flags.ArgumentParser):
    def parse(self, argument: str) -> Count:
        if not (found := re.fullmatch(r"(-?\d+)(?:-(\d+))?", str(argument))):
            raise ValueError("give a number, or a range such as 2-10")
        return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def parse(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Returns the arguments that belong to no flag."""
    _, *positional = values(["sbmtl", *arguments])
    typed = [x.lstrip("-").partition("=")[0] for x in arguments if x.startswith("-")]
    for name in _ONLY_ONCE:
        if typed.count(name) > 1:
            raise InputError(f"--{name} is given {typed.count(name)} times; give it once.")
    _typed[values] = typed
    return positional


def named(values: flags.FlagValues, *choosers: str) -> list[str]:
    """The flags that the user gave.

    A flagfile's do not count if the command line sets one of `choosers`, and so another job.
    """
    typed = _typed[values]
    if set(choosers) & set(typed):
        return [name for name in values if name in typed]
    return [name for name in values if values[name].present]


def define_levels(values: flags.FlagValues) -> None:
    define_text(
        values,
        "window",
        "For images of more than 8 bits: the values LOW,HIGH that become black and white, or each "
        "to scale every image alone. If unset, the labelled images choose one.",
    )
    define_text(values, "bands", "One band for grey, or those for red, green and blue: 4,3,2.")


def define_model(values: flags.FlagValues) -> None:
    define_text(values, "model", "base, large, small, fast or a model file.", "base")
    flags.DEFINE_list("encoders", None, ENCODERS_HELP, values)


def define_distributed(values: flags.FlagValues) -> None:
    text = "Join the tasks of a Slurm step, an Open MPI job or a TPU pod into one run."
    flags.DEFINE_boolean("distributed", True, text, flag_values=values)


def refuse_beside_classifier(values: flags.FlagValues, *free: str) -> None:
    """A saved classifier has settled every flag but those that are `free`."""
    for name in values:
        if values[name].present and name not in ("classifier", "out", "window", "bands", *free):
            raise InputError(f"--{name} does nothing with a saved --classifier; drop it.")


def read_levels(values: flags.FlagValues) -> Levels:
    return Levels.parse(values.window, values.bands)


def _value_type(field: dataclasses.Field) -> Any:
    optional = isinstance(field.type, types.UnionType) and field.type != Count
    return typing.get_args(field.type)[0] if optional else field.type


def define(config: Any, values: flags.FlagValues) -> None:
    """Defines a flag for each field of the dataclass instance `config`, nested ones included."""
    for field in dataclasses.fields(config):
        default, kind = getattr(config, field.name), _value_type(field)
        if dataclasses.is_dataclass(default):
            define(default, values)
            continue
        text = field.metadata.get("help") or _COLUMN_HELP[field.name]
        if choices := field.metadata.get("choices"):
            text += f" <{'|'.join(choices)}>"
        if typing.get_origin(kind) is tuple:
            flags.DEFINE_list(field.name, default and [str(x) for x in default], text, values)
        elif kind == Count:
            flags.DEFINE(
                _CountParser(), field.name, default, text, values, flags.ArgumentSerializer()
            )
        else:
            _DEFINERS[kind](field.name, default, text, flag_values=values)


def read(config_class: Any, values: flags.FlagValues) -> Any:
    """Builds a configuration from its parsed flags."""
    fields = {}
    for field in dataclasses.fields(config_class):
        kind = _value_type(field)
        value = read(kind, values) if dataclasses.is_dataclass(kind) else values[field.name].value
        if isinstance(value, list):
            try:
                value = tuple(map(typing.get_args(kind)[0], value))
            except ValueError:
                raise InputError(f"--{field.name} takes whole numbers, with commas.") from None
        fields[field.name] = value
    return config_class(**fields)


def from_flagfile(config_class: Any, path: object, **changes: Any) -> Any:
    """The configuration that a command would make of `--flagfile=path`, with some changes."""
    values = flags.FlagValues()
    define(config_class(), values)
    values(["sbmtl", f"--flagfile={path}"])
    return dataclasses.replace(read(config_class, values), **changes)


def define_text(values: flags.FlagValues, name: str, text: str, default: str | None = None) -> None:
    flags.DEFINE_string(name, default, text, flag_values=values)


def require(values: flags.FlagValues, *names: str) -> None:
    for name in names:
        if not values[name].value:
            raise InputError(f"--{name} is missing. {values[name].help}")


def refuse_idle_alpha(values: flags.FlagValues) -> None:
    if values["dirichlet_alpha"].present and values.query_mix != "dirichlet":
        raise InputError("--dirichlet_alpha does nothing without --query_mix=dirichlet; add it.")


def open_sets(values: flags.FlagValues, specs: dict[str, str]) -> dict[str, ImageSet]:
    from sbmtl_jax.data.sources import open_images

    columns, levels = read(LabelColumns, values), read_levels(values)
    return {name: open_images(spec, columns, levels) for name, spec in specs.items()}


def help_text(values: flags.FlagValues) -> str:
    lines = []
    for name in values:
        flag = values[name]
        default = "" if flag.default is None else f" (default: {flag.default_as_str})"
        lines.append(f"  --{name}\n{flags.text_wrap(flag.help + default, 96, indent=' ' * 6)}")
    return "\n".join([*lines, "  --flagfile\n      Reads more flags from a file, one a line."])

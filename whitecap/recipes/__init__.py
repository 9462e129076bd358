"""Reads recipes: a built-in name or a TOML file, which need only say what it changes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import tomli
from pydantic import BaseModel, ValidationError

from whitecap.errors import WhitecapError, did_you_mean
from whitecap.recipes.schema import GenerateRecipe, Recipe, RepaintRecipe

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
STARTERS = Path(__file__).parents[1] / "starters"
METHODS: dict[str, type[Recipe]] = {"generate": GenerateRecipe, "repaint": RepaintRecipe}
Table = dict[str, Any]


def load_recipe(name: str | Path | Mapping[str, Any], over: Recipe | None = None) -> Recipe:
    """The recipe `name`. `over` is a bundle's own recipe, which supplies what that leaves out."""
    # These were chosen for the bundle's weights, so only a user's own file may change them.
    pinned = over.model_dump(include={"sizes", "models", "sampler"}) if over else {}
    if isinstance(name, Mapping):
        table = _extended(_lower_case(name, "that was given"), pinned, ())
        name = "that was given"
    else:
        table = _read(name, pinned, ())
    if over and table.get("method", over.method) != over.method:
        raise WhitecapError(
            f"The recipe {name} has the method '{table['method']}', but the bundle was exported "
            f"for '{over.method}'. Export a bundle from this recipe."
        )
    return revise(None if "method" in table else over, table, f"The recipe {name}")


def for_starter(recipe: Recipe) -> Recipe:
    """`recipe` on the miniature models that ship in the package."""
    changes = _read(STARTERS / f"{recipe.method}.toml", {}, ())
    folders = {key: str(STARTERS / folder) if folder else None for key, folder in changes["models"].items()}
    return revise(recipe, changes | {"models": folders}, "The starter")


def revise(recipe: Recipe | None, changes: Table, origin: str) -> Recipe:
    """A validated copy with `changes`. `origin` names them in a message."""
    table = _merge(recipe.model_dump() if recipe else {}, changes)
    schema = METHODS.get(str(table.get("method")))
    if schema is None:
        raise WhitecapError(f'{origin} names no method. Begin it with extends = "marine" or extends = "snow".')
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the spelling is the cause.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        *section, last = map(str, fault["loc"])
        key = ".".join([*section, last])
        if fault["type"] == "extra_forbidden":
            hint = did_you_mean(last, _keys(schema, section))
            raise WhitecapError(f"{origin} has an unknown key '{key}'.{hint}") from None
        raise WhitecapError(f"{origin} has a fault at '{key}': {fault['msg']}.") from None


def _read(name: str | Path, pinned: Table, extended_by: tuple[Path, ...]) -> Table:
    folder = extended_by[-1].parent if extended_by else Path()
    path = BUILT_IN.get(str(name).lower(), folder / name).resolve()
    if not path.is_file():
        raise WhitecapError(
            f"'{name}' is neither a file nor a built-in recipe ({', '.join(BUILT_IN)})."
            + did_you_mean(str(name), BUILT_IN)
        )
    if path in extended_by:
        raise WhitecapError(f"The recipe {path} extends itself.")
    try:
        table = _lower_case(tomli.loads(path.read_text("utf-8-sig")), path)
    except (tomli.TOMLDecodeError, UnicodeError) as error:
        raise WhitecapError(f"The recipe {path} is not TOML in UTF-8: {error}.") from None
    return _extended(table | (pinned if str(name).lower() in BUILT_IN else {}), pinned, (*extended_by, path))


def _extended(table: Table, pinned: Table, extended_by: tuple[Path, ...]) -> Table:
    parent = table.pop("extends", None)
    return _merge(_read(str(parent), pinned, extended_by), table) if parent else table


def _lower_case(table: Mapping[str, Any], path: Path | str) -> Table:
    """Keys, and values that are one of a few words, mean the same in any case."""
    lowered: Table = {}
    for key, value in ((str(key).lower(), value) for key, value in table.items()):
        if key in lowered:
            raise WhitecapError(f"The recipe {path} has the key '{key}' twice, in different case.")
        is_word = key in ("method", "solver", "norm") and isinstance(value, str)
        lowered[key] = _lower_case(value, path) if isinstance(value, Mapping) else value.lower() if is_word else value
    return lowered


def _merge(below: Table, above: Table) -> Table:
    merged = below | above
    for key in below.keys() & above.keys():
        if isinstance(below[key], dict) and isinstance(above[key], dict):
            merged[key] = _merge(below[key], above[key])
    if "id" in below and "id" not in above and above.get("name", below.get("name")) != below.get("name"):
        del merged["id"]  # it was another surface's
    return merged


def _keys(schema: type[BaseModel], section: list[str]) -> list[str]:
    for key in section:
        if key in schema.model_fields:  # otherwise it is a weather's name
            schema = next(_sections_in(schema.model_fields[key].annotation))
    return [*schema.model_fields, *([] if section else ["extends"])]


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if hasattr(annotation, "model_fields"):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)

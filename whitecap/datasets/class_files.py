"""Class tables as files: our CSV as people and spreadsheets save it, and other tools' lists."""

import csv
import io
import json
import re
from pathlib import Path

from whitecap.datasets.classes import KNOWN, USUAL_IGNORE_ID, ClassTable, Colour, LabelClass, readable
from whitecap.errors import WhitecapError, did_you_mean

BUILT_IN = {path.stem: path for path in sorted(KNOWN.glob("*.csv")) if path.stem != "names"}
LARGEST_FILE = 1 << 20  # bytes
HEADINGS = {
    "id": ("id", "class id", "label id", "label key", "index", "value", "pixel value"),
    "name": ("name", "class name", "class", "label", "label name"),
    "colour": ("colour", "color", "hex", "rgb"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
    "role": ("role",),
    "noun": ("noun",),
    "ade20k": ("ade20k",),
}
COLUMN_OF = {heading: column for column, headings in HEADINGS.items() for heading in headings}
# Tables without headings, told by the form of every row.
LISTS = {
    # RUGD's colour map
    re.compile(r"(?P<id>\d+)\s+(?P<name>.+?)\s+(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)"): "{id} {name} {r} {g} {b}",
    # CamVid's label_colors.txt
    re.compile(r"(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)\s+(?P<name>\D.*)"): "{r} {g} {b} {name}",
    # CVAT's labelmap.txt
    re.compile(r"(?P<name>[^:]+):(?P<colour>[\d, ]*):[^:]*:[^:]*"): "{name}:{r},{g},{b}::",
}
LABELME_LISTS = ("class_names.txt", "labels.txt")  # one name on each line, in the order of the ids
LABELME_IGNORE = "__ignore__"  # its id is -1, which a PNG holds as 255
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
Row = dict[str, str]


def read_classes(name: str | Path) -> ClassTable:
    """A known dataset's table, or a file's."""
    path = BUILT_IN.get(str(name).lower(), Path(name))
    if not path.is_file():
        raise WhitecapError(
            f"The class table '{name}' is neither a file nor a known dataset ({', '.join(BUILT_IN)})."
            + did_you_mean(str(name), BUILT_IN)
        )
    if path.stat().st_size > LARGEST_FILE:
        raise WhitecapError(f"The class table {path} is over {LARGEST_FILE >> 20} MB, so it is no class table.")
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json":
            return _table(_supervisely_rows(text))
        return _table(_labelme_rows(text) if _is_labelme_list(path, text) else _rows(text))
    except UnicodeError:
        raise WhitecapError(f"The class table {path} is not UTF-8. Save it as 'CSV UTF-8'.") from None
    except (ValueError, csv.Error, WhitecapError) as error:
        raise WhitecapError(f"The class table {path} cannot be read: {error}") from None


def parse_classes(text: str) -> ClassTable:
    """What `classes_csv` wrote."""
    return _table(_rows(text))


def classes_csv(table: ClassTable) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["id", "name", "colour", "role", "noun", "ade20k"])
    for one in table:
        cells = [one.name, _hex(one.colour), one.role, one.noun, "|".join(one.ade20k)]
        writer.writerow([one.id, *map(_as_text, cells)])
    return text.getvalue()


def table_with_rows_for(path: Path, added: list[LabelClass]) -> str:
    """A table's own text, with rows in its own form for more classes."""
    text = path.read_text("utf-8-sig").rstrip("\r\n") + "\n"
    if path.suffix.lower() == ".json":
        return json.dumps(json.loads(text) | {one.name: [one.id] * 3 for one in added}, indent=1)
    if _is_labelme_list(path, text):
        first = len(_labelme_rows(text)) - 1
        names = {one.id: one.name for one in added if one.id != USUAL_IGNORE_ID}
        return text + "".join(f"{names.get(i, f'unused {i}')}\n" for i in range(first, max(names, default=0) + 1))
    for one in added:
        r, g, b = one.colour or ("", "", "")
        cells = {"id": one.id, "name": one.name, "r": r, "g": g, "b": b, "role": one.role, "colour": _hex(one.colour)}
        if forms := [row for form, row in LISTS.items() if form.fullmatch(text.splitlines()[-1].strip())]:
            text += forms[0].format(**cells) + "\n"
        else:
            _, delimiter, columns = _headings(text.splitlines())
            row = io.StringIO()
            writer = csv.writer(row, delimiter=delimiter, lineterminator="\n")
            writer.writerow(_as_text(str(cells.get(column or "", ""))) for column in columns)
            text += row.getvalue()
    return text


def _as_text(cell: str) -> str:
    """The apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell


def _table(rows: list[Row]) -> ClassTable:
    if not rows:
        raise ValueError("it lists no class")
    return ClassTable(tuple(_parse(row, position).completed() for position, row in enumerate(rows)))


def _is_labelme_list(path: Path, text: str) -> bool:
    return path.name.lower() in LABELME_LISTS and not re.search(r"[,;:\t]|^\s*\d+\s", text, re.MULTILINE)


def _labelme_rows(text: str) -> list[Row]:
    names = [name for line in text.splitlines() if (name := line.strip()) not in ("", LABELME_IGNORE)]
    if not names or not LabelClass(0, names[0]).is_background:
        raise ValueError("labelme's lists begin with _background_. Write a table with the headings 'id' and 'name'.")
    return [*({"name": name} for name in names), {"id": str(USUAL_IGNORE_ID), "name": "ignore"}]


def _supervisely_rows(text: str) -> list[Row]:
    """Its machine colours are greys, whose level is the id. Level 0 is what nobody labelled."""
    colours = json.loads(text)
    if not isinstance(colours, dict) or not all(isinstance(one, list) and one for one in colours.values()):
        raise ValueError("it does not give each class's name with its machine colour, as Supervisely's file does.")
    rows = [
        {"id": str(colour[0]), "name": name}
        for name, colour in sorted(colours.items(), key=lambda item: str(item[1][0]).zfill(3))
    ]
    if any(colour != colour[:1] * 3 for colour in colours.values()):
        raise ValueError("its machine colours are not all grey. Write a table with the headings 'name' and 'colour'.")
    return rows if any(row["id"] == "0" for row in rows) else [{"id": "0", "name": "background"}, *rows]


def _hex(colour: Colour | None) -> str:
    return f"#{bytes(colour).hex()}" if colour else ""


def _rows(text: str) -> list[Row]:
    lines = text.splitlines()
    entries = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    for form in LISTS:
        matches = {entry: form.fullmatch(entry) for entry in entries}
        if sum(map(bool, matches.values())) > len(matches) / 2:
            if odd := [entry for entry, match in matches.items() if not match]:
                raise ValueError(f"the row '{odd[0]}' is not of the form {LISTS[form]}")
            return [match.groupdict() for match in matches.values() if match]
    start, delimiter, columns = _headings(lines)
    return _under(columns, _cells("\n".join(lines[start + 1 :]), delimiter))


def _headings(lines: list[str]) -> tuple[int, str, list[str | None]]:
    for start, line in enumerate(lines):  # a title may stand above the headings
        for delimiter in ",;\t|":
            columns = [COLUMN_OF.get(readable(cell)) for cell in _cells(line, delimiter)[0]] if line else []
            if "name" in columns and (len(set(columns) - {None}) > 1 or (len(columns) == 1 and line.isalpha())):
                return start, delimiter, columns
    raise ValueError("no row has the headings 'id' and 'name', or 'name' and 'colour'.")


def _cells(text: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _under(columns: list[str | None], rows: list[list[str]]) -> list[Row]:
    if twice := [column for column in columns if column and columns.count(column) > 1]:
        raise ValueError(f"two columns could be the class's {twice[0]}. Remove one.")
    rows = [row for row in rows if any(row) and [COLUMN_OF.get(readable(cell)) for cell in row] != columns]
    if long := [row for row in rows if any(row[len(columns) :])]:
        raise ValueError(f"the row {long[0]} has more cells than there are headings.")
    cells = ([*row, *[""] * len(columns)] for row in rows)
    return [{column: cell for column, cell in zip(columns, row, strict=False) if column} for row in cells]


def _parse(row: Row, position: int) -> LabelClass:
    row = {column: cell[cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) :] for column, cell in row.items()}
    number = re.fullmatch(r"(\d+)([.,]0*)?", row.get("id", str(position)))
    if not number:
        raise ValueError(f"the class '{row['name']}' has the id '{row['id']}', which is no whole number.")
    return LabelClass(
        id=int(number[1]),
        name=row["name"],
        colour=_colour(row.get("colour") or " ".join(row.get(channel, "") for channel in "rgb").strip()),
        role=row.get("role", "").lower(),
        noun=row.get("noun", ""),
        ade20k=tuple(filter(None, map(readable, re.split(r"[|,;]", row.get("ade20k", ""))))),
    )


def _colour(text: str) -> Colour | None:
    if not text:
        return None
    if digits := re.fullmatch(r"#?([0-9a-fA-F]{6})", text):
        channels = list(bytes.fromhex(digits[1]))
    else:
        channels = [int(number) for number in re.findall(r"\d+", text)] if "." not in text else []
    if len(channels) != 3 or max(channels) > 255:
        raise ValueError(f"'{text}' is no colour. Write #rrggbb, or three numbers from 0 to 255.")
    return channels[0], channels[1], channels[2]

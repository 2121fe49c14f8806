"""Sizes past which an input is refused before it can exhaust memory."""

from kmeans_lit.errors import UserError

MAX_COLUMNS = 65_536
MAX_LINE_BYTES = 2 << 20
MAX_CLASSES = 50_000


def check_width(name: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UserError(
            f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Transpose it if the columns are the points, or else reduce its dimensions first."
        )


def check_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise UserError(
            f"data.label has over {MAX_CLASSES:,} different values. Name a column of classes, not of identifiers."
        )

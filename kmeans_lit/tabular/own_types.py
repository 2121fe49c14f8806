"""Change a column's type, such as to one that all its shards can share."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.table import Table, as_plain, as_typed, plain_type


def common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """Return the type that holds the values of all, which is text where nothing else does."""
    kinds = list(dict.fromkeys(kinds))
    if pa.uint64() in kinds and all(map(pa.types.is_integer, kinds)) and any(map(pa.types.is_signed_integer, kinds)):
        return pa.decimal128(20)
    for candidates in (kinds, map(plain_type, kinds)):
        with suppress(pa.ArrowException):
            schemas = [pa.schema({"": kind}) for kind in candidates]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return pa.string()


def with_types(kind: pa.DataType, changes: dict[pa.DataType, pa.DataType]) -> pa.DataType:
    """Return the type with `changes` made, however deep inside it."""

    def changed(field: pa.Field) -> pa.Field:
        return field.with_type(with_types(field.type, changes))

    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, with_types(kind.value_type, changes), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct(map(changed, kind))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(changed(kind.value_field))
    return next((new for old, new in changes.items() if kind == old), kind)  # extension types have no hash


def as_type(table: Table, column: int, cells: pa.Array, kind: pa.DataType) -> pa.Array:
    if cells.type == kind:
        return cells
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), kind)
    with suppress(pa.ArrowException):
        return cells.cast(kind)
    if kind == pa.string():
        return pa.array(as_typed(cells), kind, mask=cells.is_null().to_numpy(zero_copy_only=False))
    try:
        return as_plain(cells).cast(kind)
    except pa.ArrowException as error:
        raise UserError(
            f"Column '{table.column_name(column)}' of {table.name} holds {cells.type}, which does not fit the {kind} "
            "of other shards. Save all with one type, or leave the column out of results.columns."
        ) from error

"""Conversion between Spark's column types and the portable Arrow types of `columnar.types`."""

import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from shortlist.columnar.types import get_portable_type
from shortlist.engines.spark.internals import to_spark_type

_ARROW_TYPES: dict[type[T.DataType], pa.DataType] = {
    T.BooleanType: pa.bool_(),
    T.ByteType: pa.int8(),
    T.ShortType: pa.int16(),
    T.IntegerType: pa.int32(),
    T.LongType: pa.int64(),
    T.FloatType: pa.float32(),
    T.DoubleType: pa.float64(),
    T.StringType: pa.string(),
    T.BinaryType: pa.binary(),
    T.DateType: pa.date32(),
    T.TimestampType: pa.timestamp("us", "UTC"),
    T.TimestampNTZType: pa.timestamp("us"),
}
_SPATIAL_TYPE_NAMES = ("geometry", "geography")  # Spark cannot cast these to string.


def to_arrow_type(data_type: T.DataType) -> pa.DataType:
    """Return the Arrow type of any Spark type.

    A type with no portable equivalent, such as variant, time or an interval, maps to Arrow's null type and
    is read as a string. A spatial type is read as well-known binary.
    """
    if isinstance(data_type, T.UserDefinedType):
        return to_arrow_type(data_type.sqlType())
    if isinstance(data_type, T.ArrayType):
        return pa.list_(to_arrow_type(data_type.elementType))
    if isinstance(data_type, T.StructType):
        return pa.struct([(field.name, to_arrow_type(field.dataType)) for field in data_type])
    if isinstance(data_type, T.MapType):
        return pa.map_(
            get_portable_type(to_arrow_type(data_type.keyType)),
            get_portable_type(to_arrow_type(data_type.valueType)),
        )
    if isinstance(data_type, T.DecimalType):
        return pa.decimal128(data_type.precision, data_type.scale)
    if data_type.typeName() in _SPATIAL_TYPE_NAMES:
        return pa.binary()
    return _ARROW_TYPES.get(type(data_type), pa.null())


def to_spark_schema(schema: pa.Schema) -> T.StructType:
    return T.StructType([T.StructField(field.name, to_spark_type(field.type)) for field in schema])


def to_portable_column(values: Column, data_type: T.DataType) -> Column:
    """Convert `values`, whose type is `data_type`, to `portable_type(to_arrow_type(data_type))`."""
    if _is_portable(data_type):
        return values
    if isinstance(data_type, T.ArrayType):
        return F.transform(values, lambda element: to_portable_column(element, data_type.elementType))
    if isinstance(data_type, T.MapType):
        values = F.transform_keys(values, lambda key, _: to_portable_column(key, data_type.keyType))
        return F.transform_values(values, lambda _, value: to_portable_column(value, data_type.valueType))
    if isinstance(data_type, T.StructType):
        fields = (to_portable_column(values[f.name], f.dataType).alias(f.name) for f in data_type)
        return F.when(values.isNotNull(), F.struct(*fields))
    if data_type.typeName() in _SPATIAL_TYPE_NAMES:
        return F.call_function("st_asbinary", values)
    return values.cast("string")


def _is_portable(data_type: T.DataType) -> bool:
    if isinstance(data_type, T.ArrayType):
        return _is_portable(data_type.elementType)
    if isinstance(data_type, T.MapType):
        return _is_portable(data_type.keyType) and _is_portable(data_type.valueType)
    if isinstance(data_type, T.StructType):
        return all(_is_portable(field.dataType) for field in data_type)
    return isinstance(data_type, T.DecimalType | T.UserDefinedType) or type(data_type) in _ARROW_TYPES

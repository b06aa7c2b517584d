"""Translates the Spark errors that a user can fix into short messages without a Java stack trace."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shortlist.errors import InputError, deserialize_error, format_command

_VALUE_ERROR = (
    r"\[(CAST_|ARITHMETIC_|DIVIDE_BY|REMAINDER_BY|INVALID_ARRAY_INDEX|CANNOT_PARSE|NUMERIC_VALUE).*"
)
_FILE_ERROR = (
    r"\[FAILED_READ_FILE[^\]]*\] .*|.*is not a Parquet file|FileNotFoundException: .*|"
    r"\[(?:PATH_NOT_FOUND|DELTA_FILE_NOT_FOUND\w*)\].*"
)
_IMPORT_ERROR = r"ModuleNotFoundError: No module named .*|AttributeError: .*module 'shortlist\..*"
_MEMORY_ERROR = "OutOfMemoryError|Java heap space|exceeding (physical )?memory limits"
INSTALL_ON_EXECUTORS = (
    "Install the driver's version of Shortlist on the executors, or run "
    f"{format_command('pack-environment')} again and submit its archive."
)


def is_spark_error(error: BaseException) -> bool:
    return type(error).__module__.startswith(("pyspark.", "py4j.", "delta.", "grpc."))


def get_first_line(error: BaseException) -> str:
    java_exception = getattr(error, "java_exception", None)
    message = str(error) if java_exception is None else java_exception.toString()
    return (message.strip() or repr(error)).splitlines()[0]


@contextmanager
def replace_spark_errors(create_error: Callable[[str], Exception]) -> Iterator[None]:
    """Replace any Spark error with `create_error` of its first line."""
    try:
        yield
    except Exception as error:
        if not is_spark_error(error):
            raise
        raise create_error(get_first_line(error)) from None


@contextmanager
def translate_spark_errors(error_factory: Callable[[str], InputError] | None = None) -> Iterator[None]:
    """Translate Spark's errors. `error_factory` creates the error for a condition that fails on a value."""
    try:
        yield
    except Exception as error:
        if not is_spark_error(error):
            raise
        message = str(error)
        if task_error := deserialize_error(message):
            raise task_error from None
        if match := re.search(_IMPORT_ERROR, message):
            raise InputError(f"A Python worker failed with {match[0]}. {INSTALL_ON_EXECUTORS}") from None
        if re.search(_MEMORY_ERROR, message):
            raise InputError(
                "Spark ran out of memory. Raise spark.executor.memory and spark.executor.memoryOverhead, "
                "or for a direct run SPARK_DRIVER_MEMORY; or write the inputs in smaller row groups."
            ) from None
        if match := re.search("No space left on device|Disk quota exceeded|Permission denied.*", message):
            raise OSError(match[0]) from None
        if error_factory and (match := re.search(_VALUE_ERROR, message)):
            raise error_factory(match[0].partition(" SQLSTATE")[0]) from None
        if match := re.search(_FILE_ERROR, message):
            raise InputError(
                "Spark cannot read a file. It is corrupt, or was modified or deleted during the run: run "
                "again once its table is complete. Spark's error: "
                f"{match[0].partition('SQLSTATE')[0][-400:].strip()}"
            ) from None
        raise

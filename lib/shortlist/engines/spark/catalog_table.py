"""One table of a Spark catalog: its name, its format and its history."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import dropwhile

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from shortlist.dataflow.table import CATALOG_PREFIX
from shortlist.engines.spark.compat import get_setting
from shortlist.engines.spark.files.filesystems import resolve_location
from shortlist.errors import InputError, format_option
from shortlist.storage.locations import Location

SESSION_CATALOG = "spark_catalog"
# For each versioned format, the write option that attaches metadata to a commit.
METADATA_OPTIONS = {"delta": "userMetadata", "iceberg": "snapshot-property.shortlist"}
_IDENTIFIER = r"\w+|`[^`]+`"


@dataclass(frozen=True)
class CatalogTable:
    spark: SparkSession
    name: str

    @classmethod
    def parse(cls, spark: SparkSession, address: str) -> "CatalogTable":
        name = address.removeprefix(CATALOG_PREFIX)
        # Checked strictly, because the name goes into SQL statements.
        if not re.fullmatch(rf"({_IDENTIFIER})(\.({_IDENTIFIER}))*", name):
            raise InputError(f"{address!r} is not a table name. Write it as table:db.name.")
        return cls(spark, name)

    @property
    def short_name(self) -> str:
        return str(re.findall(_IDENTIFIER, self.name)[-1].strip("`"))

    @property
    def namespace(self) -> str:
        """The qualifier as given, which may be empty."""
        return ".".join(re.findall(_IDENTIFIER, self.name)[:-1])

    @property
    def catalog(self) -> str:
        first, *rest = (str(part.strip("`")) for part in re.findall(_IDENTIFIER, self.name))
        is_named = len(rest) > 1 or (rest and get_setting(self.spark, f"spark.sql.catalog.{first}"))
        return first if is_named else self.spark.catalog.currentCatalog()

    def get_sibling(self, short_name: str) -> "CatalogTable":
        return replace(self, name=f"{self.namespace}.`{short_name}`".lstrip("."))

    def list_sibling_names(self) -> list[str]:
        tables = self.spark.sql(f"SHOW TABLES IN {self.namespace}".removesuffix(" IN "))
        return [row.tableName for row in tables.collect()]

    def exists(self) -> bool:
        try:
            return self.spark.catalog.tableExists(self.name)
        except AnalysisException:  # The session catalog parses an unknown catalog as a namespace.
            return False

    def get_namespace_uri(self) -> str:
        """Raise if the namespace does not exist. In some catalogs, the URI is empty."""
        catalog = self.spark.catalog
        try:
            return catalog.getDatabase(self.namespace or catalog.currentDatabase()).locationUri
        except AnalysisException:
            raise InputError(
                f"The database of {CATALOG_PREFIX}{self.name} does not exist. Create it first, and check "
                "that Spark is set up for its catalog."
            ) from None

    def describe_storage(self) -> tuple[str, Location | None]:
        """Return the format and location of an existing table. A view has neither."""
        rows = self.spark.sql(f"DESCRIBE TABLE EXTENDED {self.name}").collect()
        heading = "# Detailed Table Information"
        # The rows before the heading are the table's columns, which may have any name.
        details = {row[0]: row[1] for row in dropwhile(lambda row: row[0] != heading, rows)}
        location = None
        with suppress(KeyError, InputError):  # A catalog may reach files that Hadoop cannot.
            location = resolve_location(self.spark, details["Location"])
        return details.get("Provider", "").lower(), location

    def get_properties(self) -> dict[str, str]:
        return {row[0]: row[1] for row in self.spark.sql(f"SHOW TBLPROPERTIES {self.name}").collect()}

    def read_history(self, format: str) -> DataFrame:
        """The `version` and `metadata` of each commit, with its `time` and `order`. Newest first."""
        self.spark.catalog.refreshTable(self.name)
        if format == "delta":
            commits = self.spark.sql(f"DESCRIBE HISTORY {self.name}").selectExpr(
                "version", "userMetadata AS metadata", "timestamp AS time", "version AS order"
            )
        else:
            commits = self.spark.sql(
                "SELECT snapshot_id AS version, summary['shortlist'] AS metadata, made_current_at AS time, "
                f"made_current_at AS order FROM {self.name}.history LEFT JOIN {self.name}.snapshots "
                "USING (snapshot_id)"
            )
        return commits.orderBy(F.desc("order"))

    def read_pinned(
        self, as_of: datetime | None, label: str
    ) -> tuple[DataFrame, int | None, Location | None]:
        """Return the rows, version and location. Delta and Iceberg are pinned to the version at `as_of`."""
        format, location = self.describe_storage()
        version = None
        if format in METADATA_OPTIONS:
            history = self.read_history(format)
            if as_of:
                history = history.where(F.unix_millis("time") <= int(as_of.timestamp() * 1000))
            version = next((row.version for row in history.select("version").limit(1).collect()), None)
            if as_of and version is None:
                raise InputError(
                    f"{format_option('as_of', str(as_of))} is before the earliest version of {label}."
                )
        else:
            self.spark.catalog.refreshTable(self.name)
        version_clause = "" if version is None else f" VERSION AS OF {version}"
        return self.spark.sql(f"SELECT * FROM {self.name}{version_clause}"), version, location

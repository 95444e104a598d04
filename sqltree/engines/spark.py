"""Spark SQL, through a classic SparkSession.

Spark has no temporary tables, so each is a temporary view of computed rows, with no lineage. The
cost of a level is mostly its Spark jobs, so a table is stored in the way that needs the fewest.
PySpark cannot release a checkpoint or clone a session, so this module calls the JVM directly.
"""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple, Self, override

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from sqlglot import exp

from sqltree.atomic_write import defer_interrupts
from sqltree.engines.base import Engine, RelationKind, Row, generate_unique_name
from sqltree.errors import DatabaseError, InputError, build_not_found_error
from sqltree.model.schema import Column, DataType, fold_case
from sqltree.queries.dialects.spark import SparkDialect
from sqltree.queries.literals import quote_table
from sqltree.queries.statement import Statement, get_name_parts

_DATA_TYPES = {
    **dict.fromkeys(("byte", "short", "integer", "long"), DataType.INTEGER),
    **dict.fromkeys(("string", "char", "varchar"), DataType.TEXT),
    "float": DataType.FLOAT32,
    "double": DataType.FLOAT64,
    "decimal": DataType.DECIMAL,
    "date": DataType.DATE,
    "time": DataType.TIME,
    "timestamp_ntz": DataType.TIMESTAMP,
    "timestamp": DataType.TIMESTAMP_TZ,
    "daytimeinterval": DataType.INTERVAL,
    "boolean": DataType.BOOLEAN,
}

_MAX_DRIVER_ROWS = 5_000
"""Up to this size a table is kept in the driver, where Spark knows that it can be broadcast."""
_MAX_SINGLE_TASK_ROWS = 100_000
"""Up to this size a table is one partition, which is joined and grouped without a shuffle."""
_DRIVER_NODES = ("LocalRelation", "OneRowRelation", "CTERelationRef")

_TEMPORARY_TABLE_SETTINGS = {
    # Their sizes are known, so planning again between stages only adds jobs.
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.autoBroadcastJoinThreshold": "10MB",
    "spark.sql.constraintPropagation.enabled": "false",
    # Otherwise each plan is also formatted in full for the UI.
    "spark.sql.ui.explainMode": "simple",
    "spark.sql.maxPlanStringLength": "1024",
}
_SINGLE_TASK_SETTINGS = _TEMPORARY_TABLE_SETTINGS | {
    "spark.sql.shuffle.partitions": "1",
    # A broadcast is a separate job.
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.maxSinglePartitionBytes": str(2**63 - 1),
    # Compiling takes longer than running, and evicts the large statements' compiled code.
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.codegen.wholeStage": "false",
}


class _SessionDialect(SparkDialect):
    """Unlike exported SQL, the engine's may have `${` in a name: it disables substitution."""

    @override
    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        return None if isinstance(node, exp.Identifier) else super().rewrite_node(node)


class _Checkpoint(NamedTuple):
    rdd: Any
    row_count: int


class SparkEngine(Engine):
    """Wraps a SparkSession. Tuned statements run in a clone, so its settings never change.

    Args:
        session: A classic SparkSession.
        owned: Whether sqltree started the session.
    """

    dialect = _SessionDialect()

    # The open engines that share the session which sqltree started. The last one stops it.
    _owners: ClassVar[set[SparkEngine]] = set()
    _owners_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, session: Any, *, owned: bool) -> None:
        if type(session).__module__.startswith("pyspark.sql.connect"):
            raise InputError("Spark Connect is not supported. Give a classic SparkSession.")
        super().__init__(session, "Spark", owned=owned)
        self._java_session = session._jsparkSession
        self._checkpoints: dict[str, _Checkpoint] = {}
        self._clones: dict[frozendict[str, str], Any] = {}

    @classmethod
    def open(cls, master: str) -> Self:
        """Use the process's Spark context if there is one, or else start a session.

        Args:
            master: The master URL. Empty selects the configured one.
        """
        if "@" in master or master.startswith("sc://"):
            # Spark's own error would quote the address, which may hold a secret.
            raise InputError("Give a Spark master such as spark://host:7077, with no credentials.")
        with cls._owners_lock, _translate_errors():
            # The active session belongs to one thread, but stopping it stops the whole context.
            context = SparkContext._active_spark_context
            cls._owners = {each for each in cls._owners if each.connection.sparkContext is context}
            builder = SparkSession.builder
            if context is None:
                builder = builder.appName("sqltree").config("spark.ui.showConsoleProgress", "false")
                builder = builder.master(master) if master else builder
            engine = cls(builder.getOrCreate(), owned=context is None or bool(cls._owners))
            if engine._owned:
                cls._owners.add(engine)
        return engine

    @override
    def _close_connection(self) -> None:
        with self._owners_lock:
            if self._owners == {self}:
                self.connection.stop()
            self._owners.discard(self)

    @override
    def _start_job(self, cleanup: ExitStack) -> None:
        if self.connection.sparkContext._jsc is None:
            raise DatabaseError("The Spark session is stopped.")
        cleanup.callback(self._clones.clear)

    @override
    def _execute(self, sql: Statement) -> list[Row]:
        with _translate_errors():
            return [tuple(row) for row in self._tune_frame(self._analyze_sql(sql)).collect()]

    def _clone_session(self, settings: Mapping[str, str]) -> Any:
        clone = self._java_session.cloneSession()
        for name, value in settings.items():
            clone.conf().set(name, value)
        return clone

    def _bind_frame(self, frame: Any, java_session: Any) -> Any:
        """Return the same analyzed plan as a frame of another session."""
        dataset = getattr(self.connection._jvm, "org.apache.spark.sql.classic.Dataset")
        plan = frame._jdf.queryExecution().analyzed()
        return DataFrame(dataset.ofRows(java_session, plan), self.connection)

    def _analyze_sql(self, sql: Statement) -> Any:
        """Return a statement as a frame. A command runs at once."""
        if "${" not in sql:
            return self.connection.sql(sql)
        # Spark would substitute a setting for ${name}, even inside a quoted identifier.
        clone = self._clone_session({"spark.sql.variable.substitute": "false"})
        frame = DataFrame(clone.sql(sql), self.connection)
        return frame if _is_command(frame) else self._bind_frame(frame, self._java_session)

    def _tune_frame(self, frame: Any) -> Any:
        """Move a query on temporary tables to a session whose settings suit their size."""
        inputs = self._find_checkpoints(frame)
        if inputs is None or _is_command(frame):
            return frame
        settings = frozendict(_SINGLE_TASK_SETTINGS)
        if large := [each.rdd for each in inputs if each.row_count > _MAX_SINGLE_TASK_ROWS]:
            partition_count = max(rdd.getNumPartitions() for rdd in large)
            settings = frozendict(
                _TEMPORARY_TABLE_SETTINGS | {"spark.sql.shuffle.partitions": str(partition_count)}
            )
        if settings not in self._clones:
            self._clones[settings] = self._clone_session(settings)
        return self._bind_frame(frame, self._clones[settings])

    def _find_checkpoints(self, frame: Any) -> list[_Checkpoint] | None:
        """Return the checkpoints that a query reads, or None if it reads anything of the user's."""
        by_id = {each.rdd.id(): each for each in self._checkpoints.values()}
        checkpoints = []
        for leaf in _list_items(frame._jdf.queryExecution().analyzed().collectLeaves()):
            node = leaf.nodeName()
            if node == "LogicalRDD" and (checkpoint := by_id.get(leaf.rdd().id())):
                checkpoints.append(checkpoint)
            elif node not in _DRIVER_NODES:
                return None
        return checkpoints

    @override
    def find_table(self, name: str) -> tuple[exp.Expr, bool]:
        # Spark has no snapshots, so no table counts as stored and each is read once.
        with self.open_job(), _translate_errors():
            for parts in ([name], name.split(".")):
                table = quote_table(*parts)
                if len(parts) <= 3 and self.connection.catalog.tableExists(table.sql("spark")):
                    return table, False
        raise build_not_found_error("table or view", name, self.list_tables(), self.name)

    @override
    def list_tables(self) -> list[str]:
        return sorted(row[1] for row in self.run(Statement("SHOW TABLES")))

    @override
    def get_columns(self, rows: exp.Expr) -> tuple[Column, ...]:
        with self.open_job(), _translate_errors():
            schema = self._analyze_sql(self._render_select_all(rows)).schema
        return tuple(_convert_column(field.name, field.dataType) for field in schema)

    @override
    def write_temporary(self, table: exp.Table, query: Statement) -> int:
        with self.open_job(), _translate_errors():
            # The trace shows the closest SQL equivalent.
            self._trace_statement(Statement(f"CACHE TABLE {table.name} AS {query}"))
            return self._materialize_frame(table.name, self._tune_frame(self._analyze_sql(query)))

    def _materialize_frame(self, name: str, frame: Any) -> int:
        if self._find_checkpoints(frame) == []:
            # A result of small tables is probably small too, and then one job is enough.
            rows = frame._jdf.limit(_MAX_DRIVER_ROWS + 1).collectAsList()
            if len(rows) <= _MAX_DRIVER_ROWS:
                return self._store_in_driver(name, frame, rows)
        core_count = self.connection.sparkContext.defaultParallelism
        frame = frame.localCheckpoint(eager=False)
        rdd = frame._jdf.queryExecution().logical().rdd()
        with ExitStack() as cleanup:
            cleanup.callback(rdd.unpersist, True)
            row_count: int = rdd.count()
            if row_count <= _MAX_DRIVER_ROWS:
                return self._store_in_driver(name, frame, frame._jdf.collectAsList())
            if row_count <= _MAX_SINGLE_TASK_ROWS:
                frame = frame.coalesce(1)
            elif rdd.getNumPartitions() <= core_count // 2:
                return self._materialize_frame(name, frame.repartition(core_count))
            self._register_view(name, self._bind_frame(frame, self._java_session))
            self._checkpoints[name] = _Checkpoint(rdd, row_count)
            cleanup.pop_all()
        return row_count

    def _store_in_driver(self, name: str, frame: Any, java_rows: Any) -> int:
        # The rows are a Java list, whose items never reach Python.
        local = self._java_session.createDataFrame(java_rows, frame._jdf.schema())
        self._register_view(name, DataFrame(local.coalesce(1), self.connection))
        return len(java_rows)

    def _register_view(self, name: str, frame: Any) -> None:
        frame.createOrReplaceTempView(name)
        self._release_checkpoint(name)

    def _release_checkpoint(self, name: str) -> None:
        if checkpoint := self._checkpoints.pop(name, None):
            checkpoint.rdd.unpersist(True)

    @override
    def drop_temporary(self, table: exp.Table, kind: RelationKind = "TABLE") -> None:
        with self.open_job(), _translate_errors():
            self._trace_statement(Statement(f"DROP VIEW IF EXISTS {table.name}"))
            self._release_checkpoint(table.name)
            self.connection.catalog.dropTempView(table.name)

    @override
    def _resolve_destination(self, name: exp.Table) -> tuple[exp.Table, RelationKind | None]:
        catalog, parts = self.connection.catalog, get_name_parts(name)
        with _translate_errors():
            # An unqualified name would resolve to a temporary view first.
            is_temporary = len(parts) == 1 and self._is_temporary_view(name.name)
            if not is_temporary:
                defaults = (catalog.currentCatalog(), catalog.currentDatabase())
                name = quote_table(*defaults[: 3 - len(parts)], *parts)
            if not catalog.tableExists(name.sql("spark")):
                return name, None
            is_view = is_temporary or catalog.getTable(name.sql("spark")).tableType == "VIEW"
        return name, "VIEW" if is_view else "TABLE"

    def _is_temporary_view(self, name: str) -> bool:
        catalog = self._java_session.sessionState().catalog()
        return bool(catalog.getRawTempView(name).isDefined())

    @override
    def _reads_relation(self, rows: exp.Expr, relation: exp.Table) -> bool:
        with _translate_errors():
            plan = self._analyze_sql(self._render_select_all(rows))._jdf.queryExecution().analyzed()
            # Unlike SQL text, the plan also shows what the view of a DataFrame reads.
            aliases = re.findall(r"SubqueryAlias (.+)", plan.treeString())
            expected = fold_case(".".join(get_name_parts(relation)))
            if expected in {fold_case(alias.replace("`", "")) for alias in aliases}:
                return True
            # A table can also be read by its path. Replacing a view deletes no files.
            name = relation.sql("spark")
            if self.connection.catalog.getTable(name).tableType in ("VIEW", "TEMPORARY"):
                return False
            stored = self.connection.table(name)._jdf.queryExecution().analyzed()
            return not _find_input_files(plan).isdisjoint(
                {*_find_input_files(stored), *self.connection.table(name).inputFiles()}
            )

    @override
    def _create_relation(
        self, kind: RelationKind, name: exp.Table, query: exp.Expr, *, replace: bool
    ) -> None:
        target, rows = self.dialect.render(name), self.dialect.render(query)
        if kind == "TABLE":
            if replace:
                self._replace_table(name, rows)
            else:
                self.run(Statement(f"CREATE TABLE {target} AS {rows}"))
        elif not name.db:
            self._create_session_view(name, rows)
        else:
            try:
                verb = "CREATE OR REPLACE" if replace else "CREATE"
                self.run(Statement(f"{verb} VIEW {target} AS {rows}"))
            except DatabaseError as error:
                # A view of a temporary view must be temporary, and must not shadow another.
                is_taken = replace or self._is_temporary_view(name.name)
                if is_taken or "INVALID_TEMP_OBJ_REFERENCE" not in str(error):
                    raise
                self._create_session_view(name, rows)

    def _create_session_view(self, name: exp.Table, rows: Statement) -> None:
        view = self.dialect.render(quote_table(name.name))
        self._trace_statement(Statement(f"CREATE OR REPLACE TEMPORARY VIEW {view} AS {rows}"))
        with _translate_errors():
            self._analyze_sql(rows).createOrReplaceTempView(view)

    def _replace_table(self, name: exp.Table, rows: Statement) -> None:
        """The built-in catalog has no OR REPLACE. The old table is dropped last."""
        target, old, new = (
            self.dialect.render(quote_table(name.catalog, name.db, each))
            for each in (name.name, generate_unique_name(), generate_unique_name())
        )

        def rename_table(before: str, after: str) -> None:
            # The new name of a rename cannot have a catalog.
            after = after.removeprefix(f"{self.dialect.render(quote_table(name.catalog))}.")
            self.run(Statement(f"ALTER TABLE {before} RENAME TO {after}"))

        with ExitStack() as rollback:
            rollback.callback(self._execute, Statement(f"DROP TABLE IF EXISTS {new}"))
            self.run(Statement(f"CREATE TABLE {new} AS {rows}"))
            with defer_interrupts():
                rename_table(target, old)
                rollback.callback(rename_table, old, target)
                rename_table(new, target)
                rollback.pop_all()
                self.run(Statement(f"DROP TABLE {old}"))


def _is_command(frame: Any) -> bool:
    return bool(frame._jdf.queryExecution().commandExecuted().nodeName() == "CommandResult")


def _list_items(scala_sequence: Any) -> list[Any]:
    return [scala_sequence.apply(index) for index in range(scala_sequence.size())]


def _find_input_files(plan: Any) -> set[str]:
    """Return the files that an analyzed plan reads. A cache hides them from `inputFiles`."""
    files: set[str] = set()
    for query in (plan, *_list_items(plan.subqueriesAll())):
        for leaf in _list_items(query.collectLeaves()):
            relation = leaf.relation() if leaf.nodeName() == "LogicalRelation" else leaf
            if relation.getClass().getSimpleName() == "HadoopFsRelation":
                files.update(relation.inputFiles())
    return files


def _convert_column(name: str, type_: Any) -> Column:
    kind = _DATA_TYPES.get(type_.typeName(), DataType.UNSUPPORTED)
    if kind is DataType.DECIMAL:
        return Column(name, kind, type_.precision, type_.scale)
    return Column(name, kind)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (PySparkException, Py4JError, ConnectionError) as error:
        message = error.java_exception.toString() if isinstance(error, Py4JJavaError) else error
        raise DatabaseError(str(message).strip().partition("\n")[0]) from error

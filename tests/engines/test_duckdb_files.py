"""A DuckDB file stays intact under locks, low memory, a full disk and SIGKILL."""

import hashlib
import signal
import subprocess
import sys

import duckdb
import pytest

import sqltree
from sqltree.errors import DatabaseError

ROW_COUNT = 1_500_000
TABLE = f"""SELECT hash(i) / 1e19 AS a, hash(i, 1) / 1e19 AS b, hash(i, 2) / 1e19 AS c,
    hash(i, 3) / 1e19 AS d, a > 0.9 AND b > 0.5 AS y FROM range({ROW_COUNT}) AS numbers(i)"""
LOW_MEMORY = {"memory_limit": "48MB", "threads": 1}


def create_estimator():
    return sqltree.SLIQClassifier(max_depth=2)


def hash_file(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def start_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def large_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("db") / "large_database.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute(f"CREATE TABLE t AS {TABLE}")
    return path


@pytest.fixture
def small_database(tmp_path):
    path = tmp_path / "small_database.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute(f"CREATE TABLE t AS {TABLE} LIMIT 2000")
    return path


def test_lock_of_another_process_is_reported(small_database):
    script = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); input()"
    with start_script(script, small_database) as process:
        process.stdout.readline()
        with pytest.raises(DatabaseError, match=r"locked by another process.*Close it") as error:
            sqltree.connect(small_database)
        process.communicate("\n")
    assert "\n" not in str(error.value)


def test_writable_connection_in_this_process_is_reported(small_database):
    with duckdb.connect(small_database), pytest.raises(DatabaseError, match="Give that connection"):
        sqltree.connect(small_database)


def test_collected_source_releases_the_file(small_database):
    first, second = (
        sqltree.connect(small_database).table("t"),
        sqltree.connect(small_database).table("t"),
    )
    create_estimator().fit(first, "y")
    del first, second
    with duckdb.connect(small_database) as connection:
        assert connection.execute("DELETE FROM t").fetchall() == [(2000,)]


def test_two_processes_fit_on_one_file(small_database):
    script = """import sqltree, sys
source = sqltree.connect(sys.argv[1]).table("t")
print(flush=True); input()
print(sqltree.SLIQClassifier(max_depth=2).fit(source, "y").tree_.nodes)"""
    with start_script(script, small_database) as other, sqltree.connect(small_database) as db:
        other.stdout.readline()
        print(file=other.stdin, flush=True)
        tree = create_estimator().fit(db.table("t"), "y").tree_
        assert other.communicate()[0] == f"{tree.nodes}\n"


def test_read_only_file_in_a_read_only_directory_spills_elsewhere(large_database, tmp_path):
    before, spilled, siblings = hash_file(large_database), set(), set()
    with sqltree.connect(large_database) as db:
        expected = create_estimator().fit(db.table("t"), "y").tree_
    large_database.chmod(0o444)
    large_database.parent.chmod(0o555)
    try:
        with sqltree.connect(large_database, **LOW_MEMORY) as db:
            [(directory,)] = db.engine.run("SELECT current_setting('temp_directory')")
            directory = tmp_path / directory

            def record_files(sql):
                spilled.update(directory.iterdir())
                # Permissions do not stop the root user, so the directory is watched as well.
                siblings.update(large_database.parent.iterdir())

            model = create_estimator().fit(db.table("t"), "y", trace=record_files)
            assert model.evaluate(db.table("t"), "y").accuracy == 1
            model.scored(db.table("t"), keep="y").to_file(tmp_path / "scores.csv")
    finally:
        large_database.parent.chmod(0o755)
    assert model.tree_ == expected
    assert spilled and not any(file.exists() for file in spilled)
    assert (siblings, hash_file(large_database)) == ({large_database}, before)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("memory_limit = '3MB'", "Raise `memory_limit`"), ("max_temp_directory_size = '1MB'", "disk")],
)
def test_exhausted_memory_or_disk_leaves_nothing(large_database, tmp_path, setting, message):
    with sqltree.connect(large_database, temp_directory=tmp_path, **LOW_MEMORY) as db:
        source = db.table("t")
        db.engine.run(f"SET {setting}")
        with pytest.raises(DatabaseError, match=message):
            create_estimator().fit(source, "y")
        assert db.engine.list_tables() == ["t"]
    assert not list(tmp_path.iterdir())


KILLED_SCRIPT = """import os, signal, sys, threading, sqltree
path, model_path, stage = sys.argv[1:]
def kill_process(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)
db = sqltree.connect(path, read_only=False, temp_directory=os.path.dirname(path))
if stage == "fit":
    trace = lambda sql: "histograms" in sql and kill_process()
    sqltree.SLIQClassifier().fit(db.table("t"), "y", trace=trace)
elif stage == "predict":
    endless = db.sql("SELECT t.* FROM t, range(100000000)")
    scored = sqltree.load(model_path).scored(endless)
    db.engine.trace = lambda sql: "CREATE" in sql and threading.Timer(0.5, kill_process).start()
    scored.to_table("scores", replace=True)
else:
    # The new bytes are written, but are not yet renamed.
    os.fsync = kill_process
    sqltree.SLIQClassifier(max_depth=1).fit(db.table("t"), "y").save(model_path, replace=True)
"""


@pytest.mark.parametrize("stage", ["fit", "predict", "save"])
def test_sigkill_leaves_the_database_and_the_previous_model_intact(small_database, tmp_path, stage):
    def read_tables():
        with duckdb.connect(small_database) as connection:
            names = [name for (name,) in connection.execute("SHOW TABLES").fetchall()]
            return {name: connection.execute(f"FROM {name}").fetchall() for name in names}

    saved = tmp_path / "model.json"
    with sqltree.connect(small_database, read_only=False) as db:
        model = create_estimator().fit(db.table("t"), "y")
        model.save(saved)
        model.scored(db.table("t")).to_table("scores")
    before = read_tables(), hash_file(saved)
    command = [sys.executable, "-c", KILLED_SCRIPT, small_database, saved, stage]
    assert subprocess.run(command, timeout=120, check=False).returncode == -signal.SIGKILL
    assert (read_tables(), hash_file(saved)) == before
    assert sqltree.load(saved).tree_ == model.tree_

"""A PostgreSQL server and a Spark session on loopback, for the tests and the benchmark."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def postgres_programs() -> Path | None:
    """The directory that holds PostgreSQL's server programs. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return Path(found).resolve().parent if found else None


@contextmanager
def postgres_server(*settings: str) -> Iterator[str]:
    """The superuser's URL for a new server, which is deleted afterwards."""
    programs, password = postgres_programs(), secrets.token_hex(12)
    if programs is None:
        raise SystemExit("PostgreSQL's server programs are not installed.")
    # The server refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="sqltree_postgres_") as directory:

        def run(program: str, *arguments: str) -> None:
            command = [programs / program, "--pgdata=data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        Path(directory, "password").write_text(password)
        if user:
            shutil.chown(directory, user)
            shutil.chown(Path(directory, "password"), user)
        login = ("--username=postgres", "--pwfile=password", "--auth=scram-sha-256")
        # English sorts "a" before "B", as most servers do and bytes do not.
        locale = ("--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en")
        run("initdb", *login, *locale, "--no-sync")
        network = ("listen_addresses=127.0.0.1", f"port={port}", "unix_socket_directories=")
        options = " ".join(f"-c {setting}" for setting in (*network, *settings))
        run("pg_ctl", "start", "--log=log", f"--options={options}")
        try:
            yield f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


SPARK_ENVIRONMENT = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARK_LOCAL_HOSTNAME": "localhost",
    "PYSPARK_PYTHON": sys.executable,
}
SPARK_SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.master.rest.enabled": "false",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
}


@contextmanager
def spark_session(master: str, settings: dict[str, str] | None = None) -> Iterator[Any]:
    import pyspark
    from pyspark.sql import SparkSession

    # A local cluster starts its executors from SPARK_HOME.
    os.environ |= SPARK_ENVIRONMENT | {"SPARK_HOME": str(Path(pyspark.__file__).parent)}
    with tempfile.TemporaryDirectory(prefix="sqltree_spark_") as directory:
        given = SPARK_SETTINGS | {"spark.sql.warehouse.dir": directory} | (settings or {})
        handler = signal.getsignal(signal.SIGINT)
        with SparkSession.Builder().master(master).config(map=given).getOrCreate() as session:
            # PySpark's handler would outlive the session, and swallow Ctrl-C.
            signal.signal(signal.SIGINT, handler)
            yield session

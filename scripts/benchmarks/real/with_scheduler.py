"""The worker that gets a file lock runs APScheduler, whose job writes to a DuckDB file."""

import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import duckdb
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from fastapi import FastAPI
from filelock import FileLock, Timeout

summary = Path("runs.txt")


async def record(database):
    database.execute("insert into runs values (?)", [os.getpid()])
    (count,) = database.execute("select count(*) from runs").fetchone()
    Path("runs.new").write_text(str(count))
    os.replace("runs.new", summary)


@asynccontextmanager
async def lifespan(app):
    election = FileLock("scheduler.lock")
    with suppress(Timeout):
        election.acquire(blocking=False)
    if not election.is_locked:
        yield
        return
    with duckdb.connect("runs.duckdb") as database:
        database.execute("create table if not exists runs (pid integer)")
        scheduler = AsyncIOScheduler()
        scheduler.add_job(record, "interval", args=[database], seconds=0.1)
        scheduler.start()
        yield
        scheduler.shutdown()


app = FastAPI(lifespan=lifespan)


@app.get("/")
def runs():
    return int(summary.read_text()) if summary.exists() else 0

"""SQL that a test writes on the spot, with parameters and columns taken by position."""

from slotwise.db.database import Database
from slotwise.db.statements import Query


class _AdHocQuery(Query):
    def __init__(self, sql):
        self.sql, self.decode = sql, iter

    def bind(self, parameters):
        return parameters["values"]


async def run(on, sql, *values):
    await on.execute(_AdHocQuery(sql), values=values)


async def rows(on, sql, *values):
    return await on.fetch(_AdHocQuery(sql), values=values)


class AdHocDatabase(Database):
    run = run
    rows = rows

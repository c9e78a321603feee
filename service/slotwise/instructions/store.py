"""The SQL of instructions."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from slotwise.common.ids import format_task_id
from slotwise.db.bulk import Writes, insert_sql, integers, row_parameters, rows_sql
from slotwise.db.database import Database
from slotwise.db.notifications import Channel
from slotwise.db.schema.instructions import instruction as table
from slotwise.db.statements import Query, Statement
from slotwise.instructions.members import Member
from slotwise.v1.instructions_pb2 import Answer, Delivery, Instruction


class Unanswered(NamedTuple):
    bot: str
    delivery: Delivery


class Asked(NamedTuple):
    id: int
    attempt_token: str


class Answered(NamedTuple):
    id: int
    answer: bytes


def _unanswered(id: int, bot: str, key: int, attempt: int, rank: int, body: bytes) -> Unanswered:
    delivery = Delivery(id=id, task_id=format_task_id(key), attempt=attempt, rank=rank)
    delivery.instruction.ParseFromString(body)
    return Unanswered(bot, delivery)


_COLUMNS = (*Member._fields, "body")
_BY_IDS = "FROM instruction WHERE id = ANY(%(ids)s::bigint[])"
_OF_MEMBER = "id = %(id)s::bigint AND attempt_token = %(attempt_token)s"

_TELL = Statement(insert_sql(table, _COLUMNS))
_ASK = Query(
    Asked,
    f"""WITH asked AS (
        INSERT INTO instruction ({", ".join(_COLUMNS)}, expires_at)
        SELECT given.*, now() + make_interval(secs => %(seconds)s)
        FROM ({rows_sql(table.c[name] for name in _COLUMNS)}) AS given
        RETURNING id, attempt_token)
    SELECT id, attempt_token FROM asked, pg_notify('{Channel.INSTRUCTIONS}', '')""",
)
_UNANSWERED = Query(
    _unanswered,
    """SELECT id, bot, key, attempt, rank, body FROM instruction
    WHERE bot = ANY(%(bots)s::text[]) AND answer IS NULL AND coalesce(expires_at > now(), true)
    ORDER BY id""",
)
_ANSWER = Statement(
    f"""WITH told AS (DELETE FROM instruction WHERE {_OF_MEMBER} AND expires_at IS NULL),
    asked AS (
        UPDATE instruction SET answer = %(answer)s
        WHERE {_OF_MEMBER} AND expires_at IS NOT NULL RETURNING id)
    SELECT pg_notify('{Channel.ANSWERS}', '') FROM asked"""
)
_ANSWERED = Query(Answered, f"SELECT id, answer {_BY_IDS} AND answer IS NOT NULL")
_BODY = Query(bytes, f"SELECT body FROM instruction WHERE {_OF_MEMBER}")
_WITHDRAW = Statement(f"DELETE {_BY_IDS}")
_FORGET_STALE = Statement("""DELETE FROM instruction WHERE expires_at < now() OR NOT EXISTS (
    SELECT FROM task_to_run AS task
    WHERE task.key = instruction.key AND task.attempts = instruction.attempt)""")


def _rows(members: Sequence[Member], instruction: Instruction) -> list[dict[str, object]]:
    body = instruction.SerializeToString()
    return [member._asdict() | {"body": body} for member in members]


def tell(writes: Writes, told: Sequence[tuple[Sequence[Member], Instruction]]) -> None:
    """Adds instructions whose answers nobody waits for."""
    if rows := [row for members, instruction in told for row in _rows(members, instruction)]:
        writes.add_rows(_TELL, rows)
        writes.notify(Channel.INSTRUCTIONS)


async def ask(
    database: Database, members: Sequence[Member], instruction: Instruction, seconds: float
) -> list[int]:
    """Adds an instruction that lasts for `seconds`, and returns its id for each member."""
    rows, blob = row_parameters(_rows(members, instruction))
    asked = await database.fetch(_ASK, rows=rows, blob=blob, seconds=float(seconds))
    ids = {one.attempt_token: one.id for one in asked}
    return [ids[member.attempt_token] for member in members]


async def unanswered(database: Database, bots: Collection[str]) -> list[Unanswered]:
    return await database.fetch(_UNANSWERED, bots=list(bots))


async def answer(database: Database, instruction_id: int, token: str, given: Answer) -> None:
    await database.execute(
        _ANSWER, id=instruction_id, attempt_token=token, answer=given.SerializeToString()
    )


async def answers(database: Database, ids: Collection[int]) -> dict[int, Answer]:
    found = await database.fetch(_ANSWERED, ids=integers(ids))
    return {one.id: Answer.FromString(one.answer) for one in found}


async def read(database: Database, instruction_id: int, token: str) -> Instruction | None:
    """The instruction, if it still stands and `token` is that of its member."""
    found = await database.fetch(_BODY, id=instruction_id, attempt_token=token)
    return Instruction.FromString(found[0]) if found else None


async def withdraw(database: Database, ids: Collection[int]) -> None:
    await database.execute(_WITHDRAW, ids=integers(ids))


async def forget_stale(database: Database) -> None:
    """Deletes what is left when a bot or an API dies with an instruction under way."""
    await database.execute(_FORGET_STALE)

"""The SQL behind tokens, leaders' addresses and chores."""

from datetime import datetime
from typing import NamedTuple

from slotwise.common.ids import INDEX_BITS
from slotwise.db.notifications import Channel
from slotwise.db.statements import Query, Statement


class TokenRow(NamedTuple):
    id: int
    sha256: bytes
    name: str
    role: str
    namespaces: list[str]
    created_at: datetime
    revoked_at: datetime | None
    expires_at: datetime | None
    seconds_left: float | None
    """Until it expires, by the database's clock."""


_TOKEN = f"""{", ".join(TokenRow._fields[:-1])},
    date_part('epoch', expires_at - now()) AS seconds_left"""

ADD_TOKEN = Query(
    TokenRow,
    f"""
    INSERT INTO token (sha256, name, role, namespaces, expires_at)
    VALUES (%(sha256)s, %(name)s, %(role)s, %(namespaces)s::text[], %(expires_at)s::timestamptz)
    ON CONFLICT (sha256) DO UPDATE SET sha256 = excluded.sha256 RETURNING {_TOKEN}""",
)
ALL_TOKENS = Query(TokenRow, f"SELECT {_TOKEN} FROM token ORDER BY id")
LIVE_TOKENS = Query(
    TokenRow,
    f"SELECT {_TOKEN} FROM token WHERE sha256 = ANY(%(digests)s::bytea[]) AND revoked_at IS NULL",
)
REVOKE_TOKEN = Query(
    TokenRow,
    f"""
    WITH revoked AS (
        UPDATE token SET revoked_at = coalesce(revoked_at, now()) WHERE id = %(id)s
        RETURNING *, pg_notify('{Channel.TOKENS}', '')::text
    )
    SELECT {_TOKEN} FROM revoked""",
)


class RunningTask(NamedTuple):
    key: int
    claims: bytes
    user_name: str
    token_id: int
    namespaces: list[str]


# A task that an admin retried for someone else has no token of its user's. It keeps to its own
# namespace, which is the one that its user is known to have been allowed.
RUNNING_TASKS = Query(
    RunningTask,
    f"""
    SELECT running.key, running.claims, task.user_name, coalesce(token.id, 0) AS token_id,
        coalesce(token.namespaces, ARRAY[task.namespace]) AS namespaces
    FROM task_to_run AS running
    JOIN task ON task.id = running.key >> {INDEX_BITS}
    LEFT JOIN token ON token.id = task.token_id AND token.name = task.user_name
    WHERE running.key = ANY(%(keys)s::bigint[]) AND running.state = 'RUNNING'
        AND running.claims IS NOT NULL AND token.revoked_at IS NULL
        AND coalesce(token.expires_at > now(), true)""",
)

FARM_TEXTS = Query(str, "SELECT farm_text FROM pool")
LEADER_ADDRESS = Query(
    str, "SELECT address FROM leader WHERE pool = %(pool)s AND expires_at > now()"
)
NOTIFY = Statement("SELECT pg_notify(%(channel)s, '')")

# A step that is due implausibly far ahead was timed before the database's clock stepped back.
BEGIN_CHORE_STEP = Query(
    int,
    """
    INSERT INTO chore (name, position, due_at)
    VALUES (%(name)s, 0, now() + make_interval(secs => %(seconds)s))
    ON CONFLICT (name) DO UPDATE SET due_at = excluded.due_at
    WHERE chore.due_at <= now()
        OR chore.due_at > excluded.due_at + make_interval(secs => %(seconds)s)
    RETURNING position""",
)
END_CHORE_STEP = Statement("""
    UPDATE chore SET position = %(position)s, due_at = now() + make_interval(secs => %(seconds)s)
    WHERE name = %(name)s""")
CHORE_IS_RECENT = Statement(
    "SELECT FROM chore WHERE name = %(name)s AND due_at > now() - interval '5 s'"
)

"""The table of what bots are to be told about their running attempts."""

from sqlalchemy import BigInteger, Column, Identity, Integer, LargeBinary, Table, Text

from slotwise.db.schema.base import HOT_TABLE, Timestamp, metadata

# One row for each member that has yet to answer an instruction, or whose answer is yet to be read.
instruction = Table(
    "instruction",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("bot", Text, nullable=False, index=True),
    Column("key", BigInteger, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("attempt_token", Text, nullable=False),
    # A `slotwise.v1.Instruction`.
    Column("body", LargeBinary, nullable=False),
    # Set if a caller waits for the answer. Otherwise the instruction lasts as long as its attempt.
    Column("expires_at", Timestamp),
    # A `slotwise.v1.Answer`.
    Column("answer", LargeBinary),
    postgresql_with=HOT_TABLE,
)

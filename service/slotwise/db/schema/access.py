from sqlalchemy import ARRAY, BigInteger, Column, Identity, LargeBinary, Table, Text, func

from slotwise.db.schema.base import Timestamp, metadata

token = Table(
    "token",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("sha256", LargeBinary, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("namespaces", ARRAY(Text), nullable=False),
    Column("created_at", Timestamp, nullable=False, server_default=func.now()),
    Column("revoked_at", Timestamp),
    Column("expires_at", Timestamp),
)

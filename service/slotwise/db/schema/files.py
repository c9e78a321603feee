"""Files, stored once for each content. Deleting a `file` row deletes its content and owners."""

from sqlalchemy import (
    BigInteger,
    Column,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    Uuid,
    func,
    text,
)

from slotwise.db.schema.base import Timestamp, metadata

file = Table(
    "file",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("size_bytes", BigInteger, nullable=False),
    # An unused file is kept for a while after this, for the task that is about to name it.
    Column("touched_at", Timestamp, nullable=False, server_default=func.now()),
)

# Content arrives under a number of its own, and gets its hash only once that has been checked.
upload = Table(
    "upload",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("sha256", ForeignKey(file.c.sha256, ondelete="CASCADE"), unique=True),
    Column("written_at", Timestamp, nullable=False, server_default=func.now()),
)

file_chunk = Table(
    "file_chunk",
    metadata,
    Column("upload_id", ForeignKey(upload.c.id, ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    # A chunk's bytes are either here, or the whole of an object in the object store.
    Column("data", LargeBinary),
    Column("object", Uuid(as_uuid=False)),
    Index(None, "object", postgresql_where=text("object IS NOT NULL")),
)

# Who has shown that they hold the content. Knowing its hash is not enough to use a file.
file_owner = Table(
    "file_owner",
    metadata,
    Column("sha256", ForeignKey(file.c.sha256, ondelete="CASCADE"), primary_key=True),
    Column("user_name", Text, primary_key=True),
)

# The inputs and collected results of a task, which keep their files from being deleted.
task_file = Table(
    "task_file",
    metadata,
    Column("task_id", BigInteger, primary_key=True),
    Column("sha256", ForeignKey(file.c.sha256), primary_key=True, index=True),
)

# A file that lists inputs, once it is known that this user holds them all. A task then links only
# the list. A row without a hash is of a list that was deleted, and whose files are being let go.
file_list = Table(
    "file_list",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("sha256", ForeignKey(file.c.sha256, ondelete="SET NULL")),
    Column("user_name", Text, nullable=False),
    Column("entries", Integer, nullable=False),
    Column("created_at", Timestamp, nullable=False, server_default=func.now()),
    Index(None, "sha256", "user_name", unique=True),
)

listed_file = Table(
    "listed_file",
    metadata,
    Column("list_id", BigInteger, primary_key=True),
    Column("sha256", ForeignKey(file.c.sha256), primary_key=True, index=True),
)

# One row, with the folder of this farm's objects, so that farms can share a bucket and a prefix.
object_folder = Table(
    "object_folder",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("name", Uuid(as_uuid=False), nullable=False),
)

# Objects whose rows were deleted, until they are gone from the object store too.
dropped_object = Table(
    "dropped_object",
    metadata,
    Column("object", Uuid(as_uuid=False), primary_key=True),
)

# How much each attempt of an unfinished task has collected so far.
collected_total = Table(
    "collected_total",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("attempt", Integer, primary_key=True, autoincrement=False),
    Column("files", Integer, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
)

# The latest whole checkpoint of each member of a task. `task_file` keeps its files.
checkpoint = Table(
    "checkpoint",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("rank", Integer, primary_key=True, autoincrement=False),
    Column("attempt", Integer, nullable=False),
    # A `slotwise.v1.FileList`.
    Column("files", LargeBinary, nullable=False),
)

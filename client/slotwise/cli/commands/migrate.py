import os

import sqlalchemy

from slotwise.common.errors import InputError
from slotwise.common.home import running_farm
from slotwise.db import migrate as schema
from slotwise.local.database import configured_url
from slotwise.terminal.output import say


def migrate() -> None:
    """Create or upgrade the tables at SLOTWISE_DATABASE_URL. It is safe to repeat."""
    farm = None if os.environ.get("SLOTWISE_DATABASE_URL") else running_farm()
    try:
        schema.migrate(farm.database_url if farm else configured_url())
    except sqlalchemy.exc.DBAPIError as error:
        cause = str(error.orig).partition("\n")[0]
        raise InputError(f"the migration failed and changed nothing: {cause}") from None
    say(f"The database has schema {schema.SCHEMA_REVISION}.")

"""SQL that finds a pool's rows by a list of keys."""


def by_keys_sql(columns: str, table: str, key: str = "id") -> str:
    """A SELECT of one row for each key in the JSON list `keys`. `key` is compared with each.

    With `= ANY`, a plan that was made while the table was empty would read all of the pool's rows.
    """
    return f"""
    SELECT found.* FROM json_array_elements_text(%(keys)s::json) AS wanted, LATERAL (
        SELECT {columns} FROM {table} WHERE pool = %(pool)s AND {key} = wanted.value LIMIT 1
    ) AS found
    """

"""The leader's memory of its pool, in parts that each keep their own fields in step."""

"""The leader's memory of its pool. Each part is a class that alone changes its own fields."""

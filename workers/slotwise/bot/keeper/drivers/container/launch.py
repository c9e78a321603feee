"""What the container driver tells a launcher."""

from typing import NamedTuple


class Launch(NamedTuple):
    image: str
    runtime: str
    program: str
    """The runtime's path."""
    runtime_env: dict[str, str]
    command: list[str]
    env: dict[str, str]
    """The variables that go on top of the image's."""
    ids: tuple[int, int, list[int]] | None
    """The user, group and further groups to take on, unless they are the keeper's."""
    tmp_dir: str
    shelf: tuple[int, int]
    """A pair of sockets. The message that waits in it holds the container's namespaces."""
    lock: int
    """A file that a launcher locks while it looks for the container, or makes it."""
    failures: int
    """Where to write why the command did not start."""

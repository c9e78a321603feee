from pydantic import PositiveInt

from slotwise.server.settings import ListenSettings, StoreUrl


class ApiSettings(ListenSettings):
    listen: str = "127.0.0.1:7470"
    web_listen: str | None = None
    """`HOST:PORT` or `off`. By default the dashboard is on `listen`'s host, at port 7472."""
    web_url: str = ""
    """Where browsers reach the dashboard, if that is through a proxy or load balancer."""
    peer_address: str | None = None
    """Where other APIs reach this one, to pass relays on. By default, where it listens."""
    store_url: StoreUrl | None = None
    max_unfinished_per_user: PositiveInt = 5_000_000

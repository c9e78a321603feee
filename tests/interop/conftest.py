from tests.backend.conftest import backend, empty_url, launch, shared_url  # noqa: F401
from tests.web.conftest import chromium  # noqa: F401

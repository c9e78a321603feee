"""The standard gRPC health service, with one more name that tells whether work can be stored."""

from typing import Any

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from slotwise.common.channels import HEALTH_CAUSE_KEY, STORAGE_HEALTH
from slotwise.db.storage import StorageProbe


class HealthService(health.aio.HealthServicer):
    def __init__(self, storage: StorageProbe) -> None:
        super().__init__()
        self._storage = storage

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        if request.service != STORAGE_HEALTH:
            return await super().Check(request, context)
        if trouble := await self._storage.trouble():
            context.set_trailing_metadata(((HEALTH_CAUSE_KEY, trouble),))
            return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
        return await super().Check(HealthCheckRequest(), context)

"""The REST routes, one module per subject."""

from gpuledger.server.routes import (
    agents,
    claims,
    events,
    fleet,
    history,
    monitor,
    queue,
    quotas,
    tokens,
    upkeep,
)

ALL = [
    *claims.routes,
    *queue.routes,
    *quotas.routes,
    *fleet.routes,
    *agents.routes,
    *upkeep.routes,
    *monitor.routes,
    *history.routes,
    *events.routes,
    *tokens.routes,
]

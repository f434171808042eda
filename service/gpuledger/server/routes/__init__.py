"""The REST routes, one module per subject."""

from gpuledger.server.routes import agents, claims, events, fleet, history, tokens

ALL = [
    *claims.routes,
    *fleet.routes,
    *agents.routes,
    *history.routes,
    *events.routes,
    *tokens.routes,
]

"""Limits the connections that the service holds, in all and for each token.

Limits go by token and never by address: behind a load balancer, all callers share one address.
"""

import socket
from collections.abc import Hashable

from aiohttp import web

from gpuledger.connections.connection import Timeouts
from gpuledger.connections.listening import connection_of
from gpuledger.connections.shares import Limits, Pool
from gpuledger.core.model.access import Caller

NO_TOKEN_YET = Limits(connections=4096, bytes=64 * 2**20)
EACH_TOKEN = Limits(connections=5000, bytes=64 * 2**20)  # above admission.MAX_CALLS
ALL_TOKENS = Limits(connections=60_000, bytes=512 * 2**20)  # an agent holds one, or a few if busy
OWN_DESCRIPTORS = 512  # for the database, files, and connections that are being closed
# `idle` outlasts load balancers' timeouts, or they could send on a connection as we close it.
TIMEOUTS = Timeouts(head=20, idle=900, unread=900)


class ConnectionLimits:
    """Connections with no token yet have their own pool, so they cannot displace an agent's."""

    def __init__(self, open_files: int) -> None:
        room = open_files - min(OWN_DESCRIPTORS, open_files // 4)
        anonymous = min(NO_TOKEN_YET.connections, room // 8)
        self.max_connections = min(ALL_TOKENS.connections, room - anonymous)
        self._anonymous = Pool(
            "the service", "anyone", NO_TOKEN_YET._replace(connections=anonymous)
        )
        total = ALL_TOKENS._replace(connections=self.max_connections)
        self._authenticated = Pool("the service", "one token", total, EACH_TOKEN)

    def share_of(self, sock: socket.socket) -> tuple[Pool, Hashable]:
        return self._anonymous, None

    def charge(self, request: web.Request, caller: Caller) -> None:
        """Count the connection against its latest caller. Raises Busy past that caller's limit."""
        connection_of(request).join(self._authenticated, (caller.via or caller.name, caller.node))


CONNECTION_LIMITS = web.AppKey("connection_limits", ConnectionLimits)

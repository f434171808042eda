"""What a fault is given."""

import random
import time
from typing import NamedTuple

from harness.daemons import Daemon
from harness.faults.site import PATIENCE_SECONDS, Site
from harness.faults.told import Told
from harness.waiting import until


class Scene(NamedTuple):
    site: Site
    told: Told
    chance: random.Random
    target: Daemon  # the leader for a fault on the services, and otherwise an agent

    def await_replies(self, when):
        replies, since = self.told.replies, len(self.told.replies)
        until(lambda: len(replies) > since + 8, f"replies {when}", PATIENCE_SECONDS)

    def await_tasks(self, nodes, when, since=None, seconds=PATIENCE_SECONDS):
        """Until tasks that were asked for since then have started on so many nodes."""
        since = since or time.time()
        until(
            lambda: len({n for n, _, at in self.told.starts[-200:] if at > since}) >= nodes,
            f"tasks to start {when}",
            seconds,
        )

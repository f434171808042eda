"""gpuledger, with an agent whose next report lists no task once a file exists.

Such a report was made just before a task's assign was answered, and was delayed on its way.
"""

import sys
from pathlib import Path

from msgspec.structs import replace

from gpuledger.agent.service.client import Service
from gpuledger.cli.main import main

trigger = Path(sys.argv.pop(1))


async def report(service, body, send=Service.report):
    pulse = await send(service, replace(body, claims=()) if trigger.exists() else body)
    trigger.unlink(missing_ok=True)
    return pulse


Service.report = report
main()

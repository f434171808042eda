"""A seeded fault run with real processes. It needs root, and exits with 1 on any violation."""

import argparse
import sys
import time

from harness.faults import run
from harness.faults.site import running_site


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    given, began = parser.parse_args(), time.monotonic()
    with running_site() as site:
        faults, told, events, violations = run.run(
            site, given.seed, run.schedule(given.seed, given.faults)
        )
    for fault, count in faults.most_common():
        print(f"{count:6}  {fault}")
    print(
        f"{faults.total():,} faults in {(time.monotonic() - began) / 60:.0f} minutes; "
        f"{events:,} events, {len(told.claims):,} replies, {len(told.reads):,} reads and "
        f"{len(told.tasks):,} tasks checked; {len(violations)} violations"
    )
    sys.exit("\n".join(violations[:50]) or 0)


if __name__ == "__main__":
    main()

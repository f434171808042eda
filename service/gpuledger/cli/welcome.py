"""What `up` prints once it is ready."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from gpuledger.cli.node_setup import Prepared
from gpuledger.cli.output import count, print_fields, say
from gpuledger.client import places


def print_welcome(prepared: Prepared, url: str, database: str, data_dir: Path) -> None:
    node = prepared.node
    gpus = count(
        len(node.hardware.survey.cards), "simulated GPU" if prepared.why_simulated else "GPU"
    )
    token_is_set = os.environ.get("GPULEDGER_ADMIN_TOKEN", "").strip()
    say("gpuledger is up.")
    say()
    print_fields(
        {
            "node": f"{node.name}, {gpus}"
            + (f" ({prepared.why_simulated})" if prepared.why_simulated else ""),
            "enforcement": f"none. NOTHING IS ENFORCED: {prepared.why_unenforced}"
            if prepared.why_unenforced
            else node.root.enforcement,
            "ledger": database,
            "REST": f"{url} (see /openapi.json)",
            "admin token": "GPULEDGER_ADMIN_TOKEN"
            if token_is_set
            else places.AdminFiles(data_dir).token_file,
        }
    )
    say()
    say("In another terminal, try:")
    say()
    for name, value, default in (
        ("SOCKET", node.socket, places.default_socket()),
        ("DATA_DIR", data_dir, places.default_data_dir()),
    ):
        if value != default:
            say(f"  export GPULEDGER_{name}={shlex.quote(str(value.absolute()))}")
    program = _program()
    say(f"  {program} run --gpus 1 -- printenv CUDA_VISIBLE_DEVICES")
    say(f"  {program} status")
    say(f"  {program} history")
    say()
    sys.stdout.flush()


def _program() -> str:
    """How to call us from a fresh shell."""
    called = Path(sys.argv[0]).absolute()
    if called.name == "__main__.py":
        return f"{shlex.quote(sys.executable)} -m gpuledger"
    return "gpuledger" if shutil.which("gpuledger") == str(called) else shlex.quote(str(called))

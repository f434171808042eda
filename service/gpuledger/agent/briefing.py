"""What a command is told of the claim that it starts in."""

from gpuledger.core.grammar import to_text
from gpuledger.core.views import ClaimView, cuda_visible_devices


def device_nodes(claim: ClaimView) -> list[str]:
    nodes = (node for gpu in claim.gpus for node in (gpu.device, *gpu.other_devices) if node)
    return list(dict.fromkeys(nodes))


def variables(claim: ClaimView) -> dict[str, str]:
    return {
        "CUDA_VISIBLE_DEVICES": cuda_visible_devices(claim),
        "GPULEDGER_CLAIM": claim.id,
        "GPULEDGER_TASK": claim.task,
        "GPULEDGER_WORKER": claim.worker or "",
        "GPULEDGER_DEVICES": ",".join(device_nodes(claim)),
        "GPULEDGER_GRANTED": to_text(claim.resources),
    }


def remarks(claim: ClaimView) -> list[str]:
    if claim.enforcement == "none":
        return ["nothing is enforced on this node: only CUDA_VISIBLE_DEVICES is set"]
    booked = {key.partition("(")[0] for key in claim.resources}
    unheld = [name for name in ("cpus", "mem") if name in booked and name not in claim.limits]
    return [f"this node cannot enforce {' or '.join(unheld)}: it is only booked"] if unheld else []

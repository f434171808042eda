"""Asks the kubelet's PodResources API which devices each pod has."""

import os
from pathlib import Path
from typing import Any

from gpuledger.agent.observers.kubernetes import messages
from gpuledger.agent.observers.kubernetes.look import Device, Listing, PodName
from gpuledger.api.agent_socket import Trouble

# The agent forks only to start programs, and gRPC would stop its threads for each.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc
from google.protobuf.message import DecodeError

REPLY_SECONDS = 3
MAX_REPLY_BYTES = 16 * 2**20

MESSAGES = messages.classes(
    {
        "List": {"pods": (1, "Pod[]")},
        "GetAllocatableResources": {"devices": (1, "Devices[]")},
        "Pod": {
            "name": (1, "string"),
            "namespace": (2, "string"),
            "containers": (3, "Container[]"),
        },
        "Container": {"devices": (2, "Devices[]"), "claims": (5, "Claim[]")},
        "Devices": {"resource": (1, "string"), "ids": (2, "string[]")},
        "Claim": {"name": (2, "string"), "namespace": (3, "string"), "devices": (4, "Claimed[]")},
        "Claimed": {"driver": (2, "string"), "pool": (3, "string"), "name": (4, "string")},
    }
)

_MOUNT = "start the kubelet, or give --kubelet-socket; in a pod, mount the socket's directory"
_ROOT = "run the agent as root"


class NoAnswer(Exception):
    def __init__(self, problem: str, fix: str) -> None:
        self.trouble = Trouble(problem, fix)


class Kubelet:
    def __init__(self, socket: Path) -> None:
        self._socket = socket.absolute()
        self._channel: grpc.aio.Channel | None = None
        self._identity = ""

    async def close(self) -> None:
        if channel := self._channel:
            self._channel = None
            await channel.close(None)

    async def listing(self) -> Listing:
        reply = await self._call("List")
        return listing_of(self._identity, reply)

    async def allocatable(self) -> list[Device]:
        """The device plugins' healthy devices, held or free. Empty until one has registered."""
        return plugin_devices_of(await self._call("GetAllocatableResources"))

    async def _call(self, method: str) -> Any:
        if (identity := self._identify()) != self._identity or not self._channel:
            await self.close()
            options = [
                ("grpc.default_authority", "localhost"),
                ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
                ("grpc.use_local_subchannel_pool", 1),  # or a new channel keeps the old back-off
            ]
            self._channel = grpc.aio.insecure_channel(f"unix:{self._socket}", options)
            self._identity = identity
        try:
            call: Any = self._channel.unary_unary(f"/v1.PodResourcesLister/{method}")
            return MESSAGES[method].FromString(await call(b"", timeout=REPLY_SECONDS))
        except DecodeError:
            raise NoAnswer(f"{self._socket} is not the PodResources API", _MOUNT) from None
        except grpc.aio.AioRpcError as error:
            await self.close()
            raise self._explain(method, error.code()) from None

    def _identify(self) -> str:
        """A kubelet makes its socket anew at each start."""
        try:
            found = self._socket.stat()
        except PermissionError:
            raise self._denied() from None
        except OSError:
            raise NoAnswer(f"the kubelet's socket {self._socket} is missing", _MOUNT) from None
        return f"{found.st_ino} {found.st_mtime_ns}"

    def _denied(self) -> NoAnswer:
        return NoAnswer(f"the agent may not open the kubelet's socket {self._socket}", _ROOT)

    def _explain(self, method: str, code: grpc.StatusCode) -> NoAnswer:
        if not os.access(self._socket, os.W_OK):
            return self._denied()
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            return NoAnswer(f"the kubelet does not answer on {self._socket}", _MOUNT)
        fix = {
            grpc.StatusCode.RESOURCE_EXHAUSTED: "find what floods its socket with calls",
            grpc.StatusCode.UNIMPLEMENTED: "give --kubelet-socket the one in pod-resources/",
        }.get(code, "read the kubelet's log")
        return NoAnswer(f"the kubelet refuses {method}, with {code.name}", fix)


def listing_of(kubelet: str, reply: Any) -> Listing:
    pods: dict[PodName, frozenset[Device]] = {}
    for pod in reply.pods:
        devices: list[Device] = []
        for container in pod.containers:
            devices += plugin_devices_of(container)
            for claim in container.claims:
                name = f"{claim.namespace}/{claim.name}"
                devices += (Device(d.driver, d.name, d.pool, name) for d in claim.devices)
        pods[PodName(pod.namespace, pod.name)] = frozenset(devices)
    return Listing(kubelet, pods)


def plugin_devices_of(message: Any) -> list[Device]:
    return [Device(group.resource, id_) for group in message.devices for id_ in group.ids]

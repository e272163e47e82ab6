"""All that an engine needs to speak the bridge: python -m examples.own_engine PORT

Each of four boats must steer to the middle of a river. A new river takes a few frames to build.
"""

import json
import os
import random
import socket
import struct
import sys
import time
from typing import Any

Message = dict[str, Any]
BOATS = ["a", "b", "c", "d"]
BEHAVIOURS = {"boat": {"agents": len(BOATS), "observations": {"offset": {"shape": [1]}}, "continuous": 1}}


class Bridge:
    def __init__(self, port: int) -> None:
        while True:
            try:
                self.socket = socket.create_connection(("127.0.0.1", port))
                break
            except ConnectionRefusedError:
                time.sleep(0.1)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.incoming = self.socket.makefile("rb")

    def exchange(self, message: Message) -> Message:
        body = json.dumps(message).encode()
        self.socket.sendall(struct.pack("<I", len(body)) + body)
        (length,) = struct.unpack("<I", self.incoming.read(4))
        return json.loads(self.incoming.read(length))


class Boat:
    def __init__(self, name: str, seed: Any, parameters: dict[str, float]) -> None:
        self.name = name
        generator = random.Random(seed)
        self.offset = generator.uniform(-1, 1) * parameters.get("width", 1.0)
        self.frames_to_build = generator.randrange(5)
        self.moves = 0

    def report(self) -> Message | None:
        if self.frames_to_build:
            self.frames_to_build -= 1
            return None
        report = {"id": self.name, "behaviour": "boat", "observation": {"offset": [self.offset]}}
        ending = {"end": "truncated"} if self.moves == 5 else {}
        return report | {"reward": -abs(self.offset)} | ending

    def steer(self, rudder: float) -> None:
        self.offset += rudder / 2
        self.moves += 1


def main(port: int) -> None:
    bridge = Bridge(port)
    token = os.environ.get("REVERIE_BRIDGE_TOKEN", "")
    reply = bridge.exchange({"type": "hello", "protocol": 1, "token": token, "behaviours": BEHAVIOURS})
    boats = {}
    while reply["type"] in ("reset", "actions"):
        if reply["type"] == "reset":
            boats = {name: Boat(name, f"{reply['seed']}{name}", reply["parameters"]) for name in BOATS}
        for reset in reply.get("resets", []):
            boats[reset["id"]] = Boat(reset["id"], reset["seed"], reset["parameters"])
        for action in reply.get("actions", []):
            boats[action["id"]].steer(action["continuous"][0])
        reports = [boat.report() for boat in boats.values()]
        reply = bridge.exchange({"type": "step", "agents": [report for report in reports if report]})
    if reply["type"] == "error":
        sys.exit(reply["message"])


if __name__ == "__main__":
    main(int(sys.argv[1]))

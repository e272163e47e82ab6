"""Plays Unity's side of ML-Agents' gRPC protocol. It runs in the relay's environment, and logs what it gets.

Two Seekers are paid 1 a decision, and 0.5 as a group, for three decisions. Like Unity's agents, they take
a new id for each episode, and hold back their requests while a level is built. A Prop shows up late.
"""

import argparse
import contextlib
import io
import itertools
import json
import uuid

import grpc
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.observation_pb2 import PNG
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from mlagents_envs.side_channel import IncomingMessage
from PIL import Image

PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
TIME_SCALE = 2
LENGTH = 3
ids = itertools.count(1)


class Seeker:
    def __init__(self, terminates):
        self.terminates = terminates
        self.begin()

    def begin(self):
        self.id = next(ids)
        self.building = self.id % 3
        self.count = 0

    def report(self, infos):
        """Returns whether it asked for a decision."""
        if self.count == LENGTH:
            self.describe(infos.add(done=True, max_step_reached=not self.terminates))
            self.begin()
        if self.building:
            self.building -= 1
            return False
        self.describe(infos.add())
        return True

    def describe(self, info):
        info.id = self.id
        info.reward = 1
        info.group_reward = 0.5
        # True forbids. In the first branch, only the choice that equals the count is allowed.
        info.action_mask.extend([choice != self.count for choice in range(LENGTH)] + [False, False])
        info.observations.add(shape=[2], name="vector").float_data.data.extend([self.count, self.terminates])
        picture = io.BytesIO()
        Image.new("RGB", (10, 8), (self.count, 100, 255)).save(picture, "PNG")
        # Unity's packages declare the channels last up to version 2, and first from version 3.
        for shape in ([8, 10, 3], [3, 8, 10]):
            info.observations.add(shape=shape, compression_type=PNG, compressed_data=picture.getvalue())


def side_messages(data):
    while data:
        length = int.from_bytes(data[16:20], "little")
        channel, message = uuid.UUID(bytes_le=data[:16]), IncomingMessage(data[20 : 20 + length])
        if channel == PARAMETERS:
            name, _ = message.read_string(), message.read_int32()
            yield name, message.read_float32()
        elif channel == ENGINE and message.read_int32() == TIME_SCALE:
            yield "time_scale", message.read_float32()
        data = data[20 + length :]


def new_message():
    message = UnityMessageProto()
    message.header.status = 200
    return message


def play(exchange, log):
    greeting = new_message()
    greeting.unity_output.rl_initialization_output.communication_version = "1.5.0"
    greeting.unity_output.rl_initialization_output.capabilities.baseRLCapabilities = True
    exchange(greeting)
    reply = exchange(new_message())
    seekers, asking = [], []
    for frame in itertools.count():
        if reply.header.status != 200:
            return
        given = reply.unity_input.rl_input
        for name, value in side_messages(given.side_channel):
            log({name: value})
        if given.command == RESET:
            seekers, asking = [Seeker(True), Seeker(False)], []
        for seeker, action in zip(asking, given.agent_actions["Seeker?team=0"].value, strict=True):
            log(
                {
                    "count": seeker.count,
                    "discrete": [*action.discrete_actions],
                    "continuous": [*action.continuous_actions],
                }
            )
            seeker.count += 1
        message = new_message()
        output = message.unity_output
        infos = output.rl_output.agentInfos["Seeker?team=0"].value
        while not infos:
            asking = [seeker for seeker in seekers if seeker.report(infos)]
        brains = output.rl_initialization_output.brain_parameters
        if frame == 0:
            spec = brains.add(brain_name="Seeker?team=0").action_spec
            spec.num_continuous_actions = 1
            spec.num_discrete_actions = 2
            spec.discrete_branch_sizes.extend([LENGTH, 2])
        if frame >= 5:
            prop = output.rl_output.agentInfos["Prop?team=1"].value.add(id=0)
            prop.observations.add(shape=[1]).float_data.data.append(0)
        if frame == 5:
            brains.add(brain_name="Prop?team=1").action_spec.num_continuous_actions = 1
        reply = exchange(message)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("log", type=argparse.FileType("a"))
    parser.add_argument("--mlagents-port", required=True)
    arguments = parser.parse_args()
    channel = grpc.insecure_channel(f"127.0.0.1:{arguments.mlagents_port}", [("grpc.enable_http_proxy", 0)])
    stub = UnityToExternalProtoStub(channel)
    with contextlib.suppress(grpc.RpcError):
        play(
            lambda message: stub.Exchange(message, wait_for_ready=True, timeout=120),
            lambda entry: print(json.dumps(entry), file=arguments.log, flush=True),
        )


if __name__ == "__main__":
    main()

"""Opening Unity through mlagents_envs."""

import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from mlagents_envs.communicator_objects.observation_pb2 import PNG
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import (
    add_UnityToExternalProtoServicer_to_server,
)
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.rpc_communicator import RpcCommunicator, UnityToExternalServicerImplementation
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from reverie_unity.client import Message

# Unity's parameters are 32-bit floats, which hold whole numbers up to here.
EXACT_FLOATS = 2**24
PNG_SIZE_OFFSET = 16


class LoopbackCommunicator(RpcCommunicator):
    """The library's own listens on every address, with no token."""

    def create_server(self) -> None:
        self.check_port(self.port)
        # gRPC's default of 4 MB is too little for a few dozen cameras.
        options = [("grpc.max_receive_message_length", 2**26)]
        self.server = grpc.server(ThreadPoolExecutor(max_workers=2), options=options)
        self.unity_to_external = UnityToExternalServicerImplementation()
        add_UnityToExternalProtoServicer_to_server(self.unity_to_external, self.server)
        self.server.add_insecure_port(f"127.0.0.1:{self.port}")
        self.server.start()
        self.is_open = True

    def exchange(self, *arguments: Any) -> Any:
        output = super().exchange(*arguments)
        for agents in output.rl_output.agentInfos.values() if output is not None else ():
            for agent in agents.value:
                for observation in agent.observations:
                    _put_channels_last(observation)
        return output


def _put_channels_last(observation: Any) -> None:
    """Later Unity packages declare a picture's channels first, and this library decodes them last."""
    if observation.compression_type == PNG and len(observation.shape) == 3:
        width, height = struct.unpack_from(">II", observation.compressed_data, PNG_SIZE_OFFSET)
        if observation.shape[:2] != [height, width] and observation.shape[1:] == [height, width]:
            observation.shape[:] = [height, width, observation.shape[0]]


class Unity(UnityEnvironment):
    def __init__(self, **options: Any) -> None:
        self.engine = EngineConfigurationChannel()
        self.parameters = EnvironmentParametersChannel()
        super().__init__(side_channels=[self.engine, self.parameters], **options)

    @staticmethod
    def _get_communicator(worker_id: int, base_port: int, timeout_wait: int) -> RpcCommunicator:
        return LoopbackCommunicator(worker_id, base_port, timeout_wait)

    def pass_on(self, reset: Message) -> None:
        """Unity has one set of parameters for the whole scene, so the latest reset counts for all agents."""
        values = {
            **reset["parameters"],
            "reverie_seed": reset["seed"] % EXACT_FLOATS,
            "reverie_eval": reset["mode"] == "eval",
        }
        for name, value in values.items():
            self.parameters.set_float_parameter(name, float(value))

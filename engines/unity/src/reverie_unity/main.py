"""reverie-unity PORT [BUILD]"""

import argparse
import signal
import sys
from contextlib import closing

from mlagents_envs.exception import UnityCommunicatorStoppedException, UnityException

from reverie_unity.client import Client, RelayError
from reverie_unity.relay import Relay, survey
from reverie_unity.translation import Behaviour
from reverie_unity.unity import Unity


def port(text: str) -> int:
    if not 1 <= int(text) <= 65_535:
        raise ValueError
    return int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="reverie-unity", description="Relay Unity ML-Agents to bridge/PORT."
    )
    add = parser.add_argument
    add("port", type=port, help="the port of Reverie's bridge")
    add("build", nargs="?", help="a Unity build to start; without one, press Play in the editor")
    add("--host", default="127.0.0.1", help="where Reverie runs")
    add("--unity-port", type=port, help="5004 for the editor and 5005 for a build; each relay needs its own")
    add("--agents", type=positive, help="the most agents of a behaviour at once; by default as surveyed")
    add("--survey", type=positive, default=100, help="steps in which to find the behaviours and agents")
    add("--seed", type=int, default=0, help="the seed that Unity starts with")
    add("--no-graphics", action="store_true", help="start the build without a window; cameras see nothing")
    add("--float-images", action="store_true", help="send observations of three axes as floats, not bytes")
    add("--timeout", type=positive, default=600, help="seconds to wait for Unity, or for Reverie to listen")
    return parser.parse_args()


def relay(arguments: argparse.Namespace) -> None:
    if arguments.build is None:
        print("Press Play in the Unity editor.", flush=True)
    unity = Unity(
        file_name=arguments.build,
        base_port=arguments.unity_port,
        seed=arguments.seed,
        no_graphics=arguments.no_graphics,
        timeout_wait=arguments.timeout,
    )
    with closing(unity):
        behaviours = [
            Behaviour(name, unity.behavior_specs[name], arguments.agents or most, arguments.float_images)
            for name, most in survey(unity, arguments.survey).items()
        ]
        print(", ".join(f"{each.name}: {each.agents} agents" for each in behaviours), flush=True)
        while True:
            with closing(Client(arguments.host, arguments.port, arguments.timeout)) as client:
                try:
                    return Relay(unity, behaviours).run(client)
                except ConnectionError:
                    print("Lost Reverie. Connecting again.", file=sys.stderr, flush=True)


def main() -> int:
    # A build that the relay started must end with it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        relay(parse())
    except UnityCommunicatorStoppedException:
        print("Unity has stopped.", file=sys.stderr)
    except (RelayError, UnityException) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0

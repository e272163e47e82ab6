"""Play an exported policy with ONNX Runtime alone: python examples/play_onnx.py policy.onnx CartPole-v1"""

import sys

import gymnasium
import onnxruntime


def play(path: str, env_id: str, seed: int = 0) -> float:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    env = gymnasium.make(env_id)
    obs, _ = env.reset(seed=seed)
    total = 0.0
    over = False
    while not over:
        action = session.run(None, {"obs": obs[None]})[0][0]
        obs, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        over = terminated or truncated
    env.close()
    return total


if __name__ == "__main__":
    print(play(*sys.argv[1:3]))

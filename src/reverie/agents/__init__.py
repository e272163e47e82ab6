"""The agents, one file each. They know no env, loop or logger."""

MODEL_FREE = {
    "ppo": "reverie.agents.ppo:PPO",
    "trpo": "reverie.agents.trpo:TRPO",
    "dqn": "reverie.agents.dqn:DQN",
    "rainbow": "reverie.agents.dqn:Rainbow",
    "iqn": "reverie.agents.iqn:IQN",
    "pqn": "reverie.agents.pqn:PQN",
    "sac": "reverie.agents.sac:SAC",
}
MODEL_BASED = {
    "dyna": "reverie.agents.dyna:Dyna",
    "mbpo": "reverie.agents.dyna:MBPO",
    "me-trpo": "reverie.agents.dyna:METRPO",
    "mpc": "reverie.agents.mpc:MPC",
    "pets": "reverie.agents.mpc:PETS",
    "ilqr": "reverie.agents.mpc:ILQR",
}
AGENTS = MODEL_FREE | MODEL_BASED

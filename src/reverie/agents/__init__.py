"""The agents, one file each. They know no env, loop or logger."""

AGENTS = {
    "ppo": "reverie.agents.ppo:PPO",
    "dqn": "reverie.agents.dqn:DQN",
    "rainbow": "reverie.agents.dqn:Rainbow",
    "iqn": "reverie.agents.iqn:IQN",
    "pqn": "reverie.agents.pqn:PQN",
    "sac": "reverie.agents.sac:SAC",
    "dyna": "reverie.agents.dyna:Dyna",
}

"""The agents, one file each. They know no env, loop or logger."""

MODEL_FREE = {
    "ppo": "reverie.agents.ppo:PPO",
    "a2c": "reverie.agents.a2c:A2C",
    "drac": "reverie.agents.ppo:DrAC",
    "daac": "reverie.agents.daac:DAAC",
    "drdaac": "reverie.agents.daac:DrDAAC",
    "ppg": "reverie.agents.ppg:PPG",
    "trpo": "reverie.agents.trpo:TRPO",
    "impala": "reverie.agents.impala:IMPALA",
    "dqn": "reverie.agents.dqn:DQN",
    "rainbow": "reverie.agents.dqn:Rainbow",
    "iqn": "reverie.agents.iqn:IQN",
    "pqn": "reverie.agents.pqn:PQN",
    "sac": "reverie.agents.sac:SAC",
    "sac-discrete": "reverie.agents.sac_discrete:SACDiscrete",
    "xqc": "reverie.agents.xqc:XQC",
    "ddpg": "reverie.agents.ddpg:DDPG",
    "td3": "reverie.agents.ddpg:TD3",
    "drq-v2": "reverie.agents.ddpg:DrQV2",
}
MODEL_BASED = {
    "dyna": "reverie.agents.dyna:Dyna",
    "mbpo": "reverie.agents.dyna:MBPO",
    "me-trpo": "reverie.agents.dyna:METRPO",
    "mpc": "reverie.agents.mpc:MPC",
    "pets": "reverie.agents.mpc:PETS",
    "ilqr": "reverie.agents.mpc:ILQR",
}
WORLD_MODELS = {
    "td-mpc2": "reverie.agents.td_mpc2:TDMPC2",
    "dreamer": "reverie.agents.dreamer:Dreamer",
}
ONLINE = MODEL_FREE | MODEL_BASED | WORLD_MODELS
OFFLINE = {
    "bc": "reverie.agents.bc:BC",
    "iql": "reverie.agents.iql:IQL",
    "td3-bc": "reverie.agents.ddpg:TD3BC",
}
AGENTS = ONLINE | OFFLINE

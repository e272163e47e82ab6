"""Planners: they choose a sequence of actions by looking ahead in a model."""

PLANNERS = {
    "cem": "reverie.planners.sampling:CEM",
    "mppi": "reverie.planners.sampling:MPPI",
    "random-shooting": "reverie.planners.sampling:RandomShooting",
    "ilqr": "reverie.planners.ilqr:IterativeLQR",
    "lqr": "reverie.planners.riccati:Regulator",
}

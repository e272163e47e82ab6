"""Models of an env, and the `Env` that steps through one."""

MODELS = {
    "ensemble": "reverie.models.ensemble:Ensemble",
    "mlp": "reverie.models.ensemble:DeterministicMLP",
    "linear": "reverie.models.linear:Linear",
    "gp": "reverie.models.gaussian_process:GaussianProcess",
    "known": "reverie.models.known:Known",
}

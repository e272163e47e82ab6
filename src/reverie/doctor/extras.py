"""The modules that each extra installs."""

from reverie.envs.suites import SUITES

MODULES_OF_EXTRA: dict[str, tuple[str, ...]] = {suite.prefix: (suite.module,) for suite in SUITES} | {
    "atari": ("ale_py", "numba"),
    "atari-cuda": ("numba_cuda",),
    "box2d": ("Box2D",),
    "export": ("onnxruntime", "onnx", "onnxscript"),
    "gp": ("gpytorch",),
    "hub": ("huggingface_hub",),
    "minari": ("minari", "pyarrow", "h5py"),
    "mlflow": ("mlflow", "alembic", "sqlalchemy"),
    "mujoco": ("mujoco",),
    "ray": ("ray",),
    "sweep": ("optuna", "sklearn"),
    "video": ("imageio_ffmpeg", "imageio", "pygame"),
    "wandb": ("wandb",),
}

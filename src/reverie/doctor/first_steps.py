"""The first steps that a checkpoint holds, and ridge regressions on them."""

from contextlib import suppress

import numpy as np
from safetensors import SafetensorError, safe_open

from reverie.doctor.records import Records
from reverie.doctor.verdicts import NotChecked
from reverie.flows.first_steps import MOST_NUMBERS, MOST_ROWS

PLACE = "flow/attached_hooks/diagnostics/first_steps/"
COLUMNS = ("ready", "first", "reward", "action", "obs")
RANDOM_FEATURES = 128
MOST_PRODUCTS = 300
BLOCK = 32
PENALTIES = (1e-6, 1e-4, 1e-2, 1.0)


def stored_columns(run: Records) -> dict[str, np.ndarray]:
    """Only these tensors are read, however large the checkpoint is."""
    for checkpoint in reversed(run.folder.checkpoint_files()):
        with suppress(SafetensorError, OSError), safe_open(checkpoint, framework="np") as opened:
            columns = {name: opened.get_tensor(PLACE + name) for name in COLUMNS}
            if all(_is_sound(column, columns["ready"]) for column in columns.values()):
                return columns
    raise NotChecked(
        "No checkpoint holds the run's first steps: it has none yet, is older than this check, has actors, "
        "or has too many numbers in an observation."
    )


def _is_sound(column: np.ndarray, like: np.ndarray) -> bool:
    """The file may be a stranger's."""
    if column.ndim != 3 or column.shape[:2] != like.shape[:2]:
        return False
    ticks, slots, width = column.shape
    return 0 < ticks * slots <= MOST_ROWS and 0 < width <= MOST_NUMBERS and bool(np.isfinite(column).all())


def standardised(rows: np.ndarray) -> np.ndarray:
    deviation = rows.std(0)
    return (rows - rows.mean(0)) / np.where(deviation > 0, deviation, 1.0)


def nonlinear_features(inputs: np.ndarray) -> np.ndarray:
    size = inputs.shape[1]
    generator = np.random.default_rng(0)
    weights = generator.normal(size=(size, RANDOM_FEATURES)) / np.sqrt(size)
    bent = np.maximum(inputs @ weights + generator.normal(size=RANDOM_FEATURES), 0)
    left, right = np.triu_indices(size if size * (size + 1) <= 2 * MOST_PRODUCTS else 0)
    return np.hstack([np.ones((len(inputs), 1)), inputs, bent, inputs[:, left] * inputs[:, right]])


def held_out_errors(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """`[2, targets]`: the mean squared error on each half of the rows, of the best fit to the other."""
    is_odd = np.arange(len(features)) // BLOCK % 2 == 1
    errors = []
    for held_out in (is_odd, ~is_odd):
        fitted = features[~held_out]
        gram, moments = fitted.T @ fitted, fitted.T @ targets[~held_out]
        fits = [np.linalg.solve(gram + each * len(fitted) * np.eye(len(gram)), moments) for each in PENALTIES]
        errors.append(np.square(features[held_out] @ np.array(fits) - targets[held_out]).mean(1).min(0))
    return np.array(errors)

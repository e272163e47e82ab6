"""The augmentations that `augment=` names, each on the leaves of an observation that it fits."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from reverie.core.devices import without_autocast
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.explore.augmentation import AmplitudeScaling, Augmentation, GaussianNoise
from reverie.explore.colors import ColorJitter, Convolution, Grayscale
from reverie.explore.geometry import Crop, Cutout, CutoutColor, Flip, Rotate, Shift, Translate
from reverie.nets.layers import TrainingOnly

AUGMENTATIONS = {
    "auto": None,
    "none": None,
    "gaussian-noise": GaussianNoise,
    "amplitude-scaling": AmplitudeScaling,
    "grayscale": Grayscale,
    "color-jitter": ColorJitter,
    "convolution": Convolution,
    "crop": Crop,
    "cutout": Cutout,
    "cutout-color": CutoutColor,
    "flip": Flip,
    "rotate": Rotate,
    "shift": Shift,
    "translate": Translate,
}
Shape = tuple[int, ...]


def usual_augmentation(shapes: list[Shape]) -> str:
    """Mild ones, for an agent that needs some."""
    images = [len(shape) == 4 for shape in shapes]
    return ",".join(["shift"] * any(images) + ["gaussian-noise"] * (not all(images)))


class Augment(TrainingOnly):
    def __init__(self, choice: Part, shapes: list[Shape], keep_layout: bool) -> None:
        """Unless the encoder is one that can `keep_layout`, it gets contiguous memory, which `view` needs."""
        super().__init__()
        self.keep_layout = keep_layout
        self._chains: list[list[Callable[[Tensor], Tensor]]] = [[] for _ in shapes]
        self.function_names: list[str] = []
        """Of the augmentations that are no modules, and so are not among its `parts`."""
        for member in choice.members:
            for index in _fitting_leaves(member, shapes):
                built = _build(member, shapes[index])
                self._chains[index].append(built)
                if not isinstance(built, nn.Module):
                    self.function_names.append(member.name)
        self.parts = nn.ModuleList(
            each for chain in self._chains for each in chain if isinstance(each, nn.Module)
        )

    @torch.no_grad()
    def forward(self, batch: Tensor, leaf: int, sequence_length: int = 1) -> Tensor:
        """The steps of a sequence become further frames of one row, so that they share its random draw."""
        given = batch.shape
        if sequence_length > 1:
            batch = batch.reshape(-1, sequence_length * given[1], *given[2:])
        shape = batch.shape
        # bf16 is too coarse even for pixel coordinates.
        with without_autocast(batch):
            for augmentation in self._chains[leaf]:
                batch = augmentation(batch)
        if not isinstance(batch, Tensor) or batch.shape != shape:
            found = getattr(batch, "shape", type(batch).__name__)
            raise ReverieError(f"An augmentation must keep the shape {shape}, but gave {found}.")
        batch = batch.reshape(given)
        return batch if self.keep_layout else batch.contiguous()


def _is_augmentation(choice: Part) -> bool:
    return inspect.isclass(choice.source) and issubclass(choice.source, Augmentation)


def _fitting_leaves(choice: Part, shapes: list[Shape]) -> list[int]:
    """Any other module or function is for the images, if there are any."""
    if not _is_augmentation(choice):
        return [index for index, shape in enumerate(shapes) if len(shape) == 4] or list(range(len(shapes)))
    fitting = [index for index, shape in enumerate(shapes) if choice.source.fits(shape)]
    if not fitting:
        raise ReverieError(
            f"The augmentation '{choice.name}' needs {choice.source.needs}, and the observation has none. "
            "gaussian-noise and amplitude-scaling suit any."
        )
    return fitting


def _build(choice: Part, shape: Shape) -> Callable[[Tensor], Tensor]:
    if _is_augmentation(choice):
        return choice.build(shape)
    is_class = inspect.isclass(choice.source)
    built = choice.build() if is_class else choice.source
    if not callable(built):
        raise ReverieError(f"The augmentation {choice.name} is not a module or a function of a batch.")
    return built if is_class or not choice.options else partial(built, **choice.keywords())

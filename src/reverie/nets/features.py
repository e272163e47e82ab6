"""Members of a space as the floats that a network takes."""

import math
import sys
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import Tensor, nn

from reverie.compile.control import repeat, when
from reverie.core import action_history, spaces
from reverie.core.errors import ReverieError
from reverie.core.records import History, Step
from reverie.core.tree import Tree
from reverie.nets.normalizers import OBSERVATION_LIMIT, Background, Normalizer
from reverie.nets.outliers import LARGEST, Fence

ImageLayout = Literal["auto", "channels-first", "channels-last"]
MAX_ONE_HOT = 1_000_000
# Envs write "no limit" as infinity, or as the largest float.
LARGEST_BOUND = 1e30
# A declared bound is an image's scale if the brightest pixels lie between these shares of it.
FILLED_SHARES = (1 / 8, 2.0)
MOST_MEASURED_IMAGES = 64
BACKGROUND_IMAGES_AT_ONCE = 256


def is_image(leaf: Space, frame_stack: int = 1) -> bool:
    """Bytes from 0 to 255 on two axes or more, or any Box with three axes and two sides of 16 or more."""
    if not isinstance(leaf, Box):
        return False
    frame = leaf.shape[1:] if frame_stack > 1 else leaf.shape
    if not 2 <= len(frame) <= 4:
        return False
    sides = sorted(frame[-3:])[-2:]
    if leaf.dtype == np.uint8 and leaf.high.max() == 255:
        # A stack of RAM snapshots is bytes too, but only a few rows high.
        return len(frame) > 2 or sides[0] >= 8
    return len(frame) > 2 and sides[0] >= 16


def infer_layout(leaf: Box, frame_stack: int) -> ImageLayout:
    """Two equal sides are a square picture. Otherwise the channels are on the smaller end of a frame."""
    frame = leaf.shape[1:] if frame_stack > 1 else leaf.shape
    if len(frame) < 3:
        return "channels-first"
    first, middle, last = frame[-3:]
    if middle == last:
        return "channels-first"
    return "channels-last" if middle == first or last < first else "channels-first"


class OneHot(nn.Module):
    def __init__(self, leaf: Discrete | MultiDiscrete) -> None:
        super().__init__()
        counts, starts = spaces.categories(leaf)
        self.shape = (sum(counts),)
        if sum(counts) > MAX_ONE_HOT:
            raise ReverieError(f"{leaf} has over {MAX_ONE_HOT:,} choices. Describe it as a Box.")
        offsets = np.cumsum([0, *counts[:-1]]) - starts
        self.offsets = nn.Buffer(torch.as_tensor(offsets), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        columns = values.reshape(values.shape[0], -1) + self.offsets
        return torch.zeros(values.shape[0], *self.shape, device=values.device).scatter_(1, columns, 1.0)


class Numbers(nn.Module):
    """Keeps its leaf's shape, so that a user's encoder sees what the env gave."""

    def __init__(self, leaf: Space, normalize: bool) -> None:
        super().__init__()
        self.shape = spaces.shape_of(leaf) or (1,)
        self.size = math.prod(self.shape)
        self.normalizer = Normalizer(self.size) if normalize else None

    def forward(self, values: Tensor) -> Tensor:
        rows = values.reshape(-1, self.size).float()
        if self.normalizer is not None:
            rows = self.normalizer(rows)
        return rows if len(self.shape) == 1 else rows.reshape(-1, *self.shape)


class Brightness(nn.Module):
    """What to divide images by: their `bound` if they fill it, or else the size of their brightest pixels."""

    def __init__(self, bound: float) -> None:
        super().__init__()
        self.bound = bound
        self.fence = Fence(1)
        self.fence.anchor.zero_()
        self.divisor = nn.Buffer(torch.tensor(bound))

    def observe(self, images: Tensor, ready: Tensor) -> Tensor:
        """Returns whether what was learned of the earlier images no longer holds."""
        stride = math.ceil(len(images) / MOST_MEASURED_IMAGES)
        # An odd stride meets every slot of the usual batches.
        images, ready = images[:: stride | 1], ready[:: stride | 1]
        _, is_spoiled = self.fence.observe(_peaks(images), ready.unsqueeze(1))
        reach = self.fence.reach[0]
        least, most = FILLED_SHARES
        fills = (reach >= least * self.bound) & (reach <= most * self.bound)
        # A power of two, so that the networks' inputs change seldom.
        divisor = torch.where(fills, self.bound, 2 ** reach.log2().round())
        has_changed = (reach > 0) & (divisor != self.divisor)
        self.divisor.copy_(torch.where(has_changed, divisor, self.divisor))
        return has_changed | is_spoiled[0]

    def admits(self, images: Tensor) -> Tensor:
        return _peaks(images)[:, 0] <= self.fence.limit()


def _peaks(images: Tensor) -> Tensor:
    """`[B, 1]`: the size of each image's brightest pixel."""
    sizes = images if images.dtype == torch.uint8 else images.float().abs()
    return sizes.flatten(1).amax(1, keepdim=True).float().clamp(max=LARGEST)


class Pixels(nn.Module):
    """Gives `[B, channels, height, width]` of about 0 to 1. Stacked frames become channels."""

    def __init__(
        self, leaf: Box, layout: ImageLayout, center: bool = False, frame_stack: int = 1, measure: bool = True
    ) -> None:
        super().__init__()
        self.memory_format = torch.contiguous_format
        self.channels_last = layout == "channels-last" and len(leaf.shape) > 2
        largest = float(np.abs([leaf.low.min(), leaf.high.max()], dtype=float).max())
        self.bound = largest if 0 < largest < LARGEST_BOUND else 1.0
        self.brightness = Brightness(self.bound) if measure else None
        self.is_bytes = leaf.dtype == np.uint8
        height, width = leaf.shape[-3:-1] if self.channels_last else leaf.shape[-2:]
        self.shape = (math.prod(leaf.shape) // (height * width), height, width)
        channels = 1 if len(leaf.shape) == 2 else leaf.shape[-1 if self.channels_last else -3]
        if frame_stack > 1 and len(leaf.shape) == 3:
            channels = 1
        elif channels != 3:
            # A stack that an env made itself: of colour frames if it can be, or else of grey ones.
            channels = 3 if channels % 3 == 0 else 1
        self.frame_shape = (self.shape[0] // channels, channels, height, width)
        self.background = Background(self.shape) if center else None

    def forward(self, values: Tensor) -> Tensor:
        return self.centered(self.scaled(values))

    def centered(self, images: Tensor) -> Tensor:
        return images if self.background is None else self.background.remove_from(images)

    def scaled(self, values: Tensor) -> Tensor:
        if self.channels_last:
            values = values.movedim(-1, -3)
        values = values.reshape(-1, *self.shape)
        if self.memory_format == torch.channels_last and _is_four_byte_planes(values):
            values = _interleaved(values)
        images = values.to(torch.float32, copy=True, memory_format=self.memory_format)
        if self.brightness is None:
            return images.div_(self.bound)
        images.div_(self.brightness.divisor)
        # A byte cannot be large enough to do harm, and a picture is spared the pass.
        return images if self.is_bytes else images.clamp_(-OBSERVATION_LIMIT, OBSERVATION_LIMIT)

    def observe(self, images: Tensor, ready: Tensor) -> None:
        """Take in the raw `[T, N, ...]` images where `ready` holds."""
        brightness, background = self.brightness, self.background
        # On a GPU, measuring one tick costs less than asking whether it is needed.
        may_ask = images.is_cpu or len(images) > 1
        images, ready = images.flatten(0, 1), ready.flatten()
        if brightness is not None:
            # Bytes that fill their bound can get no brighter.
            may_skip = self.is_bytes and self.bound == 255 and images.is_cpu
            is_open = brightness.fence.reach[0] < FILLED_SHARES[0] * self.bound if may_skip else True
            when(is_open, lambda: self._measure(brightness, images, ready))
        if background is not None:
            is_open = background.is_open()
            when(is_open if may_ask else True, lambda: self._measure_background(images, ready & is_open))

    def _measure_background(self, images: Tensor, ready: Tensor) -> None:
        assert self.background is not None
        size = min(len(images), BACKGROUND_IMAGES_AT_ONCE)
        for number in repeat(math.ceil(len(images) / size)):
            rows = number * size + torch.arange(size, device=images.device)
            held = rows.clamp(max=len(images) - 1)
            chosen, taken = images[held], ready[held] & (rows == held)
            if self.brightness is not None:
                taken &= self.brightness.admits(chosen)
            self.background.observe(self.scaled(chosen), taken)

    def _measure(self, brightness: Brightness, images: Tensor, ready: Tensor) -> None:
        is_stale = brightness.observe(images, ready)
        if self.background is not None:
            self.background.forget(is_stale)


def _is_four_byte_planes(images: Tensor) -> bool:
    planar_bytes = images.dtype == torch.uint8 and images.is_contiguous()
    return planar_bytes and images.shape[1] == 4 and images.is_cpu and sys.byteorder == "little"


def _interleaved(images: Tensor) -> Tensor:
    """The same four planes, laid out channels last. Packing words is four times as fast as a strided copy."""
    first, *others = images.unbind(1)
    words = first.int()
    for position, plane in enumerate(others, start=1):
        words.add_(plane, alpha=256**position)
    return words.unsqueeze(3).view(torch.uint8).permute(0, 3, 1, 2)


class Inputs(nn.Module):
    """Raw observations -> floats: one-hot choices, scaled images and standardised numbers.

    `space` describes the result. Its images are the Boxes from 0 to 1 with three axes.
    """

    def __init__(
        self,
        space: Space,
        *,
        normalize: bool = False,
        center_images: bool = False,
        scale_images: bool = True,
        layout: ImageLayout = "auto",
        frame_stack: int = 1,
    ) -> None:
        super().__init__()
        self.paths = [path for path, _ in spaces.leaves(space)]
        self.layouts: set[ImageLayout] = set()
        converters: list[Any] = []
        for _, leaf in spaces.leaves(space):
            if isinstance(leaf, Discrete | MultiDiscrete):
                converters.append(OneHot(leaf))
            elif is_image(leaf, frame_stack):
                chosen = infer_layout(leaf, frame_stack) if layout == "auto" else layout
                self.layouts.add(chosen)
                converters.append(Pixels(leaf, chosen, center_images, frame_stack, scale_images))
            else:
                converters.append(Numbers(leaf, normalize and isinstance(leaf, Box)))
        self.converters = nn.ModuleList(converters)
        self.augment: nn.Module | None = None
        """In training mode, it is applied to each leaf, with the leaf's number."""
        self.optional_keys: tuple[str, ...] = ()
        """Those that an observation may lack, since only critics read them."""
        self._goal_paths = _goal_paths(space)
        self.space = _as_space(spaces.assemble(self.paths, [_output_box(each) for each in converters]))

    def forward(self, obs: Tree, *, clean: bool = False) -> Tree:
        """Within an update the result is augmented, unless it is to be `clean`."""
        augment = self.augment if self.training and not clean else None
        if isinstance(obs, History):
            return replace(obs, obs=self._converted(obs.obs, augment, obs.restarts.shape[1]))
        return self._converted(obs, augment, 1)

    def _converted(self, obs: Tree, augment: nn.Module | None, sequence_length: int) -> Tree:
        leaves = {}
        for index, (path, convert) in enumerate(zip(self.paths, self.converters, strict=True)):
            if path and path[0] in self.optional_keys and path[0] not in obs:
                continue
            values = spaces.at(obs, path)
            if augment is None:
                leaves[path] = convert(values)
            elif isinstance(convert, Pixels):
                leaves[path] = convert.centered(augment(convert.scaled(values), index, sequence_length))
            else:
                leaves[path] = augment(convert(values), index, sequence_length)
        return spaces.assemble(list(leaves), list(leaves.values()))

    def pixels(self) -> list[Pixels]:
        return [converter for converter in self.converters if isinstance(converter, Pixels)]

    def frame_shapes(self, frame_stack: int) -> list[tuple[int, ...]]:
        """Each leaf as (frames, channels, height, width) or, if it is no image, as (frames, numbers)."""
        converters: Any = self.converters
        depths = [1 if path == (action_history.KEY,) else frame_stack for path in self.paths]
        return [
            each.frame_shape if isinstance(each, Pixels) else (frames, math.prod(each.shape) // frames)
            for each, frames in zip(converters, depths, strict=True)
        ]

    def lay_out_for_convolutions(self) -> None:
        """Give images the memory layout of the built-in encoders, which saves them a copy.

        It is not the default, because `view` fails on it in a user's encoder.
        """
        for converter in self.pixels():
            converter.memory_format = torch.channels_last
            converter.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def observe(self, steps: Step) -> None:
        for path, converter in zip(self.paths, self.converters, strict=True):
            if isinstance(converter, Numbers) and converter.normalizer is not None:
                for shown in self._goal_paths if path in self._goal_paths else [path]:
                    rows = spaces.at(steps.obs, shown).reshape(-1, converter.size).float()
                    converter.normalizer.observe(rows, steps.ready.flatten(), len(steps.ready))
            elif isinstance(converter, Pixels):
                converter.observe(spaces.at(steps.obs, path), steps.ready)


def _goal_paths(space: Space) -> list[spaces.Path]:
    """Hindsight swaps the two goals of a goal env, so each is standardised by the statistics of both."""
    leaves = dict(spaces.leaves(space))
    paths: list[spaces.Path] = [("achieved_goal",), ("desired_goal",)]
    alike = all(path in leaves for path in paths) and leaves[paths[0]].shape == leaves[paths[1]].shape
    return paths if alike else []


def _output_box(converter: Any) -> Box:
    if isinstance(converter, Pixels):
        return Box(0, 1, converter.shape)
    return Box(-np.inf, np.inf, converter.shape)


def _as_space(tree: Tree) -> Space:
    return Dict({key: _as_space(part) for key, part in tree.items()}) if isinstance(tree, dict) else tree

import pytest

# Compiling a run for an env's own shapes takes longer than a tiny run does.
eager_and_compiled = pytest.mark.parametrize("capture", [False, pytest.param(None, marks=pytest.mark.long)])
# Whatever runs the Atari emulator may first have to compile it, which takes over a minute.
emulates = pytest.mark.long

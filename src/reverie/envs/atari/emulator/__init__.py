"""An Atari 2600 that matches ale-py frame for frame, also where ale-py differs from a real console.

The machine is plain Python over NumPy records. `on_threads` compiles it for the CPU, and `on_cuda` for a GPU.
It imports nothing from the rest of Reverie.
"""

site_name: Reverie
site_description: Model-based and model-free reinforcement learning on one small PyTorch core.
strict: true
# So that the built site also opens from a folder.
use_directory_urls: false

theme:
  name: mkdocs
  # That script comes from another host. Pygments colours the code instead.
  highlightjs: false
  navigation_depth: 3

hooks: [manual/mkdocs_hook.py]

# In strict mode, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - codehilite:
      guess_lang: false
      noclasses: true
  - toc:
      permalink: true

nav:
  - Start:
      - index.md
      - quickstart.md
      - agents.md
      - from-sb3.md
      - glossary.md
      - limits.md
      - ask.md
  - Training:
      - training.md
      - runs.md
      - doctor.md
      - parts.md
      - memory.md
      - model-based.md
      - world-models.md
      - exploration.md
      - recordings.md
      - plants.md
      - sweeps.md
      - compiler.md
      - gpu.md
      - distributed.md
  - Environments:
      - envs.md
      - suites.md
      - atari.md
      - slow-envs.md
      - simulators.md
      - games.md
      - engines.md
  - Results:
      - results.md
      - export.md
      - hub.md
  - Going further:
      - extending.md
      - architecture.md
      - Contributing: repository/CONTRIBUTING.md
  - Reference:
      - options.md
      - api.md
      - formats.md
      - bridge.md
      - benchmarks.md

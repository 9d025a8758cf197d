"""The host's pipeline: read, survey, resolve, provide, measure and finish.

Start at `pipeline`, which takes a `request` and a `design` through the steps. Each step is the
module of its name, and some have helpers:

- read: `model_words`, `servers` and `earlier` understand what the user named.
- resolve: the design's `experiment` gets its sources from `engines`, its skipped cells from
  `refusals`, and its folder from `destination`. `resources` says what the run will take.
- finish: `requirements` judges `--require`.

The other modules are the commands that use those steps: `ab` with `pairing`, `reproduction` and
`confirm` with `stored_engines`, `study` and `fleet`. `estimate` measures nothing, but names its
models as a run does.
"""

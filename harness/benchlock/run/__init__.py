"""The host's pipeline: read, survey, resolve, provide, measure and finish.

Start at `pipeline`, which takes a `request` and a `design` through the steps. Each step is the
module of its name, and some have helpers:

- read: `model_words`, `servers` and `earlier` understand what the user named, and `made` writes a
  manifest for it.
- resolve: the design's `experiment` gets its engines from `engine_options` and `default_engines`,
  its runtime from `runtime_choice`, its skipped cells from `refusals`, and its folder from
  `destination`. `resources` and `duration` say what it will take.
- finish: `requirements` judges `--require`.

The other modules are the commands that use those steps: `ab` with `pairing`, `reproduction` with
`stored_engines`, `study` with `study_session`, and `fleet` with `parallel`. `estimate` measures
nothing, but names its models as a run does.
"""

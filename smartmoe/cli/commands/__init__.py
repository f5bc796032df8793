"""One module per command, with `HELP`, `add_arguments(parser)` and `run(args) -> int`. Heavy imports go in `run`."""
